"""A 300 × 5 fit in which one column is the sum of two others, its summary and its diagnostics.

The coefficients of such a fit are a matter of convention, so the fitted values are compared.
"""

import numpy as np

from benchmarks.scripts import regression, with_ones


def data():
    X, y = regression(300, 4)
    return np.column_stack([X, X[:, 0] + X[:, 1]]), y


def ours():
    import jaxlsq

    X, y = data()
    f = jaxlsq.fit(X, y)
    print(f.summary())
    d = jaxlsq.diagnose(f, X, y)
    print(d)
    return np.column_stack([d.fitted, d.leverage, d.standardised])


def peer():
    from statsmodels.regression.linear_model import OLS
    from statsmodels.stats import diagnostic
    from statsmodels.stats.outliers_influence import variance_inflation_factor

    X, y = data()
    design = with_ones(X)
    f = OLS(y, design).fit()
    print(f.summary())
    influence = f.get_influence()
    leverage, standardised = influence.hat_matrix_diag, influence.resid_studentized_internal
    # Externally studentised residuals are left out, since statsmodels refits for each row.
    print(leverage.max(), influence.cooks_distance[0].max())
    print([variance_inflation_factor(design, j) for j in range(1, 6)])
    print(diagnostic.linear_reset(f, use_f=True))
    print(diagnostic.het_breuschpagan(f.resid, design))
    print(diagnostic.acorr_breusch_godfrey(f, nlags=1))
    return np.column_stack([f.fittedvalues, leverage, standardised])

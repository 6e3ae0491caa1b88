"""One fit of a million rows and 20 features, with HC1 standard errors."""

import numpy as np

from benchmarks.scripts import regression, with_ones

SHAPE = (1_000_000, 20)


def ours():
    import jaxlsq

    X, y = regression(*SHAPE)
    f = jaxlsq.fit(X, y, cov="HC1")
    return np.stack([f.params, f.params / f.stderr])


def peer():
    from statsmodels.regression.linear_model import OLS

    X, y = regression(*SHAPE)
    f = OLS(y, with_ones(X)).fit(cov_type="HC1")
    return np.stack([f.params, f.params / f.bse])

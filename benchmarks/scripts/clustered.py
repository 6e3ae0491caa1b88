"""Six formulas of growing size on 4000 rows, with clustered errors and a summary of each."""

import numpy as np
import pandas as pd

from benchmarks.scripts import regression

CONTROLS = ["age", "tenure", "hours", "size", "distance"]
FORMULAS = [" + ".join(["wage ~ school", *CONTROLS[:count]]) for count in range(6)]


def data():
    X, y = regression(4000, 6)
    firm = np.arange(4000) % 200
    shocks = np.random.default_rng(1).standard_normal(200)
    return pd.DataFrame(X, columns=["school", *CONTROLS]).assign(wage=y + shocks[firm], firm=firm)


def ours():
    import jaxlsq

    frame, answers = data(), []
    for formula in FORMULAS:
        f = jaxlsq.ols(formula, frame, cov=jaxlsq.Cluster("firm"))
        print(f.summary())
        answers += [f.params, f.stderr]
    return np.concatenate(answers)


def peer():
    from statsmodels.regression.linear_model import OLS

    frame, answers = data(), []
    for formula in FORMULAS:
        model = OLS.from_formula(formula, frame)
        f = model.fit(cov_type="cluster", cov_kwds={"groups": frame["firm"]}, use_t=True)
        print(f.summary())
        answers += [f.params, f.bse]
    return np.concatenate(answers)

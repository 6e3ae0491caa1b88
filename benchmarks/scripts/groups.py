"""The coefficients of 10000 groups, whose million rows come in no order, with 4 features."""

import numpy as np
import pandas as pd

from benchmarks.scripts import regression, with_ones

FEATURES = ["a", "b", "c", "d"]


def data():
    X, y = regression(1_000_000, len(FEATURES))
    shop = np.random.default_rng(1).integers(10_000, size=len(y))
    return pd.DataFrame(X, columns=FEATURES).assign(sales=y, shop=shop)


def ours():
    import jaxlsq

    frame = data()
    return jaxlsq.fit_groups(frame[FEATURES], frame["sales"], frame["shop"]).params


def peer():
    frame = data()
    # Indexing arrays is several times faster than `groupby.apply`, which builds a frame a group.
    X, y = with_ones(frame[FEATURES].to_numpy()), frame["sales"].to_numpy()
    groups = frame.groupby("shop").indices
    return np.array([np.linalg.lstsq(X[rows], y[rows])[0] for rows in groups.values()])

"""The coefficients of 200000 windows of 250 rows, with 3 features."""

from benchmarks.scripts import regression, with_ones

WINDOW = 250
SHAPE = (200_000 + WINDOW - 1, 3)


def ours():
    import jaxlsq

    X, y = regression(*SHAPE)
    return jaxlsq.fit_rolling(X, y, WINDOW, cov=None).params


def peer():
    from statsmodels.regression.rolling import RollingOLS

    X, y = regression(*SHAPE)
    return RollingOLS(y, with_ones(X), WINDOW).fit(params_only=True).params

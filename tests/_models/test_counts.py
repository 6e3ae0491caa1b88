"""Counts give every statistic of the repeated rows, and each target may have its own weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.linear_model import WLS

import jaxlsq

N, RNG = 30, np.random.default_rng(0)
X, Y, W = RNG.normal(size=(N, 2)), RNG.normal(size=(N, 2)), RNG.uniform(0.5, 2, (N, 2))
COUNTS, GROUP = RNG.integers(0, 4, N), np.arange(N) % 5
ROWS = np.arange(N).repeat(COUNTS)


@pytest.mark.parametrize("absorbs", [False, True])
@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"])
def test_counts(cov, absorbs):
    clusters, y, w = np.arange(N) % 7, Y[:, 0], W[:, 0]
    ours = jaxlsq.Cluster(clusters) if cov == "cluster" else cov
    f = jaxlsq.fit(X, y, weights=w, counts=COUNTS, cov=ours, absorb=GROUP if absorbs else None)
    design = np.column_stack([np.eye(5)[GROUP] if absorbs else np.ones(N), X])
    kind = {"cov_type": "nonrobust" if cov == "classical" else cov, "use_t": True}
    kind |= {"cov_kwds": {"groups": clusters[ROWS]}} if cov == "cluster" else {}
    full, size = WLS(y[ROWS], design[ROWS], w[ROWS]).fit(**kind), len(f.params)
    expected = [a[-size:] for a in (full.params, full.bse, full.pvalues)]
    assert_allclose([f.params, f.stderr, f.pvalues], expected, 1e-9)
    expected = full.nobs, full.rsquared_adj, full.llf, full.bic
    assert_allclose([f.nobs, f.adjusted_r2, f.log_likelihood, f.bic], expected, 1e-10)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_counts_decide_how_many_rows_there_are():
    frame = {"y": [1, 2, 4, 9], "x": [0, 1, 2, 3], "c": [3e9, 1, None, 0]}
    assert jaxlsq.ols("y ~ .", frame, counts="c", min_obs=10).nobs == 3_000_000_001
    f = jaxlsq.fit(X, Y[:, 0], counts=[COUNTS, 0 * COUNTS + 1], min_obs=N + 1)
    assert f.status.tolist() == [jaxlsq.Status.OK, jaxlsq.Status.TOO_FEW_ROWS]
    for options in (
        {"counts": W[:, 0]},
        {"counts": -COUNTS},
        {"counts": COUNTS, "cov": jaxlsq.HAC(1)},
    ):
        with pytest.raises(ValueError, match="counts"):
            jaxlsq.fit(X, Y, **options)


def test_weights_for_each_target():
    weights = W.copy()
    weights[0, 1] = np.nan
    f = jaxlsq.fit(X, Y, weights=weights, cov="HC3")
    for j, rows in enumerate([slice(None), slice(1, None)]):
        design = np.column_stack([np.ones(N), X])
        full = WLS(Y[rows, j], design[rows], W[rows, j]).fit(cov_type="HC3")
        assert_allclose([f[j].params, f[j].stderr], [full.params, full.bse], 1e-10)
        assert_allclose([f[j].aic, f[j].r2], [full.aic, full.rsquared], 1e-10)

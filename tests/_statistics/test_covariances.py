"""Clusters by blocks, the jackknife, HAC by time and known variances, against their definitions."""

import functools
import io
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxlsq
from jaxlsq import HAC, Cluster, fit, fit_groups, fit_rolling, fit_stream, ols
from jaxlsq._kernels import sizes

assert_allclose = functools.partial(np.testing.assert_allclose, rtol=1e-9, equal_nan=False)

RNG = np.random.default_rng(3)
N = 60
# An unbalanced panel in no order, with uneven times, and some pairs that occur twice.
FIRM, TIME = RNG.integers(7, size=N), RNG.integers(12, size=N) ** 2
X = RNG.normal(size=(N, 2)) + np.array([0, 5])
y = X @ [1, -0.5] + RNG.normal(size=N) * (1 + abs(X[:, 0]))
W = RNG.uniform(0.5, 2, N)
GAP = (np.arange(N) % 11 == 0) | (TIME == 25)

LABELLED = {
    "jackknife": lambda firm, time: Cluster(firm, jackknife=True),
    "Driscoll-Kraay": lambda firm, time: HAC(2, time=time),
    "panel": lambda firm, time: HAC(2, time=time, groups=firm, correction=True),
}
COVS = pytest.mark.parametrize(
    "cov", [*LABELLED.values(), lambda *_: "known"], ids=[*LABELLED, "known"]
)


def by_kernel(X, y, w, kernel):
    """The sandwich in which rows i and j meet at the weight `kernel[i, j]`."""
    A, w, y = np.c_[np.ones(len(y)), X], np.where(np.isnan(y), 0, w), np.nan_to_num(y)
    influence = np.linalg.solve(A.T * w @ A, A.T * w)
    influence = influence * (y - A @ (influence @ y))
    return influence @ kernel @ influence.T


def by_refits(X, y, groups, weights, **options):
    """The sum of squares of the moves of the estimate, and the number of groups."""
    whole = fit(X, y, weights=weights, **options).params
    kept = np.unique(groups[~np.isnan(y)])
    moves = [fit(X, y, weights=weights * (groups != g), **options).params - whole for g in kept]
    return np.transpose(moves) @ moves, len(kept)


@pytest.mark.parametrize("n", [9000, 9001])
def test_clusters_add_up_over_blocks_of_rows(n, monkeypatch):
    small = sizes.CPU._replace(tile_bytes=2**14, repair_bytes=2**14)
    monkeypatch.setattr(sizes, "CPU", small)
    monkeypatch.setitem(sizes.BY_PLATFORM, "cpu", small)
    X, groups = RNG.normal(size=(n, 2)), RNG.integers(20, size=(n, 2))
    y, w = np.where(np.arange(n) % 7, RNG.normal(size=n), np.nan), RNG.uniform(1, 2, n)
    f, kept = fit(X, y, weights=w, cov=Cluster(*groups.T)), ~np.isnan(y)
    theirs = sm.WLS(y[kept], sm.add_constant(X[kept]), w[kept])
    expected = theirs.fit(cov_type="cluster", cov_kwds={"groups": groups[kept]})
    assert_allclose(f.covariance, expected.cov_params())


def test_one_tall_clustered_problem_is_not_copied(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    X, groups = RNG.normal(size=(400_000, 8)), RNG.integers(1000, size=400_000)
    y = X[:, 0] + groups % 2
    tracemalloc.start()
    fit(X, y, cov=Cluster(groups))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes


@pytest.mark.parametrize("lags", [0, 3, 10**9])
@pytest.mark.parametrize("groups", [None, FIRM.astype(str)], ids=["pooled", "within"])
def test_lags_are_distances_among_the_distinct_times(lags, groups):
    place = np.unique(TIME, return_inverse=True)[1]
    kernel = np.maximum(1 - abs(place - place[:, None]) / (lags + 1), 0)
    if groups is not None:
        kernel = kernel * (groups == groups[:, None])
    Y = np.c_[y, np.where(GAP, np.nan, y)]
    f = fit(X, Y, weights=W, cov=HAC(lags, time=TIME.astype("M8[D]"), groups=groups))
    for k in range(2):
        assert_allclose(f[k].covariance, by_kernel(X, Y[:, k], W, kernel), rtol=1e-5)


def test_hac_by_time_agrees_with_statsmodels():
    firm, time, model = np.arange(N) // 10, np.arange(N) % 10, sm.OLS(y, sm.add_constant(X))
    shared = {"maxlags": 3, "use_correction": "hac"}
    pooled = model.fit(cov_type="hac-groupsum", cov_kwds=shared | {"time": time})
    f = fit(X, y, cov=HAC(3, time=time, correction=True))
    assert_allclose(f.stderr, pooled.bse)
    assert_allclose(f.pvalues, 2 * stats.t.sf(abs(pooled.tvalues), 10 - 1))
    within = model.fit(cov_type="hac-panel", cov_kwds=shared | {"groups": firm})
    assert_allclose(
        fit(X, y, cov=HAC(3, time=time, groups=firm, correction=True)).stderr, within.bse
    )


def test_distinct_times_put_shuffled_rows_back_in_order():
    order = RNG.permutation(N)
    shuffled = fit(X[order], y[order], cov=HAC(4, time=order))
    assert_allclose(shuffled.pvalues, fit(X, y, cov=HAC(4)).pvalues)


@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"ridge": 3.0}, {"constraints": ([1, 2], 1)}], ids=str
)
def test_the_jackknife_equals_refitting(options):
    holed = np.where(GAP | (FIRM == 2), np.nan, y)
    squares, G = by_refits(X, holed, FIRM, W, **options)
    f = fit(X, holed, weights=W, cov=Cluster(FIRM, jackknife=True), **options)
    assert_allclose(f.covariance, squares * (G - 1) / G)
    assert "ridge" in options or f.test().df_denom == G - 1


def test_the_jackknife_of_two_ways():
    first, second, both = (by_refits(X, y, g, W)[0] for g in (FIRM, TIME, FIRM + 7 * TIME))
    f = fit(X, y, weights=W, cov=Cluster(FIRM, TIME, jackknife=True, correction=False))
    assert_allclose(f.covariance, first + second - both)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_the_jackknife_loses_only_what_one_cluster_alone_determines():
    treated, cov = np.c_[X, FIRM == 0], Cluster(FIRM, jackknife=True, correction=False)
    f = fit(treated, y, weights=W, cov=cov)
    variances = by_refits(treated, y, FIRM, W)[0].diagonal()
    assert_allclose(f.stderr[:3] ** 2, variances[:3])
    assert_allclose(f.covariance.diagonal()[:3], variances[:3])
    assert np.isnan([f.stderr[3], f.pvalues[3], f.covariance[1, 2], f.test("x2").pvalue]).all()
    assert np.isnan(f.predict_interval(treated)).all()
    assert "no standard error for x2" in str(f.summary())
    twice = fit(np.c_[X, X[:, 1]], y, weights=W, cov=cov)
    assert_allclose(twice.stderr[:2], fit(X, y, weights=W, cov=cov).stderr[:2])


def test_known_variances_give_normal_and_chi_squared_tests():
    f, A = fit(X, y, weights=W, cov="known"), sm.add_constant(X)
    theirs = sm.WLS(y, A, W).fit(cov_type="fixed scale", use_t=False)
    assert_allclose(f.covariance, theirs.cov_params())
    assert_allclose(f.pvalues, theirs.pvalues)
    assert_allclose(f.conf_int(), theirs.conf_int())
    assert_allclose(f.f_pvalue, theirs.wald_test(np.eye(3)[1:], scalar=True).pvalue)
    assert_allclose(f.log_likelihood, stats.norm.logpdf(y, A @ f.params, W**-0.5).sum())
    half = stats.norm.ppf(0.975) * np.sqrt((A @ f.covariance * A).sum(1) + 1 / W)
    assert_allclose(f.predict_interval(X, weights=W)[:, 1], A @ f.params + half)
    assert f.sigma == 1
    assert "z value" in str(f.summary()) and "chi-squared" in str(f.summary())


def test_known_variances_need_no_residual():
    f = fit([0, 1], [1, 3], weights=[4, 4], cov="known")
    assert_allclose(f.stderr, [0.5, 0.5**0.5])
    assert_allclose(f.pvalues[0], 2 * stats.norm.sf(2))


def test_known_variances_under_ridge_and_decay():
    A, decay = sm.add_constant(X), 0.5 ** (np.arange(N)[::-1] / 9)
    bread = np.linalg.inv(A.T * (W * decay) @ A + np.diag([0, 2, 2]))
    f = fit_rolling(X, y, halflife=9, weights=W, ridge=2, cov="known")[-1]
    assert_allclose(f.covariance, bread @ (A.T * (W * decay**2) @ A) @ bread)
    bread = np.linalg.inv(A.T * W @ A + np.diag([0, 2, 2]))
    f = fit(X, y, weights=W, ridge=2, cov="known")
    assert_allclose(f.covariance, bread @ (A.T * W @ A) @ bread)


def test_a_stream_has_known_variances():
    f = fit_stream([(X[:9], y[:9], W[:9]), (X[9:], y[9:], W[9:])], cov="known")
    assert_allclose(f.pvalues, fit(X, y, weights=W, cov="known").pvalues)


@COVS
def test_batches_groups_and_windows_equal_their_rows_alone(cov):
    def alone(rows):
        return fit(X[rows], y[rows], weights=W[rows], cov=cov(FIRM[rows], TIME[rows])).pvalues

    side = np.isin(TIME, [1, 9, 36, 49, 100])  # Each side lacks times that the other has.
    groups = fit_groups(X, y, side, weights=W, cov=cov(FIRM, TIME))
    assert_allclose(groups.pvalues, [alone(~side), alone(side)])
    windows = fit_rolling(X, y, 20, weights=W, cov=cov(FIRM, TIME))
    assert_allclose(windows.pvalues[19:], [alone(slice(i, i + 20)) for i in range(N - 19)])
    rows = np.argsort(side, kind="stable").reshape(2, -1)
    batch = fit(X[rows], y[rows], weights=W[rows], cov=cov(FIRM[rows], TIME[rows]))
    assert_allclose(batch.pvalues, list(map(alone, rows)))


@COVS
def test_ols_names_the_labels_and_all_of_it_is_stored(cov):
    frame = {"y": y, "a": X[:, 0], "b": X[:, 1], "firm": FIRM, "t": TIME}
    expected, file = fit(X, y, cov=cov(FIRM, TIME)).pvalues, io.BytesIO()
    jaxlsq.save(file, [ols("y ~ a + b", frame, cov=cov("firm", "t")), cov(FIRM, TIME)])
    file.seek(0)
    f, option = pickle.loads(pickle.dumps(jaxlsq.load(file)))
    assert_allclose(f.pvalues, expected)
    assert_allclose(fit(X, y, cov=option).pvalues, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: HAC(1, groups=FIRM), "needs time"),
        (lambda: fit(X, y, cov=HAC(1, time="t")), "only ols"),
        (lambda: fit(X, y, cov=HAC(1, time=TIME[1:])), "time of HAC must have shape"),
        (
            lambda: fit(X, y, cov=HAC(1, time=np.where(GAP, np.nan, TIME))),
            "time of HAC are missing",
        ),
        (lambda: fit_stream([(X, y)], cov=HAC(1, time=TIME)), "Driscoll-Kraay"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_traced_labels_give_what_numpy_gives(x64):
    def errors(y, firm, time):
        fits = (fit(X, y, cov=cov(firm, time), method="cholesky") for cov in LABELLED.values())
        return [f.stderr for f in fits]

    assert_allclose(jax.jit(errors)(*map(jnp.asarray, (y, FIRM, TIME))), errors(y, FIRM, TIME))


MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul"]


@pytest.mark.parametrize(
    "held",
    [
        lambda ordered: ordered,
        pd.Series,
        lambda ordered: pl.Series(list(ordered), dtype=pl.Enum(MONTHS)),
        lambda ordered: pa.chunked_array([pa.array(ordered)]),
    ],
)
def test_times_in_an_ordered_category_keep_its_order(held):
    rng = np.random.default_rng(0)
    A, b, time = rng.normal(size=(60, 2)), rng.normal(size=60), rng.choice([0, 1, 3, 4, 5, 6], 60)
    months = held(pd.Categorical.from_codes(time, MONTHS, ordered=True))
    expected = fit(A, b, cov=HAC(1, time=time)).stderr
    np.testing.assert_allclose(fit(A, b, cov=HAC(1, time=months)).stderr, expected, 1e-12)


def test_decayed_residuals_are_not_shown_as_chi_squared():
    A, b = np.random.default_rng(0).normal(size=(2, 40))
    assert "Residual chi" in str(fit_rolling(A, b, window=10, cov="known")[-1].summary())
    assert "Residual chi" not in str(fit_rolling(A, b, halflife=10, cov="known")[-1].summary())

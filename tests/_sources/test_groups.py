"""Each group's fit is the fit of its rows alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm

import jaxlsq
from benchmarks import meters
from jaxlsq import FitWarning, Status, fit_groups
from jaxlsq._sources.runs import buckets
from tests.placement import compile_tiles
from tests.planted import assert_close, lapack

close = np.testing.assert_allclose
SIZES = [700, 40, 25, 12, 7]


def table(sizes=SIZES, seed=0):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    X = rng.normal(size=(len(groups), 2)) + 10 * groups[:, None]
    y = X[:, 0] * groups - X[:, 1] + rng.normal(size=len(groups))
    return X, y, groups, rng.uniform(0.5, 2, len(groups))


def test_groups_equal_separate_fits_with_their_statistics():
    X, y, groups, w = table()
    y[3], w[5] = np.nan, 0
    f = fit_groups(X, y, np.array(list("abcde"))[groups], weights=w)
    assert f.keys.tolist() == list("abcde")
    for g, key in enumerate(f.keys):
        own = (groups == g) & ~np.isnan(y) & (w > 0)
        alone = sm.WLS(y[own], sm.add_constant(X[own]), w[own]).fit()
        assert type(f[key]) is jaxlsq.Fit and f[key].nobs == own.sum()
        close(f[key].params, alone.params, rtol=1e-9)
        close(f[key].stderr, alone.bse, rtol=1e-9)
        close(f[key].log_likelihood, alone.llf, rtol=1e-9)
        close(f.residuals(X, y, groups=f.keys[groups])[own], alone.resid, atol=1e-9)
        limits = alone.get_prediction().conf_int(obs=False)
        close(f.predict_interval(X, kind="confidence", groups=f.keys[groups])[own], limits, 1e-8)
    predicted = f.predict(X[:3], groups=["b", "never seen", None])
    close(predicted, [f["b"].predict(X[:1])[0], np.nan, np.nan])


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_float32_groups_keep_their_dtype_and_their_digits(array):
    X, y, groups, w = table()
    X, y, w = (a.astype("float32") for a in (X + 1000, y, w))
    f = fit_groups(array(X), array(y), groups, weights=array(w))
    assert f.params.dtype == f.stderr.dtype == "float32"
    for g in range(len(SIZES)):
        own = groups == g
        alone = sm.WLS(*map(np.float64, (y[own], sm.add_constant(X[own]), w[own]))).fit()
        assert_close(f.params[g], alone.params)
        assert_close(f.coef[g], alone.params[1:])
        close(f.stderr[g], alone.bse, rtol=np.finfo("float32").eps ** 0.5)


def test_clusters_count_within_each_group():
    X, y, groups, _ = table([30, 25, 20])
    clusters = np.arange(len(y)) % 8 + 100 * groups + 1000 * (np.arange(len(y)) > 8)
    clusters[groups == 0] = np.arange(30) + 5000
    f = fit_groups(X, y, groups, cov=jaxlsq.Cluster(clusters))
    for g in range(3):
        own = groups == g
        model = sm.OLS(y[own], sm.add_constant(X[own]))
        close(f[g].stderr, model.fit(cov_type="cluster", cov_kwds={"groups": clusters[own]}).bse)


def test_one_bad_group_leaves_the_others_alone():
    x, y = [0, 0, 1, 0, 2, 0, 1, np.inf, 4], [1, 1, 3, 2, 6, 3, 1, 1, 1]
    with pytest.warns(FitWarning, match="3 of 4 problems"):
        f = fit_groups(x, y, list("ABABABCCD"), min_obs=2)
    close(f.params, [[5 / 6, 2.5], [2, 0], [np.nan] * 2, [np.nan] * 2], atol=1e-14)
    kinds = Status.OK, Status.RANK_DEFICIENT, Status.INVALID_DATA, Status.TOO_FEW_ROWS
    assert f.status.tolist() == list(kinds)


def test_two_hundred_sizes_take_few_compilations():
    sizes = np.arange(3, 203)
    x = np.concatenate([np.arange(size) for size in sizes])
    with meters.compilation() as compilation:
        f = fit_groups(x, 1 + 2 * x, sizes.repeat(sizes))
    assert compilation.count <= 10
    close(f.params, np.tile([1, 2], (200, 1)), rtol=1e-9)


def test_tiny_groups_are_not_padded_to_a_huge_one():
    for sizes in (np.r_[10**6, np.full(10**5, 10)], 10**6 // np.arange(1, 10**5)):
        found = list(buckets(sizes, least=5))
        assert sorted(np.concatenate([runs for _, runs in found])) == list(range(len(sizes)))
        assert all(rows >= sizes[runs].max() for rows, runs in found)
        assert sum(rows * len(runs) for rows, runs in found) < 1.3 * sizes.sum()
        assert len(found) <= 2 * np.log2(sizes.max())


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_keys_of_several_columns_and_any_type(library):
    X, y, groups, w = table()
    days = np.datetime64("2020-01-01", "us") + (groups % 2).astype("m8[D]")
    names = [None if i == 0 else "xyz"[g // 2] for i, g in enumerate(groups)]
    frame = library({"a": X[:, 0], "b": X[:, 1], "y": y, "w": w, "name": names, "day": days})
    f = jaxlsq.ols("y ~ a + b", frame, by=["name", "day"], weights="w")
    own = (groups == 3) & (np.arange(len(y)) > 0)
    expected = lapack(X[own], y[own], w[own])
    close(f["y", "2020-01-02"].params, expected, rtol=1e-9)
    close(f.predict(frame)[own], expected[0] + X[own] @ expected[1:], rtol=1e-9)
    assert np.isnan(f.residuals(frame)[0]) and f.nobs.sum() == len(y) - 1
    assert list(f.to_frame().columns)[:3] == ["name", "day", "term"]


def test_no_rows_and_no_features():
    assert fit_groups(np.zeros(0), np.zeros(0), [], min_obs=2).params.shape == (0, 2)
    close(fit_groups(None, [1, 2, 5, 4], [7, -3, 7, -3]).params, [[3], [3]])


def test_traced_groups_have_the_values_and_gradients_of_separate_fits(x64):
    X, y, groups, w = table()
    X[groups == 0, 1] = X[groups == 0, 0] + 1e-5 * X[groups == 0, 1]  # repaired from the tree
    X[groups == 3, 1] = 2 * X[groups == 3, 0]
    y[np.flatnonzero(groups == 4)[0]] = np.inf
    groups[0] = 99
    direction = np.random.default_rng(1).normal(size=(4, 3))

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})  # It compiles much sooner.
    def run(X, y, w, groups):
        def loss(y, w):
            f = fit_groups(X, y, groups, num_groups=6, weights=w)
            return (f.params[:4] * direction).sum(), (f, f.predict(X, groups=groups))

        return jax.grad(loss, (0, 1), has_aux=True)(y, w)

    (by_y, by_w), (f, fitted) = jax.tree.map(np.asarray, run(X, y, w, groups))
    kinds = [Status.RANK_DEFICIENT, Status.INVALID_DATA, Status.TOO_FEW_ROWS]
    assert f.status.tolist() == [Status.OK] * 3 + kinds
    assert np.isnan(fitted[0]) and not by_y[groups > 3].any() and not by_w[groups > 3].any()
    for g in range(4):
        own = groups == g
        mean, share = np.average(X[own], 0, w[own]), w[own] / w[own].sum()
        root = np.sqrt(w[own])
        slopes = np.linalg.pinv(root[:, None] * (X[own] - mean), rtol=1e-12) * root
        slopes -= slopes.sum(1, keepdims=True) * share
        solver = np.vstack([share - mean @ slopes, slopes])
        params, tolerance = solver @ y[own], 1e-7 * np.abs(solver).max()
        residual = y[own] - params[0] - X[own] @ params[1:]
        close(f.params[g], params, rtol=1e-8)
        close(y[own] - fitted[own], residual, atol=1e-8)
        close(by_y[own], direction[g] @ solver, atol=tolerance)
        close(by_w[own], direction[g] @ solver * residual / w[own], atol=tolerance)


def test_produc_by_state_matches_r(reference):
    frame = pd.read_csv(reference / "real/Produc.csv")
    expected = pd.read_csv(reference / "real/Produc_pvcm_residuals.csv").iloc[:, -1]
    frame = frame.sample(frac=1, random_state=0)
    f = jaxlsq.ols("log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp", frame, by="state")
    close(f.residuals(frame), expected[frame.index], rtol=1e-6, atol=1e-9)


def test_gapminder_by_country_equals_separate_fits(reference):
    frame = pd.read_csv(reference / "real/gapminder_unfiltered.csv")
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        f = fit_groups(frame["year"], frame["lifeExp"], frame["country"])
    for country, rows in frame.groupby("country"):
        year, life = rows["year"].to_numpy(float), rows["lifeExp"].to_numpy()
        slope = np.linalg.lstsq((year - year.mean())[:, None], life - life.mean())[0][0]
        close(f[country].params, [life.mean() - slope * year.mean(), slope], rtol=1e-9)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"groups": [0, 1]}, ValueError, "label for each of 4 rows"),
        ({"groups": "state"}, TypeError, "Only ols"),
        ({"groups": [0, 1, None, 1], "missing": "flag"}, ValueError, "no label at row 2"),
        ({"num_groups": 1}, ValueError, "groups is 1 at row 1"),
        ({"ridge": np.ones((3, 1))}, ValueError, r"\[2, 1\]"),
        ({"X": np.ones((2, 4, 1))}, ValueError, "one table"),
        ({"X": jnp.arange, "cov": "HC1"}, ValueError, "cov='HC1'"),
        ({"X": jnp.arange, "method": "gd"}, ValueError, "method='gd'"),
        ({"X": np.ones((4, 2000)), "num_groups": 10**6}, MemoryError, "cov=None"),
    ],
)
def test_refusals(changes, error, message):
    arguments = {"X": np.arange(4), "y": np.ones(4), "groups": [0, 1, 0, 1]} | changes
    with pytest.raises(error, match=message):
        fit_groups(**{k: v(4.0) if callable(v) else v for k, v in arguments.items()})


def test_compiled_tiles_take_the_other_byte_order(monkeypatch):
    compile_tiles(monkeypatch)
    rng = np.random.default_rng(0)
    x, y, groups = *rng.normal(size=(2, 2**17)), np.arange(2**17) // 16
    with meters.compilation() as compilation:
        f = fit_groups(x.astype(">f8"), y, groups)
    assert compilation.spans
    close(f[5].params, lapack(x[80:96, None], y[80:96]), rtol=1e-9)


def test_an_eager_fit_has_the_structure_of_a_traced_one():
    X, Y = jnp.asarray(np.random.default_rng(0).normal(size=(2, 30, 2)))

    def solve(Y):
        return fit_groups(X, Y, np.arange(30) % 3, ridge=1.0).solved

    assert jax.tree.map(jax.typeof, solve(Y)) == jax.tree.map(
        lambda a: jax.typeof(jnp.zeros(a.shape, a.dtype)), jax.eval_shape(solve, Y)
    )

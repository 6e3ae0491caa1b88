"""Effects and controls give what explicit dummies and columns give."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from linearmodels.datasets import wage_panel
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.linear_model import WLS

import jaxlsq
from jaxlsq import Status
from jaxlsq._kernels import sizes
from jaxlsq._models import effects

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, RNG = 120, np.random.default_rng(0)
X, C, W = RNG.normal(size=(N, 2)), RNG.normal(size=(N, 3)) + 5, RNG.uniform(0.5, 2, N)
FIRM, YEAR, PLANT = RNG.integers(0, 12, N), RNG.integers(0, 4, N), RNG.integers(0, 3, N)
Y = X @ [1, 2] + 0.3 * FIRM + YEAR + C[:, 0] + RNG.normal(size=N)


def dummies(*factors):
    """Of full rank, where rows connect all the levels."""
    each = [pd.get_dummies(labels, dtype=float).to_numpy() for labels in factors]
    return np.column_stack([each[0], *(own[:, 1:] for own in each[1:])])


MODELS = {
    "one factor": ({"absorb": FIRM}, dummies(FIRM)),
    "three factors": ({"absorb": (YEAR, FIRM, PLANT)}, dummies(YEAR, FIRM, PLANT)),
    "an interaction": ({"absorb": ((YEAR, PLANT),)}, dummies(3 * YEAR + PLANT)),
    "controls": ({"controls": C}, np.column_stack([np.ones(N), C])),
    "no constant": ({"controls": C, "intercept": False}, C),
    "repeated controls": ({"controls": C[:, [0, 1, 1, 2]]}, np.column_stack([np.ones(N), C])),
    "both": ({"absorb": FIRM, "controls": C}, np.column_stack([dummies(FIRM), C])),
}
COVARIANCES = {
    "classical": ("classical", {}),
    "HC1": ("HC1", {"cov_type": "HC1"}),
    "HC3": ("HC3", {"cov_type": "HC3"}),
    "HAC": (jaxlsq.HAC(2), {"cov_type": "HAC", "cov_kwds": {"maxlags": 2}}),
    "clusters": (
        jaxlsq.Cluster(np.arange(N) % 9),
        {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(N) % 9}},
    ),
}


@pytest.mark.parametrize("cov", COVARIANCES)
@pytest.mark.parametrize("model", MODELS)
def test_the_statistics_are_those_of_explicit_columns(model, cov):
    (options, columns), (ours, theirs) = MODELS[model], COVARIANCES[cov]
    f = jaxlsq.fit(X, Y, weights=W, cov=ours, **options)
    full = WLS(Y, np.column_stack([X, columns]), W).fit(use_t=True, **theirs)
    within = 1 - full.ssr / WLS(Y, columns, W).fit().ssr
    assert f.status == Status.OK and f.param_names == ("x0", "x1")
    assert_allclose([f.params, f.stderr], [full.params[:2], full.bse[:2]], 1e-9)
    assert_allclose(f.pvalues, full.pvalues[:2], 1e-7)
    found = f.df_resid, f.r2, f.adjusted_r2, f.within_r2, f.aic
    assert_allclose(
        found, [full.df_resid, full.rsquared, full.rsquared_adj, within, full.aic], 1e-9
    )
    assert_allclose(f.fvalue, full.f_test(np.eye(2, len(full.params))).fvalue, 1e-9)
    new = {name: value for name, value in options.items() if name != "intercept"}
    assert_allclose(f.residuals(X, Y, **new), full.resid, atol=1e-10)


@pytest.mark.parametrize("model", ["one factor", "three factors", "controls", "both"])
@pytest.mark.parametrize("clusters", [FIRM // 2, np.arange(N) % 7], ids=["nesting", "crossing"])
def test_the_jackknife_fits_the_absorbed_terms_again(clusters, model):
    options, columns = MODELS[model]
    design = np.sqrt(W)[:, None] * np.column_stack([X, columns, Y])

    def slopes(rows):
        return np.linalg.lstsq(design[rows, :-1], design[rows, -1])[0][:2]

    shifts = np.array([slopes(clusters != g) for g in np.unique(clusters)]) - slopes(slice(None))
    f = jaxlsq.fit(X, Y, weights=W, cov=jaxlsq.Cluster(clusters, jackknife=True), **options)
    assert_allclose(f.covariance, shifts.T @ shifts * (1 - 1 / len(shifts)), 1e-9)


@pytest.mark.parametrize("tile_bytes", [2**22, 100])
@pytest.mark.parametrize("model", ["three factors", "controls", "both"])
def test_each_problem_and_target_keeps_its_own_gaps(model, tile_bytes, monkeypatch):
    monkeypatch.setattr(sizes, "CPU", sizes.CPU._replace(tile_bytes=tile_bytes))
    (options, columns), rng = MODELS[model], np.random.default_rng(1)
    batch, targets = rng.normal(size=(4, N, 2)), np.column_stack([Y, Y**2])[None]
    batch[1, FIRM == 3, 0], batch[2, 7, 1], targets[0, :9, 1] = np.nan, np.nan, np.nan
    batch[3, 20, 0] = np.inf
    f = jaxlsq.fit(batch, targets, **options)
    assert_array_equal(f.status, [[0, 0]] * 3 + [[Status.INVALID_DATA] * 2])
    for i, j in np.ndindex(3, 2):
        rows = np.isfinite(batch[i].sum(-1) + targets[0, :, j])
        design = np.column_stack([batch[i], columns])[rows]
        full = WLS(targets[0, rows, j], design[:, design.any(0)]).fit()
        own = f[i, j]
        assert_allclose([own.params, own.stderr], [full.params[:2], full.bse[:2]], 1e-9)
        assert (own.nobs, own.df_resid) == (full.nobs, full.df_resid)


def test_a_gap_in_a_control_or_a_label_drops_its_row():
    controls, labels = C.copy(), np.array([f"firm {each}" for each in FIRM], object)
    controls[0, 1], labels[1] = np.nan, None
    f = jaxlsq.fit(X, Y, absorb=labels, controls=controls)
    full = WLS(Y[2:], np.column_stack([X, dummies(FIRM), C])[2:]).fit()
    assert_allclose([f.params, f.stderr], [full.params[:2], full.bse[:2]], 1e-9)
    assert jaxlsq.fit(X, Y, controls=controls, missing="flag").status == Status.INVALID_DATA
    with pytest.raises(ValueError, match="missing label"):
        jaxlsq.fit(X, Y, absorb=labels, missing="flag")


@pytest.mark.parametrize(("dtype", "fill"), [("float64", 9.97e36), ("float32", 999999)])
@pytest.mark.parametrize("absorb", [None, FIRM])
def test_a_fill_value_in_a_dropped_row_of_the_controls(absorb, dtype, fill):
    controls, targets = C.copy(), np.column_stack([Y, Y])
    controls[0], targets[0, 0] = fill, np.nan
    others = np.ones(N) if absorb is None else dummies(FIRM)
    full = WLS(Y[1:], np.column_stack([X, others, C])[1:]).fit()
    for y in targets, targets[:, :1]:
        x, y, columns = (a.astype(dtype) for a in (X, y, controls))
        f = jaxlsq.fit(x, y, controls=columns, absorb=absorb)[0]
        assert_allclose(f.params, full.params[:2], 1000 * np.finfo(dtype).eps)
        assert f.df_resid == full.df_resid


@pytest.mark.parametrize("absorb", [None, FIRM])
def test_a_control_far_from_zero_still_explains_its_column(absorb):
    f = jaxlsq.fit(X[:, 0], Y, controls=X[:, 0] + 1.7e9, absorb=absorb)
    assert f.status == Status.RANK_DEFICIENT


@pytest.mark.parametrize("heavy", [1e6, 1e10, 1e14])
def test_very_uneven_weights_are_right_or_flagged(heavy):
    w = np.where(np.arange(N) < 3, heavy, 1)
    f = jaxlsq.fit(X, Y, absorb=(FIRM, YEAR), weights=w)
    full = WLS(Y, np.column_stack([X, dummies(FIRM, YEAR)]), w).fit(method="qr")
    assert (f.status != Status.OK and heavy > 1e6) or np.allclose(f.params, full.params[:2], 1e-8)


def test_effects_alone_are_means():
    f = jaxlsq.ols("y ~ 1 | g", {"y": Y, "g": FIRM})
    assert_allclose(f.effects["g"], np.bincount(FIRM, Y) / np.bincount(FIRM))


def test_new_labels_and_controls_go_by_name():
    controls, labels = pd.DataFrame(C, columns=list("uvw")), {"year": YEAR % 3, "plant": PLANT}
    f = jaxlsq.fit(X, Y, absorb={"cell": labels}, controls=controls)
    full = WLS(Y, np.column_stack([X, dummies(YEAR % 3 * 3 + PLANT), C])).fit()
    new = {"absorb": {"cell": dict(reversed(labels.items()))}, "controls": controls[list("wuv")]}
    assert_allclose(f.predict(X, **new), full.fittedvalues, 1e-9)


def test_a_level_gets_a_column_only_if_it_has_a_row_that_counts():
    frame = pd.DataFrame({"y": Y, "x": X[:, 0], "p": PLANT, "c": 1 * (PLANT > 0)})
    frame["g"], frame["z"] = np.where(PLANT > 0, [FIRM, X[:, 0] + X[:, 1]], np.nan)
    fits = [
        jaxlsq.ols("y ~ C(p)", frame, counts="c"),
        jaxlsq.ols("y ~ C(p) | g", frame),
        jaxlsq.ols("y ~ C(p) + [x ~ z]", frame),
    ]
    assert all(f.status == Status.OK and "C(p)[T.1]" not in f.param_names for f in fits)


def test_a_batch_of_controls_or_labels():
    batch = {"controls": np.stack([C, C**2]), "absorb": np.stack([FIRM, YEAR])}
    f = jaxlsq.fit(X, Y, **batch)
    for own, fitted, controls, labels in zip(
        f, f.predict(X, **batch), *batch.values(), strict=True
    ):
        full = WLS(Y, np.column_stack([X, dummies(labels), controls])).fit()
        assert_allclose(fitted, full.fittedvalues, 1e-9)
        assert_allclose([own.params, own.stderr], [full.params[:2], full.bse[:2]], 1e-9)


def test_effects_are_measured_within_each_connected_set():
    year = YEAR + 4 * (FIRM >= 6)  # The two halves of the firms have no year in common.
    f = jaxlsq.fit(X, Y, absorb={"firm": FIRM + 100, "year": year})
    later = np.eye(8)[year][:, [1, 2, 3, 5, 6, 7]]
    full = WLS(Y, np.column_stack([X, dummies(FIRM), later])).fit()
    assert f.df_resid == full.df_resid == N - 2 - (12 + 8 - 2)
    assert_array_equal(f.levels["firm"], np.arange(100, 112))
    assert_allclose(f.effects["firm"], full.params[2:14], 1e-9)
    assert_allclose(f.effects["year"], np.insert(full.params[14:], [0, 3], 0), 1e-9)
    new = f.predict(np.zeros((3, 2)), absorb={"year": [1, 5, 1], "firm": [100, 100, 7]})
    assert_allclose(new, [full.params[2] + full.params[14], np.nan, np.nan], 1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_what_the_effects_explain_is_collinear(dtype):
    born = RNG.normal(1970, 10, 12)[FIRM]
    cases = [[born], [YEAR + 2000 - born], [X[:, 1], X[:, 1] + 0.1 * born]]
    for columns in cases:
        design = np.column_stack([X[:, 0], *columns]).astype(dtype)
        f = jaxlsq.fit(design, Y.astype(dtype), absorb=(FIRM, YEAR))
        full = WLS(Y, np.column_stack([X[:, : len(columns)], dummies(FIRM, YEAR)])).fit()
        assert (f.status, f.df_resid) == (Status.RANK_DEFICIENT, full.df_resid)
        assert_allclose(
            f.stderr, [full.bse[0], *[np.nan] * len(columns)], np.finfo(dtype).eps ** 0.5
        )
    f = jaxlsq.fit((C @ [1, 2, 3]).astype(dtype), Y.astype(dtype), controls=C)
    assert f.status == Status.RANK_DEFICIENT


@pytest.mark.parametrize("route", ["dense", "iterated", "cut short"])
def test_a_weakly_connected_panel_converges_or_says_so(route, monkeypatch):
    """Each worker links two neighbouring firms, so that the firms form one chain."""
    worker, rng = np.arange(900) // 3, np.random.default_rng(0)
    firm = worker + (np.arange(900) % 3 > 0)
    x, noise = rng.normal(size=(2, 900))
    x, y = x + firm / 10, x + firm + noise
    if route != "dense":
        monkeypatch.setattr(sizes, "SCHUR_LEVELS", 0)
    monkeypatch.setattr(effects, "MAX_STEPS", 10_000 if route == "iterated" else 30)
    f = jaxlsq.fit(x, y, absorb=(worker, firm))
    # Only the two rows that a worker has at one firm are not fitted exactly.
    dx, dy = (a[1::3] - a[2::3] for a in (x, y))
    assert f.status == (Status.NOT_CONVERGED if route == "cut short" else Status.OK)
    assert route == "cut short" or f.coef == pytest.approx(dx @ dy / (dx @ dx), 1e-11)
    assert f.df_resid == 299


def test_the_wage_panel():
    """The figures are those of fixest, which does not count effects that the clusters nest."""
    formula, frame = "lwage ~ expersq + union + married | nr + year", wage_panel.load()
    f = jaxlsq.ols(formula, frame, cov=jaxlsq.Cluster("nr"))
    assert_allclose([f.params[1], f.stderr[1]], [0.0800019, 0.0227431], atol=5e-8)
    assert_allclose(np.square(frame.lwage - f.predict(frame)).sum(), f.rss)
    text = repr(f.summary())
    assert (
        formula in text and "nr (545 levels), year (8 levels)" in text and "uncentred" not in text
    )


def test_side_conditions_and_ridge_leave_the_effects_free():
    f = jaxlsq.fit(X, Y, absorb=FIRM, ridge=30, bounds=(None, [0.5, np.inf]))
    penalty = np.sqrt(30) * np.eye(1, 13)
    design = np.vstack([np.column_stack([X[:, 1], dummies(FIRM)]), penalty])
    slope = np.linalg.lstsq(design, np.append(Y - 0.5 * X[:, 0], 0))[0][0]
    assert_allclose(f.coef, [0.5, slope], 1e-10)


def test_a_stored_fit_keeps_its_effects(tmp_path):
    f = jaxlsq.fit(X, Y, absorb=(FIRM, YEAR), controls=C)
    jaxlsq.save(tmp_path / "fit.npz", f)
    stored, new = jaxlsq.load(tmp_path / "fit.npz"), {"absorb": (FIRM, YEAR), "controls": C}
    assert_array_equal(stored.predict(X, **new), f.predict(X, **new))
    assert repr(stored.summary()) == repr(f.summary())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxlsq.fit(X, Y, absorb="firm"), "Only ols"),
        (lambda: jaxlsq.fit(X, Y, absorb=FIRM[1:]), "a label for each of 120 rows"),
        (lambda: jaxlsq.fit(X, Y, controls=C[1:]), "controls must have shape"),
        (
            lambda: jaxlsq.fit(
                X, Y, absorb=np.arange(N) % 110, cov=jaxlsq.Cluster(YEAR, jackknife=True)
            ),
            "up to 100; got 110",
        ),
        (lambda: jaxlsq.fit(X, Y, absorb=FIRM).predict(X), "new rows' labels"),
        (lambda: jaxlsq.fit(X, Y, controls=C).predict(X), "has 3 controls"),
        (lambda: jaxlsq.fit(X, Y, absorb=FIRM).predict_interval(X), "not kept"),
        (lambda: jaxlsq.diagnose(jaxlsq.fit(X, Y, absorb=FIRM), X, Y), "no fit with effects"),
        (lambda: jaxlsq.ols("y ~ 1 | log(g)", {"y": Y, "g": FIRM}), "names of columns"),
        (lambda: jaxlsq.ols("y ~ 1 | g", {"y": Y, "g": FIRM}, by="g"), "takes no by"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_gradient_under_jit_with_traced_labels(x64):
    def total(X, y, w, firm, year):
        f = jaxlsq.fit(X, y, weights=w, absorb=(firm, year), method="cholesky")
        return (f.coef**2).sum() + f.rss / f.df_resid

    def by_dummies(X, y, w):
        A = jnp.column_stack([X, dummies(FIRM, YEAR)])
        params = jnp.linalg.solve(A.T * w @ A, A.T * w @ y)
        return (params[:2] ** 2).sum() + w @ (y - A @ params) ** 2 / (N - len(params))

    found = jax.jit(jax.grad(total, (0, 1, 2)))(X, Y, W, 7 * FIRM, YEAR)
    for ours, theirs in zip(found, jax.jit(jax.grad(by_dummies, (0, 1, 2)))(X, Y, W), strict=True):
        assert_allclose(ours, theirs, 1e-9, 1e-12)


def test_a_level_that_one_cluster_holds_leaves_the_jackknife_whole():
    year = np.where(np.arange(N) == 0, 9, YEAR)
    f, without = (
        jaxlsq.fit(
            X[rows],
            Y[rows],
            absorb=(FIRM[rows], year[rows]),
            cov=jaxlsq.Cluster(FIRM[rows], jackknife=True),
        )
        for rows in (slice(None), slice(1, None))
    )
    assert_allclose(f.covariance, without.covariance, 1e-9, equal_nan=False)
    assert_allclose(f.fvalue, without.fvalue, 1e-9, equal_nan=False)


def test_a_known_variance_of_y_says_nothing_of_the_first_stage():
    f = jaxlsq.fit_iv(X, Y, 100 * C[:, 0], C[:, 1], cov="known")
    first = WLS(C[:, 0], np.column_stack([np.ones(N), X, C[:, 1]])).fit()
    assert_allclose(f.first_stage.statistic, first.tvalues[-1] ** 2, 1e-9)
    assert "Within" not in str(jaxlsq.table([f]))


@pytest.mark.parametrize("people", [600, 2003])
def test_a_scan_of_null_markers_is_right_with_few_repairs(people):
    rng = np.random.default_rng(0)
    markers, trait = rng.integers(0, 3, (300, people)), rng.normal(size=people)
    controls = rng.normal(size=(people, 10))
    f = jaxlsq.fit(markers[..., None], trait, controls=controls)
    Q = np.linalg.qr(np.column_stack([np.ones(people), controls])).Q
    left, y = markers - markers @ Q @ Q.T, trait - Q @ (Q.T @ trait)
    assert_allclose(f.coef[:, 0], left @ y / np.vecdot(left, left), rtol=0, atol=1e-15)
    assert (f.solved.rung > 1).mean() < 0.1

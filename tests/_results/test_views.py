"""What holds for the properties of every result, whichever arrays it has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlsq

pytestmark = pytest.mark.filterwarnings("error", "ignore::jaxlsq.FitWarning")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 23, 3)), RNG.normal(size=(2, 23, 2))
GROUPS = np.arange(23) % 2
INTEGERS = "status", "rank", "rung", "nobs"
FLOATS = (
    *("coef", "intercept", "params", "cond", "rss", "stderr", "tvalues", "pvalues", "log_pvalues"),
    *("adjusted_pvalues", "covariance", "df_resid", "df_model", "sigma", "r2", "adjusted_r2"),
    *("fvalue", "f_pvalue", "log_likelihood", "aic", "bic"),
)


def statistics(fit, X, y):
    found = jaxlsq.diagnose(fit, X, y)
    return {name: getattr(fit, name) for name in FLOATS} | {
        "conf_int": fit.conf_int(),
        "test": fit.test([0, 1, -1, 0], 0.5).pvalue,
        "predict": fit.predict(X),
        "residuals": fit.residuals(X, y),
        "predict_interval": fit.predict_interval(X, weights=2),
        "studentised": found.studentised,
        "vif": found.vif,
        "curvature": found.curvature.pvalue,
    }


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that JAX lowers."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_small_jax_results_are_read_without_compiling(compilations):
    rows, targets, first_rows = jax.device_put((X, Y, X[0]))
    fit, grouped = jax.device_put((jaxlsq.fit(X, Y), jaxlsq.fit_groups(X[0], Y[0], GROUPS)))
    values = [*statistics(fit, rows, targets).values(), *(getattr(fit, n) for n in INTEGERS)]
    values += [fit[1, 0].params, fit[:, [1]].coef, grouped.predict(first_rows, groups=GROUPS)]
    fit.summary(), fit.to_frame(), repr(fit), len(fit)
    assert all(isinstance(value, jax.Array) for value in values)
    assert not compilations
    jax.jit(lambda fit: fit.params)(fit)
    assert compilations


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_float32_statistics_stay_so(cov):
    rows, targets = np.float32(X), np.float32(Y)
    for name, value in statistics(jaxlsq.fit(rows, targets, cov=cov), rows, targets).items():
        assert value.dtype == np.float32, name


def test_float32_statistics_match_the_compiled_ones():
    rows, targets = np.float32(X), np.float32(Y)
    fit = jaxlsq.fit(rows, targets, cov="HC1")
    compiled = jax.jit(statistics)(fit, rows, targets)
    for name, value in statistics(fit, rows, targets).items():
        assert_allclose(value, compiled[name], 1e-4, 1e-5, err_msg=name)


def test_numpy_results_give_scalars_or_writable_arrays():
    one, batch = jaxlsq.fit(X[0], Y[0, :, 0]), jaxlsq.fit(X[:1], Y)
    for name in (*INTEGERS, *FLOATS):
        assert isinstance(getattr(one, name), np.generic) == (np.ndim(getattr(one, name)) == 0)
        assert getattr(batch, name).flags.writeable, name
    assert {getattr(batch, name).shape for name in (*INTEGERS, "cond", "sigma")} == {(2, 2)}


def test_shapes_alone_have_properties():
    fit = jax.eval_shape(jaxlsq.fit, np.float32(X), np.float32(Y))
    assert [fit.coef.shape, fit.stderr.shape, fit.rank.shape] == [(2, 3, 2), (2, 4, 2), (2, 2)]


@pytest.mark.optimised
def test_undetermined_coefficients_have_no_p_values_under_jit():
    fit = jax.device_put(jaxlsq.fit(X[0][:, [0, 1, 1]], Y[0, :, 0]))
    pvalues, limits = jax.jit(lambda fit: (fit.pvalues, fit.conf_int()))(fit)
    assert_array_equal(jnp.isnan(pvalues), [False, False, True, True])
    assert_array_equal(jnp.isnan(limits).all(-1), [False, False, True, True])


def test_wide_ridge_has_the_statistics_of_its_hat_matrix():
    rng = np.random.default_rng(1)
    rows, y, ridge = rng.normal(size=(9, 70)), rng.normal(size=9), rng.uniform(1, 50, 70)
    design = np.column_stack([np.ones(9), rows])
    solver = np.linalg.solve(design.T @ design + np.diag([0, *ridge]), design.T)
    hat = design @ solver
    variance = np.sum((y - hat @ y) ** 2) / (9 - hat.trace())

    fit = jaxlsq.fit(rows, y, ridge=ridge)
    assert_allclose([fit.df_model, fit.df_resid], [hat.trace() - 1, 9 - hat.trace()], 1e-10)
    assert_allclose(fit.covariance, variance * solver @ solver.T, 0, 1e-10 * variance)
    assert_allclose(fit.stderr, np.sqrt(variance * (solver**2).sum(1)), 1e-10)
    assert_allclose(jaxlsq.diagnose(fit, rows, y).leverage, hat.diagonal(), 1e-10)
    assert np.isnan([fit.test().df_num, fit.test("x0").statistic, *fit.pvalues]).all()
    assert np.isnan(jaxlsq.fit(rows, y, ridge=ridge, cov=None).df_resid)


def test_a_robust_fit_is_not_told_to_change_its_method():
    with pytest.warns(jaxlsq.FitWarning, match="raise max_steps or tol[.]$"):
        fit = jaxlsq.fit_robust(X[0], Y[0, :, 0], max_steps=1)
    assert "max_steps" in str(fit.summary()) and "method" not in str(fit.summary())
    descent = jaxlsq.fit(X[0], Y[0, :, 0], method=jaxlsq.GradientDescent(max_steps=1))
    assert "method='auto'" in str(descent.summary())

"""Diagnostics against statsmodels and their definitions, and what the plots draw."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.stats import diagnostic, outliers_influence, stattools

from jaxlsq import GradientDescent, diagnose, fit, lstsq, ols, plot

N = 30
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3)) @ [[1, 1, 0], [0, 1, 1], [0, 0, 1]] + 2
y = X @ [1, 0, -0.5] + RNG.normal(size=N) * X[:, 0]
W = RNG.uniform(0.5, 2, N)
A = sm.add_constant(X)


@pytest.fixture(autouse=True)
def figures():
    pyplot.switch_backend("Agg")
    yield
    pyplot.close("all")


def assert_influence(found, model, rows=slice(None), rtol=1e-9):
    influence = model.get_influence()
    assert_allclose(found.leverage[rows], influence.hat_matrix_diag, rtol)
    assert_allclose(found.standardised[rows], influence.resid_studentized_internal, rtol)
    assert_allclose(found.studentised[rows], influence.resid_studentized_external, rtol)
    assert_allclose(found.cooks_distance[rows], influence.cooks_distance[0], rtol)


@pytest.mark.parametrize("way", ["numpy", "cov=None", "jit"])
def test_diagnostics_agree_with_statsmodels(way):
    def run(X, y):
        options = {"numpy": {}, "cov=None": {"cov": None}, "jit": {"method": "cholesky"}}[way]
        return diagnose(fit(X, y, **options), X, y, lags=2)

    with jax.enable_x64():
        found = jax.jit(run)(jnp.asarray(X), jnp.asarray(y)) if way == "jit" else run(X, y)
        found, model = jax.tree.map(np.asarray, found), sm.OLS(y, A).fit()
    assert_influence(found, model)
    assert_allclose([found.fitted, found.residuals], [model.fittedvalues, model.resid], 1e-9)
    vif = [outliers_influence.variance_inflation_factor(A, j) for j in (1, 2, 3)]
    assert_allclose(found.vif, vif, 1e-9)
    assert_allclose(found.durbin_watson, stattools.durbin_watson(model.resid), 1e-9)
    assert_allclose(
        found.curvature.pvalue, diagnostic.linear_reset(model, 3, use_f=True).pvalue, 1e-8
    )
    assert_allclose(
        found.heteroscedasticity.pvalue, diagnostic.het_breuschpagan(model.resid, A)[3], 1e-9
    )
    lagged = np.column_stack([A, *(np.pad(model.resid, (j, 0))[:N] for j in (1, 2))])
    assert_allclose(
        found.serial_correlation.pvalue, sm.OLS(y, lagged).fit().compare_f_test(model)[1], 1e-9
    )


def test_weights_and_each_target_s_gaps():
    Y = np.column_stack([y, y[::-1]])
    Y[:4, 1] = np.nan
    w = np.where(np.arange(N) == 9, 0, W)
    f = fit(X, Y, weights=w)
    found = diagnose(f, X, Y, weights=w)
    assert len(found.to_frame()) == 2 * N
    for k in range(2):
        rows = np.isfinite(Y[:, k]) & (w > 0)
        root = np.sqrt(w[rows])
        model = sm.OLS(root * Y[rows, k], root[:, None] * A[rows]).fit()
        one = jax.tree.map(lambda a, k=k: a[..., k], found)
        assert_influence(one, model, rows)
        assert np.isnan(one.studentised[~rows]).all()
        assert_allclose(
            one.heteroscedasticity.pvalue,
            diagnostic.het_breuschpagan(model.resid, A[rows])[3],
            1e-9,
        )
        powers = np.column_stack([A, one.fitted**2, one.fitted**3])[rows]
        larger = sm.OLS(root * Y[rows, k], root[:, None] * powers).fit()
        assert_allclose(one.curvature.pvalue, larger.compare_f_test(model)[1], 1e-8)
    with pytest.raises(ValueError, match="same weights"):
        diagnose(f, X, Y)
    with pytest.raises(ValueError, match="not the rows"):
        diagnose(f, X[::-1], Y, weights=w)


def test_anscombe_s_quartet_is_told_apart(reference):
    frame = pd.read_csv(reference / "real" / "anscombe.csv")
    fits = [ols(f"y{i} ~ x{i}", frame) for i in range(1, 5)]
    found = [diagnose(f, frame) for f in fits]
    assert [d.curvature.pvalue < 0.01 for d in found] == [False, True, False, False]
    assert [np.nanmax(abs(d.studentised)) > 3 for d in found] == [False, False, True, False]
    assert [d.leverage.max() > 0.99 for d in found] == [False, False, False, True]

    trend = plot.residuals(fits[1], frame).lines[-1].get_ydata()
    assert trend[0] < -1 < 0.5 < trend[len(trend) // 2] and trend[-1] < -1
    assert [text.get_text() for text in plot.qq(fits[2], frame).texts] == [str(frame.y3.argmax())]
    legend = plot.leverage(fits[3], frame).get_legend().texts
    assert f"Leverage 1: row {frame.x4.argmax()}" in [text.get_text() for text in legend]


def test_residual_plots_draw_the_diagnostics():
    f, model = fit(X, y), sm.OLS(y, A).fit()
    influence = model.get_influence()
    r = influence.resid_studentized_internal
    expected = [model.resid, r, abs(r) ** 0.5, r]
    figure = plot.diagnostics(f, X, y)
    figure.canvas.draw()
    for ax, values in zip(figure.axes, expected, strict=True):
        (points,) = (line for line in ax.lines if line.get_marker() == "o")
        assert_allclose(points.get_ydata(), values, 1e-9)
    assert_array_equal(plot.residuals(f, X, y, against="x1").lines[1].get_xdata(), X[:, 1])


def test_the_line_follows_every_term_of_its_column():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y})
    f = ols("y ~ a + I(a**2) + b", frame)
    grid, curve = plot.line(f, frame, against="a").lines[1].get_data()
    assert_allclose(curve, np.polyval(f.params[2::-1], grid) + f.params[3] * frame.b.mean())
    with pytest.raises(ValueError, match="a:b"):
        plot.line(ols("y ~ a * b", frame), frame, against="a")


def test_coefficients_of_a_batch():
    f = fit(X, np.random.default_rng(1).normal(size=(N, 20)))
    few = plot.coefficients(f[:2], "x1")
    assert_allclose(few.collections[1].get_segments()[0][:, 0], f.conf_int()[2, 1])
    many = plot.coefficients(f)
    many.figure.canvas.draw()
    assert_allclose(many.lines[1].get_xdata(), np.median(f.coef[0]))
    with pytest.raises(ValueError, match="one fit"):
        plot.qq(f, X, y)


def test_convergence_draws_the_excess_loss():
    solution = lstsq(X, y, method=GradientDescent(history=True))
    excess = plot.convergence(solution).lines[0].get_ydata()
    assert_allclose(excess[0], solution.trace.losses[0] - np.linalg.lstsq(X, y)[1][0])
    with pytest.raises(ValueError, match="history=True"):
        plot.convergence(fit(X, y))

"""The options of the iterative methods, down to the textbook algorithm."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxlsq import ConjugateGradient, FitWarning, GradientDescent, Status, lstsq, plot
from tests.planted import assert_close, planted

X, y, COEF = planted((16, 2))
STEPS = 200
# Plain descent on the RSS converges exactly when the step is under 1/σ₁².
CRITICAL_STEP = 1 / np.linalg.norm(X, 2) ** 2
START = (3.0, -2.0)


def textbook(step):
    options = {"momentum": False, "scale": False, "history": True, "verify": True}
    return GradientDescent(step=step, start=np.array(START), max_steps=STEPS, **options)


@pytest.mark.optimised
def test_the_default_step_converges_wherever_the_top_eigenvector_points():
    """Among so many, some top eigenvectors are nearly orthogonal to any fixed starting vector."""
    designs = np.random.default_rng(0).standard_normal((200_000, 32, 3))
    solution = lstsq(designs, designs @ [1.0, -2.0, 3.0], method="gd")
    assert (solution.status == Status.OK).all()
    np.testing.assert_allclose(solution.coef - [1, -2, 3], 0, atol=1e-7)


def test_the_textbook_version_takes_the_textbook_steps():
    step = 0.5 * CRITICAL_STEP
    solution = lstsq(X, y, method=textbook(step))
    trace = solution.trace
    assert solution.status == Status.OK
    assert 5 < trace.steps < STEPS
    assert not trace.diverged
    assert_close(solution.coef, COEF, "gd")

    path = [np.array(START)]
    for _ in range(trace.steps - 1):
        path.append(path[-1] - step * 2 * X.T @ (X @ path[-1] - y))
    np.testing.assert_allclose(trace.iterates[: len(path)], path, rtol=1e-12)
    np.testing.assert_allclose(
        trace.losses[: len(path)], ((path @ X.T - y) ** 2).sum(1), rtol=1e-12
    )
    assert trace.verified
    assert np.nanmax(trace.gradient_error) < 1e-12


def test_too_large_a_step_is_reported_as_such():
    with pytest.warns(FitWarning, match="step"):
        solution = lstsq(2 * X, y, method=textbook(0.5 * CRITICAL_STEP))
    assert solution.status == Status.NOT_CONVERGED
    assert solution.trace.diverged


def test_too_small_a_step_is_not_mistaken_for_convergence():
    with pytest.warns(FitWarning):
        solution = lstsq(1e-9 * X, y, method=textbook(0.5 * CRITICAL_STEP))
    assert solution.status == Status.NOT_CONVERGED
    assert not solution.trace.diverged


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize(("scale", "label"), [(2, "Diverged"), (1e-2, "Not converged")])
def test_the_plot_of_an_unfinished_run_shows_the_loss_itself(scale, label):
    A, step = scale * X, 0.5 * CRITICAL_STEP
    ax = plot.convergence(lstsq(A, y, method=textbook(step)), ax=Figure().subplots())
    (line,) = ax.lines
    path = [np.array(START)]
    for _ in line.get_ydata()[1:]:
        path.append(path[-1] - step * 2 * A.T @ (A @ path[-1] - y))
    assert len(path) > 3
    np.testing.assert_allclose(line.get_ydata(), ((path @ A.T - y) ** 2).sum(1), rtol=1e-12)
    assert (line.get_label(), ax.get_ylabel()) == (label, "Loss")


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_the_plot_of_a_large_batch_shows_its_one_unfinished_run():
    scales = np.r_[np.ones(300), 2, np.nan]
    solution = lstsq(scales[:, None, None] * X, y, method=textbook(0.5 * CRITICAL_STEP))
    ax = plot.convergence(solution, ax=Figure().subplots())
    assert ax.get_legend_handles_labels()[1] == ["Converged", "Diverged"]
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(((X @ COEF - y) ** 2).sum())


@pytest.mark.parametrize("kind", [GradientDescent, ConjugateGradient])
def test_tol_bounds_the_error_and_saves_steps(kind):
    X, y, coef = planted((8, 16, 6))
    X, coef = X * np.logspace(-6, 6, 6), coef / np.logspace(-6, 6, 6)
    loose, tight = (lstsq(X, y, method=method) for method in (kind(tol=1e-2), kind()))
    lengths = np.linalg.norm(X, axis=1)
    error, size = np.linalg.norm(lengths * [loose.coef - coef, coef], axis=-1)
    assert (loose.status == Status.OK).all()
    assert (error <= 1e-2 * size).all()
    assert loose.trace.steps.sum() < tight.trace.steps.sum()


def test_conjugate_gradients_stop_at_max_steps():
    with pytest.warns(FitWarning):
        solution = lstsq(X, y, method=ConjugateGradient(max_steps=1))
    assert (solution.status, solution.trace.steps) == (Status.NOT_CONVERGED, 1)


@pytest.mark.parametrize("options", [{"tol": -1.0}, {"max_steps": -1}, {"step": 0.0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        lstsq(X, y, method=GradientDescent(**options))

"""A slice of the sweep in `benchmarks.accuracy`: right or flagged, and never flagged needlessly."""

import dataclasses
import functools

import numpy as np
import pytest

from benchmarks.accuracy import exact, problems, promise
from benchmarks.accuracy.routes import ROUTES
from jaxlsq import Status
from tests.placement import compile_tiles, on_several_devices
from tests.planted import BATCH, METHODS, N, P, lapack, planted

batch = functools.cache(problems.batch)
# Half of each batch is mild, so that the fast kernels answer some and do not only pass them on.
mixed = functools.partial(batch, mild=BATCH // 2)
BY_QR = ("auto", "precise", "qr", "pinv")
# The other methods may give up, but not on columns as well conditioned as this.
EASY_COND = 5


def is_owed(answer, method, dtype):
    """Whether the method has no excuse for leaving this problem unanswered."""
    info = np.finfo(dtype)
    clear = promise.is_clear(answer, info.eps)
    if method in BY_QR:
        return clear
    full, lengths = answer.rank == len(answer.coef), answer.lengths
    squares_fit = np.sqrt(info.tiny) < lengths.min() <= lengths.max() < np.sqrt(info.max)
    centring_is_mild = answer.uncentred_floor > np.sqrt(info.eps)
    return clear and full and answer.cond < EASY_COND and squares_fit and centring_is_mild


def assert_promise_kept(posed, verdicts, method):
    """No answer is wrong, and every problem that the method owes an answer has one."""
    assert not {i: verdict for i, verdict in enumerate(verdicts) if verdict.fault}
    owed = {
        i: verdict
        for i, (answer, verdict) in enumerate(zip(posed.answers, verdicts, strict=True))
        if is_owed(answer, method, posed.X.dtype)
    }
    assert not {i: verdict for i, verdict in owed.items() if not verdict.scored}
    return len(owed)


# The method that relies on error-free arithmetic must survive fused multiply-adds.
@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=pytest.mark.optimised if m == "auto" else ()) for m in METHODS]
)
@pytest.mark.parametrize(
    ("driver", "dtype"),
    [("lstsq", "float32"), ("weighted", "float64")],
)
def test_right_or_flagged(driver, dtype, method):
    batches = [batch(driver, BATCH, n, P, dtype) for n in (N, P, P - 2)]
    batches.append(batch(driver, BATCH, N, P, dtype, mild=BATCH))
    answered = sum(assert_promise_kept(b, promise.judge(b, method), method) for b in batches)
    assert answered >= (2 * BATCH if method in BY_QR else 4), "too few problems test this method"


def assert_route_keeps_promise(route, drawn, judge=promise.judge):
    posed = route.pose(drawn)
    answered = assert_promise_kept(posed, judge(drawn, "auto", route), "auto")
    assert answered >= len(posed.X) / 2, "too few problems test this route"


@pytest.mark.optimised
@pytest.mark.parametrize(("driver", "dtype"), [("lstsq", "float32"), ("weighted", "float64")])
@pytest.mark.parametrize("route", ["stretches", "groups", "windows", "stream"])
def test_sources_on_numpy(route, driver, dtype):
    assert_route_keeps_promise(ROUTES[route], mixed(driver, BATCH, N, P, dtype))


# These solve each problem many times over, or at great length, so they take fewer.
FEW = 12


# Each case under jit is a whole compilation, so the cases share the drivers and dtypes out.
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("route", "driver", "dtype", "shape"),
    [
        ("jit", "weighted", "float64", (BATCH, N, P)),
        pytest.param("batch-jit", "lstsq", "float64", (BATCH, N, P), id="unrolled"),
        pytest.param("batch-jit", "fit", "float32", (BATCH, 32, 12), id="across the batch"),
        ("weightings", "weighted", "float64", (FEW, N, P)),
        ("weightings-jit", "weighted", "float32", (FEW, N, P)),
        ("tall", "weighted", "float64", (FEW, N, P)),
        ("tall-jit", "lstsq", "float32", (FEW, N, P)),
        ("groups-jit", "weighted", "float64", (BATCH, N, P)),
        ("windows-jit", "fit", "float64", (BATCH, N, P)),
    ],
)
def test_kernels_and_sources(route, driver, dtype, shape):
    assert_route_keeps_promise(ROUTES[route], batch(driver, *shape, dtype, mild=shape[0] // 2))


@pytest.mark.optimised
def test_compiled_tiles(monkeypatch):
    compile_tiles(monkeypatch)
    route = ROUTES["tiles"].given(repeats=64)
    assert_route_keeps_promise(route, mixed("lstsq", BATCH, N, P, "float32"))


@pytest.mark.optimised
def test_sharded_rows():
    judge = functools.partial(on_several_devices, promise.judge)
    drawn = mixed("weighted", BATCH, N, P, "float64")
    assert_route_keeps_promise(ROUTES["shards-jit"], drawn, judge)


def test_giving_up_is_noticed():
    drawn = mixed("lstsq", BATCH, N, P, "float32")
    with pytest.raises(AssertionError):
        assert_promise_kept(drawn, [promise.Verdict(Status.ILL_CONDITIONED)] * BATCH, "cholesky")


def test_one_wrong_copy_among_many_is_noticed():
    X, y, _ = planted()
    right = ROUTES["tiles"].given(repeats=3)

    def spoil(*arguments):
        outcome = right.solve(*arguments).map(np.array)
        outcome.coef[1, 5] *= 1 + 1e-11
        return outcome

    spoilt = dataclasses.replace(right, solve=spoil)
    verdicts = promise.judge(problems.Batch.of(X, y, None), "auto", spoilt)
    assert [i for i, verdict in enumerate(verdicts) if verdict.fault] == [5]


def test_repeated_rows_have_the_scaled_answer():
    X, y, _ = planted((N, P))
    ridge = np.arange(P) / 2
    scaled = exact.solve(X, y, intercept=True, ridge=ridge).repeated(3)
    found = exact.solve(np.tile(X, (3, 1)), np.tile(y, 3), intercept=True, ridge=3 * ridge)
    for field in ("coef", "intercept", "lengths", "means", "weight", "cond", "residual"):
        np.testing.assert_allclose(getattr(scaled, field), getattr(found, field), rtol=1e-13)


def test_the_judge_notices_a_wrong_answer():
    X, y, _ = planted()
    right = problems.Batch(X, y, None, list(map(exact.solve, X, y, strict=True)))
    assert not any(verdict.fault for verdict in promise.judge(right, "auto"))
    wrong = dataclasses.replace(right, y=y * (1 + 1e-11))
    assert all(verdict.fault for verdict in promise.judge(wrong, "auto"))


def test_the_exact_solver_agrees_with_lapack():
    X, y, _ = planted((N, P))
    weights, ridge = np.arange(N) / 3, np.arange(P) / 2
    answer = exact.solve(X, y, intercept=True, weights=weights, ridge=ridge)
    np.testing.assert_allclose([answer.intercept, *answer.coef], lapack(X, y, weights, ridge))
    X[:, 0] = 4 * X[:, 1]
    answer = exact.solve(X, y)
    assert answer.rank == P - 1
    np.testing.assert_allclose(answer.coef, np.linalg.lstsq(X, y)[0])

"""A slice of the sweep in `benchmarks.accuracy`: right or flagged, and never flagged needlessly."""

import dataclasses
import functools

import numpy as np
import pytest

from benchmarks.accuracy import exact, problems, promise
from tests.planted import BATCH, METHODS, N, P, lapack, planted

batch = functools.cache(problems.batch)


# The method that relies on error-free arithmetic must survive fused multiply-adds.
@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=pytest.mark.optimised if m == "auto" else ()) for m in METHODS]
)
@pytest.mark.parametrize(
    ("driver", "dtype"),
    [("lstsq", "float32"), pytest.param("weighted", "float64", marks=pytest.mark.slow)],
)
def test_right_or_flagged(driver, dtype, method):
    verdicts = {
        (n, i): verdict
        for n in (N, P, P - 2)
        for i, verdict in enumerate(promise.judge(batch(driver, BATCH, n, P, dtype), method))
    }
    assert not {key: verdict for key, verdict in verdicts.items() if verdict.fault}
    assert any(verdict.error for verdict in verdicts.values()), "every problem was flagged"


def test_the_judge_notices_a_wrong_answer():
    X, y, _ = planted()
    right = problems.Batch(X, y, None, list(map(exact.solve, X, y)))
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

"""Identities that every least-squares fit obeys, on problems that Hypothesis draws."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxlsq import Status, fit, lstsq

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning"),
]

P = 2
# Small integers make ties, zero columns and exact dependences common, and survive shifts exactly.
entries = st.integers(-9, 9).map(float)


@st.composite
def problems(draw, full_rank=True):
    n = draw(st.integers(P + 1 if full_rank else 1, 8))
    X = draw(arrays(float, (n, P), elements=entries, fill=st.nothing() if full_rank else None))
    assume(not full_rank or np.linalg.matrix_rank(X - X[0]) == P)
    return X, draw(arrays(float, n, elements=entries, fill=st.nothing()))


def vectors(elements):
    return arrays(float, P, elements=elements, fill=st.nothing())


def fitted(X, y):
    f = fit(X, y)
    assert f.status == Status.OK
    return f.predict(X)


def assert_same(actual, expected, atol=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


@given(problems(full_rank=False))
def test_the_residual_is_orthogonal_and_the_norm_least(problem):
    X, y = problem
    solution = lstsq(X, y)
    assert_same(X.T @ (y - X @ solution.coef), 0)
    assert_same(solution.coef, np.linalg.pinv(X, rtol=1e-10) @ y)
    assert solution.rank == np.linalg.matrix_rank(X)


@given(problems(full_rank=False))
def test_the_intercept_stays_outside_the_least_norm(problem):
    X, y = problem
    f, centred = fit(X, y), len(X) * X - X.sum(0)
    assert_same(f.residuals(X, y).sum(), 0)
    assert_same(f.coef, len(X) * np.linalg.pinv(centred, rtol=1e-10) @ (y - y.mean()))
    assert f.rank == 1 + np.linalg.matrix_rank(centred)


@given(problems(), vectors(st.floats(-250, 250)))
def test_rescaling_columns_leaves_the_fit(problem, exponents):
    X, y = problem
    assert_same(fitted(X * 10**exponents, y), fitted(X, y))


@given(problems(), vectors(st.integers(-(10**12), 10**12)))
def test_shifting_columns_leaves_the_slopes(problem, shift):
    X, y = problem
    assert_same(fit(X + shift, y).coef, fit(X, y).coef)


@given(problems(), st.randoms())
def test_permuting_rows_and_columns_leaves_the_fit(problem, random):
    X, y = problem
    order = random.sample(range(len(y)), len(y))
    assert_same(fitted(X[order, ::-1], y[order]), fitted(X, y)[order])


@given(problems())
def test_repeating_every_row_leaves_the_fit(problem):
    X, y = problem
    assert_same(fitted(np.tile(X, (2, 1)), np.tile(y, 2))[: len(y)], fitted(X, y))


@given(problems(full_rank=False), st.data())
def test_integer_weights_give_the_coefficients_of_repeated_rows(problem, data):
    X, y = problem
    counts = data.draw(arrays(int, len(y), elements=st.integers(0, 2)).filter(np.any))
    repeated = fit(X.repeat(counts, 0), y.repeat(counts))
    assert_same(fit(X, y, weights=counts).params, repeated.params)

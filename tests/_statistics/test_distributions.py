"""Tail areas and quantiles against mpmath and SciPy."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

from jaxlsq import adjust_pvalues
from jaxlsq._statistics.distributions import log_f_tail, log_t_tail, t_quantile

DF = np.array([1, 2, 3, 7.5, 30, 120, 1e4, 2e6])[:, None]
T = np.array([1e-8, 0.3, 1, 1.2, 2, 2.6, 2.7, 4, 6, 12, 37])


def exact_log_tail(t, df):
    with mpmath.workdps(40):
        t, df = mpmath.mpf(t), mpmath.mpf(df)
        return float(
            mpmath.log(mpmath.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True))
        )


@pytest.mark.parametrize(("xp", "dtype"), [(np, "float64"), (np, "float32"), (jnp, "float32")])
def test_t_tails_have_a_small_relative_error(xp, dtype):
    t = np.broadcast_to(T, (len(DF), len(T))).astype(dtype)
    found = log_t_tail(xp.asarray(-t), xp.asarray(DF, dtype))
    assert found.dtype == dtype
    tolerance = {"float64": 1e-12, "float32": 1e-5}[dtype]
    expected = np.vectorize(exact_log_tail)(t.astype(float), DF)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_logarithms_go_on_where_p_underflows():
    t, df = np.array([60, 1e3, 1e10, 1e100]), np.array([1e4, 500, 100, 10])
    expected = np.vectorize(exact_log_tail)(t, df)
    assert not np.exp(expected).any()
    np.testing.assert_allclose(log_t_tail(t, df), expected, rtol=1e-13)


def test_float32_with_two_million_degrees_of_freedom():
    p = jnp.exp(log_t_tail(jnp.float32(2), jnp.float32(2e6)))
    np.testing.assert_allclose(p, 2 * stats.t.sf(2, 2e6), rtol=1e-5)


@pytest.mark.parametrize("numerator", [2, 3, 6, 50, 1000])
def test_f_tails(numerator):
    df = DF[:-1]
    f = stats.f.isf([0.999, 0.9, 0.6, 0.5, 0.4, 0.2, 0.05, 1e-3, 1e-9], numerator, df)
    found = log_f_tail(f, numerator, df, most=numerator)
    np.testing.assert_allclose(np.exp(found), stats.f.sf(f, numerator, df), rtol=1e-11)


def test_the_ends_of_the_range():
    t = np.array([0, np.inf, np.nan, 1, 1, 2])
    df = np.array([5, 5, 5, 0, np.nan, np.inf])
    expected = [1, 0, np.nan, np.nan, np.nan, 2 * stats.norm.sf(2)]
    np.testing.assert_allclose(np.exp(log_t_tail(t, df)), expected, rtol=1e-12)


@pytest.mark.parametrize("level", [0.01, 0.5, 0.95, 1 - 1e-9])
def test_quantiles(level):
    np.testing.assert_allclose(t_quantile(DF, level=level), stats.t.isf((1 - level) / 2, DF), 1e-12)


def test_the_slope_of_a_tail_is_the_density():
    t = np.float32([0.1, 1, 3, 8])
    slope = jax.grad(lambda t: jnp.exp(log_t_tail(t, jnp.float32(9))).sum())(jnp.asarray(t))
    np.testing.assert_allclose(slope, -2 * stats.t.pdf(t, 9), rtol=1e-4)


@pytest.mark.parametrize("xp", [np, jnp])
def test_false_discovery_adjustment_skips_nan(xp):
    p = np.random.default_rng(0).random((40, 3), np.float32) ** 4
    p[::7, 1], p[5], p[:, 2] = np.nan, p[6], np.nan
    found = np.asarray(adjust_pvalues(xp.asarray(p), axis=0))
    np.testing.assert_array_equal(np.isnan(found), np.isnan(p))
    for column, adjusted in zip(p.T[:2], found.T, strict=False):
        tested = ~np.isnan(column)
        expected = stats.false_discovery_control(column[tested])
        np.testing.assert_allclose(adjusted[tested], expected, rtol=1e-6)


def test_only_probabilities_are_adjusted():
    with pytest.raises(ValueError, match="between 0 and 1"):
        adjust_pvalues([0.5, -3.2])

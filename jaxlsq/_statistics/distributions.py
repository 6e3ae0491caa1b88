"""Tail areas of the t, F and χ² distributions, and the false-discovery adjustment.

Areas are found as logarithms, with a small relative error however far out they lie and however many
degrees of freedom there are. JAX's `betainc` has neither property, and NumPy has none.
"""

import math

import numpy as np

from .._kernels.arrays import Array, namespace, only
from .._kernels.loops import fold
from .._runners.compiling import portable
from .undefined import not_negative

# By the bytes of the dtype: how far past the mean the upper tail is still found as one minus the
# lower, which trades digits for speed, and the depth at which the fraction for t has converged.
SWITCH_OFFSET = {8: 3.0, 4: 1.0}
DEPTH = {8: 24, 4: 12}
# This many times above or below that switch, a third of the depth is enough.
REMOTE = 5
# Stirling's series for log Γ, which is exact to rounding from STIRLING_FROM up.
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
STIRLING_FROM = 10
# Newton's method for a quantile has converged by then, for any level and degrees of freedom.
QUANTILE_STEPS = 6


@portable
def log_f_tail(f: Array, numerator: Array | int, denominator: Array, *, most: int) -> Array:
    """log P(F > f). The `numerator` is at most `most`; the `denominator` may be infinite."""
    defined = not_negative(f) & (numerator > 0) & (denominator > 0)
    a, b = _half(denominator, f), _half(numerator, f)
    inside = defined & (f > 0) & (f < np.inf)
    log_tail = _log_beta_tail(only(inside, f, 1) * (b / a), a, b, most)
    return only(defined, only(f != 0, only(f != np.inf, log_tail, -np.inf), 0))


@portable
def log_t_tail(t: Array, df: Array) -> Array:
    """log P(|T| > |t|)."""
    t = only(t == t, t)  # This keeps NaN out of the gradient.
    return log_f_tail(t * t, 1, df, most=1)


@portable
def probability(log_p: Array) -> Array:
    return namespace(log_p).exp(only(log_p <= 0, log_p))


@portable
def t_quantile(df: Array, *, level: float) -> Array:
    """The t with P(|T| < t) = `level`."""
    xp, a = namespace(df), _half(df, df)
    goal, log_scale = math.log1p(-level), _log_reciprocal_beta(a, _half(1, df))

    # log(−log tail) is almost linear in log z, for z = t²/df.
    def newton(z: Array, _: Array) -> Array:
        log_tail = _log_beta_tail(z, a, _half(1, df), 1)
        slope = xp.exp(_log_kernel(z, a, 0.5) + log_scale - log_tail) / -log_tail
        return z * xp.exp(xp.log(goal / log_tail) / slope)

    # The tail is under (1 + z)^−a, so this starts from above.
    z = fold(newton, xp.expm1(-goal / a), xp.arange(QUANTILE_STEPS))
    return only(df > 0, xp.sqrt(2 * a * z))


def _half(df: Array | int, like: Array) -> Array:
    """Half of `df`, made safe. Beyond the cap, the distribution is its limit to rounding."""
    xp = namespace(like)
    df = xp.asarray(df, like.dtype)
    if xp is np and df.size and (df == df.flat[0]).all():  # The work on `df` is then done once.
        df = df.flat[0]
    return xp.minimum(only(df > 0, df, 1), 1024 / np.finfo(like.dtype).eps) / 2


def _log_beta_tail(z: Array, a: Array, b: Array, most: int) -> Array:
    """log Iₓ(a, b) for x = 1 / (1 + z). Working from z keeps the digits of both x and 1 − x."""
    xp, size = namespace(z), z.dtype.itemsize
    extra = 4 * math.ceil(math.sqrt(most) - 1)
    deep, shallow = DEPTH[size] + extra, DEPTH[size] // 3 + extra
    switch = (b + SWITCH_OFFSET[size]) / (a + SWITCH_OFFSET[size])
    far, shared = z > switch, (a, b, _log_reciprocal_beta(a, b))
    if xp is not np:
        near = _by_lower_tail(xp.where(far, switch, z), *shared, depth=deep)
        return xp.where(far, _by_upper_tail(xp.where(far, z, switch), *shared, depth=deep), near)

    # NumPy can give each value only the work that it needs.
    high, low = z > REMOTE * switch, z < switch / REMOTE
    result = np.empty(z.shape, z.dtype)
    for side, tail, depth in (
        (high, _by_upper_tail, shallow),
        (far & ~high, _by_upper_tail, deep),
        (~far & ~low, _by_lower_tail, deep),
        (low, _by_lower_tail, shallow),
    ):
        if (at := np.flatnonzero(side)).size:
            parts = (np.broadcast_to(v, z.shape).ravel()[at] if v.ndim else v for v in (z, *shared))
            result.ravel()[at] = tail(*parts, depth=depth)
    return result


def _by_upper_tail(z: Array, a: Array, b: Array, log_scale: Array, *, depth: int) -> Array:
    rest = namespace(z).log(a * _fraction(z, a, b, depth))
    return _log_kernel(z, a, b - 1) + log_scale - rest


def _by_lower_tail(z: Array, a: Array, b: Array, log_scale: Array, *, depth: int) -> Array:
    xp = namespace(z)
    leading = xp.exp(_log_kernel(z, a - 1, b) + log_scale)
    return xp.log1p(leading / (-b * _fraction(1 / z, b, a, depth)))


def _fraction(z: Array, a: Array, b: Array, depth: int) -> Array:
    """`1 / ₂F₁(1 − b, 1; a + 1; −1/z)`, by Gauss's continued fraction from its far end."""

    def step(rest: Array, m: Array) -> Array:
        middle = a + (2 * m + 1)
        rest = z + (a + b + m) / middle * ((m + 1) / (middle + 1)) / rest
        return 1 + (a + m) / (a + 2 * m) * ((m + 1 - b) / middle) / rest

    xp = namespace(z)
    return fold(step, xp.ones_like(z), xp.arange(depth - 1, -1, -1, dtype=z.dtype))


def _log_kernel(z: Array, a: Array, b: Array | float) -> Array:
    """log xᵃ(1 − x)ᵇ."""
    xp = namespace(z)
    return -a * xp.log1p(z) - b * xp.log1p(1 / z)


def _log_reciprocal_beta(a: Array, b: Array) -> Array:
    """−log B(a, b), without the cancellation among three large log Γ."""
    xp = namespace(a)
    leading = (
        a * xp.log1p(b / a) + b * xp.log1p(a / b) + xp.log(a / (a + b) * b / (2 * math.pi)) / 2
    )
    return leading + _stirling_error(a + b) - _stirling_error(a) - _stirling_error(b)


def _stirling_error(a: Array) -> Array:
    """log Γ(a) − (a − ½) log a + a − ½ log 2π."""
    xp = namespace(a)
    small = a < STIRLING_FROM
    steps = only(small, a, 1)[..., None] + xp.arange(STIRLING_FROM, dtype=a.dtype)[(None,) * a.ndim]
    climbed = ((steps + 0.5) * xp.log1p(1 / steps) - 1).sum(-1)
    a = xp.where(small, a + STIRLING_FROM, a)
    series = xp.polyval(xp.asarray(STIRLING[::-1], a.dtype), 1 / (a * a)) / a
    return series + only(small, climbed, 0)


@portable
def benjamini_hochberg(p: Array, *, axes: tuple[int, ...]) -> Array:
    """Adjusted p-values, for families of tests that lie along `axes`. NaN is no test."""
    p = p * 1.0
    xp, last = namespace(p), tuple(range(-len(axes), 0))
    moved = xp.moveaxis(p, axes, last)
    size = math.prod(p.shape[axis] for axis in axes)
    flat = moved.reshape(*moved.shape[: p.ndim - len(axes)], size)
    tested = flat == flat
    order = xp.argsort(only(tested, flat, np.inf), -1)
    ranks = xp.arange(1, size + 1, dtype=p.dtype)[(None,) * (flat.ndim - 1)]
    count = tested.sum(-1, keepdims=True).astype(p.dtype)
    bounds = only(ranks <= count, xp.take_along_axis(flat, order, -1) * (count / ranks), 1)
    least = xp.minimum.accumulate(bounds[..., ::-1], -1)[..., ::-1]
    adjusted = only(tested, xp.take_along_axis(least, xp.argsort(order, -1), -1))
    return xp.moveaxis(adjusted.reshape(moved.shape), last, axes)

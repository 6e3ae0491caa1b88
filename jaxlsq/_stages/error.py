"""How wrong the normal equations may be, and so which rung each problem needs next.

Scale the columns, as they were summed, to unit length. Write G for their centred Gram matrix, z for
their coefficients and r for the residual. Rounding in the sums and in Cholesky amounts to solving

    (G + E) ẑ = Xᵀy + e,    with |Eᵢⱼ| ≤ γ·eps and |eᵢ| ≤ γ·eps·‖y‖.

Rounding need not average out: adding one term again and again makes the same error at each step,
and dummies, designed experiments and constant stretches do just that. L such steps err by up to
L/8 eps. So γ = 1 + L/8, where L is the most rows that any sum adds one after another.

Then ẑ − z = G⁻¹(e − E z), and each entry of e − E z is up to γ·eps·m, for the magnitude
m = ‖z‖ + ‖y‖. Errors depend on the low bits of the terms, so those of many entries vary in size and
sign. But those of two collinear columns may all conspire, which adds about half of λ, or the
largest variance inflation factor v. That gives

    (1)  ‖ẑ − z‖   ≲ γ·eps·m·(λ + v − 1 + √p/4)
    (2)  |ẑⱼ − zⱼ| ≈ eps·m·‖row j of G⁻¹‖   ≤ eps·m·√(λ·G⁻¹ⱼⱼ)
    (3)  the error in rss = yᵀy − zᵀXᵀy     ≲ γ·eps·m²
    (4)  the relative error of a standard error ≲ γ·eps·λ

Here λ, the inflation, bounds the largest eigenvalue of G⁻¹. For unit columns Σ(μ + 1/μ − 2) over
the eigenvalues of G is trace(G⁻¹) − p, and no term is negative, so λ + 1/λ − 2 may be set to that.
With an intercept, the sums are taken about a shift that lengthens a column's square by up to ℓ.
Centring them adds two more errors, so in the units of centred columns (1) grows by √(3ℓ − 2).

The promise allows eps·((1000 + 10κ)‖z‖ + 10κ²‖r‖), and κ² is at least v. (1) is held to that,
and (3) and (4) to half the digits. (2) is a usual error, and no bound. Divided by |zⱼ|, it is
eps·m·√λ over the signal |zⱼ|/√G⁻¹ⱼⱼ, which is the least change in y that would erase zⱼ. That is
held to a few digits.

A Newton step with the same factor multiplies the error by up to γ·eps·λ. To what is left of (1) it
adds its own rounding: eps·m in the residuals, and a few eps·‖r‖ in each entry of their gradient,
whose sums are kept short since G⁻¹ magnifies that. In the units of a signal, the two come to

    (5)  eps·(m + √λ·‖r‖).
"""

import enum
import math
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, namespace
from .._kernels.products import dot
from .solved import Solved
from .spec import Keep, Spec

# The promise's factors on ‖z‖ and on κ²‖r‖.
PROMISE, RESIDUAL_PROMISE = 1000, 10
# A running sum of equal terms errs by up to one eps for each so many of them.
TERMS_PER_EPS = 8
# The usual error of an entry of the scaled Gram matrix, in eps.
GRAM_ERROR = 4
# The relative error of each coefficient, and of rss, that the first rung may leave, in eps.
FIRST_RUNG_ERROR = 2**13
# The same for the rss of one short problem, on any rung, since repairs cost it little.
SHORT_RSS_ERROR = 64
# The relative error that the second rung may leave, as its failure costs far more: nine digits, or
# three in float32.
SECOND_RUNG_ERROR = {8: 2.0**-31, 4: 2.0**-10}
# Beyond this inflation the first rung is refined even where a large residual excuses its error.
MAX_INFLATION = 128
# The second rung inherits the shift, so that may not have lengthened anything by more than this.
MAX_SHIFT_LOSS = 64
# Rounding errors are taken to average out only over more rows than this.
AVERAGED_ROWS = 32


class Goal(enum.Enum):
    """How good an answer from the normal equations has to be."""

    PROMISE = enum.auto()  # as good as that of QR
    FITTED = enum.auto()  # that good in its fitted values, with no care for a small coefficient
    HALF_DIGITS = enum.auto()  # within √eps, with no refinement
    DESCENT = enum.auto()  # good enough for one step of an iteration, which mends the rest


class Need:
    """What an answer still lacks, as the entries of an array."""

    NOTHING = np.int8(0)
    RSS = np.int8(1)  # only the digits of rss that came from a subtraction
    STEP = np.int8(2)
    QR = np.int8(3)


class Summing(NamedTuple):
    """How a source comes by its moments, as far as that bears on the judgement."""

    serial: int  # L, the most rows that a sum adds one after another
    rereads: bool = False  # whether there is a second rung; otherwise any repair is a QR
    is_short: bool = False  # whether a second pass costs less than the call does


class Bounds(NamedTuple):
    """The terms of the estimate, `[..., k]`, or `[..., 1]` for those of the design alone."""

    inflation: Array  # at least λ for the columns as they were summed; infinite if it is unknown
    gain: Array  # (1) over γ·eps·m
    peak_vif: Array  # κ² is at least this
    shift_loss: Array | None  # the largest ratio of a column's summed square to its centred one
    magnitude: Array  # m; NaN if y is out of range
    scaled_coef: Array  # ‖z‖, for the centred columns at unit length
    least_signal: Array  # the least |zⱼ|/√G⁻¹ⱼⱼ
    intercept_spread: Array | None  # how far the intercept moves for a unit change in y
    intercept_terms: Array | None  # the size of the terms whose difference is the intercept
    total: Array  # the length of y, centred if there is an intercept
    gram: Array | None = None  # [..., p, p]: G itself, for a second rung that may change the face


def in_range(squares: Array, largest: Array | None = None) -> Array:
    """Whether sums of squares are clear of overflow, and of the digits lost near underflow."""
    info = np.finfo(squares.dtype)
    largest = squares if largest is None else largest
    return (squares > info.tiny / info.eps**2) & (largest < info.max * info.eps**2)


def sum_error(terms: Array | int) -> Array | float:
    """γ, for sums of so many terms."""
    return 1 + terms / TERMS_PER_EPS


def largest_inverse_eigenvalue(trace: Array, p: int) -> Array:
    """λ, from the trace of the inverse of a Gram matrix of p unit columns."""
    xp = namespace(trace)
    excess = xp.maximum(trace - p, 0)
    return 1 + (excess + xp.sqrt(excess) * xp.sqrt(excess + 4)) / 2


def has_half_digits(inflation: Array, gamma: Array | float = GRAM_ERROR) -> Array:
    """Whether the factor has, by (4). Then one Newton step gives about all of them."""
    return inflation * gamma <= 1 / math.sqrt(np.finfo(inflation.dtype).eps)


def allowance(share: float, scaled_coef: Array, kappa_squared: Array, residual: Array) -> Array:
    """The error in z that is allowed, in eps, with `share` in place of the promise's 1000."""
    return share * scaled_coef + RESIDUAL_PROMISE * kappa_squared * residual


def judge(solved: Solved, bounds: Bounds, spec: Spec, goal: Goal, summing: Summing) -> Array:
    """`[..., k]`: the `Need` of each answer of the first rung."""
    xp, residual = namespace(solved.coef), solved.residual
    usable = has_half_digits(bounds.inflation) & xp.isfinite(bounds.magnitude)
    if goal is Goal.DESCENT:
        return _need(usable, usable, None)

    gamma = _gamma(solved, summing)
    if spec.keep is Keep.COVARIANCE:  # No later step mends the factor itself.
        usable = usable & has_half_digits(bounds.inflation, gamma)
    error, terms = gamma * bounds.gain * bounds.magnitude, (bounds.scaled_coef, bounds.peak_vif)
    if goal is Goal.HALF_DIGITS:
        done = usable = usable & (error <= allowance(spec.eps**-0.5, *terms, residual))
    elif goal is Goal.FITTED:
        done = error <= PROMISE * bounds.total
    else:
        done = (error <= allowance(PROMISE, *terms, residual)) & (bounds.inflation <= MAX_INFLATION)
        # Digits of a coefficient far below its standard error are not worth a second pass.
        # Dividing by a root would keep XLA from vectorising the whole judgement.
        scatter = residual * xp.sqrt(1 / solved.factor.nobs.astype(residual.dtype))
        if not summing.rereads:  # Nor are those that `judge_step` would let pass worth a QR.
            scatter = scatter * (_second_rung_error(residual) / FIRST_RUNG_ERROR)
        noise = xp.sqrt(bounds.inflation) * bounds.magnitude
        done = done & (noise <= FIRST_RUNG_ERROR * xp.maximum(bounds.least_signal, scatter))
        if spec.intercept:
            signal, extra = _intercept_signal(solved, bounds)
            done = done & (noise + extra <= FIRST_RUNG_ERROR * xp.maximum(signal, scatter))
    if spec.keep is Keep.COEF:
        return _need(usable, done, None)
    cancellation = xp.minimum(FIRST_RUNG_ERROR, 2 * spec.eps**-0.5 / gamma)
    has_rss = bounds.magnitude <= xp.sqrt(cancellation) * residual
    if goal is Goal.PROMISE:
        done = done & has_rss
    if summing.is_short:
        has_rss = has_rss & (bounds.magnitude <= math.sqrt(SHORT_RSS_ERROR) * residual)
    return _need(usable, done, has_rss)


def _gamma(solved: Solved, summing: Summing) -> Array | float:
    """Rows that do not count add zeros, which round nothing."""
    terms = namespace(solved.coef).minimum(solved.factor.nobs, summing.serial)
    return sum_error(terms.astype(solved.residual.dtype))


def _second_rung_error(like: Array) -> float:
    return SECOND_RUNG_ERROR[like.dtype.itemsize] / float(np.finfo(like.dtype).eps)


def _need(usable: Array, done: Array, has_rss: Array | None) -> Array:
    xp = namespace(usable)
    settled = Need.NOTHING if has_rss is None else xp.where(has_rss, Need.NOTHING, Need.RSS)
    return xp.where(usable, xp.where(done, settled, Need.STEP), Need.QR)


def step_contraction(solved: Solved, bounds: Bounds, spec: Spec, summing: Summing) -> Array:
    """The most that a Newton step with the first rung's factor leaves of the error: γ·eps·λ."""
    return _gamma(solved, summing) * spec.eps * bounds.inflation


def step_keeps_promise(solved: Solved, bounds: Bounds, spec: Spec, summing: Summing) -> Array:
    """`[..., k]`: whether the answer after a Newton step does, whatever its small coefficients."""
    first, residual = _gamma(solved, summing) * bounds.gain * bounds.magnitude, solved.residual
    left = step_contraction(solved, bounds, spec, summing) * first
    kept = left <= allowance(PROMISE / 2, bounds.scaled_coef, bounds.peak_vif / 2, residual)
    kept = kept & (bounds.magnitude <= MAX_SHIFT_LOSS * (bounds.scaled_coef + residual))
    return kept if bounds.shift_loss is None else kept & (bounds.shift_loss <= MAX_SHIFT_LOSS)


def judge_step(solved: Solved, bounds: Bounds, spec: Spec, summing: Summing) -> Array:
    """`[..., k]`: whether the answer after a Newton step is good enough, by (5)."""
    xp, factor, residual = namespace(solved.coef), solved.factor, solved.residual
    tolerance = _second_rung_error(residual)
    erasable = spec.eps * bounds.magnitude

    def is_known(signal: Array, error: Array, floor: Array = erasable) -> Array:
        """A number that the rounding of y alone could erase has no digits to find."""
        return (error <= tolerance * signal) | (signal <= floor)

    done = step_keeps_promise(solved, bounds, spec, summing)

    # Among many well-conditioned columns some coefficient is always small. There the rounding of
    # each residual averages out, and digits far below the standard error are not worth a QR.
    rows, benign = factor.nobs.astype(residual.dtype), bounds.inflation <= MAX_INFLATION
    noise = bounds.magnitude + xp.sqrt(bounds.inflation) * residual
    noise = noise * xp.where(benign, xp.sqrt(xp.minimum(AVERAGED_ROWS / rows, 1)), 1)
    negligible = xp.where(benign, tolerance * residual / xp.sqrt(rows), 0)

    assert factor.root is not None
    variance = dot(factor.root, factor.root)
    known = is_known(abs(solved.coef) / xp.sqrt(variance), noise[..., None], erasable[..., None])
    known = (known if solved.face is None else known | (variance == 0)).all(-1)
    done = done & (known | (noise <= negligible))
    if spec.intercept:
        signal, extra = _intercept_signal(solved, bounds)
        done = done & (is_known(signal, noise + extra) | (noise + extra <= negligible))
    if spec.keep is Keep.COEF:
        return done
    # The rounding of the residuals averages out in their length.
    allowed = SHORT_RSS_ERROR * xp.sqrt(rows) if summing.is_short else tolerance
    return done & ((bounds.magnitude <= allowed * residual) | (residual <= erasable))


def _intercept_signal(solved: Solved, bounds: Bounds) -> tuple[Array, Array]:
    """The intercept's signal, and in the same units the size of the terms that cancel in it."""
    spread, terms = bounds.intercept_spread, bounds.intercept_terms
    assert solved.intercept is not None and spread is not None and terms is not None
    return abs(solved.intercept) / spread, terms / spread

"""Judge results by the promise "right or flagged"."""

import dataclasses

import numpy as np

from jaxlsq import Status

from .exact import norm
from .routes import ROUTES

METHODS = ("auto", "precise", "qr", "pinv", "cholesky", "cg", "gd")
RCOND = 32
# Within this factor of the rank cutoff, either verdict on the rank is fair.
MARGIN = 4
# Beyond this ratio of column lengths, the least norm is best effort and only the fit is judged.
MILD_SCALING = 100


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Status
    error: float = 0.0
    """The error of an answer that claims to be right, as a share of what is allowed."""
    fault: str | None = None
    scored: bool = False
    """Whether the answer claimed to be right, and was compared with the exact one."""


def judge(batch, method, route=ROUTES["numpy"]):
    """One `Verdict` for each problem that the route poses: the worst, if it solves many copies."""
    batch, outcome = route.run(batch, method)
    eps = float(np.finfo(batch.X.dtype).eps)
    verdicts = []
    for i, answer in enumerate(batch.answers):
        copies = np.column_stack([field[:, i] for field in outcome]).astype(float)
        # Most copies agree to the bit, and comparing bits makes NaN equal to itself.
        distinct = np.unique(copies.view(np.int64), axis=0).view(float)
        judged = [
            _verdict(
                answer,
                method,
                eps,
                Status(int(status)),
                rank - batch.intercept,
                np.array(coef),
                intercept if batch.intercept else None,
            )
            for status, rank, *coef, intercept in distinct
        ]
        verdicts.append(max(judged, key=lambda v: (v.fault is not None, v.error)))
    return verdicts


def is_clear(answer, eps):
    """Whether the problem is far enough from the rank cutoff that only one rank is right."""
    return answer.cond * MARGIN * RCOND * eps < 1 and answer.uncentred_floor > MARGIN * eps


def _verdict(answer, method, eps, status, rank, coef, intercept):
    full = answer.rank == len(coef)
    clear = is_clear(answer, eps)
    # These judge no rank: where they suspect a null direction, they promise a minimiser only.
    iterative = method in ("gd", "cg")

    if status > Status.NOT_CONVERGED:
        return Verdict(status, fault="valid data refused")
    if status > Status.RANK_DEFICIENT:
        needless = clear and method in ("auto", "precise")
        return Verdict(status, fault="needless flag" if needless else None)
    if status == Status.OK and not full and not iterative:
        return Verdict(status, fault="deficiency missed")
    if status == Status.RANK_DEFICIENT and not clear:
        return Verdict(status)
    if status == Status.RANK_DEFICIENT and not iterative and (full or rank != answer.rank):
        return Verdict(status, fault="wrong rank")

    allowed = answer.allowance(eps)
    if method not in ("auto", "precise"):
        allowed = max(allowed, np.sqrt(eps) * answer.size)
    live = answer.lengths > 0
    slip = answer.lengths * (coef - answer.coef)
    if full and status == Status.OK:
        errors = {"coefficients": (norm(slip), allowed)}
    else:
        errors = {"fitted values": (norm(answer.R @ slip), allowed * np.sqrt(len(coef)))}
        lengths = answer.lengths[live]
        if live.any() and not iterative and lengths.max() < MILD_SCALING * lengths.min():
            errors["least norm"] = (norm(slip), allowed * (lengths.max() / lengths.min()))
    if intercept is not None:
        # The fitted value at the means, which is y's mean up to the rounding of its terms.
        shift = intercept - answer.intercept + answer.means @ (coef - answer.coef)
        terms = abs(answer.intercept) + np.abs(answer.means) @ np.abs(coef)
        errors["intercept"] = (abs(shift), 1000 * eps * terms + allowed / np.sqrt(answer.weight))

    with np.errstate(all="ignore"):
        shares = {name: np.divide(e, limit) if e else 0.0 for name, (e, limit) in errors.items()}
    broken = [name for name, share in shares.items() if not share <= 1]
    fault = f"wrong {broken[0]}" if broken else None
    return Verdict(status, max(shares.values()), fault, scored=True)

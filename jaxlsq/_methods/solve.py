"""The one entry to the methods: it sees to shapes with nothing in them, `vmap` and derivatives."""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
lazy import jax

from .._kernels import trees
from .._kernels.arrays import Array, is_jax, join, namespace
from .._runners.runner import Runner, Work
from .._runners.traced import Traced
from .._sources.dense import Dense
from .._sources.shards import Placement
from .._stages import wide
from .._stages.error import Goal
from .._stages.refinement import SLACK
from .._stages.rows import Rows
from .._stages.solved import Centre, Solved
from .._stages.spec import Keep
from .batching import batched
from .cg import ConjugateGradient
from .derivative import with_derivatives
from .gd import GradientDescent
from .ladder import Ladder
from .targets import each_design_once, in_slabs


class Method(Protocol):
    """A hashable way to solve a batch of designs."""

    @property
    def work(self) -> Work: ...

    def solve(self, run: Runner, keep: Keep) -> Solved: ...


METHODS: dict[str, Method] = {
    "auto": Ladder(Goal.PROMISE, slack=SLACK),
    "cholesky": Ladder(Goal.HALF_DIGITS, last=2),
    "qr": Ladder(None),
    "pinv": Ladder(None, always_svd=True),
    "gd": GradientDescent(),
    "cg": ConjugateGradient(),
    "precise": Ladder(None, slack=0.25),
}


@dataclasses.dataclass(frozen=True)
class AcrossRows:
    """A method for rows that are sharded: each device reads only its own."""

    method: Method
    placement: Placement

    @property
    def work(self) -> Work:
        return self.method.work

    def solve(self, run: Runner, keep: Keep) -> Solved:
        return self.placement.by_rows(lambda own: self.method.solve(Traced(own), keep), run.source)


def solve(run: Runner, method: Method) -> Solved:
    """Solve dense problems. The answer has an axis of targets after those of the batch."""
    given: Dense = run.source
    if math.prod(given.batch) * given.targets == 0:
        return for_no_problems(lambda one: solve(run.over(one), method), given)
    if given.rows.dtype.kind == "c":
        return _solve_complex(run, method)
    source, keep = given.without_clusters().with_rows(1).with_features(), given.spec.keep
    is_traced = is_jax(source.rows.X)

    # Derivatives need the factor. If none is taken, XLA does not keep it.
    needed = Keep.COVARIANCE if is_traced else keep

    def climb(part: Runner) -> Solved:
        def of_designs(designs: Dense) -> Solved:
            solved = method.solve(part.over(designs), needed)
            return solved if is_traced else _without_idle_directions(part.read(solved), designs)

        return each_design_once(of_designs, part.source)

    def cut(source: Dense) -> Solved:
        whole = run.over(source)
        # Slabs of a sharded array would be sent from one device to another.
        return (
            climb(whole) if isinstance(method, AcrossRows) else in_slabs(whole, climb, method.work)
        )

    solved = batched(cut, source)
    if is_traced:
        solved = with_derivatives(solved, source).trimmed(keep)
    return solved if given.features else without_blank_feature(solved)


def _without_idle_directions(solved: Solved, source: Dense) -> Solved:
    """Cut down a p × p root of wide ridge, most of whose variances would only cancel.

    A derivative would need all of it, so this is for the host alone.
    """
    root, n, spec = solved.factor.root, source.rows_in_all, source.spec
    if root is None or spec.ridge is None or root.shape[-1] <= n:
        return solved
    if not wide.suits(n, source.features, spec.replace(sides=None)):
        return solved
    return wide.with_narrow_root(solved, source.dense_rows(0, n), spec)


def _solve_complex(run: Runner, method: Method) -> Solved:
    """Solve the real problem of twice the size, which has each singular value twice."""
    source, p = run.source, run.source.features
    X, Y, _ = source.rows.counted()
    X = join([join([X.real, -X.imag]), join([X.imag, X.real])], -2, core=2)
    rows = Rows(X, join([Y.real, Y.imag], -2, core=2), None, X.dtype)
    solved = solve(run.over(source.replace(rows=rows)), method)
    coef = solved.coef[..., :p].astype(source.rows.dtype) + 1j * solved.coef[..., p:].astype(
        source.rows.dtype
    )
    return solved._replace(coef=coef, factor=solved.factor._replace(rank=solved.factor.rank // 2))


def for_no_problems[T](function: Callable[[Dense], T], source: Dense) -> T:
    """The empty results of an empty batch, with the shapes that one problem would give."""
    xp, axes = namespace(source.rows.X), len(source.batch)
    one = trees.map(lambda a: xp.zeros((1,) * axes + a.shape[axes:], a.dtype), source)
    one = one.replace(
        rows=one.rows.replace(Y=xp.zeros((*one.rows.Y.shape[:-1], 1), one.rows.dtype))
    )
    results = function(one) if xp is np else jax.eval_shape(function, one)
    shape = (*source.batch, source.targets)
    return trees.map(lambda a: xp.zeros(shape + a.shape[axes + 1 :], a.dtype), results)


def without_blank_feature(solved: Solved) -> Solved:
    """`solved` with the column that `Dense.with_features` added taken out again."""

    def trim(a: Array | None) -> Array | None:
        return None if a is None else a[..., :-1]

    factor, centre, trace = solved.factor, solved.factor.centre, solved.trace
    factor = factor._replace(
        root=None if factor.root is None else factor.root[..., :0, :0],
        rank=namespace(factor.rank).minimum(factor.rank, 0),
        identified=trim(factor.identified),
        centre=centre and Centre(centre.shift[..., :0], centre.offset[..., :0], centre.sqrt_weight),
    )
    trace = trace and trace._replace(iterates=trim(trace.iterates))
    spread = solved.spread
    if spread is not None and spread.meat is not None:
        spread = spread._replace(meat=spread.meat[..., :-1, :-1], variances=trim(spread.variances))
    return solved._replace(factor=factor, coef=solved.coef[..., :0], trace=trace, spread=spread)

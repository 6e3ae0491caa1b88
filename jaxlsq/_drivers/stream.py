"""One regression from rows that are seen once, a chunk at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._host import staging
from .._host.arguments import read
from .._host.arrays import as_array
from .._host.labels import Labels
from .._host.pieces import padded
from .._host.threads import host_call, map_pieces
from .._host.warning import warn_unless_ok
from .._solvers.problem import DEFAULT_RCOND_IN_EPS, Problem
from .._solvers.tiling import TILE_BYTES
from .._solvers.triangles import Triangle, merge, solve_summary, summarise
from .._statistics.covariance import sum_log_weights
from .._statistics.fit import Fit
from . import options, runs
from .fit import ComputeFit

WHERE = "for a stream"
DOUBLE = np.dtype(np.float64)
# A slice has at least this many rows for each column, so that merging it costs little.
SLICE_ASPECT = 8
# Shorter slices are padded to this many rows, which cost less than the call.
MIN_ROWS = 256
# Slices whose summaries wait to be merged, which bounds the memory for a chunk of any length.
SLICES_AT_ONCE = 64


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowSummary:
    """All that a regression needs of some rows, in about p² numbers for each target.

    Summaries pickle, and `a + b` summarises the rows of both, so any map-reduce engine can build
    one. It holds a row count, an anchor near the means, and the triangular factor of the weighted
    rows about that anchor, so it is as accurate as their QR factorisation.

    Example:
        >>> total = RowSummary.of([1, 2], [2, 4]) + RowSummary.of([3, 4], [5, 9])
        >>> total.fit().params
        array([-0.5,  2.2])
    """

    # Part i stands for 2**i slices. Merging equals only keeps rounding from piling up.
    _parts: dict[int, Triangle]
    _log_weights: np.ndarray | None
    _rows: int
    _features: int
    _several_targets: bool
    _dtypes: frozenset[np.dtype]
    _device: bool
    _labels: Labels

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        weights: Any = None,
        *,
        missing: Literal["drop", "flag"] | None = None,
    ) -> "RowSummary":
        """Summarise rows, given as to `fit`. A memory map is read a few megabytes at a time."""
        given = [X, y, weights]
        if any(isinstance(a, jax.core.Tracer) for a in given):
            raise TypeError("a stream is summarised on the host, so its chunks cannot be traced")
        device = any(isinstance(a, jax.Array) for a in given)
        data, layout = read(*(np.asarray(a) if isinstance(a, jax.Array) else a for a in given))
        options.check_real("a stream", layout)
        missing = "flag" if device and missing is None else missing
        problem = layout.problem(data, drop=options.check_missing(missing, data, layout))

        (n, p), k = problem.X.shape[-2:], problem.Y.shape[-1]
        if math.prod(layout.batch) * k == 0:
            raise ValueError(f"a chunk must have a target; y has shape {data.y.shape}")
        row_bytes = math.prod(layout.batch) * max(p + k, 1) * DOUBLE.itemsize
        height = 1 << max(TILE_BYTES // row_bytes, SLICE_ASPECT * p, MIN_ROWS).bit_length()
        slices = [slice(start, start + height) for start in range(0, max(n, 1), height)]
        parts: dict[int, Triangle] = {}
        logs: list[Any] = []
        for first in range(0, len(slices), SLICES_AT_ONCE):
            some = slices[first : first + SLICES_AT_ONCE]
            for part, log in map_pieces(functools.partial(_of_slice, problem), some):
                _carry(parts, 0, part)
                logs.append(log)
        log_weights = None if weights is None else functools.reduce(np.add, logs)
        several, dtypes = layout.several_targets, frozenset([layout.dtype] * bool(n))
        return cls(parts, log_weights, n, p, several, dtypes, device, Labels.of(X, y))

    @property
    def nobs(self) -> Any:
        """The number of rows that count: `[...]`, or `[..., k]` for several targets."""
        nobs = np.sum([part.nobs for part in self._parts.values()], 0)
        return nobs if self._several_targets else nobs[..., 0][()]

    def __add__(self, other: "RowSummary") -> "RowSummary":
        if not isinstance(other, RowSummary):
            return NotImplemented
        if (own := self._shape()) != (new := other._shape()):
            raise ValueError(f"rows with {new} do not go with earlier ones with {own}")
        labels = self._labels
        for kind in ("features", "targets"):
            before, after = getattr(labels, kind), getattr(other._labels, kind)
            if before and after and before != after:
                raise ValueError(f"the {kind} {after} differ from the earlier ones, {before}")
        parts = dict(self._parts)
        for level, part in other._parts.items():
            _carry(parts, level, part)
        logs = [log for log in (self._log_weights, other._log_weights) if log is not None]
        return RowSummary(
            parts,
            functools.reduce(np.add, logs) if logs else None,
            self._rows + other._rows,
            self._features,
            self._several_targets,
            self._dtypes | other._dtypes,
            self._device or other._device,
            labels if labels.backend else other._labels,
        )

    def __radd__(self, other: int) -> "RowSummary":
        """`sum` starts from zero."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"RowSummary({self._rows} rows with {self._shape()})"

    def _shape(self) -> str:
        *batch, k = next(iter(self._parts.values())).nobs.shape
        X, y = [*batch, "n", self._features], [*batch, "n", *[k] * self._several_targets]
        return f"X [{', '.join(map(str, X))}] and y [{', '.join(map(str, y))}]"

    def fit(
        self,
        *,
        intercept: bool = True,
        ridge: Any = 0.0,
        cov: Literal["classical"] | None = "classical",
        min_obs: int = 1,
        method: Literal["auto", "qr", "pinv"] = "auto",
        rcond: float | None = None,
    ) -> Fit:
        """The `Fit` of these rows. The options are those of `fit`, and cost no further pass."""
        always_svd, settings = _check(intercept, ridge, cov, min_obs, method, rcond)
        with host_call():
            total = functools.reduce(_merge, (part for _, part in sorted(self._parts.items())))
        *batch, k = total.nobs.shape
        dtypes = self._dtypes or {DOUBLE}
        if rcond is None:  # The rank can be no surer than the coarsest data.
            eps = max(float(np.finfo(dtype).eps) for dtype in dtypes)
            settings["rcond"] = DEFAULT_RCOND_IN_EPS * eps

        # The ridge broadcasts as in `fit`, here against no rows.
        nothing = np.zeros((*batch, 0, self._features)), np.zeros((*batch, 0, k))
        penalty = options.check_ridge(ridge)
        data, layout = read(*nothing, None, None if penalty is None else np.asarray(penalty))
        problem = jax.tree.map(
            lambda a: np.expand_dims(a.astype(DOUBLE), len(layout.batch)),
            layout.problem(data, **settings),
        )
        compute = ComputeFit(cov, weighted=self._log_weights is not None)
        with host_call():
            result = _solve(compute, always_svd, total, problem, self._log_weights)
            result = jax.tree.map(np.array, result)

        def narrowed(a: np.ndarray) -> Any:
            return a.astype(np.result_type(*dtypes)) if a.dtype == DOUBLE else a

        result = runs.with_targets(jax.tree.map(narrowed, result), self._several_targets)
        result = result.labelled(self._labels, np.full((1,) * result.status.ndim, self._rows))
        if self._device:
            return jax.tree.map(jnp.asarray, result)
        warn_unless_ok(result.status, problem.intercept)
        return jax.tree.map(lambda a: a[()], result)


def _check(
    intercept: Any, ridge: Any, cov: Any, min_obs: Any, method: Any, rcond: Any
) -> tuple[bool, dict[str, Any]]:
    if not (cov is None or (isinstance(cov, str) and cov == "classical")):
        name = cov if isinstance(cov, str) else type(cov).__name__
        raise ValueError(
            f"cov={name!r} is not available {WHERE}, which keeps only a summary of the rows; use "
            "'classical' or None"
        )
    if (ridge := options.check_ridge(ridge)) is not None:
        as_array("ridge", ridge)
    return bool(options.by_triangle(options.check_method(method), WHERE)), {
        "intercept": options.check_flag("intercept", intercept),
        "min_obs": options.check_min_obs(min_obs),
        "rcond": options.check_rcond(rcond),
    }


def _of_slice(problem: Problem, rows: slice) -> tuple[Triangle, np.ndarray | None]:
    index = (*[slice(None)] * (problem.X.ndim - 2), rows)
    part = jax.tree.map(lambda a: a[index], problem)
    n = part.X.shape[-2]
    height = max(staging.padded_rows(n, small=True), MIN_ROWS)
    if part.weights is None and height > n:
        part = part.replace(weights=np.ones((*(1,) * (len(index) - 1), n)))
    summary = _summarise(padded(part, height, DOUBLE), problem.weights is not None)
    triangle, log_weights = jax.tree.map(np.array, summary)
    return triangle._replace(nobs=triangle.nobs.astype(np.int64)), log_weights


@functools.partial(jax.jit, static_argnums=1)
def _summarise(problem: Problem, weighted: bool) -> tuple[Triangle, jax.Array | None]:
    return summarise(runs.with_features(problem)), sum_log_weights(problem) if weighted else None


def _carry(parts: dict[int, Triangle], level: int, part: Triangle) -> None:
    """Add `part` as one adds a binary digit."""
    while level in parts:
        with host_call():
            part, level = jax.tree.map(np.array, _merge(parts.pop(level), part)), level + 1
    parts[level] = part


@jax.jit
def _merge(first: Triangle, second: Triangle) -> Triangle:
    return merge(jax.tree.map(lambda a, b: jnp.stack([a, b]), first, second))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    compute: ComputeFit, always_svd: bool, total: Triangle, problem: Problem, log_weights: Any
) -> Fit:
    batch, axes = (*problem.batch[:-1], total.nobs.shape[-1]), total.nobs.ndim
    total = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[axes:]), total)
    solved = solve_summary(total, runs.with_features(problem), always_svd)
    log_weights = None if log_weights is None else jnp.broadcast_to(log_weights, batch)
    return runs.present(compute, problem, solved, log_weights)


class ChunkError(ValueError):
    """A chunk of a stream could not be read or used.

    Attributes:
        index: The chunk's position in the stream, from 0.
        summary: The `RowSummary` of all chunks before it; None if there were none. Put it before
            the remaining chunks to go on, or call its `fit`.
    """

    def __init__(self, message: str, index: int, summary: RowSummary | None) -> None:
        super().__init__(message, index, summary)
        self.index, self.summary = index, summary

    def __str__(self) -> str:
        return self.args[0]


def fit_stream(
    chunks: Iterable[Any],
    *,
    intercept: bool = True,
    ridge: Any = 0.0,
    cov: Literal["classical"] | None = "classical",
    missing: Literal["drop", "flag"] | None = None,
    min_obs: int = 1,
    method: Literal["auto", "qr", "pinv"] = "auto",
    rcond: float | None = None,
    progress: bool | Callable[[Iterable[Any]], Iterable[Any]] = False,
) -> Fit:
    """`fit` all the rows of `chunks`, in one pass and bounded memory, with the accuracy of QR.

    Args:
        chunks: Any iterable of `(X, y)` or `(X, y, weights)`, as `fit` takes them, or of
            `RowSummary` objects. Chunks may differ in their number of rows only.
        progress: True for a progress bar, which needs the `progress` extra, or a function that
            wraps an iterable in one.
        intercept, ridge, cov, missing, min_obs, method, rcond: As in `fit`, but for the choices
            that would have to read the rows again.

    Raises:
        ChunkError: If the iterable fails, or a chunk is malformed or would make every result
            `INVALID_DATA`. It holds the summary of the chunks before.

    Example:
        >>> fit_stream([([1, 2], [2, 4]), ([3, 4], [5, 9])]).params
        array([-0.5,  2.2])
    """
    _check(intercept, ridge, cov, min_obs, method, rcond)
    if missing not in (None, "drop", "flag"):
        raise ValueError(f"missing must be 'drop', 'flag' or None, got {missing!r}")
    stream = iter(_with_progress(chunks, progress))
    total, index = None, 0
    try:
        for chunk in stream:
            part = chunk if isinstance(chunk, RowSummary) else _of_chunk(chunk, missing)
            total, index = part if total is None else total + part, index + 1
    except Exception as error:
        kept = (
            "" if total is None else f" This error's .summary holds the {total._rows} rows before."
        )
        message = f"chunk {index} of the stream failed: {type(error).__name__}: {error}"
        raise ChunkError(message.rstrip(".") + "." + kept, index, total) from error
    if total is None:
        raise ValueError("chunks is empty; if it is a generator, it may have been used up")
    return total.fit(
        intercept=intercept, ridge=ridge, cov=cov, min_obs=min_obs, method=method, rcond=rcond
    )


def _of_chunk(chunk: Any, missing: Any) -> RowSummary:
    if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
        raise TypeError(f"a chunk must be (X, y) or (X, y, weights), got {type(chunk).__name__}")
    summary = RowSummary.of(*chunk, missing=missing)
    if np.any([part.invalid for part in summary._parts.values()], 0).all():
        raise ValueError("it holds infinity, a negative weight, or NaN that was not dropped")
    return summary


def _with_progress(chunks: Iterable[Any], progress: Any) -> Iterable[Any]:
    if callable(progress):
        return progress(chunks)
    if not options.check_flag("progress", progress):
        return chunks
    try:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'jaxlsq[progress]'") from error
    return tqdm(chunks, unit="chunk")

"""One regression from rows that are seen once, a chunk at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, cast

import numpy as np
lazy import jax

from .._inputs import options
from .._inputs.arguments import common_batch, ridge_batch
from .._inputs.call import cutoff_for, read_call
from .._inputs.conversion import ArrayInput, as_array
from .._inputs.labels import Labels
from .._inputs.options import MissingOption
from .._inputs.side_conditions import (
    BoundsOption,
    ConstraintsOption,
    ForEach,
    SideOptions,
    aligned_sides,
    side_batches,
)
from .._kernels import sizes, trees
from .._kernels.arrays import Array, is_jax, is_tracer, lift
from .._methods.solve import METHODS, Method, without_blank_feature
from .._methods.summarise import summarise
from .._methods.targets import without_targets
from .._results.about import About
from .._results.fit import Fit
from .._results.state import Record, reduce, register, storable
from .._results.warning import warn_unless_ok
from .._runners.host import Host
from .._runners.picking import spread
from .._sources.dense import Dense
from .._sources.summary import Summarised
from .._stages.spec import Keep, Spec
from .._stages.triangles import Triangle, merge
from .._statistics.inference import with_known_variance

DOUBLE = np.dtype(np.float64)

type SummaryMethod = Literal["auto", "qr", "pinv"]
type SummaryCov = Literal["classical", "known"] | None
Chunk = (
    tuple[ArrayInput | None, ArrayInput] | tuple[ArrayInput | None, ArrayInput, ArrayInput | None]
)


@storable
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
    _weighted: bool
    _rows: int
    _features: int
    _several_targets: bool
    _dtypes: frozenset[np.dtype]
    _device: bool
    _labels: Labels

    @classmethod
    def of(
        cls,
        X: ArrayInput | None,
        y: ArrayInput,
        weights: ArrayInput | None = None,
        *,
        missing: MissingOption = None,
    ) -> RowSummary:
        """Summarise rows, given as to `fit`. A memory map is read a few megabytes at a time."""
        return _summary(X, y, weights, missing=missing, by_qr=False)

    @property
    def nobs(self) -> np.ndarray:
        """The number of rows that count: `[...]`, or `[..., k]` for several targets."""
        nobs = np.sum([part.nobs for part in self._parts.values()], 0)
        return nobs if self._several_targets else nobs[..., 0][()]

    def __add__(self, other: RowSummary) -> RowSummary:
        if not isinstance(other, RowSummary):
            return NotImplemented
        if (own := self._shape()) != (new := other._shape()):
            raise ValueError(f"rows with {new} do not go with earlier ones with {own}")
        labels = _common_labels(self._labels, other._labels)
        parts = dict(self._parts)
        for level, part in other._parts.items():
            _carry(parts, level, part)
        return RowSummary(
            parts,
            self._weighted or other._weighted,
            self._rows + other._rows,
            self._features,
            self._several_targets,
            self._dtypes | other._dtypes,
            self._device or other._device,
            labels,
        )

    def __radd__(self, other: int) -> RowSummary:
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
        ridge: ArrayInput = 0.0,
        lasso: ForEach = 0.0,
        bounds: BoundsOption = None,
        constraints: ConstraintsOption = None,
        cov: SummaryCov = "classical",
        min_obs: int = 1,
        method: SummaryMethod = "auto",
        rcond: float | None = None,
    ) -> Fit:
        """The `Fit` of these rows. The options are those of `fit`, and cost no further pass."""
        asked = SideOptions(bounds, constraints, lasso)
        solver, penalty = _check(intercept, ridge, cov, min_obs, method, rcond)
        sides = trees.map(np.asarray, asked.read(self._features, self._labels.features))
        total = functools.reduce(_merge, (part for _, part in sorted(self._parts.items())))
        batches, k = {"X and y": total.nobs.shape[:-1]}, total.nobs.shape[-1]
        if penalty is not None:
            batches["ridge"] = ridge_batch(penalty, self._features)
        batch = common_batch(batches | side_batches(sides))
        axes, dtypes = len(batch) + 1, self._dtypes or {DOUBLE}

        def aligned(array: Array, core: int) -> np.ndarray:
            return np.expand_dims(lift(array, len(batch) + core), len(batch))

        penalty = None if penalty is None else aligned(penalty.astype(DOUBLE), 1)
        total = trees.map(lambda a: a[(None,) * (axes - total.nobs.ndim)], total)
        # The rank can be no surer than the coarsest data.
        cutoff = max(cutoff_for(rcond, dtype) for dtype in dtypes)
        spec = Spec(
            min_obs=np.array(min_obs, ndmin=axes),
            cutoff=np.array(cutoff, ndmin=axes),
            ridge=penalty if self._features else cast(Array, np.ones((1,) * (axes + 1))),
            sides=aligned_sides(sides, self._features, DOUBLE, aligned),
            intercept=bool(intercept),
            keep=Keep.FIT if cov is None else Keep.COVARIANCE,
            weighted=self._weighted,
        )
        with np.errstate(all="ignore"):
            source, dtype = Summarised(spread(total, (*batch, k)), spec), np.result_type(*dtypes)
            solved = solver.solve(Host(source), spec.keep)
            solved = source.triangle()[1].checked_for(solved, dtype)
            solved = without_targets(solved, axes)._replace(ridge=penalty)
            solved = with_known_variance(solved) if cov == "known" else solved
            solved = solved if self._features else without_blank_feature(solved)
            solved = solved if self._several_targets else without_targets(solved, axes - 1)
            solved = trees.map(lambda a: a.astype(dtype if a.dtype == DOUBLE else a.dtype), solved)
        rows = np.full((1,) * solved.status.ndim, self._rows)
        if self._device:
            solved, rows = jax.device_put((solved, rows))
        else:
            warn_unless_ok(solved.status, spec.intercept)
        return Fit(solved, About(self._several_targets, cov, self._labels), rows)


def _common_labels(earlier: Labels, later: Labels) -> Labels:
    """The first names that X had, and the first that y had. Later ones must be the same."""
    names = {}
    for kind in ("features", "targets"):
        before, after = getattr(earlier, kind), getattr(later, kind)
        if before and after and before != after:
            raise ValueError(f"the {kind} {after} differ from the earlier ones, {before}")
        names[kind] = before or after
    return earlier.replace(**names, backend=earlier.backend or later.backend)


def _check(
    intercept: Any, ridge: Any, cov: Any, min_obs: Any, method: Any, rcond: Any
) -> tuple[Method, np.ndarray | None]:
    """Check the options of a summary's fit, and give its method and ridge."""
    solver, penalty = options.check_method(method), options.check_ridge(ridge)
    options.check_summary("for a stream", solver, cov)
    options.check_flag("intercept", intercept)
    options.check_min_obs(min_obs)
    options.check_rcond(rcond)
    return solver, None if penalty is None else np.asarray(as_array("ridge", penalty))


def _summary(
    X: Any, y: Any, weights: Any = None, *, missing: MissingOption, by_qr: bool
) -> RowSummary:
    if any(is_tracer(a) for a in (X, y, weights)):
        raise TypeError("a stream is summarised on the host, so its chunks cannot be traced")
    device, labels = is_jax(X, y, weights), Labels.of(X, y)
    X, y, weights = (np.asarray(a) if is_jax(a) else a for a in (X, y, weights))
    missing = "flag" if device and missing is None else missing
    call = read_call(
        "a stream", X, y, intercept=True, weights=weights, missing=missing, min_obs=0, rcond=None
    )
    given = call.layout
    if math.prod(given.batch) * call.k == 0:
        raise ValueError(f"a chunk must have a target; y has shape {call.data.y.shape}")
    call = dataclasses.replace(
        call, layout=given._replace(dtype=DOUBLE), cutoff=cutoff_for(None, DOUBLE)
    )

    source, parts = call.source().with_rows(1), dict[int, Triangle]()
    row_bytes = math.prod(given.batch) * source.rows.row_bytes
    height = max(sizes.STREAM_BYTES // row_bytes, sizes.LEAF_ASPECT * call.p, sizes.LEAF_ROWS)
    for start in range(0, source.rows_in_all, height):
        _carry(parts, 0, _of_slice(source, slice(start, start + height), by_qr))
    dtypes = frozenset([given.dtype]) if call.n else frozenset()
    return RowSummary(
        parts, weights is not None, call.n, call.p, given.several_targets, dtypes, device, labels
    )


def _of_slice(source: Dense, rows: slice, by_qr: bool) -> Triangle:
    index = (*[slice(None)] * len(source.batch), rows)
    part = source.replace(rows=trees.map(lambda a: a[index], source.rows)).with_features()
    with np.errstate(all="ignore"):
        found = summarise(Host(part.replace(spec=source.spec)), by_qr=by_qr)
    return trees.map(np.array, found._replace(nobs=found.nobs.astype(np.int64)))


def _carry(parts: dict[int, Triangle], level: int, part: Triangle) -> None:
    """Add `part` as one adds a binary digit."""
    while level in parts:
        part, level = _merge(parts.pop(level), part), level + 1
    parts[level] = part


def _merge(first: Triangle, second: Triangle) -> Triangle:
    with np.errstate(all="ignore"):
        return merge(Triangle(*map(np.stack, zip(first, second, strict=True))))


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

    def __reduce__(self) -> Any:
        """Dask registers its own way to pickle every exception, which goes by this."""
        return reduce(self)


def _error_fields(error: ChunkError) -> dict[str, Any]:
    notes = getattr(error, "__notes__", [])
    return {"message": str(error), "index": error.index, "summary": error.summary, "notes": notes}


def _error_from(notes: list[str], **fields: Any) -> ChunkError:
    error = ChunkError(**fields)
    for note in notes:
        error.add_note(note)
    return error


register(ChunkError, Record("ChunkError", _error_fields, _error_from))


def fit_stream(
    chunks: Iterable[Chunk | RowSummary],
    *,
    intercept: bool = True,
    ridge: ArrayInput = 0.0,
    lasso: ForEach = 0.0,
    bounds: BoundsOption = None,
    constraints: ConstraintsOption = None,
    cov: SummaryCov = "classical",
    missing: MissingOption = None,
    min_obs: int = 1,
    method: SummaryMethod = "auto",
    rcond: float | None = None,
    progress: bool | Callable[[Iterable[Any]], Iterable[Any]] = False,
) -> Fit:
    """`fit` all the rows of `chunks`, in one pass and bounded memory, with the accuracy of QR.

    Args:
        chunks: Any iterable of `(X, y)` or `(X, y, weights)`, as `fit` takes them, or of
            `RowSummary` objects. Chunks may differ in their number of rows only.
        progress: True for a progress bar, which needs the `progress` extra, or a function that
            wraps an iterable in one.
        intercept, ridge, lasso, bounds, constraints, cov, missing, min_obs, method, rcond: As in
            `fit`, but for the choices that would have to read the rows again.

    Raises:
        ChunkError: If the iterable fails, or a chunk is malformed or would make every result
            `INVALID_DATA`. It holds the summary of the chunks before.

    Example:
        >>> fit_stream([([1, 2], [2, 4]), ([3, 4], [5, 9])]).params
        array([-0.5,  2.2])
    """
    by_qr = _check(intercept, ridge, cov, min_obs, method, rcond)[0] != METHODS["auto"]
    options.check_missing(missing)
    total = None
    for index, total in enumerate(
        _running_totals(_with_progress(chunks, progress), missing, by_qr)
    ):
        if index == 0:  # Otherwise a mistake in these would show only once the stream is spent.
            SideOptions(bounds, constraints, lasso).read(total._features, total._labels.features)
    if total is None:
        raise ValueError("chunks is empty; if it is a generator, it may have been used up")
    return total.fit(
        intercept=intercept,
        ridge=ridge,
        lasso=lasso,
        bounds=bounds,
        constraints=constraints,
        cov=cov,
        min_obs=min_obs,
        method=method,
        rcond=rcond,
    )


def _running_totals(
    chunks: Iterable[Any], missing: MissingOption, by_qr: bool
) -> Iterator[RowSummary]:
    stream, total, index = iter(chunks), None, 0
    try:
        for chunk in stream:
            part = chunk if isinstance(chunk, RowSummary) else _of_chunk(chunk, missing, by_qr)
            total, index = part if total is None else total + part, index + 1
            yield total
    except Exception as error:
        kept = (
            "" if total is None else f" This error's .summary holds the {total._rows} rows before."
        )
        message = f"chunk {index} of the stream failed: {type(error).__name__}: {error}"
        raise ChunkError(message.rstrip(".") + "." + kept, index, total) from error


def _of_chunk(chunk: Any, missing: MissingOption, by_qr: bool) -> RowSummary:
    if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
        raise TypeError(f"a chunk must be (X, y) or (X, y, weights), got {type(chunk).__name__}")
    summary = _summary(*chunk, missing=missing, by_qr=by_qr)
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

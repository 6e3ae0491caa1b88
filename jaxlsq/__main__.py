"""Fit a batch by every method on the present device, and check the gradient of the objective.

The batch is random, or is read from an .npz file holding X[..., n, p] and y[..., n] or
y[..., n, k]. No intercept is added.
"""

import argparse
import functools
import math
import statistics
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxlsq

from ._api.memory import available_memory
from ._methods.solve import METHODS

DEFAULT_SHAPE = (50_000, 32, 3)
# LAPACK is called once for each problem, so the error is taken over at most this many.
CHECKED_PROBLEMS = 200
# Enough repeats for a steady median, and few enough that compiling remains the main wait.
TIMING_SECONDS = 0.2
# The batch is held by NumPy and by the device, and the methods make working copies of it.
COPIES = 4


class InputError(Exception):
    """The data cannot be fitted; the message tells the user why."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if args.file:
            X, y = _load(args.file, args.dtype)
        else:
            X, y = _random(args.shape, args.dtype or "float32")
        with jax.enable_x64(np.finfo(X.dtype).bits == 64):
            return _report(X, y, args.methods)
    except InputError as error:
        reason = str(error)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        reason = "there is not enough memory; use fewer or smaller problems"
    source = args.file or f"--shape {_spell(args.shape)}"
    parser.exit(2, f"{parser.prog}: error: {source}: {reason}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxlsq", description=__doc__)
    data = parser.add_mutually_exclusive_group()
    data.add_argument("file", nargs="?", help="made by numpy.savez(file, X=X, y=y)")
    data.add_argument(
        "--shape",
        type=_shape,
        default=DEFAULT_SHAPE,
        metavar="BxNxP",
        help=f"B random problems of N rows and P columns (default: {_spell(DEFAULT_SHAPE)})",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], help="default: the file's own, or float32"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=list(METHODS),
        metavar="METHOD",
        help=f"any of {', '.join(METHODS)} (default: all)",
    )
    return parser


def _shape(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.lower().replace("×", "x").replace(",", "x").split("x")]
    if len(parts) != 3 or not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(
            f"expected three positive integers, such as {_spell(DEFAULT_SHAPE)}; got {text!r}"
        )
    return tuple(map(int, parts))


def _spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _random(shape: tuple[int, ...], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    batch, n, p = shape
    _check_size(batch, n, p, 1, np.dtype(dtype))
    normal = np.random.default_rng(0).standard_normal
    X, coef, noise = (normal(s, np.dtype(dtype)) for s in [shape, (batch, p, 1), (batch, n)])
    return X, (X @ coef)[..., 0] + noise / 10


def _check_size(problems: int, n: int, p: int, targets: int, dtype: np.dtype) -> None:
    """Refuse a batch that cannot be held: the system may end the process rather than say so."""
    numbers = problems * (n * (p + targets) + p * targets)
    memory = min(available_memory(device=False), available_memory(device=True))
    if COPIES * numbers * dtype.itemsize > memory:
        raise InputError(
            f"fitting this takes more than the {memory / 1e9:.3g} GB of memory; "
            "use fewer or smaller problems"
        )


def _load(path: str, dtype: str | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            X, y = _member(archive, "X"), _member(archive, "y")
    except OSError as error:
        raise InputError(error.strerror or error) from None
    except zipfile.BadZipFile, zlib.error, EOFError:
        raise InputError(
            "not an .npz archive, or a damaged one; make it with numpy.savez(file, X=X, y=y)"
        ) from None
    if dtype is None:
        single = all(a.dtype.kind in "fc" and np.finfo(a.dtype).bits <= 32 for a in (X, y))
        dtype = "float32" if single else "float64"
    is_complex = np.iscomplexobj(X) or np.iscomplexobj(y)
    working = np.result_type(dtype, 1j) if is_complex else np.dtype(dtype)
    X, y = _convert("X", X, working), _convert("y", y, working)
    try:
        fits = jax.eval_shape(jaxlsq.lstsq, X, y).status.size
    except ValueError as error:
        raise InputError(error) from None
    designs = math.prod(X.shape[:-2])
    _check_size(designs, X.shape[-2], X.shape[-1], fits // designs, working)
    return X, y


def _convert(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    overflows = (np.isinf(converted) & np.isfinite(array)).any()
    if overflows or (array.any() and not converted.any()):
        raise InputError(
            f"{name} is beyond the range of {dtype}; rescale it, or use a wider --dtype"
        )
    return converted


def _member(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    if name not in archive:
        raise InputError(
            f"no array is named {name} (found: {', '.join(archive) or 'none'}); "
            "name them as in numpy.savez(file, X=X, y=y)"
        )
    cure = f"save {name} as numpy.asarray({name}, float), with all problems of one shape"
    try:
        array = np.asarray(archive[name])
    except ValueError as error:
        raise InputError(f"{name} is not an array of numbers ({error}); {cure}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} holds {array.dtype}, not numbers; {cure}")
    if not array.size:
        raise InputError(f"{name} is empty: its shape is {array.shape}")
    return array


def _report(X: np.ndarray, y: np.ndarray, methods: Sequence[str]) -> int:
    device = jax.devices()[0].device_kind
    print(f"X {_spell(X.shape)}, y {_spell(y.shape)}, {X.dtype}, {device}, JAX {jax.__version__}")
    sample = _Sample(X, y)
    data = jax.block_until_ready(jax.device_put((X, y)))
    rows = [("method", "time ms", "fits per s", "error", "status")]
    for method, solve in _compile(methods, *data).items():
        _progress(f"timing {method}")
        seconds, solution = _time(functools.partial(solve, *data))
        times = f"{1e3 * seconds:.2f}", f"{solution.status.size / seconds:,.0f}"
        rows.append((method, *times, f"{sample.error(solution):.1e}", _statuses(solution)))
    _progress("checking the gradient")
    check = sample.check_gradient()
    _progress("")

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for name, *numbers, status in rows:
        print(
            name.ljust(widths[0]),
            *map(str.rjust, numbers, widths[1:-1], strict=True),
            status,
            sep="  ",
        )
    print(
        "\nerror: distance of the fitted values from LAPACK's in double precision, over the length "
        f"of y;\nthe worst of {len(sample.problems)} problems. Times leave out compiling.\n"
    )
    if check is None:
        print("The gradient was not checked: that needs one problem of real, finite data.")
        return 0
    print(f"rss_gradient against autodiff and central differences of rss:\n{check}")
    return 0 if check.ok else 1


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:60}\r", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _compile(methods: Sequence[str], X: jax.Array, y: jax.Array) -> dict[str, Callable]:
    """XLA compiles in the background while the next method is traced: this is most of the wait."""
    jobs = {}
    with ThreadPoolExecutor() as pool:
        for count, method in enumerate(methods, 1):
            _progress(f"[{count}/{len(methods)}] compiling {method}")
            lowered = jax.jit(functools.partial(jaxlsq.lstsq, method=method)).lower(X, y)
            jobs[method] = pool.submit(lowered.compile)
    return {method: job.result() for method, job in jobs.items()}


def _time(solve: Callable[[], jaxlsq.Solution]) -> tuple[float, jaxlsq.Solution]:
    times: list[float] = []
    while sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        solution = jax.block_until_ready(solve())
        times.append(time.perf_counter() - start)
    return statistics.median(times), solution


def _statuses(solution: jaxlsq.Solution) -> str:
    codes, counts = np.unique(np.asarray(solution.status), return_counts=True)
    return ", ".join(f"{n:,} {jaxlsq.Status(c).name}" for c, n in zip(codes, counts, strict=True))


class _Sample:
    """Finite problems from all over the batch, each a pair of X[n, p] and y[n] or y[n, k]."""

    def __init__(self, X: np.ndarray, y: np.ndarray):
        core = y.shape[-2:] if y.ndim == X.ndim else y.shape[-1:]
        batch = np.broadcast_shapes(X.shape[:-2], y.shape[: -len(core)])
        X, y = np.broadcast_to(X, batch + X.shape[-2:]), np.broadcast_to(y, batch + core)
        size = math.prod(batch)
        picks = np.linspace(0, size - 1, min(size, CHECKED_PROBLEMS)).round().astype(int)
        self.problems = {
            index: (X[index], y[index])
            for index in (np.unravel_index(pick, batch) for pick in picks)
            if np.isfinite(X[index]).all() and np.isfinite(y[index]).all()
        }
        self.fitted = {index: _fitted(*problem) for index, problem in self.problems.items()}

    def error(self, solution: jaxlsq.Solution) -> float:
        """Judged by fitted values, on which all minimisers agree whatever the rank."""
        coef = _double(np.asarray(solution.coef))
        with np.errstate(all="ignore"):
            errors = [
                _length(X @ coef[index] - self.fitted[index]) / (_length(y) or 1)
                for index, (X, y) in self.problems.items()
            ]
        return float(np.max(errors)) if errors else math.nan

    def check_gradient(self) -> jaxlsq.GradientCheck | None:
        """On one problem, at a random point: at the solution the gradient is zero.

        The columns and the target are brought to size 1, or their squares could leave the range.
        """
        for X, y in self.problems.values():
            if not np.iscomplexobj(X) and X.any():
                at = np.random.default_rng(0).standard_normal(X.shape[1], X.dtype)
                data = _unit_columns(X), _unit_columns(y.reshape(len(y), -1)[:, 0])
                return jaxlsq.check_gradient(jaxlsq.rss, jaxlsq.rss_gradient, at, *data)
        return None


def _double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(array, np.float64))


def _length(array: np.ndarray) -> float:
    """The Euclidean norm, without squares that could overflow or underflow."""
    return np.hypot.reduce(np.abs(_double(array)), axis=None)


def _unit_columns(array: np.ndarray) -> np.ndarray:
    scale = np.abs(array).max(axis=0)
    return array / np.where(scale > 0, scale, 1)


def _fitted(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    # Unscaled, a column in small units would be taken for a null direction.
    X = _unit_columns(_double(X))
    return X @ np.linalg.lstsq(X, _double(y))[0]


if __name__ == "__main__":
    sys.exit(main())

"""Results in files: a zip of one JSON manifest and `.npy` arrays, which never holds a pickle."""

import contextlib
import io
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any
lazy import json
lazy import zipfile

import numpy as np

from . import format0, records, state

type PathOrFile = str | os.PathLike[str] | IO[bytes]

MANIFEST = "jaxlsq.json"
ZIP_START = b"PK"

records.register_all()


def save(path: PathOrFile, result: object) -> None:
    """Write a result to a file that later versions can read, as arrays and JSON.

    The file appears whole or not at all, so a failure leaves an earlier one as it was.

    Args:
        path: Where to write, with any suffix; or a binary file that is open.
        result: Any result, a `RowSummary`, or a list, tuple or dict of those.

    Example:
        >>> import jaxlsq
        >>> save("line.npz", jaxlsq.fit([1, 2, 3, 4], [2, 4, 5, 9]))
        >>> load("line.npz").params
        array([-0.5,  2.2])
    """
    _check_path(path)
    manifest, arrays = state.encode(result, for_file=True)
    text = json.dumps(manifest, allow_nan=False)
    with _writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo of our own has a fixed date, so that equal results give equal files.
        archive.writestr(zipfile.ZipInfo(MANIFEST), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(
    path: PathOrFile, allow_pickle: bool = False, *, context: Mapping[str, Any] | None = None
) -> Any:
    """Read what `save` wrote. That runs no code from the file, but predicting by its formula does.

    Args:
        path: The file, or a binary file that is open and can seek.
        allow_pickle: Whether to open a pickle too, such as one from before `save` existed. A pickle
            can run any code, so allow only one that you trust.
        context: The functions that `ols` was given in its `context`, which a file cannot hold. Only
            the methods that take a frame need them.

    Returns:
        The result, with NumPy or JAX arrays as it had. Where JAX is not set to keep float64, such
        a result comes back with NumPy arrays and a warning.

    Raises:
        ValueError: If the file is damaged, is not one of ours, or has a newer format.
    """
    _check_path(path)
    name = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "the file"
    with _reading(path) as file:
        position = file.tell()
        start = file.read(len(ZIP_START))
        file.seek(position)
        if start == ZIP_START:
            return _load_archive(file, name, context or {})
        if not start:
            raise ValueError(f"{name} is empty")
        if allow_pickle:
            with _as_damage(
                f"{name} was not written by jaxlsq.save, and does not open as a pickle"
            ):
                return format0.Unpickler(file).load()
    if start.startswith(pickle.PROTO):
        raise ValueError(
            f"{name} is a pickle, which can run any code. If you trust it, pass allow_pickle=True."
        )
    raise ValueError(f"{name} was not written by jaxlsq.save, or its start is damaged")


def _check_path(path: object) -> None:
    is_binary_file = hasattr(path, "read") and not isinstance(path, io.TextIOBase)
    if not (isinstance(path, str | os.PathLike) or is_binary_file):
        raise TypeError(
            f"the first argument must be a path or a binary file, got {type(path).__name__}"
        )


def _load_archive(file: IO[bytes], name: str, context: Mapping[str, Any]) -> Any:
    damaged = f"{name} is damaged or cut short"
    with _as_damage(damaged):
        archive = zipfile.ZipFile(file)
        if (member := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{member} fails its checksum")
    if MANIFEST not in archive.namelist():
        raise ValueError(f"{name} was not written by jaxlsq.save: it is a zip with no {MANIFEST}")
    with _as_damage(damaged):
        manifest = json.loads(archive.read(MANIFEST))
        version = int(manifest["format"])
    state.check_format(version, name)
    with _as_damage(damaged):
        arrays = {
            member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
            for member in archive.namelist()
            if member.endswith(".npy")
        }
        return state.decode(manifest, arrays, context)


@contextlib.contextmanager
def _as_damage(message: str) -> Iterator[None]:
    """Bad bytes can raise almost anything. What the file is not to blame for passes through."""
    try:
        yield
    except ImportError, MemoryError, Warning, state.NewerFormatError:
        raise
    except Exception as error:
        raise ValueError(f"{message} ({type(error).__name__}: {error})") from error


def _reading(path: PathOrFile) -> contextlib.AbstractContextManager[IO[bytes]]:
    return open(path, "rb") if isinstance(path, str | os.PathLike) else contextlib.nullcontext(path)


@contextlib.contextmanager
def _writing(path: PathOrFile) -> Iterator[IO[bytes]]:
    """A file beside `path` that takes its place once it is whole."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must stay one.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {os.fspath(path)!r}: its folder does not exist")
    draft = target.with_name(f".jaxlsq-{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)

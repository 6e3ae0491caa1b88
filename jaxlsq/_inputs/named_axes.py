"""Axes are read by position, so arrays that name theirs, as xarray's do, must agree on them."""

from collections.abc import Hashable
from typing import Any

from .frames import index_of


def check_axes(X: Any, y: Any, weights: Any, *, several_targets: bool) -> None:
    """Refuse arguments whose axes would be paired although their names or coordinates differ."""
    given = {"X": X, "y": y, "weights": weights}
    named = {name: a for name, a in given.items() if _dims(a)}
    if not named:
        return
    after_rows = {"X": int(len(_dims(X)) > 1), "y": int(several_targets), "weights": 0}
    # From the rows outwards, which is how axes broadcast.
    axes = {name: _dims(a)[::-1][after_rows[name] :] for name, a in named.items()}
    for name, a in given.items():
        index = index_of(a)
        if index is not None and any(index.name in _dims(other) for other in named.values()):
            axes[name] = (index.name,)
    first, *others = axes
    for name in others:
        for own, other in zip(axes[first], axes[name], strict=False):
            if own != other:
                raise ValueError(_mismatch(first, own, name, other, rows=axes[first][0]))
            mine, theirs = _coordinates(given[first], own), _coordinates(given[name], own)
            if mine is not None and theirs is not None and not mine.equals(theirs):
                raise ValueError(
                    f"the coordinates of {own!r} differ between {first} and {name}, and entries "
                    "are paired by position. Call xarray.align first, and jaxlsq.xarray.fit to "
                    "match dimensions by name; or pass .values."
                )


def _dims(value: Any) -> tuple[Hashable, ...]:
    dims = getattr(type(value), "dims", None) and value.dims
    return dims if isinstance(dims, tuple) else ()


def _coordinates(value: Any, axis: Hashable) -> Any:
    return getattr(value, "indexes", {}).get(axis) if _dims(value) else index_of(value)


def _mismatch(first: str, own: Hashable, second: str, other: Hashable, *, rows: Hashable) -> str:
    return (
        f"axes are paired by position, which pairs {own!r} of {first} with {other!r} of {second}. "
        f"To match them by name, call jaxlsq.xarray.fit(X, y, dim={rows!r}). Otherwise order them "
        "as X [..., n, p] and y [..., n] or [..., n, k] with xarray's transpose, as in "
        f"y.transpose({rows!r}, ...) for many targets on one X; or pass .values."
    )

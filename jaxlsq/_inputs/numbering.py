"""The one place where labels on the host become numbers: of groups, clusters and levels alike."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals.stable.v2 as nw

from .._kernels import sizes
from .frames import EXACT_INTEGERS, backend_of, frame_names, plain_numbers, wrap
from .missing import is_masked, is_missing
from .times import on_clock_of, read_times, split_seconds


class Numbered(NamedTuple):
    """A column of labels. None, NaN, NaT, pandas' NA, a null and a masked entry are no labels."""

    distinct: np.ndarray  # sorted
    codes: np.ndarray  # the position of each row's label among those; −1 if it has none
    zone: str | None = None  # of `distinct`, if those are dates in UTC


def number(name: str, labels: Any) -> Numbered:
    """Number an array of any shape, a sequence, or a series of any library."""
    if frame_names(name, labels) is not None:
        raise TypeError(f"{name} must be one column of labels, got a frame")
    if (plain := plain_numbers(labels)) is not None:
        return _of_array(name, plain)
    if (series := wrap(name, labels)) is not None:
        return _of_series(name, series)
    if is_masked(labels):
        present = ~np.ma.getmaskarray(labels)
        return _with_gaps(_of_array(name, labels.data[present]), present)
    values = np.asarray(labels)
    if isinstance(labels, list | tuple) and _may_have_changed(values):
        values = np.array(labels, object)
    return _of_array(name, values)


def in_stated_order(name: str, labels: Any) -> np.ndarray:
    """The codes of `number`, but in an ordered category's own order."""
    codes = number(name, labels).codes
    series = None if plain_numbers(labels) is not None else wrap(name, labels)
    if series is None or not nw.is_ordered_categorical(series):
        return codes
    position = {label: i for i, label in enumerate(series.cat.get_categories().to_list())}
    distinct, first = np.unique(codes, return_index=True)
    stated = [position[label] for label in series[first[distinct >= 0]].to_list()]
    return np.append(np.argsort(np.argsort(stated)), -1).astype(np.int32).take(codes)


def _may_have_changed(values: np.ndarray) -> bool:
    """NumPy turns NaN among text into text, and rounds large integers that lie beside NaN."""
    if values.dtype.kind == "f":
        return bool((np.abs(values) >= EXACT_INTEGERS).any())
    return values.dtype.kind in "US"


def _with_gaps(found: Numbered, present: np.ndarray) -> Numbered:
    codes = np.full(present.shape, -1, np.int32)
    codes[present] = found.codes
    return found._replace(codes=codes)


def _through(found: Numbered, positions: np.ndarray) -> Numbered:
    """The labels at `positions` among those that were `found`. The position −1 has none."""
    return found._replace(codes=np.append(found.codes, np.int32(-1)).take(positions))


def _of_series(name: str, series: Any) -> Numbered:
    """Each library hashes its own text, without making a Python object of each label."""
    native, dtype = series.to_native(), series.dtype
    if dtype in (nw.Date, nw.Datetime, nw.Duration) or hasattr(getattr(native, "dtype", 0), "tz"):
        times = read_times(series)
        assert times is not None
        return _of_array(name, times.values)._replace(zone=times.zone)
    if backend_of(native) == "pandas" and not (dtype.is_numeric() or dtype == nw.Boolean):
        positions, labels = native.factorize()
        if dtype in (nw.Categorical, nw.Enum):
            return _through(number(name, labels.categories.take(labels.codes)), positions)
        return _through(_of_array(name, labels.to_numpy(object)), positions)
    if backend_of(native) == "pyarrow" and dtype == nw.Categorical:
        return number(name, native.cast(native.type.value_type))
    if series.null_count():
        present = ~series.is_null().to_numpy()
        if not present.any():
            return Numbered(np.empty(0, object), np.full(len(present), -1, np.int32))
        return _with_gaps(_of_series(name, series.drop_nulls()), present)
    if len(series) and dtype in (nw.String, nw.Categorical, nw.Enum):
        factorise = _factorise_polars if backend_of(native) == "polars" else _factorise_arrow
        positions, items = factorise(native)
        return _through(_of_array(name, np.array(items, object)), positions)
    if dtype in (nw.Int128, nw.UInt128):
        return _of_array(name, np.array(series.to_list(), object))
    return _of_array(name, series.to_numpy())


def _factorise_arrow(text: Any) -> tuple[np.ndarray, list[str]]:
    """The position of each label among the distinct ones, and those, in any order."""
    chunks = text.dictionary_encode().unify_dictionaries().chunks
    return np.concatenate([c.indices.to_numpy() for c in chunks]), chunks[0].dictionary.to_pylist()


def _factorise_polars(text: Any) -> tuple[np.ndarray, list[str]]:
    """The same. Polars takes longer to find labels than to look them up, and a sample has most."""
    text = text.cast(str)

    def look_up(text: Any, among: Any) -> tuple[np.ndarray, list[str]]:
        known = among.unique(maintain_order=True)
        numbers = type(text)(np.arange(len(known), dtype=np.int32))
        found = text.replace_strict(known, numbers, default=-1, return_dtype=numbers.dtype)
        return found.to_numpy(writable=True), known.to_list()

    is_long = len(text) >= sizes.MANY_LABELS
    positions, items = look_up(text, text.gather_every(sizes.LABEL_STRIDE) if is_long else text)
    if len(missed := np.flatnonzero(positions < 0)):
        more, others = look_up(rest := text.gather(missed), rest)
        positions[missed], items = more + len(items), items + others
    return positions, items


def _of_array(name: str, values: np.ndarray) -> Numbered:
    if values.dtype.kind in "OT":
        return _of_objects(name, values.astype(object, copy=False))
    if values.dtype.kind in "iu" and values.size:
        low, high = values.min(), values.max()
        if int(high) - int(low) < min(sizes.DENSE_SPAN * values.size, np.iinfo(values.dtype).max):
            offsets = values - low if low else values
            seen = np.zeros(int(high - low) + 1, bool)
            seen[offsets] = True
            distinct = np.flatnonzero(seen).astype(values.dtype) + low
            codes = seen.cumsum(dtype=np.int32) - 1
            return Numbered(distinct, codes.take(offsets.astype(np.intp, copy=False)))
    if not (present := values == values).all():  # NaN and NaT
        return _with_gaps(_of_array(name, values[present]), present)
    distinct, inverse = np.unique(values, return_inverse=True)
    return Numbered(distinct, inverse.astype(np.int32).reshape(values.shape))


def _of_objects(name: str, values: np.ndarray) -> Numbered:
    """Hashing Python objects is many times faster than sorting them."""
    items = values.ravel().tolist()
    try:
        ordered = sorted(itertools.filterfalse(is_missing, set(items)))
    except TypeError as error:
        raise TypeError(f"the labels of {name} must be of one type: {error}") from None
    position = {item: i for i, item in enumerate(ordered)}
    codes = np.fromiter(map(position.get, items, itertools.repeat(-1)), np.int32, len(items))
    return Numbered(np.fromiter(ordered, object, len(ordered)), codes.reshape(values.shape))


def number_pairs(
    first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of two arrays of codes: each half of their sorted distinct pairs, and the pairs' codes."""
    present, radix = (first >= 0) & (second >= 0), int(second.max(initial=0)) + 1
    packed = first[present].astype(np.int64) * radix + second[present]
    pairs, codes, _ = _with_gaps(_of_array("the pairs", packed), present)
    return pairs // radix, pairs % radix, codes


def renumber(asked: Numbered, known: np.ndarray, zone: str | None = None) -> np.ndarray:
    """For each distinct label of `asked`, its position among the `known` ones, or −1.

    Times are equal if they are the same instant or span, whatever their type, unit and zone.
    """
    times = read_times(known)
    if times is None:
        own, other = known.tolist(), list(asked.distinct)
        other = other if asked.distinct.dtype.kind in "Mm" else asked.distinct.tolist()
    else:
        own, is_zoned = _instants(times.values), (zone or times.zone) is not None
        if asked.distinct.dtype.kind == times.values.dtype.kind and (asked.zone or not is_zoned):
            other = _instants(asked.distinct)
        else:
            found = (on_clock_of(known, zone, label) for label in asked.distinct)
            other = [None if time is None else _instants(np.array([time]))[0] for time in found]
    position = {label: i for i, label in enumerate(own)}
    return np.array([position.get(label, -1) for label in other], np.int32)


def _instants(values: np.ndarray) -> list[Hashable]:
    return list(zip(*(part.tolist() for part in split_seconds(values)), strict=True))

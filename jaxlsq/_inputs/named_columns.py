"""Columns by name, from a frame, a dict, records or a single row. It needs no frame library."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .frames import backend_of, check_indexes, column_at, frame_names, index_of, position_of
from .messages import listing


def is_single(value: Any) -> bool:
    """Whether `value` is one number, text, time or label, and not a column of them."""
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return isinstance(value, str | bytes) or not is_sized


def _as_record(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if index_of(value) is not None and value.ndim == 1:
        return dict(value.items())
    return None


def _as_dict(value: Any) -> Mapping[Any, Any] | None:
    """A dict of columns or of single values, from one record or from a list of them."""
    if (record := _as_record(value)) is not None:
        return record
    if not (isinstance(value, list | tuple) and value and _as_record(value[0]) is not None):
        return None
    records = [record for item in value if (record := _as_record(item)) is not None]
    if len(records) < len(value):
        return None
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def holds_records(value: Any, names: Sequence[str]) -> bool:
    """Whether `value` gives these columns by name, although it is no frame.

    A pandas series may be a row or a column. It is a row if its index holds the names.
    """
    if index_of(value) is None:
        first = value[0] if type(value) in (list, tuple) and value else value
        return isinstance(first, Mapping) or (
            (record := _as_record(first)) is not None and set(names) <= set(map(str, record))
        )
    if value.ndim != 1 or not names:
        return False
    # The numbers in a column's index could match the name of a single column such as 0.
    may_be_row = len(names) > 1 or value.index.inferred_type == "string"
    return may_be_row and set(names) <= set(map(str, value.index))


class NamedColumns:
    """The columns of `frame`, each in the container in which it came.

    The named levels of a pandas index count as columns, but are not among `names`.
    """

    def __init__(self, frame: Any) -> None:
        self.backend, self.index = backend_of(frame), None
        self._frame, self._given = frame, None
        if (names := frame_names("frame", frame)) is not None:
            self.names, self.rows, self.index = names, len(frame), index_of(frame)
        elif (given := _as_dict(frame)) is not None:
            self.names, self._given = tuple(map(str, given)), list(given.values())
            columns = {f"column {k!r}": v for k, v in given.items() if not is_single(v)}
            lengths = {name: len(column) for name, column in columns.items()}
            if len(set(lengths.values())) > 1:
                found = listing([f"{name} has {length}" for name, length in lengths.items()])
                raise ValueError(f"all columns must have the same number of rows, but {found}")
            check_indexes(**columns)
            self.rows = next(iter(lengths.values()), 1)
            indexes = (index_of(column) for column in columns.values())
            self.index = next((index for index in indexes if index is not None), None)
        else:
            raise TypeError(
                "frame must be a pandas, Polars or Arrow frame, a dict of columns, or a list of "
                f"records; got {type(frame).__name__}"
            )
        levels = () if self.index is None else self.index.names
        self._levels = {str(name): i for i, name in enumerate(levels) if name is not None}
        self._known = {*self.names, *self._levels}

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def native(self, name: str) -> Any:
        """One column. A single value stands for the same value in every row."""
        if name not in self:
            raise ValueError(f"the frame has no column {name!r}; it has {listing(self.names)}")
        if name not in self.names:
            assert self.index is not None
            return self.index.get_level_values(self._levels[name]).to_series(self.index, name)
        position = position_of(name, self.names)
        if self._given is None:
            return column_at(self._frame, position)
        column = self._given[position]
        if is_single(column):
            return [column[()] if isinstance(column, np.ndarray) else column] * self.rows
        return column

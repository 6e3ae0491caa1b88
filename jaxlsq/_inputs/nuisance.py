"""Read `absorb`, `controls` and instruments."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, is_jax, is_tracer, lift, namespace, only
from .._models.partialling import Nuisance
from .._runners.compiling import compiled_anywhere
from .arguments import common_batch
from .call import Call
from .clusters import device_codes
from .conversion import ArrayInput, as_array, narrow
from .frames import check_indexes, check_integers, column_names, frame_names, to_numbers
from .keys import encode, key_columns
from .labels import Keys
from .numbering import number

# A frame, dict or tuple holds several factors. A tuple in place of one factor is an interaction.
type AbsorbOption = Any


class Factors(NamedTuple):
    """Each factor's name, with its levels; None if they were traced, and so are not known."""

    names: tuple[str, ...]
    levels: tuple[Keys | None, ...]


def factor_columns(absorb: AbsorbOption, **given: Any) -> dict[str, dict[str, Any]]:
    """For each factor, by its name, the columns of labels whose combinations are its levels."""
    if isinstance(absorb, Mapping):
        named = {str(name): part for name, part in absorb.items()}
    elif frame_names("absorb", absorb) is not None:
        named = key_columns(absorb, **given)
    else:
        parts = absorb if isinstance(absorb, tuple) and _are_columns(absorb) else (absorb,)
        names = [_name_of(part, j) for j, part in enumerate(parts)]
        if len(set(names)) < len(names):
            names = [f"{name}_{j}" for j, name in enumerate(names)]
        named = dict(zip(names, parts, strict=True))
    if not named or any(isinstance(part, str) for part in named.values()):
        raise TypeError(
            "absorb must hold a label for each row, or be a tuple, dict or frame of such columns; "
            f"got {absorb!r:.60}. Only ols looks up columns by name, as in 'y ~ x | firm'."
        )
    factors = {}
    for name, part in named.items():
        is_several = isinstance(part, Mapping) or (isinstance(part, tuple) and _are_columns(part))
        factors[name] = key_columns(part, **given) if is_several else {name: part}
        for column in factors[name].values():
            check_indexes(**given, absorb=column)
    return factors


def _are_columns(parts: tuple[Any, ...]) -> bool:
    return all(hasattr(part, "__len__") and not isinstance(part, bytes) for part in parts) and not (
        len(parts) > 8 and isinstance(parts[0], str)
    )


def _name_of(part: Any, position: int) -> str:
    if isinstance(part, tuple) and _are_columns(part):
        names = [column_names(column) for column in part]
        return ":".join(name[0] for name in names if name) if all(names) else f"factor{position}"
    return (column_names(part) or (f"factor{position}",))[0]


def read_nuisance(
    call: Call,
    factors: Mapping[str, Mapping[str, Any]],
    controls: Array | None,
    instruments: Array | None,
    *,
    counts: ArrayInput | None,
    target_weights: Array | None,
    drops: bool,
) -> tuple[Call, Nuisance, Factors]:
    """The call, with any leading axes that these add to its batch."""
    coded = {name: _codes(name, columns, call.n, drops) for name, columns in factors.items()}
    batches = {"X and y": call.layout.batch}
    batches |= {f"the factor {name}": codes.shape[:-1] for name, (codes, _, _) in coded.items()}
    columns = {"controls": controls, "instruments": instruments, "weights": target_weights}
    repeats = None if counts is None else _counts(counts, call, drops)
    batches |= {} if repeats is None else {"counts": repeats.shape[:-1]}
    batches |= {name: a.shape[:-2] for name, a in columns.items() if a is not None}
    batch, layout = common_batch(batches), call.layout

    def aligned(name: str, a: Array | None) -> Array | None:
        if a is None or (name == "controls" and not a.shape[-1] and not call.intercept):
            return None
        a = narrow(name, a, layout.dtype, -2) if layout.device else a
        return lift(a.astype(layout.dtype), len(batch) + 2)

    nuisance = Nuisance(
        codes=tuple(lift(codes, len(batch) + 1) for codes, _, _ in coded.values()),
        controls=aligned("controls", controls),
        instruments=aligned("instruments", instruments),
        counts=None if repeats is None else lift(repeats, len(batch) + 1),
        target_weights=_without_gaps(aligned("weights", target_weights), drops),
        sizes=tuple(max(count, 1) for _, count, _ in coded.values()),
        drops=drops,
    )
    # A source's batch is that of its arrays, so one of them has to show the new axes.
    min_obs: Any = np.full(batch, call.min_obs, np.int32) if batch != layout.batch else call.min_obs
    call = dataclasses.replace(call, layout=layout._replace(batch=batch), min_obs=min_obs)
    return call, nuisance, Factors(tuple(coded), tuple(keys for _, _, keys in coded.values()))


def _counts(given: ArrayInput, call: Call, drops: bool) -> Array:
    """`[..., n]`. Traced ones cannot raise, so what is no count becomes −1, which is invalid."""
    counts = as_array("counts", given)
    if counts.shape[-1:] != (call.n,) or counts.dtype.kind == "c":
        raise ValueError(
            f"counts must be whole numbers of shape [..., {call.n}], got {counts.shape}"
        )
    counts = _without_gaps(counts.astype(call.layout.dtype), drops)
    is_count = (counts >= 0) & (counts < np.inf) & (counts == namespace(counts).floor(counts))
    if not is_jax(counts) and not (is_count | (counts != counts)).all():
        raise ValueError("counts must be whole numbers, and not negative; for shares, use weights")
    return only(is_count, counts, -1)


def _without_gaps[T: Array | None](weights: T, drops: bool) -> T:
    return trees.map(lambda w: only(w == w, w, 0), weights) if drops else weights


def split_weights(weights: Any, X: Any, y: Any) -> tuple[Any, Array | None]:
    """Weights for the rows, or else for each target: those end in the shape `[n, k]` of y."""
    if (
        weights is None
        or np.ndim(weights) < 2
        or np.ndim(y) != (2 if X is None else max(np.ndim(X), 2))
    ):
        return weights, None
    n, k = shape = np.shape(y)[-2:]
    if n == k or np.shape(weights)[-2:] != shape:  # A last axis of n is that of the rows.
        return weights, None
    check_indexes(y=y, weights=weights)
    names = column_names(y)
    if names is not None and set(column_names(weights) or ()) == set(names):
        weights = to_numbers("weights", weights, names)
    return None, read_columns("weights", weights, n)


def read_columns(name: str, value: ArrayInput | None, n: int | None, **given: Any) -> Array | None:
    """`[..., n, c]`. A 1-D array is one column."""
    if value is None:
        return None
    check_indexes(**given, **{name: value})
    array = as_array(name, value)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim < 2 or (n is not None and array.shape[-2] != n):
        raise ValueError(
            f"{name} must have shape [{n or 'n'}] or [..., {n or 'n'}, c], got {array.shape}"
        )
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got dtype {array.dtype}")
    if isinstance(array, np.ndarray):
        check_integers(name, array, -2)
    return array


def _codes(
    name: str, columns: Mapping[str, Any], n: int, drops: bool
) -> tuple[Array, int, Keys | None]:
    """The codes `[..., n]`, a bound on them, and the levels."""
    (own, first), *others = columns.items()
    shapes = {
        a.shape if hasattr(a, "shape") else np.shape(a)
        for a in columns.values()
        if not isinstance(a, list)
    }
    if any(shape[-1:] != (n,) for shape in shapes) or (
        isinstance(first, list) and np.shape(first)[-1] != n
    ):
        raise ValueError(
            f"the factor {name} of absorb must have a label for each of {n} rows; for several "
            "factors, pass a tuple"
        )
    if any(map(is_tracer, columns.values())):
        if any(is_jax(a) and a.dtype.kind not in "biu" for a in columns.values()):
            raise TypeError(f"the factor {name} of absorb must be integers when it is traced")
        if len(others) > 1:
            raise TypeError(f"the traced factor {name} of absorb can combine only two columns")
        ways = [a if is_jax(a) else number("absorb", a).codes for a in columns.values()]
        return compiled_anywhere(device_codes, *ways)[..., -1], n, None
    if not others and len(getattr(first, "shape", ())) > 1:
        distinct, codes, _ = number("absorb", first)
        keys = Keys({own: distinct})
    else:
        keys, codes = encode(columns, n)
    if not drops and codes.min(initial=0) < 0:
        raise ValueError(
            f"the factor {name} of absorb has a missing label; pass missing='drop' to leave out "
            "such rows"
        )
    return codes, len(keys), keys

"""A user's function, traced anew at each use but compiled only when what it computes has changed.

`jax.jit` knows a function by its identity. It would compile again for each new lambda, and would go
on using the old value of a global that the function reads. So a program is known here by its
operations, and the arrays that it closes over become arguments.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
lazy import hashlib

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from .._kernels.arrays import is_jax_array
from .compiling import compiled


@dataclasses.dataclass(frozen=True)
class _Operations:
    """A jaxpr that equals any other with the same text, embedded arrays and callbacks."""

    digest: bytes
    callbacks: tuple[Any, ...]
    jaxpr: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, jaxpr: Any) -> _Operations:
        digest, callbacks = hashlib.sha256(str(jaxpr).encode()), []
        for equation in _equations(jaxpr):
            for array in _embedded_arrays(equation):
                digest.update(_contents(array))
            if "callback" in equation.params:
                callbacks.append(equation.params["callback"])
        return cls(digest.digest(), tuple(callbacks), jaxpr)


class Program:
    """`function` of arrays like `examples`. Calling it gives its results as NumPy arrays."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        traced = jax.make_jaxpr(function)(*examples)
        self._operations = _Operations.of(traced.jaxpr)
        self._constants = jax.device_put(list(traced.consts))

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        results = compiled(_run, self._constants, *arguments, operations=self._operations)
        return [np.asarray(result) for result in results]

    def narrowings(self) -> list[np.dtype]:
        """The floating types to which it converts values of a wider one."""
        conversions = (
            (equation.invars[0].aval, equation.outvars[0].aval.dtype)
            for equation in _equations(self._operations.jaxpr)
            if equation.primitive.name == "convert_element_type"
        )
        return [
            new
            for old, new in conversions
            if all(jnp.issubdtype(dtype, jnp.floating) for dtype in (old.dtype, new))
            and new.itemsize < old.dtype.itemsize
            and not old.weak_type
        ]


def _run(constants: list[jax.Array], *arguments: jax.Array, operations: _Operations) -> list[Any]:
    return jax.core.eval_jaxpr(operations.jaxpr, constants, *arguments)


def _bodies(equation: Any) -> list[Any]:
    """The jaxprs inside an equation, such as a loop's body or the branches of a condition."""
    values = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [part for parts in values for part in parts if hasattr(part, "eqns")]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for body in _bodies(equation):
            yield from _equations(body)


def _embedded_arrays(equation: Any) -> list[Any]:
    """The arrays that an equation holds, and whose values its text leaves out."""
    literals = [atom.val for atom in equation.invars if hasattr(atom, "val") and atom.aval.shape]
    return literals + [array for body in _bodies(equation) for array in getattr(body, "consts", ())]


def _contents(array: Any) -> bytes:
    is_key = is_jax_array(array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()

"""JAX, imported when it is first used.

Loading and unloading JAX takes half a second, which is more than most scripts spend on all their
fits. Modest NumPy data need none of it. So the package takes these names from here, and uses them
only inside functions, and only for JAX arrays or to compile.
"""

import functools
import importlib
import operator
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["JaxArray", "ShapeDtypeStruct", "Tracer", "jax", "jnp", "lax"]


class _Module:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") and attribute != "__version_info__":
            raise AttributeError(attribute)  # Tools that inspect a module should not load JAX.
        return getattr(importlib.import_module(self.__name__), attribute)


class _Class(type):
    """Stands for a class of JAX's, which has no instances until someone has imported JAX."""

    def __instancecheck__(cls, value: object) -> bool:
        return "jax" in sys.modules and isinstance(value, _class_named(cls.__name__))


@functools.cache
def _class_named(name: str) -> type:
    return operator.attrgetter(name)(importlib.import_module("jax"))


if TYPE_CHECKING:
    import jax
    from jax import Array as JaxArray
    from jax import ShapeDtypeStruct
    from jax.core import Tracer

    # Their signatures name concrete classes, and so would refuse the package's `Array` protocol.
    jnp: Any
    lax: Any
else:
    jax, jnp, lax = map(_Module, ("jax", "jax.numpy", "jax.lax"))
    JaxArray, Tracer, ShapeDtypeStruct = (
        _Class(name, (), {"__module__": "jax"})
        for name in ("Array", "core.Tracer", "ShapeDtypeStruct")
    )

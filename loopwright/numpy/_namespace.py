"""Builds the public modules, by mapping each name in a NumPy module to its counterpart here."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from loopwright.numpy import _complex  # noqa: F401 (it fills COMPLEX_RULES)
from loopwright.numpy._core.arrays import Role, new_array
from loopwright.numpy._core.dispatch import lnp, override_of
from loopwright.numpy._core.fallbacks import call_numpy, fall_back
from loopwright.numpy._core.operands import UnsupportedError, operand, static
from loopwright.numpy._core.parts import has_complex
from loopwright.numpy._core.placement import is_traced
from loopwright.numpy._core.ufunc import ufunc_for
from loopwright.numpy._routines import (  # noqa: F401 (they fill OVERRIDES)
    calculus,
    creation,
    elementwise,
    joins,
    linalg,
    products,
    selection,
    shapes,
    shorthands,
    statistics,
    ufunc_methods,
)

# These never read an array's elements, so NumPy's own functions are exported unchanged.
_SETTINGS = {
    *("seterr", "geterr", "seterrcall", "geterrcall", "setbufsize", "getbufsize", "get_include"),
    *("set_printoptions", "get_printoptions", "printoptions", "show_config", "show_runtime"),
    *("isscalar", "iterable", "issubdtype", "isdtype", "promote_types", "info", "test"),
}


class _ScalarType(type):
    """The metaclass of `float32` and the like. Such a class is a dtype, and a call casts."""

    dtype: np.dtype[Any]

    def __call__(cls, *args: Any) -> Any:
        if not is_traced(args):
            return call_numpy(cls.dtype.type, args, {})
        if has_complex(args):
            return lnp.array(*args, cls.dtype)[()]
        value = operand(*args, cls.dtype)  # type: ignore[call-arg]
        return new_array(value, Role.ARRAY if value.shape else Role.SCALAR)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, cls.dtype.type)

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or issubclass(other, cls.dtype.type)

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, np.dtype):
            return other == cls.dtype
        return other is cls or other is cls.dtype.type

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)

    def __repr__(cls) -> str:
        return repr(cls.dtype.type)


_SCALAR_TYPES = {
    kind: _ScalarType(
        kind.__name__, (), {"dtype": np.dtype(kind), "__module__": "loopwright.numpy"}
    )
    for kind in {np.dtype(code).type for code in "?bhilqBHILQefd"}
}


class _Subscripted:
    """Wraps `r_`, `c_`, `mgrid` or `ogrid`, which are indexed instead of called."""

    def __init__(self, name: str) -> None:
        self._name, self._original = f"numpy.{name}", getattr(np, name)

    def __getitem__(self, key: Any) -> Any:
        make = self._original.__getitem__
        if self._original not in (np.r_, np.c_) or not is_traced(key):
            return call_numpy(make, [static(key, self._name)], {})
        try:
            return joins.joined_by_key(self._original, key)
        except UnsupportedError:
            return fall_back(make, [key], {}, self._name)


def _counterpart(module: ModuleType, name: str) -> Any:
    found = getattr(module, name)
    if isinstance(found, np.ufunc):
        return ufunc_for(found)
    if isinstance(found, type):
        return _SCALAR_TYPES.get(found, found)
    if name in ("r_", "c_", "mgrid", "ogrid"):
        return _Subscripted(name)
    return override_of(found) if callable(found) and name not in _SETTINGS else found


def mirroring(module: ModuleType, namespace: dict[str, Any]) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that fills `namespace` from NumPy's `module`."""

    def look_up(name: str) -> Any:
        if name.startswith("_") and name != "__version__":
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace.setdefault(name, _counterpart(module, name))

    namespace["__dir__"] = lambda: sorted({*namespace["__all__"], *namespace})
    return look_up

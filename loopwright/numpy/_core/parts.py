"""Takes complex arrays and numbers apart, and puts them together."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import BaseArray, Role, as_result, new_array, role_of, snapshot
from loopwright.numpy._core.operands import promoted
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.pytrees import leaves_of, map_nested

_ARRAYS = (BaseArray, np.ndarray, np.generic)


def is_complex(x: Any) -> bool:
    if issubclass(type(x), _ARRAYS):
        return bool(x.dtype.kind == "c")
    return type(x) is complex


def has_complex(tree: Any) -> bool:
    return any(map(is_complex, leaves_of(tree)))


def parts_of(tree: Any) -> tuple[Any, Any]:
    """Returns copies of the real and imaginary parts of an array, a number or a nested list."""

    def part(x: Any, name: str) -> Any:
        if not isinstance(x, BaseArray):
            return getattr(x, name)
        if not is_complex(x):
            return x if name == "real" else new_array(np.zeros(x.shape, x.dtype), x._role)
        return new_array(snapshot(getattr(peek(x), name)), x._role)

    real, imag = (map_nested(lambda x, name=name: part(x, name), tree) for name in ("real", "imag"))  # type: ignore[misc]
    return real, imag


def complex_of(real: Any, imag: Any) -> Any:
    """Is the inverse of `parts_of`, for arrays and numbers."""
    if type(real) is float and type(imag) is float:
        return complex(real, imag)
    if role_of(real) is Role.NUMBER and role_of(imag) is Role.NUMBER:
        return new_array(Pair(*promoted(real, imag)), Role.NUMBER)
    pair = Pair(*promoted(real, imag, np.float32())[:2])
    return new_array(pair.settled()) if role_of(real) is Role.ARRAY else array_of(pair)


def array_of(pair: Pair) -> Any:
    return as_result(pair.settled())

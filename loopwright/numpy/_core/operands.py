"""Converts the arguments of NumPy functions to graph values, arrays or static Python values."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Traced, Value, as_value, is_float
from loopwright.graph.ops.pointwise import working
from loopwright.numpy._core import arrays
from loopwright.numpy._core.access import concrete, peek
from loopwright.numpy._core.arrays import NUMBERS, BaseArray, Role, new_array
from loopwright.numpy._core.devices import OnDevice, on_gpu
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.placement import is_traced, placed
from loopwright.numpy._core.pytrees import map_nested
from loopwright.numpy._core.tracing import is_differentiating


class UnsupportedError(Exception):
    """A traced implementation cannot handle these arguments, so the call falls back to NumPy."""


def static(tree: Any, purpose: str) -> Any:
    """Returns the concrete value of an argument that cannot be traced, such as a shape."""
    if tree is None or type(tree) in NUMBERS:
        return tree

    def plain(x: Any) -> Any:
        return arrays.as_scalar(concrete(x, purpose), x._role) if isinstance(x, BaseArray) else x

    return map_nested(plain, tree)


def operand(x: Any, dtype: Any = None) -> Value:
    """Converts anything array-like to a graph value, cast to `dtype` if that is given."""
    if isinstance(x, BaseArray) and isinstance(value := peek(x), Traced):
        if type(value) is Pair:
            raise UnsupportedError
        value = placed(x) if type(value) is OnDevice else value
        if dtype is None or dtype is value.dtype:
            return value
    elif type(x) in (list, tuple) and is_traced(x):
        parts = [operand(item) for item in x]
        common = np.result_type(*(part.dtype for part in parts))
        value = G.stack([G.cast(part, common) for part in parts])
    elif type(x) in NUMBERS and dtype is not None:
        return np.asarray(x, dtype)
    elif isinstance(x, BaseArray | np.ndarray):
        value = placed(np.asarray(check_subclass(x)) if is_subclass(x) else x)
    else:
        value = x if isinstance(x, Traced) else on_gpu(np.asarray(x))
    try:
        return as_value(value) if dtype is None else _converted(as_value(value), np.dtype(dtype))
    except LoopwrightError:  # such as complex numbers or strings
        raise UnsupportedError from None


def _converted(value: Value, dtype: np.dtype[Any]) -> Value:
    """Casts as NumPy does. `G.cast` saturates floats, but NumPy wraps the CPU's raw result."""
    if not is_float(value.dtype) or dtype.kind not in "iu":
        return G.cast(value, dtype)
    whole: Any = np.dtype(np.int32 if dtype.itemsize < 4 or dtype == np.int32 else np.int64)
    with np.errstate(invalid="ignore"):
        for_nan, for_large = np.array([np.nan, np.inf]).astype(whole)
    real = G.cast(value, working(value.dtype))
    fits = G.less(real, float(np.iinfo(whole).max + 1))
    signed = G.where(fits, G.cast(real, whole), G.where(G.isnan(real), for_nan, for_large))
    if dtype == np.uint64:
        return G.where(G.greater_equal(real, 0), G.cast(real, dtype), G.cast(signed, dtype))
    return G.cast(signed, dtype)


def check_subclass(x: Any) -> Any:
    """Returns `x`, but refuses a matrix or a masked array, whose meaning would be lost."""
    if isinstance(x, np.matrix):
        raise LoopwrightError(
            "a numpy.matrix would lose its rules for `*` and for shapes here.\n  Take np.asarray "
            "of it, and multiply with `@`."
        )
    if is_subclass(x) and np.ma.is_masked(x):
        raise LoopwrightError(
            "a masked array would lose its mask here.\n  Use np.where with its mask, or its "
            "method filled."
        )
    return x


def as_array(x: Any) -> Any:
    """Converts anything array-like to a Loopwright array. A Python number gets a fixed dtype."""
    if isinstance(x, BaseArray):
        return new_array(peek(x), Role.SCALAR) if x._role is Role.NUMBER else x
    if is_traced(x):
        return new_array(operand(x))
    if isinstance(x, np.matrix) and is_differentiating():
        check_subclass(x)
    return (new_array if type(x) in (list, tuple, *NUMBERS) else arrays.shared_array)(np.asarray(x))


def weak_type(x: Any) -> Any:
    """Returns the dtype of `x`, or the weak type `int` or `float` for a Python number (NEP 50)."""
    if isinstance(x, BaseArray):
        is_weak = x._role is Role.NUMBER and x.dtype.kind != "b"
        return (float if x.dtype.kind == "f" else int) if is_weak else x.dtype
    if type(x) in (int, float):
        return type(x)
    return x.dtype if isinstance(x, np.ndarray | np.generic) else operand(x).dtype


def promoted(*given: Any) -> list[Value]:
    """Returns the operands as values of one dtype, by NumPy's promotion rules."""
    dtype, *others = types = list(map(weak_type, given))
    if isinstance(dtype, type) or any(other is not dtype for other in others):
        dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in types))
    return [operand(x, dtype) for x in given]


def common_values(*given: Any, dtype: Any = None) -> list[Value]:
    """Like `promoted`, for functions in which a Python float counts as a float64 array."""
    if dtype is None:
        return promoted(*map(as_array, given))
    return [operand(x, dtype) for x in given]


def is_subclass(x: Any) -> bool:
    """Whether `x` is a subclass of `ndarray`. Converting one drops what it adds, such as a mask."""
    return isinstance(x, np.ndarray) and type(x) is not np.ndarray

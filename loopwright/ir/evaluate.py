"""Evaluates one expression node with NumPy, on arrays or on scalars.

The rest of the compiler is tested against this, so it shares no code with the index algebra.
Call it under `np.errstate(all="ignore")`: overflow and NaN are results like any other.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright.dtypes import DType
from loopwright.ir.expr import TRANSCENDENTALS, Apply, Bitcast, Call, Cast, Const, Expr, Op, Select
from loopwright.ir.functions import FUNCTIONS
from loopwright.runtime.externs import c_function

Array = NDArray[Any]
Meaning = Callable[..., Any]


def meaning(node: Expr) -> Meaning:
    """Returns the function that computes the value of `node` from the values of its operands."""
    dtype = node.type.numpy
    match node:
        case Const(_, value):
            number = dtype.type(value if node.type.is_float else _wrapped(int(value), node.type))
            return lambda: number
        case Apply(op) if op in TRANSCENDENTALS or op is Op.POWER:
            return partial(_in_float64, FUNCTIONS[op].evaluate, dtype)
        case Apply(op):
            return FUNCTIONS[op].evaluate
        case Select():
            return np.where
        case Cast(target):
            return partial(converted, target=target)
        case Bitcast():
            return lambda value: value.view(dtype)
        case Call(_, name, library, operands):
            types = [np.ctypeslib.as_ctypes_type(x.type.numpy) for x in (node, *operands)]
            return np.vectorize(c_function(name, library, types), [dtype])
    raise TypeError(type(node))


def call_on_arrays(
    name: str, library: str, arrays: Sequence[Array], scalars: Sequence[Any]
) -> None:
    """Calls a C function with a pointer to each contiguous array, and then with NumPy scalars."""
    types = [np.ctypeslib.as_ctypes_type(x.dtype) for x in scalars]
    function = c_function(name, library, [None, *[ctypes.c_void_p] * len(arrays), *types])
    function(*(x.ctypes.data for x in arrays), *(x.item() for x in scalars))


def converted(values: Any, target: DType) -> Any:
    """Casts as `Cast` does: a float saturates at an integer's limits, unlike with `astype`."""
    if values.dtype.kind not in "iub" and target.kind in ("int", "uint", "index"):
        return _saturated(target, values)
    return values.astype(target.numpy)


def _in_float64(function: Meaning, dtype: np.dtype[Any], *operands: Any) -> Any:
    return function(*(operand.astype(np.float64) for operand in operands)).astype(dtype)


def _wrapped(value: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (value - low) % (high - low + 1) + low


def _saturated(target: DType, values: Any) -> Any:
    values = values.astype(np.float64)
    low, high = (target.numpy.type(limit) for limit in target.limits)
    inside = np.where((values > float(low)) & (values < float(high)), values, 0)
    whole = np.where(values >= float(high), high, inside.astype(target.numpy))
    return np.where(values <= float(low), low, whole)

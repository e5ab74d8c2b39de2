"""What each kind of arithmetic means, in NumPy, on arrays and on scalars alike.

This is the yardstick for the rest of the compiler, so it shares nothing with the index algebra.
Call it under `np.errstate(all="ignore")`: overflow and NaN are results like any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright.dtypes import DType
from loopwright.ir.expr import TRANSCENDENTALS, Apply, Bitcast, Call, Cast, Const, Expr, Op, Select
from loopwright.runtime.externs import c_function

Array = NDArray[Any]
Meaning = Callable[..., Any]


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def float_power(x: Any, y: Any) -> Any:
    """C's `pow`. NumPy may take a square root for `** 0.5`, which differs at -0.0 and -inf."""
    if (is_root := y == 0.5).any():
        x = np.where(is_root & ((x == 0) | np.isinf(x)), np.abs(x), x)
    return np.power(x, y)


def _popcount(x: Any) -> Any:
    return np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype)


_FUNCTIONS: Mapping[Op, Meaning] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOORDIV: np.floor_divide,
    Op.MOD: np.remainder,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.POPCOUNT: _popcount,
    Op.CHECKED: lambda index, _: index,
    Op.ROUNDED: np.positive,
    Op.SQRT: np.sqrt,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.ROUND: np.rint,
    Op.FMOD: np.fmod,
    Op.COPYSIGN: np.copysign,
    Op.POWER: float_power,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.LOG2: np.log2,
    Op.LOG10: np.log10,
    Op.TANH: np.tanh,
    Op.SIGMOID: _sigmoid,
    Op.ERF: np.vectorize(math.erf, [np.float64]),
    Op.SIN: np.sin,
    Op.COS: np.cos,
}


def meaning(node: Expr) -> Meaning:
    """The function from the values of the operands of `node` to its own."""
    dtype = node.type.numpy
    match node:
        case Const(_, value):
            number = dtype.type(value if node.type.is_float else _wrapped(int(value), node.type))
            return lambda: number
        case Apply(op) if op in TRANSCENDENTALS or op is Op.POWER:
            return partial(_in_float64, _FUNCTIONS[op], dtype)
        case Apply(op):
            return _FUNCTIONS[op]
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


def converted(values: Any, target: DType) -> Any:
    """What `Cast` gives. Out of an integer's range, `astype` gives whatever the CPU does."""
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

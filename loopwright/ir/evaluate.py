"""Evaluates expressions with NumPy, at many points at once.

This is the yardstick for the rest of the compiler, so it shares nothing with the index algebra.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright.dtypes import DType
from loopwright.ir.expr import Apply, Cast, Const, Expr, Op, Select

Array = NDArray[Any]

_FUNCTIONS: Mapping[Op, Callable[..., Any]] = {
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
    Op.SQRT: np.sqrt,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.CHECKED: lambda index, _: index,
}


def compute(node: Expr, operands: list[Array], dtype: np.dtype[Any]) -> Array:
    """The value of a node that only does arithmetic, as an array of `dtype`."""
    with np.errstate(all="ignore"):
        match node:
            case Const(_, value):
                return np.asarray(
                    value if node.type.is_float else _wrapped(int(value), node.type), dtype
                )
            case Apply(op):
                return np.asarray(_FUNCTIONS[op](*operands), dtype)
            case Select():
                return np.asarray(np.where(operands[0], operands[1], operands[2]), dtype)
            case Cast(target, value) if value.type.is_float and target.kind in ("int", "uint"):
                return _saturated(operands[0].astype(np.float64), target)
            case Cast():
                return operands[0].astype(dtype)
    raise TypeError(type(node))


def _wrapped(value: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (value - low) % (high - low + 1) + low


def _saturated(values: Array, target: DType) -> Array:
    low, high = (target.numpy.type(limit) for limit in target.limits)
    inside = np.where((values > float(low)) & (values < float(high)), values, 0).astype(
        target.numpy
    )
    return np.where(values <= float(low), low, np.where(values >= float(high), high, inside))

"""Converters for arithmetic, logic, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from loopwright import dtypes
from loopwright import graph as G
from loopwright.bridges.common.tensors import UNARY, Tensor, real, wide
from loopwright.bridges.onnx.converters.operands import cast, graph_type
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.graph.ir.node import is_float
from loopwright.graph.passes.size_arithmetic import entries, is_small_integer
from loopwright.graph.passes.size_ratios import rounded_sizes
from loopwright.ir.sizes import Size, estimate

# Operators with no attributes, which are one call of a function.
_DIRECT: dict[str, Callable[..., Any]] = {
    **{name.capitalize(): function for name, function in UNARY.items()},
    "Add": G.add,
    "And BitwiseAnd": G.bitwise_and,
    "Div": lambda a, b: G.divide(a, b) if is_float(a.dtype) else G.trunc_divide(a, b),
    "Greater": G.greater,
    "GreaterOrEqual": G.greater_equal,
    "Identity": lambda x: x,
    "IsNaN": G.isnan,
    "Less": G.less,
    "LessOrEqual": G.less_equal,
    "Max": lambda *operands: reduce(G.maximum, operands),
    "Min": lambda *operands: reduce(G.minimum, operands),
    "Mul": G.multiply,
    "Not BitwiseNot": G.invert,
    "Or BitwiseOr": G.bitwise_or,
    "Sign": G.sign,
    "Softplus": G.softplus,
    "Sub": G.subtract,
    "Sum": lambda *operands: reduce(G.add, operands),
    "Where": G.where,
    "Xor BitwiseXor": G.bitwise_xor,
}
for _names, _function in _DIRECT.items():
    converts(*_names.split())(_function)


@converts("Equal")
def equal(a: Tensor, b: Tensor, *, assume: Assume) -> Tensor:
    """Exporters test a shape for -1 before they expand to it. Its sizes are assumed not to be."""
    is_test = isinstance(b, np.ndarray) and is_small_integer(b) and (b < 0).all()
    held: list[Any] = entries(a).ravel().tolist() if is_test and is_small_integer(a) else [None]
    if None not in held and all(type(n) is int or estimate(n) >= 0 for n in held):
        for size in (n for n in held if type(n) is Size):
            assume(size >= 0)
        a = np.array([n if type(n) is int else 0 for n in held], a.dtype).reshape(a.shape)
    return G.equal(a, b)


@converts("Mean")
def mean(*operands: Tensor) -> Tensor:
    return G.cast(G.divide(reduce(G.add, map(wide, operands)), len(operands)), operands[0].dtype)


@converts("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim and y.item() in (1, 2, 3):
        return G.cast(reduce(G.multiply, [wide(x)] * int(y.item())), x.dtype)
    base = wide(x)
    if (is_float(x.dtype) or is_float(y.dtype)) and not _holds(base.dtype, y):
        base = G.cast(x, "float64")
    return G.cast(G.power(base, G.cast(y, base.dtype)), x.dtype)


def _holds(dtype: np.dtype[Any], exponent: Tensor) -> bool:
    """Whether `dtype` is a float that holds `exponent` exactly, so that an odd one stays odd."""
    if not is_float(dtype):
        return False
    if isinstance(exponent, np.ndarray):
        return np.array_equal(exponent.astype(dtype), exponent)
    return np.can_cast(wide(exponent).dtype, dtype)


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: bool) -> Tensor:
    return G.fmod(a, b) if fmod else G.mod(a, b)


@converts("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return G.left_shift(x, y) if direction == "LEFT" else G.right_shift(x, y)


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool, detect_positive: bool) -> Tensor:
    if detect_negative == detect_positive:
        return G.isinf(x) if detect_positive else G.full(x.shape, False)
    return G.equal(x, math.inf if detect_positive else -math.inf)


@converts("Clip")
def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    """Clips `x`. For floats, an omitted bound is the largest finite number of its sign."""
    if is_float(x.dtype):
        largest = dtypes.parse(x.dtype).largest
        min, max = -largest if min is None else min, largest if max is None else max
    return G.clip(x, *(G.reshape(b, ()) if hasattr(b, "shape") else b for b in (min, max)))


_NARROW = "int8", "uint8", "float16", "bfloat16"


@converts("Cast", since=6)
@converts("CastLike")
def cast_to(
    x: Tensor,
    like: Tensor = None,
    *,
    assume: Assume,
    to: int = 0,
    saturate: bool = True,
    round_mode: Literal["up", "down", "nearest"] = "up",
) -> Tensor:
    """Casts `x`. It ignores `saturate` and `round_mode`, as 8-bit floats are not supported."""
    dtype = graph_type(to if like is None else like.dtype)
    if isinstance(x, np.ndarray) and x.ndim > 1 and x.dtype.name in _NARROW:
        x = G.constant(x)  # so that it stays narrow in memory
    return rounded_sizes(cast(x, dtype), assume)


@converts("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = graph_type(to)
    if dtype.kind == "b" and x.dtype.itemsize == 1:
        return G.cast(x, dtype)
    return G.bitcast(G.cast(x, "uint8") if x.dtype.kind == "b" else x, dtype)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return G.gelu(x, approximate == "tanh")


@converts("LeakyRelu")
@converts("PRelu", since=7)
def leaky_relu(x: Tensor, alpha: Tensor = 0.01) -> Tensor:
    return G.where(G.less(x, 0), G.multiply(x, alpha), x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return G.where(G.greater(x, alpha), x, 0)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    """Moves `x` towards 0 by `bias`, or gives 0 within `lambd` of 0. Integers use float64."""
    value = real(x)
    above = G.where(G.greater(value, lambd), value - bias, 0)
    return G.cast(G.where(G.less(value, -lambd), value + bias, above), x.dtype)


def _negative_part(x: Tensor) -> Tensor:
    """Zeroes the positive elements, whose `exp` could overflow and make the gradient 0 * inf."""
    return G.where(G.less(x, 0), wide(x), 0)


@converts("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return G.cast(G.where(G.less(x, 0), G.expm1(_negative_part(x)) * alpha, x), x.dtype)


@converts("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return G.cast(elu(wide(x), alpha) * gamma, x.dtype)


@converts("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return G.cast(G.where(G.less(x, 0), G.expm1(_negative_part(x) / alpha) * alpha, x), x.dtype)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return G.cast(G.clip(wide(x) * alpha + beta, 0, 1), x.dtype)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return G.cast(wide(x) * hard_sigmoid(wide(x), 1 / 6, 0.5), x.dtype)


@converts("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return G.silu(x) if alpha == 1 else G.cast(wide(x) * G.sigmoid(wide(x) * alpha), x.dtype)


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return G.cast(wide(x) / (1 + G.abs(wide(x))), x.dtype)

"""Quantized values as integer *steps* and a scale, and the products that can use those directly.

A model in the QDQ format says `MatMul(DequantizeLinear(a), DequantizeLinear(b))`, and means a
product of integers that is scaled afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along
from loopwright.bridges.onnx.converters.operands import cast
from loopwright.graph.ir.node import CONSTANT, Node, bind
from loopwright.graph.ops.pointwise import BITCAST, CAST
from loopwright.graph.ops.views import RESHAPE, TRANSPOSE
from loopwright.graph.ops.widening import widened_operand

_MOST_TERMS = 2**31 // 255**2  # so that an int32 holds their sum


class Quantized(NamedTuple):
    steps: Tensor  # int32
    scale: Tensor  # float32, with no axes or with as many as the steps


def rounded(x: Tensor, zero: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Rounds `x`, adds the zero point, and saturates to the integer `dtype`.

    An int8 is made from a uint8, which `centered` then reads: x86 multiplies only those quickly.
    """
    if dtype == np.int8:
        shifted = 128 if zero is None else G.add(G.cast(zero, "int16"), 128)
        return G.bitcast(G.bitwise_xor(rounded(x, shifted, np.dtype(np.uint8)), 128), dtype)
    return G.cast(G.round(x) if zero is None else G.add(G.round(x), G.cast(zero, x.dtype)), dtype)


def ratio(x: Tensor, scale: Tensor) -> Tensor:
    """Returns `x / scale`. The scaled sums of a product of integers get one factor instead."""
    if isinstance(x, Node) and x.primitive is G.multiply.primitive and not scale.ndim:
        sums, factor = x.operands
        is_whole = sums.primitive is CAST and sums.operands[0].dtype == np.int32
        if is_whole and factor.primitive is CONSTANT and widened_operand(x) is None:
            return sums * G.divide(factor.params["array"], scale)
    return G.divide(x, scale)


def centered(x: Tensor, zero: Tensor) -> Tensor:
    """Returns `x - zero` as int32. Weights become a node, so that they stay narrow in memory."""
    if (unsigned := _as_rounded(x)) is not None:
        x, zero = (
            unsigned,
            G.cast(G.add(G.cast(0 if zero is None else zero, "int16"), 128), "uint8"),
        )
    if isinstance(zero, np.ndarray) and not zero.any():
        zero = None
    if isinstance(x, np.ndarray) and x.ndim > 1:
        if isinstance(zero, np.ndarray) and x.itemsize == 1:
            # With no zero point, a product needs no sums of its other operand.
            steps = x.astype(np.int16) - zero.astype(np.int16)
            if x.size and steps.shape == x.shape and -128 <= steps.min() <= steps.max() <= 127:
                x, zero = steps.astype(np.int8), None
        x = G.constant(x)
    return cast(x, "int32") if zero is None else G.subtract(cast(x, "int32"), cast(zero, "int32"))


def scaled_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Calls `graph.matmul`, on integers if both operands are dequantized."""
    are_matrices = min(a.ndim, b.ndim) > 1
    if are_matrices and (x := _quantized(a, [a.ndim - 1])) and (y := _quantized(b, [b.ndim - 2])):
        return G.cast(G.matmul(x.steps, y.steps), "float32") * (x.scale * y.scale)
    return G.matmul(a, b)


def scaled_conv(x: Tensor, weights: Tensor, bias: Tensor, *options: object) -> Tensor:
    """Calls `graph.conv`, on integers if both operands are dequantized."""
    image, kernel = _quantized(x, []), _quantized(weights, range(1, weights.ndim))
    is_plain = bias is None or (bias.shape, bias.dtype) == (weights.shape[:1], x.dtype)
    if not (image and kernel and is_plain) or image.scale.ndim:
        return G.conv(x, weights, bias, *options)  # type: ignore[arg-type]
    sums = G.conv(image.steps, kernel.steps, None, *options)  # type: ignore[arg-type]
    scale = along(G.reshape(kernel.scale, -1), 1, sums.ndim) if kernel.scale.ndim else kernel.scale
    bias = None if bias is None else along(bias, 1, sums.ndim)
    terms = math.prod(weights.shape[1:])
    if (steps := _whole_steps(bias, image.scale * scale, terms)) is not None:
        sums, bias = sums + steps, None
    y = G.cast(sums, "float32") * (image.scale * scale)
    return y if bias is None else y + bias


def _whole_steps(bias: Tensor, scale: Tensor, terms: int) -> Tensor:
    """Returns the int32 that `bias` was dequantized from, if it has the scale of the sums."""
    if not (isinstance(bias, np.ndarray) and not isinstance(scale, Node)):
        return None
    steps = np.round(bias.astype(np.float64) / scale)
    fits = (abs(steps) < 2**31 - terms * 255**2).all()
    return steps.astype(np.int32) if fits and np.allclose(steps * scale, bias, 3e-7, 0) else None


def _as_rounded(x: Tensor) -> Node | None:
    """Returns the uint8 that `rounded` made the int8 `x` from, if it did."""
    if not (isinstance(x, Node) and x.primitive is BITCAST and x.dtype == np.int8):
        return None
    if (flipped := x.operands[0]).primitive is not G.bitwise_xor.primitive:
        return None
    unsigned, mask = flipped.operands
    return unsigned if np.array_equal(mask.params.get("array"), 128) else None  # type: ignore[arg-type]


def _quantized(x: Tensor, summed: Sequence[int]) -> Quantized | None:
    """Splits `x` if it is made of bytes, and its scale is the same along the `summed` axes."""
    terms = math.prod(x.shape[d] for d in summed)
    if type(terms) is not int or terms > _MOST_TERMS or not (found := _split(x)):
        return None
    return found if not found.scale.ndim or all(found.scale.shape[d] == 1 for d in summed) else None


def _split(x: Tensor) -> Quantized | None:
    if not isinstance(x, Node) or x.dtype != np.float32:
        return None
    if x.primitive in (RESHAPE, TRANSPOSE) and (inner := _split(x.operands[0])):
        if x.primitive is RESHAPE and inner.scale.ndim:
            return None
        return Quantized(*(bind(x.primitive, y, **x.params) if y.ndim else y for y in inner))
    if x.primitive is not G.multiply.primitive or widened_operand(x) is None:
        return None
    wide, scale = x.operands
    if wide.primitive is not CAST or not _is_difference_of_bytes(steps := wide.operands[0]):
        return None
    shape = (1,) * (x.ndim - scale.ndim) + scale.shape
    return Quantized(steps, G.reshape(scale, shape if scale.ndim else ()))


def _is_difference_of_bytes(steps: Node) -> bool:
    """Whether `steps` is as `centered` makes it, and so lies between -255 and 255."""
    value, *zero = steps.operands if steps.primitive is G.subtract.primitive else [steps]
    if (
        value.primitive is not CAST
        or value.dtype != np.int32
        or value.operands[0].dtype.itemsize > 1
    ):
        return False
    limits = np.iinfo(value.operands[0].dtype)
    return all(
        x.operands[0].dtype == limits.dtype
        if x.primitive is CAST
        else "array" in x.params
        and np.isin(x.params["array"], range(limits.min, limits.max + 1)).all()
        for x in zero
    )

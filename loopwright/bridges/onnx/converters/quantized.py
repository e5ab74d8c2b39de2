"""Converters for linear quantization to 4, 8 and 16 bits. Integer products accumulate in int32."""

from __future__ import annotations

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, require, require_shape, wide
from loopwright.bridges.onnx.converters.block_quantized import FOUR_BITS, dequantized_blocks
from loopwright.bridges.onnx.converters.operands import cast, graph_type
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.bridges.onnx.converters.steps import centered, ratio, rounded
from loopwright.bridges.onnx.converters.windows import WindowAttributes, conv
from loopwright.graph.ir.node import Node
from loopwright.graph.ops.views import with_shape
from loopwright.ops.definitions.arguments import one_axis
from loopwright.ops.definitions.extents import replaced


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shapes a per-tensor, per-axis or per-block scale or zero point to broadcast with `x`."""
    if parameter.size == 1:
        return G.reshape(parameter, ())
    d = one_axis(axis, x.ndim)
    if block_size:
        repeated = G.repeat(parameter, block_size, d)
        lengths = replaced(repeated.shape, d, x.shape[d])
        return with_shape(repeated, tuple(lengths))
    problem = f"{parameter.shape} does not fit axis {d} of {x.shape}."
    require_shape(parameter.shape, (x.shape[d],), problem)
    return along(parameter, d, x.ndim)


@converts("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    version: int,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,  # it applies only to 8-bit floats
) -> Tensor:
    """Divides 16-bit floats in float32 before opset 23, and in their own precision from then on."""
    dtype = graph_type(output_dtype or (np.dtype(np.uint8) if zero is None else zero.dtype))
    require(dtype.kind in "iu", f"it cannot quantize to {dtype}.")
    real = graph_type(precision or (scale if version >= 23 else wide(scale)).dtype)
    steps = ratio(G.cast(x, real), _spread(cast(scale, real), x, axis, block_size))
    return rounded(wide(steps), None if zero is None else _spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype, is_single = graph_type(output_dtype or scale.dtype), scale.size == 1
    d = 0 if is_single else one_axis(axis, x.ndim)
    if block_size and not is_single:
        shape = tuple(replaced(x.shape, d, (x.shape[d] + block_size - 1) // block_size))
        for given in (y for y in (scale, zero) if y is not None):
            require_shape(
                given.shape, shape, f"{given.shape} does not fit the blocks of {x.shape}."
            )
    is_blocked = block_size and not is_single and x.shape[d] % block_size == 0
    if x.dtype.name in FOUR_BITS and x.ndim > 1 and not isinstance(zero, Node):
        if is_blocked and block_size % 8 == 0:
            return G.cast(dequantized_blocks(x, scale, zero, d, block_size), dtype)
        if not block_size and x.shape[other := int(d == 0)] % 8 == 0 < x.size:
            own = (y if y is None else _spread(_usable(y), x, d) for y in (scale, zero))
            scale, zero = (y if y is None or not y.ndim else y[(None,) * d] for y in own)
            return G.cast(dequantized_blocks(x, scale, zero, other, x.shape[other]), dtype)
    if is_blocked:
        split = (*x.shape[:d], x.shape[d] // block_size, block_size, *x.shape[d + 1 :])
        own = (y if y is None else G.expand_dims(_usable(y), d + 1) for y in (scale, zero))
        return G.reshape(G.cast(_scaled(G.reshape(_usable(x), split), *own), dtype), x.shape)
    own = (y if y is None else _spread(_usable(y), x, axis, block_size) for y in (scale, zero))
    return G.cast(_scaled(_usable(x), *own), dtype)


def _scaled(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    if x.dtype.itemsize <= 2 and x.dtype.kind in "iu":
        steps = G.cast(centered(x, zero), "float32")
    else:
        steps = cast(x, "float32") if zero is None else cast(x, "float32") - cast(zero, "float32")
    return steps * cast(scale, "float32")


def _usable(x: Tensor) -> Tensor:
    """Gives an array of a type that only NumPy has, such as int4, a type that graphs have."""
    if x.dtype.name in FOUR_BITS:
        return x.astype(np.int8)
    return x if x.dtype.itemsize > 1 or x.dtype.kind in "iu" else cast(x, "float32")


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> Tensor:
    low, high, byte = G.minimum(G.min(x), 0), G.maximum(G.max(x), 0), np.dtype(np.uint8)
    scale = G.where(G.equal(low, high), 1, G.divide(G.subtract(high, low), 255))
    zero = rounded(G.divide(G.negative(low), scale), None, byte)
    return rounded(G.divide(x, scale), zero, byte), scale, zero


def _centered(x: Tensor, zero: Tensor) -> Tensor:
    require(x.dtype.kind in "iu", f"the element type {x.dtype} is unsupported.")
    return centered(x, zero)


def _by_row(parameter: Tensor, a: Tensor) -> Tensor:
    """Shapes a vector with one number, or with one for each row of `a`, to broadcast with `a`."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return G.reshape(parameter, () if parameter.size == 1 or a.ndim == 1 else (parameter.size, 1))


@converts("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    return G.matmul(_centered(a, _by_row(a_zero, a)), _centered(b, b_zero))


@converts("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    factor = wide(_by_row(a_scale, a)) * wide(b_scale) / wide(_by_row(y_scale, a))
    y = G.multiply(matmul_integer(a, b, a_zero, b_zero), factor)
    return rounded(y, _by_row(y_zero, a), graph_type(y_zero.dtype))


@converts("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, *, window: WindowAttributes
) -> Tensor:
    weights = _centered(w, None if w_zero is None else _spread(w_zero, w, 0))
    return conv(_centered(x, x_zero), weights, window=window)


@converts("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor = None,
    *,
    window: WindowAttributes,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, window=window)
    sums = sums if bias is None else sums + along(bias, 1, sums.ndim)
    y = G.multiply(sums, x_scale * _spread(w_scale, sums, 1) / y_scale)
    return rounded(y, y_zero, y_zero.dtype)

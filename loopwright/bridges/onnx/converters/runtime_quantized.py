"""Converters for the operators that ONNX Runtime's quantiser writes.

Products are in integers. Any other operator dequantizes, computes in float32 and quantizes again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape, scaled, wide
from loopwright.bridges.onnx.converters.elementwise import leaky_relu
from loopwright.bridges.onnx.converters.quantized import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
)
from loopwright.bridges.onnx.converters.recurrent import (
    RecurrentAttributes,
    RecurrentOperands,
    lstm_with,
)
from loopwright.bridges.onnx.converters.registry import CONVERTERS, Assume, converts
from loopwright.bridges.onnx.converters.runtime_attention import HeadAttributes, self_attention
from loopwright.bridges.onnx.converters.runtime_norms import embedded
from loopwright.bridges.onnx.converters.windows import WindowAttributes, average_pool
from loopwright.graph.ir.node import broadcast_shapes


@converts("com.microsoft.QuantizeLinear")
def quantize_linear(x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1) -> Tensor:
    return quantize(x, scale, zero, version=13, axis=axis)


@converts("com.microsoft.DequantizeLinear")
def dequantize_linear(x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1) -> Tensor:
    return dequantize(x, scale, zero, axis=axis)


def _check_one_number(*parameters: Tensor) -> None:
    for x in parameters:
        if x is not None:
            problem = f"a scale or a zero point must be one number, got the shape {x.shape}."
            require_shape(x.shape, (1,) * x.ndim, problem)


def _real(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Dequantizes with one scale for the whole tensor."""
    require(x.dtype.kind in "iu", f"a quantized input cannot be {x.dtype}.")
    _check_one_number(scale, zero)
    return dequantize(x, scale, zero)


def _quantized(y: Tensor, scale: Tensor, zero: Tensor, like: Tensor) -> Tensor:
    """Quantizes with one scale. Without a zero point, the result has the dtype of `like`."""
    _check_one_number(scale, zero)
    return quantize_linear(y, scale, np.zeros((), like.dtype) if zero is None else zero)


def _binary(
    function: Callable[..., Tensor],
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor = None,
) -> Tensor:
    y = function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _quantized(y, y_scale, y_zero, a)


converts("com.microsoft.QLinearAdd")(partial(_binary, G.add))
converts("com.microsoft.QLinearMul")(partial(_binary, G.multiply))


@converts("com.microsoft.QLinearWhere")
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    choose = partial(G.where, condition)
    return _binary(choose, a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero)


@converts("com.microsoft.QLinearSigmoid")
def sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor = None
) -> Tensor:
    return _quantized(G.sigmoid(_real(x, x_scale, x_zero)), y_scale, y_zero, x)


@converts("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantized(leaky_relu(_real(x, x_scale, x_zero), alpha), y_scale, y_zero, x)


@converts("com.microsoft.QLinearSoftmax")
def softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    y = CONVERTERS["Softmax"](_real(x, x_scale, x_zero), axis=axis, version=opset)
    return _quantized(y, y_scale, y_zero, x)


@converts("com.microsoft.QLinearConcat")
def concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    require(triples and len(triples) % 3 == 0, "each part needs a scale and a zero point.")
    parts = (_real(*triples[n : n + 3]) for n in range(0, len(triples), 3))
    return G.concatenate([_quantized(x, y_scale, y_zero, y_zero) for x in parts], axis)


@converts("com.microsoft.QLinearAveragePool")
def quantized_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor = None,
    *,
    window: WindowAttributes,
    assume: Assume,
    count_include_pad: bool = False,
    channels_last: bool = False,
) -> Tensor:
    channels = -1 if channels_last else 1
    image = G.moveaxis(_real(x, x_scale, x_zero), channels, 1)
    y = average_pool(image, window=window, assume=assume, count_include_pad=count_include_pad)
    return _quantized(G.moveaxis(y, 1, channels), y_scale, y_zero, x)


@converts("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: bool = False,
) -> Tensor:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _quantized(G.mean(_real(x, x_scale, x_zero), axes, True), y_scale, y_zero, x)


@converts("com.microsoft.QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor = None,
    y_scale: Tensor = None,
    y_zero: Tensor = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    """Adds `c` to the integer sums. Without `y_scale`, the result is float32."""
    require(a.ndim == b.ndim == 2, f"it takes matrices, got the shapes {a.shape} and {b.shape}.")
    require((y_scale is None) == (y_zero is None), "it needs y_scale and y_zero_point, or neither.")
    _check_one_number(a_scale, a_zero)
    left, right = G.transpose(a) if transA else a, G.transpose(b) if transB else b
    sums = matmul_integer(left, right, a_zero, b_zero)
    if c is not None:
        problem = f"C has the shape {c.shape}."
        require_shape(broadcast_shapes(c.shape, sums.shape), sums.shape, problem)
        sums = G.add(sums, c)
    y = G.multiply(G.cast(sums, "float32"), G.multiply(scaled(a_scale, alpha), b_scale))
    return y if y_scale is None else _quantized(y, y_scale, y_zero, a)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor = None,
    b_zero: Tensor = None,
    bias: Tensor = None,
) -> Tensor:
    _check_one_number(a_zero)
    sums = G.cast(matmul_integer(a, b, a_zero, b_zero), "float32")
    y = G.multiply(sums, G.multiply(wide(a_scale), wide(b_scale)))
    return G.cast(y if bias is None else G.add(y, wide(bias)), a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor = None, bias: Tensor = None
) -> Tensor:
    steps, a_scale, a_zero = dynamic_quantize(a)
    return matmul_to_float(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("com.microsoft.QAttention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor = None,
    x_zero: Tensor = None,
    weight_zero: Tensor = None,
    past: Tensor = None,
    *,
    heads: HeadAttributes,
    assume: Assume,
    past_present_share_buffer: Literal[0] = 0,
    do_rotary: Literal[0] = 0,
) -> Tensor:
    packed = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(packed, mask_index, past, heads, assume)


@converts("com.microsoft.QEmbedLayerNormalization")
def embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
) -> Tensor:
    tables: tuple[tuple[Tensor, ...], ...] = (
        (words, word_scale, word_zero),
        (positions, position_scale, position_zero),
        (segments, segment_scale, segment_zero),
    )

    def look_up(n: int, rows: Tensor) -> Tensor:
        table, scale, zero = tables[n]
        return _real(G.take(table, rows, 0), scale, zero)  # so the table stays in bytes

    weights = _real(gamma, gamma_scale, gamma_zero), _real(beta, beta_scale, beta_zero)
    return embedded(look_up, (input_ids, None, segment_ids), *weights, mask, epsilon)[:2]


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    layer: RecurrentAttributes,
    input_forget: bool = False,
) -> Tensor:
    """Quantizes the whole input once, and the hidden state at each step."""
    require(not layer.layout, "the attribute layout is unsupported.")
    w_rows, r_rows = (G.transpose(weights, (0, 2, 1)) for weights in (w, r))  # as LSTM has them
    given = RecurrentOperands(x, w_rows, r_rows, b, lengths, initial_h, initial_c, peepholes)
    return lstm_with(
        lambda d, inputs, bias: dynamic_matmul(inputs, w[d], w_scale[d], w_zero[d], bias),
        lambda d, h: dynamic_matmul(h, r[d], r_scale[d], r_zero[d]),
        given,
        layer,
        input_forget,
    )

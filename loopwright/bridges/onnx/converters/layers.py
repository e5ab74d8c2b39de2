"""Converters for matrix products, softmax and normalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, require, require_shape, scaled, wide
from loopwright.bridges.onnx.converters.operands import graph_type
from loopwright.bridges.onnx.converters.reductions import log_sum_exp
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.bridges.onnx.converters.shapes import flatten
from loopwright.bridges.onnx.converters.steps import scaled_matmul
from loopwright.graph.ir.node import broadcast_shapes, is_float
from loopwright.graph.ops.reductions import center
from loopwright.ir.broadcasting import surely
from loopwright.ops.definitions.arguments import one_axis

converts("MatMul")(scaled_matmul)
converts("Einsum")(lambda *operands, equation: G.einsum(equation, *operands))


@converts("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float,
    beta: float,
    transA: bool,
    transB: bool,
    version: int,
) -> Tensor:
    def times(x: Tensor, factor: float) -> Tensor:
        is_exact = is_float(x.dtype) or factor == int(factor)
        return scaled(x if is_exact else G.cast(x, "float64"), factor)

    are_matrices = b.ndim == 2 and (a.ndim == 2 or version >= 29)
    require(are_matrices, f"it takes matrices, got the shapes {a.shape} and {b.shape}.")
    left = G.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a
    y = times(wide(scaled_matmul(left, G.transpose(b) if transB else b)), alpha)
    if c is not None and beta:
        require_shape(broadcast_shapes(c.shape, y.shape), y.shape, f"C has the shape {c.shape}.")
        y = G.add(y, times(wide(c), beta))
    return G.cast(y, a.dtype)


def _determinant(matrices: Tensor) -> Tensor:
    return np.asarray(np.linalg.det(matrices.astype(np.float64))).astype(matrices.dtype)


@converts("Det")
def det(x: Tensor) -> Tensor:
    require_shape(x.shape[-2:], x.shape[-1:] * 2 or (1,), f"the shape {x.shape} is not square.")
    return G.host(_determinant, [x], [(x.shape[:-2], x.dtype)])


def _softmax(x: Tensor, axis: int) -> Tensor:
    """Computes softmax. As in ONNX, float16 rounds at each step, unless the sum could overflow."""
    if x.dtype != np.float16 or not surely(x.shape[axis] <= int(np.finfo(np.float16).max)):
        return G.softmax(x, axis)
    powers = G.exp(x - G.max(x, axis, True))
    return G.divide(powers, G.sum(powers, axis, True))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    peak, rest = log_sum_exp(wide(x), [axis])
    shift = G.where(G.isinf(peak), np.nan, peak)  # as in Softmax, an infinity makes its row NaN
    return G.cast(wide(x) - shift - rest, x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if 0 in x.shape:
        return x
    places = along(G.arange(x.shape[axis]), axis, x.ndim)
    return G.cast(G.equal(G.argmax(x, axis, True), places), x.dtype)


def _by_rows(formula: Callable[..., Any], x: Tensor, *, axis: int, version: int) -> Tensor:
    """Applies `formula` along `axis`. Before opset 13, a row is all the axes from `axis` on."""
    d = one_axis(axis, x.ndim)
    if version >= 13 or d == x.ndim - 1:
        return formula(x, d)
    return G.reshape(formula(flatten(x, axis=d), 1), x.shape)


converts("Softmax")(partial(_by_rows, _softmax))
converts("LogSoftmax")(partial(_by_rows, _log_softmax))
converts("Hardmax")(partial(_by_rows, _hardmax))


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Casts `x` to at least the precision that a norm's `stash_type` asks it to compute in."""
    dtype = graph_type(stash_type)
    require(is_float(dtype), f"stash_type must be a float, got {dtype}.")
    return G.cast(x, dtype) if dtype.itemsize == 8 else wide(x)


def _last_axes(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(one_axis(axis, x.ndim), x.ndim))


@converts("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    value, axes = _stashed(x, stash_type), _last_axes(x, axis)
    y = G.cast(G.layer_norm(value, scale, bias, axes, epsilon), x.dtype)
    statistics = G.mean(value, axes, True), G.rsqrt(G.var(value, axes, True) + epsilon)
    return y, *(G.cast(each, graph_type(stash_type)) for each in statistics)


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    y = G.rms_norm(_stashed(x, stash_type), scale, _last_axes(x, axis), epsilon)
    return G.cast(y, scale.dtype)


@converts("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    version: int = 21,
    stash_type: int = 1,
) -> Tensor:
    """Normalizes groups of channels. Before opset 21, `scale` and `bias` are per group."""
    groups = (num_groups, x.shape[1] // num_groups)
    value = G.reshape(_stashed(x, stash_type), (x.shape[0], *groups, *x.shape[2:]))
    each = (*(groups if version >= 21 else (num_groups, 1)), *[1] * (x.ndim - 2))
    weights = G.reshape(scale, each), G.reshape(bias, each)
    y = G.layer_norm(value, *weights, _last_axes(value, 2), epsilon)
    return G.cast(G.reshape(y, x.shape), x.dtype)


def _normalize(x: Tensor, scale: Tensor, bias: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    """Standardizes `x` over `axes`, then applies a scale and a bias for each channel (axis 1)."""
    return G.layer_norm(x, along(scale, 1, x.ndim), along(bias, 1, x.ndim), tuple(axes), eps)


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _normalize(x, scale, bias, range(2, x.ndim), epsilon)


@converts("BatchNormalization", since=7)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    outputs: int,
    training_mode: bool = False,
    spatial: Literal[1] = 1,
) -> Tensor:
    if not training_mode:
        require(outputs == 1, "its statistics are outputs only with training_mode=1 (opset 14).")
        return G.batch_norm(x, mean, var, scale, bias, epsilon)
    axes = [d for d in range(x.ndim) if d != 1]
    current = G.mean(wide(x), axes), G.var(wide(x), axes)
    running = (
        G.cast(G.add(wide(old) * momentum, new * (1 - momentum)), old.dtype)
        for old, new in zip((mean, var), current, strict=True)
    )
    return _normalize(x, scale, bias, axes, epsilon), *running


@converts("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    """Replaces ONNX's function, which before opset 29 is float32-only and loses precision."""
    value, chosen = wide(x), axes or None
    deviation = G.sqrt(G.var(value, chosen, True))
    return G.cast((value - center(value, chosen)) / (deviation + epsilon), x.dtype)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    value = wide(x)
    norm = G.sum(G.abs(value), axis, True) if p == 1 else G.sqrt(G.sum(value * value, axis, True))
    return G.cast(G.where(G.equal(norm, 0), 0, value / norm), x.dtype)


@converts("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    value = wide(x)
    widths = [*[(0, 0)] * (x.ndim - 1), ((size - 1) // 2, size // 2)]
    squares = G.windows(G.pad(G.moveaxis(value * value, 1, -1), widths), [size])
    sums = G.moveaxis(G.sum(squares, -1), -1, 1)
    return G.cast(value / G.power(bias + alpha / size * sums, beta), x.dtype)

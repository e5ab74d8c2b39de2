"""Converters for softmax and normalization. PyTorch decomposes most of their backward passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loopwright import graph as G
from loopwright.bridges.common.tensors import along, wide
from loopwright.bridges.torch.converters.operands import axes_of
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.graph.ops.reductions import center
from loopwright.ir.sizes import Dim, maximum


@converts("_softmax")
def _softmax(op: OpCall, x: Any, dim: int, half_to_float: bool) -> Any:
    return G.softmax(G.cast(x, op.dtype), axes_of(x, dim))


@converts("_softmax_backward_data")
def _softmax_backward(op: OpCall, gradient: Any, y: Any, dim: int, dtype: Any) -> Any:
    expected = G.sum(wide(gradient) * wide(y), axes_of(y, dim), True)
    return op.as_results(wide(y) * (wide(gradient) - expected))


@converts("_log_softmax")
def _log_softmax(op: OpCall, x: Any, dim: int, half_to_float: bool) -> Any:
    return G.log_softmax(G.cast(x, op.dtype), axes_of(x, dim))


def _statistics(x: Any, axes: Sequence[int], eps: float) -> tuple[Any, Any]:
    """Returns the mean and the reciprocal standard deviation, which the backward pass reads."""
    mean = center(wide(x), axes)  # more accurate than `G.mean`, but NaN if there is an infinity
    mean = G.where(G.isnan(mean), G.mean(wide(x), axes, True), mean)
    return mean, G.rsqrt(G.add(G.var(wide(x), axes, True), eps))


@converts("native_layer_norm")
def _layer_norm(
    op: OpCall, x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Any:
    axes = tuple(range(-len(shape), 0))
    return op.as_results(G.layer_norm(x, weight, bias, axes, eps), *_statistics(x, axes, eps))


@converts("native_group_norm")
def _group_norm(op: OpCall, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    batch, channels, area, groups, eps = rest
    shape = (groups, channels // groups)
    scale, shift = (p if p is None else G.reshape(p, (*shape, 1)) for p in (weight, bias))
    x = G.reshape(x, (batch, *shape, area))
    return op.as_results(G.layer_norm(x, scale, shift, (2, 3), eps), *_statistics(x, (2, 3), eps))


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    op: OpCall, x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> Any:
    """Returns batch norm for inference, and two saved statistics that are empty on the CPU."""
    found = zip((mean, G.rsqrt(G.add(wide(var), eps))), op.results[1:3], strict=True)
    saved = (
        G.full(y.shape, 0, y.dtype) if 0 in y.shape else G.cast(own, y.dtype) for own, y in found
    )
    return G.batch_norm(x, mean, var, weight, bias, eps), *saved


def _unbiasing(count: Dim, like: Any) -> Any:
    """Returns the factor that makes a variance of `count` elements unbiased."""
    if isinstance(count, int):
        return count / max(count - 1, 1)
    return G.divide(G.cast(count, like.dtype), maximum(count - 1, 1))


@converts("_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional")
def _training_batch_norm(op: OpCall, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """Returns batch norm and its saved statistics, then any updated running mean and variance."""
    *running, training, momentum, eps = rest
    if running and not training:
        mean, var = running
        return *_batch_norm(op, x, weight, bias, mean, var, momentum, eps), mean, var
    axes, count = (0, *range(2, x.ndim)), math.prod(x.shape[2:]) * x.shape[0]
    scale, shift = (p if p is None else along(p, 0, x.ndim - 1) for p in (weight, bias))
    found = G.mean(wide(x), axes), G.multiply(G.var(wide(x), axes), _unbiasing(count, wide(x)))
    updated = (
        wide(old) * (1 - momentum) + G.multiply(new, momentum)
        for old, new in zip(running, found, strict=False)
    )
    y = G.layer_norm(x, scale, shift, axes, eps)
    return op.as_results(y, *_statistics(x, axes, eps), *updated)

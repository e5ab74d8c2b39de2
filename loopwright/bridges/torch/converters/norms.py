"""Converters for softmax and normalization. PyTorch decomposes most of their backward passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loopwright import graph as G
from loopwright.bridges.common.tensors import wide
from loopwright.bridges.torch.converters.operands import axes_of
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.graph.ops.reductions import center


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
def _group_norm(
    op: OpCall,
    x: Any,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    shape = (groups, channels // groups)
    scale, shift = (p if p is None else G.reshape(p, (*shape, 1)) for p in (weight, bias))
    x = G.reshape(x, (batch, *shape, area))
    return op.as_results(G.layer_norm(x, scale, shift, (2, 3), eps), *_statistics(x, (2, 3), eps))


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    op: OpCall, x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> Any:
    """Also returns the two saved statistics, which are empty tensors on the CPU."""
    unused = (G.full(y.shape, 0, y.dtype) if 0 in y.shape else None for y in op.results[1:3])
    return G.batch_norm(x, mean, var, weight, bias, eps), *unused


def _by_batch(x: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, Any, Any]:
    axes, shape = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    scale, shift = (p if p is None else G.reshape(p, shape) for p in (weight, bias))
    return G.layer_norm(x, scale, shift, axes, eps), *_statistics(x, axes, eps)


@converts("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(
    op: OpCall, x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Any:
    return op.as_results(*_by_batch(x, weight, bias, eps))


@converts("_native_batch_norm_legit_functional")
def _tracked_batch_norm(
    op: OpCall,
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The last two results are the new running mean and the new, unbiased, running variance."""
    if not training:
        return *_batch_norm(op, x, weight, bias, mean, var, momentum, eps), mean, var
    axes, count = [0, *range(2, x.ndim)], math.prod(x.shape[2:]) * x.shape[0]
    found = G.mean(wide(x), axes), G.multiply(G.var(wide(x), axes), count / max(count - 1, 1))
    running = (
        wide(old) * (1 - momentum) + G.multiply(new, momentum)
        for old, new in zip((mean, var), found, strict=True)
    )
    return op.as_results(*_by_batch(x, weight, bias, eps), *running)

"""Operators along rows: softmax, the norms, and attention."""

from __future__ import annotations

import math
from typing import Any

from loopwright import dtypes
from loopwright.graph.composites.arithmetic import mean, rounded_once, rsqrt
from loopwright.graph.composites.shapes import moveaxis
from loopwright.graph.ir.node import Value, as_value
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops import reductions as r
from loopwright.graph.ops.products import matmul
from loopwright.graph.ops.views import reshape
from loopwright.ops._arguments import Axes


@rounded_once
def softmax(x: Any, axis: Axes = -1) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow on the way."""
    powers = p.exp(x - r.max(x, axis, True))
    return powers * (1 / r.sum(powers, axis, True))


@rounded_once
def log_softmax(x: Any, axis: Axes = -1) -> Any:
    """`x - log(sum(exp(x)))` along `axis`, without overflow on the way."""
    shifted = x - r.max(x, axis, True)
    return shifted - p.log(r.sum(p.exp(shifted), axis, True))


@rounded_once
def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))` along `axis`, without overflow on the way."""
    peak = r.max(x, axis, True)
    shift = p.where(p.abs(peak) < math.inf, peak, 0)
    total = r.sum(p.exp(x - shift), axis, keepdims)
    return p.log(total) + reshape(shift, total.shape)


@rounded_once
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, axis: Axes = -1, eps: float = 1e-5
) -> Any:
    """Standardizes along the axes named. `weight` and `bias` broadcast to `x`."""
    scaled = rms_norm(x - r.center(x, axis), weight, axis, eps)
    return scaled if bias is None else p.add(scaled, p.cast(bias, x.dtype))


@rounded_once
def rms_norm(x: Any, weight: Any = None, axis: Axes = -1, eps: float = 1e-5) -> Any:
    """Divides by the root mean square along the axes named."""
    scaled = x * rsqrt(mean(x * x, axis, True) + eps)
    return scaled if weight is None else p.multiply(scaled, p.cast(weight, x.dtype))


@rounded_once
def batch_norm(
    x: Any, mean: Any, var: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Standardizes each channel, which is axis 1, by a given mean and variance."""

    def channels(value: Any) -> Value:
        return reshape(p.cast(value, x.dtype), (-1, *[1] * (x.ndim - 2)))

    scale = rsqrt(p.add(channels(var), eps))
    scale = scale if weight is None else p.multiply(scale, channels(weight))
    scaled = p.multiply(p.subtract(x, channels(mean)), scale)
    return scaled if bias is None else p.add(scaled, channels(bias))


@rounded_once
def attention(q: Any, k: Any, v: Any, mask: Any = None, scale: float | None = None) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v`. Leading dimensions broadcast.

    `scale` defaults to 1 / sqrt(depth). A bool `mask` is true where a query may see a key, and a
    key that it hides may hold anything, even NaN. A query that sees none gives zeros.
    """
    scores = attention_scores(q, p.cast(k, q.dtype), mask, scale)
    return softmax_average(scores, p.cast(v, q.dtype))


def attention_scores(q: Any, k: Any, mask: Any, scale: float | None) -> Value:
    """A bool mask chooses and is not added, since NaN - inf is NaN."""
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = p.multiply(matmul(q, moveaxis(k, -1, -2)), factor)
    if mask is None:
        return scores
    if as_value(mask).dtype.kind == "b":
        return p.where(mask, scores, -math.inf)
    return p.add(scores, p.cast(mask, q.dtype))


def softmax_average(scores: Any, values: Any) -> Value:
    """`softmax(scores) @ values`, and zeros for a row of -inf."""
    peak = p.maximum(r.max(scores, -1, True), -dtypes.parse(scores.dtype).largest)
    powers = p.exp(p.subtract(scores, peak))
    scale_back = p.divide(1, p.maximum(r.sum(powers, -1, True), 0.5))  # a sum is 0, or at least 1
    return p.multiply(matmul(powers, values), scale_back)

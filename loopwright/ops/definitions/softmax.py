"""Softmax, and the operators that are built around one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.arguments import Axes, described, require_rank, some_axes
from loopwright.ops.definitions.extents import broadcast, require_broadcasts
from loopwright.ops.definitions.namespace import Array, Namespace, Scalar, Value
from loopwright.ops.definitions.normalization import stage_rows
from loopwright.ops.definitions.precision import element_type, rounded_once, working
from loopwright.ops.definitions.products import matmul, require_inner
from loopwright.ops.definitions.shapes import moveaxis


@rounded_once
def softmax(xp: Namespace, x: Value, axis: Axes = -1) -> Value:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow on the way."""
    axes = some_axes(axis, x.ndim)
    powers = xp.stage(xp.exp(x - _row_max(xp, x, axes)), "exp")
    return powers * stage_rows(xp, 1 / _row_sum(xp, powers, axes), axes, "reciprocal")


@rounded_once
def log_softmax(xp: Namespace, x: Value, axis: Axes = -1) -> Value:
    """`x - log(sum(exp(x)))` along `axis`, without overflow on the way."""
    axes = some_axes(axis, x.ndim)
    shifted = x - _row_max(xp, x, axes)
    return shifted - stage_rows(xp, xp.log(_row_sum(xp, xp.exp(shifted), axes)), axes, "log")


@rounded_once
def logsumexp(xp: Namespace, x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))` along `axis`, without overflow on the way."""
    peak = _row_max(xp, x, axes := some_axes(axis, x.ndim))
    shift = xp.where(xp.abs(peak) < math.inf, peak, 0)
    total = xp.sum(xp.exp(x - shift), axes, keepdims)
    return xp.log(total) + xp.reshape(shift, total.shape)


def attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: Scalar | None = None,
) -> Value:
    """`softmax(q @ k.T * scale + mask) @ v`. Leading dimensions broadcast.

    `scale` defaults to 1 / sqrt(depth). A bool `mask` is true where a query may see a key. If
    `causal`, query i sees only the keys up to i. A key that is hidden in either way may hold
    anything, even NaN. A query that sees no key gives zeros.
    """
    require_rank(q, 2, "(..., queries, depth)")
    require_rank(k, 2, "(..., keys, depth)")
    require_rank(v, 2, "(..., keys, width)")
    require_inner(q, -1, k, -1)
    require_inner(k, -2, v, -2)
    broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if mask is not None:
        if element_type(mask.dtype).kind in ("int", "uint"):
            raise LoopwrightError(
                f"mask must be bool or float, but {described(mask)} is {mask.dtype}."
            )
        require_broadcasts(mask, (*mask.shape[:-2], q.shape[-2], k.shape[-2]))
    dtype = element_type(xp.promote((q, k, v), is_fractional=True)[0].dtype)
    q, k, v = (xp.cast(x, working(dtype)) for x in (q, k, v))
    return xp.cast(softmax_average(xp, attention_scores(xp, q, k, mask, scale, causal), v), dtype)


def attention_scores(
    xp: Namespace, q: Value, k: Value, mask: Value, scale: Scalar | None, causal: bool = False
) -> Value:
    """Returns `q @ k.T * scale + mask`, with -inf where a bool mask or `causal` hides a key."""
    if scale is None and isinstance(depth := q.shape[-1], int):
        scale = max(depth, 1) ** -0.5
    factor = 1 / xp.sqrt(xp.cast(depth, q.dtype)) if scale is None else xp.cast(scale, q.dtype)
    scores = xp.multiply(matmul(xp, q, moveaxis(xp, k, -1, -2)), factor)
    if mask is not None and element_type(mask.dtype).kind != "bool":
        scores, mask = xp.add(scores, xp.cast(mask, q.dtype)), None
    if causal:
        queries, keys = (xp.arange(size) for size in scores.shape[-2:])
        is_past = xp.less_equal(keys, xp.reshape(queries, (*queries.shape, 1)))
        mask = is_past if mask is None else xp.bitwise_and(is_past, mask)
    # Hiding is a select, since NaN - inf is NaN. In the same stage, it would guard every term.
    scores = xp.stage(scores, "scores")
    return scores if mask is None else xp.stage(xp.where(mask, scores, -math.inf), "masked")


def softmax_average(xp: Namespace, scores: Value, values: Value) -> Value:
    """Returns `softmax(scores) @ values`, with zeros for a row of scores that are all -inf."""
    last = [scores.ndim - 1]
    peak = xp.maximum(xp.max(scores, last, True), -element_type(scores.dtype).largest)
    powers = xp.stage(xp.exp(xp.subtract(scores, stage_rows(xp, peak, last, "max"))), "exp")
    total = xp.maximum(_row_sum(xp, powers, last), 0.5)  # a sum is 0, or else at least 1
    scale = stage_rows(xp, xp.divide(1, total), last, "reciprocal")
    return xp.multiply(xp.stage(matmul(xp, powers, values), "product"), scale)


def _row_max(xp: Namespace, x: Value, axes: Sequence[int]) -> Value:
    return stage_rows(xp, xp.max(x, axes, True), axes, "max")


def _row_sum(xp: Namespace, x: Value, axes: Sequence[int]) -> Value:
    return stage_rows(xp, xp.sum(x, axes, True), axes, "sum")

"""Converters for operators whose output shapes depend on their data. They run in NumPy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, wide
from loopwright.bridges.onnx.converters.operands import number, on_host
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import Array

_REASON = "has a shape that depends on its data"


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    on_host(_REASON, x)
    return np.argwhere(x).T


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    on_host(_REASON, condition)
    require(condition.ndim == 1, f"its condition must be a vector, got {condition.shape}.")
    return G.take(G.reshape(x, -1) if axis is None else x, np.flatnonzero(condition), axis or 0)


@converts("Unique")
def unique(x: Tensor, *, sorted: bool, axis: int | None = None) -> Tensor:
    on_host(_REASON, x)
    _, firsts, inverse, counts = np.unique(wide(x), True, True, True, axis)
    order = np.arange(firsts.size) if sorted else np.argsort(firsts)
    values = np.take(x, firsts[order], axis)
    return values, firsts[order], np.argsort(order)[inverse.ravel()], counts[order]


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor = None,
    overlap: Tensor = None,
    threshold: Tensor = None,
    *,
    center_point_box: bool,
) -> Tensor:
    on_host(_REASON, boxes, scores, most, overlap, threshold)
    require(
        scores.ndim == 3 and boxes.shape == (*scores.shape[::2], 4),
        f"boxes of the shape {boxes.shape} do not fit scores of the shape {scores.shape}.",
    )
    a, b = boxes[..., :2], boxes[..., 2:]
    a, b = (a - b / 2, a + b / 2) if center_point_box else (a, b)
    lows, highs = np.minimum(a, b), np.maximum(a, b)
    count, limit = (0 if x is None else number(x) for x in (most, overlap))
    found = []
    for image, kind in np.ndindex(scores.shape[:2]):
        own = scores[image, kind]
        order = np.argsort(-own, kind="stable")
        order = order if threshold is None else order[own[order] > number(threshold)]
        kept = _survivors(lows[image], highs[image], order, limit)
        found += [(image, kind, box) for _, box in zip(range(count), kept, strict=False)]
    return np.array(found, np.int64).reshape(-1, 3)


def _survivors(lows: Array, highs: Array, order: Array, limit: float) -> Iterator[int]:
    """Yields, in `order`, each box whose IoU with every box kept so far is at most `limit`."""
    areas = (highs - lows).prod(-1)
    while order.size:
        best, rest = order[0], order[1:]
        yield best
        sides = np.minimum(highs[best], highs[rest]) - np.maximum(lows[best], lows[rest])
        shared = sides.clip(0).prod(-1)
        order = rest[~(shared / (areas[best] + areas[rest] - shared) > limit)]

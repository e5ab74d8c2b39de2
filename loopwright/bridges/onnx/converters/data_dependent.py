"""Converters for operators whose output shapes depend on their data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, wide
from loopwright.bridges.onnx.converters.operands import number
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import Array, Node
from loopwright.graph.ops.views import Span, sliced
from loopwright.ops.definitions.arguments import one_axis


def _true_positions(x: Tensor) -> Tensor:
    """Returns the flat positions of the nonzero elements. The others go to one place past those."""
    if not isinstance(x, Node):
        return np.flatnonzero(x)
    is_kept = G.reshape(G.cast(x, "bool"), x.size)
    count = G.as_size(G.sum(is_kept), "nonzero")
    places = G.where(is_kept, G.cumsum(is_kept) - 1, count)
    return sliced(G.scatter(G.full(count + 1, 0), [places], G.arange(x.size)), [Span(0, count)])


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    rest, coordinates = _true_positions(x), list[Tensor]()
    for extent in x.shape[:0:-1]:
        coordinates.append(G.mod(rest, extent))
        rest = G.floor_divide(rest, extent)
    return G.stack([rest, *coordinates[::-1]])[: x.ndim]


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require(condition.ndim == 1, f"its condition must be a vector, got {condition.shape}.")
    return G.take(
        G.reshape(x, x.size) if axis is None else x, _true_positions(condition), axis or 0
    )


@converts("Unique")
def unique(x: Tensor, *, sorted: bool, axis: int | None = None) -> Tensor:
    length = x.size if axis is None else x.shape[one_axis(axis, x.ndim)]
    types = [(("unique",), "int64"), ((length,), "int64"), (("unique",), "int64")]
    firsts, inverse, counts = G.host(partial(_unique, sorted, axis), [wide(x)], types)
    return G.take(x, firsts, axis), firsts, inverse, counts


def _unique(is_sorted: bool, axis: int | None, x: Array) -> list[Array]:
    _, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(firsts.size) if is_sorted else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[inverse.ravel()], counts[order]]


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
    limits = [0 if x is None else x for x in (most, overlap)] + [threshold] * (
        threshold is not None
    )
    function = partial(_non_max_suppression, center_point_box)
    return G.host(function, [boxes, scores, *limits], [(("selected", 3), "int64")])


@np.errstate(invalid="ignore")  # two empty boxes have an IoU of 0 / 0, which suppresses nothing
def _non_max_suppression(
    center_point_box: bool,
    boxes: Array,
    scores: Array,
    most: Array,
    overlap: Array,
    threshold: Array | None = None,
) -> Array:
    require(
        scores.ndim == 3 and boxes.shape == (*scores.shape[::2], 4),
        f"boxes of the shape {boxes.shape} do not fit scores of the shape {scores.shape}.",
    )
    a, b = boxes[..., :2], boxes[..., 2:]
    a, b = (a - b / 2, a + b / 2) if center_point_box else (a, b)
    lows, highs = np.minimum(a, b), np.maximum(a, b)
    count, limit = number(most), number(overlap)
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

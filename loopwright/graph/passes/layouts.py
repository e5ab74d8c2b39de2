"""Chooses the order of each value's axes in memory, across the whole graph.

A convolution is rewritten to give its result with the channels last, followed by a transposition
that restores the order. The other rules push transpositions and reshapes towards the outputs, until
they cancel or a product absorbs them into its subscripts:

    relu(transpose(x)) -> transpose(relu(x))

So a convolutional network runs with its channels last, and converts only at its edges.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loopwright.graph.ir.dataflow import AnyGraph
from loopwright.graph.ir.node import Kind, Node, Shape, Value, bind
from loopwright.graph.ops.moves import CONCATENATE, GATHER, PAD
from loopwright.graph.ops.products import PRODUCT, contract, labels_of
from loopwright.graph.ops.reductions import ARGMAX, ARGMIN
from loopwright.graph.ops.views import (
    BROADCAST,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    WINDOWS,
    inverse,
    is_plain_reshape,
    reshape,
    runs,
    transpose,
)
from loopwright.graph.ops.widening import constants_of
from loopwright.graph.passes import cleanup, products
from loopwright.graph.passes.rewriting import known, rewritten, with_operands
from loopwright.graph.passes.widening import split_blocks
from loopwright.ir.sizes import estimate
from loopwright.target import Target


def choose_layouts(graph: AnyGraph, target: Target) -> AnyGraph:
    rules = (
        _absorb,
        split_blocks,
        products.share_repeats,
        _channels_last,
        products.drop_unit_windows,  # after the channels have moved, which needs the windows
        products.merge_rows,
        _sink_transposition,
        _reshape_first,
        _merge_last,
        _sink_reshape,
    )
    return rewritten(graph, (*cleanup.RULES, *rules))


def _absorb(node: Node) -> Value | None:
    """Folds a transposed operand into a product's subscripts."""
    if node.primitive is not PRODUCT or all(x.primitive is not TRANSPOSE for x in node.operands):
        return None
    *labels, result = labels_of(node.params["subscripts"])
    terms: list[Any] = []
    for x, own in zip(node.operands, labels, strict=True):
        is_moved = x.primitive is TRANSPOSE
        terms += (x.operands[0], _picked(own, inverse(x.params["axes"]))) if is_moved else (x, own)
    return contract(terms[0], terms[1], terms[2], terms[3], result)


def _channels_last(node: Node) -> Value | None:
    """Makes a convolution produce its output channels as the last axis.

    Constant weights are put in the order of the image in memory, so that the loops over
    neighbouring taps and channels can be joined.
    """
    if node.primitive is not PRODUCT or node.operands[0].primitive is not WINDOWS:
        return None
    (image, weights), (left, right, result) = node.operands, labels_of(node.params["subscripts"])
    own = [x for x in right if x not in left]
    wanted = [*(x for x in left if x in result), *own]
    places = [*range(image.operands[0].ndim), *(x.axis for x in image.params["windows"])]
    stored = sorted(right, key=lambda x: places[left.index(x)] if x in left else len(left))
    stored = list(right) if constants_of(weights) is None else stored
    if [*wanted, *stored] == [*result, *right]:
        return None
    product = contract(image, left, transpose(weights, _among(stored, right)), stored, wanted)
    return transpose(product, _among(result, wanted))


def _sink_transposition(node: Node) -> Value | None:
    """Rewrites f(transpose(x)) to transpose(f(x)), adjusting the axes that `f` names."""
    moved = [x for x in node.operands if x.primitive is TRANSPOSE]
    if not moved or not _is_worth_sinking(node, first := max(moved, key=_size)):
        return None
    primitive, params, order = node.primitive, dict(node.params), first.params["axes"]
    operands = [_before(x, first) for x in node.operands[: 1 if primitive is GATHER else None]]
    if node.kind is Kind.REDUCTION:
        params["axes"] = tuple(sorted(order[d] for d in params["axes"]))
    elif primitive in (CONCATENATE, GATHER):
        params["axis"] = order[params["axis"]]
        operands += node.operands[len(operands) :]
    elif primitive is WINDOWS:
        params["windows"] = tuple(x._replace(axis=order[x.axis]) for x in params["windows"])
    elif primitive in _PER_AXIS:
        params[_PER_AXIS[primitive]] = _picked(params[_PER_AXIS[primitive]], inverse(order))
    return transpose(bind(primitive, *operands, **params), [*order, *range(len(order), node.ndim)])


_PER_AXIS = {PAD: "widths", SLICE: "spans", BROADCAST: "shape"}


def _is_worth_sinking(node: Node, moved: Node) -> bool:
    """Whether sinking the transposition `moved` past `node` leaves less data to transpose."""
    if node.primitive is WINDOWS or node.ndim != moved.ndim:
        return node.primitive is WINDOWS
    if node.primitive is GATHER:
        return moved is node.operands[0] and [x.ndim for x in node.operands[1:]] == [1]
    unlike = (x for x in node.operands if (x.primitive, x.params) != (TRANSPOSE, moved.params))
    sizes = [_size(x) for x in unlike if known(x) is None]
    if node.kind is Kind.ELEMENTWISE:
        return max(sizes, default=0) < _size(moved) and moved.size == node.size
    if node.primitive is CONCATENATE:
        return 2 * sum(sizes) < sum(_size(x) for x in node.operands if known(x) is None)
    return node.kind is Kind.REDUCTION or node.primitive in _PER_AXIS


def _before(x: Node, moved: Node) -> Value:
    """Transposes `x` to the order of axes that `moved` had before its transposition."""
    if not x.ndim:
        return x
    return transpose(reshape(x, _to_rank(x.shape, moved.ndim)), inverse(moved.params["axes"]))


def _reshape_first(node: Node) -> Value | None:
    """Rewrites reshape(transpose(x)) to transpose(reshape(x)), if the merged axes are adjacent."""
    if not is_plain_reshape(node) or (moved := node.operands[0]).primitive is not TRANSPOSE:
        return None
    (x,), order = moved.operands, moved.params["axes"]
    long = [d for d, extent in enumerate(x.shape) if extent != 1]
    places: dict[int, int] = {}  # of each new axis, in the order of x
    for old, new in runs(moved.shape, node.shape):
        positions = [long.index(order[d]) for d in old]
        if positions != list(range(positions[0], positions[0] + len(old))):
            return None
        places |= dict.fromkeys(new, positions[0])
    for d in range(node.ndim):  # an axis of extent 1 stays behind the one before it
        places.setdefault(d, places.get(d - 1, -1))
    stored = sorted(range(node.ndim), key=places.__getitem__)
    return transpose(reshape(x, _picked(node.shape, stored)), inverse(stored))


def _merge_last(node: Node) -> Value | None:
    """Drops the first reshape of reshape(transpose(reshape(x))), if all it does is merge axes."""
    if node.primitive is not RESHAPE or (moved := node.operands[0]).primitive is not TRANSPOSE:
        return None
    if not is_plain_reshape(merged := moved.operands[0]):
        return None
    (x,), groups = merged.operands, list(runs(merged.operands[0].shape, merged.shape))
    if any(len(new) > 1 for _, new in groups) or all(len(old) == 1 for old, _ in groups):
        return None
    sources = {new[0]: old for old, new in groups}
    order = [d for axis in moved.params["axes"] for d in sources.get(axis, ())]
    return reshape(
        transpose(x, [*(d for d in range(x.ndim) if d not in order), *order]), node.shape
    )


def _sink_reshape(node: Node) -> Value | None:
    """Rewrites f(reshape(x)) to reshape(f(x)), so that an epilogue has its product's shape."""
    if not ((is_map := node.kind is Kind.ELEMENTWISE) or node.kind is Kind.REDUCTION):
        return None
    if not is_plain_reshape(first := max(node.operands, key=lambda x: (_size(x), x.depth))):
        return None
    (x,) = first.operands
    if x.primitive is TRANSPOSE or (is_map and first.shape != node.shape):
        return None
    if not is_map:
        kept = _shape_before(node.shape, first)
        axes = tuple(d for d, n in enumerate(kept or ()) if n != x.shape[d])
        if kept is None or (node.primitive in (ARGMAX, ARGMIN) and len(axes) != 1):
            return None
        return reshape(bind(node.primitive, x, axes=axes), node.shape)
    operands = []
    for other in node.operands:
        if (shape := _shape_before(other.shape, first)) is None or other.primitive is TRANSPOSE:
            return None
        operands.append(x if other is first else reshape(other, shape))
    return reshape(with_operands(node, *operands), node.shape)


def _shape_before(shape: Shape, reshaped: Node) -> Shape | None:
    """Returns the shape that an operand of `shape` needs if it moves before `reshaped`.

    `shape` broadcasts to the reshape's result, and the answer to its input. None if there is none.
    """
    if math.prod(shape) == 1:
        return () if not shape else (1,) * reshaped.operands[0].ndim
    before, own = list(reshaped.operands[0].shape), _to_rank(shape, reshaped.ndim)
    for old, new in runs(reshaped.operands[0].shape, reshaped.shape):
        if len(spread := {own[d] == 1 for d in new}) > 1:
            return None
        for d in old if True in spread else ():
            before[d] = 1
    return tuple(before)


def _size(x: Node) -> int:
    return estimate(x.size)


def _to_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _picked(items: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[n] for n in positions)


def _among(labels: Sequence[str], others: Sequence[str]) -> list[int]:
    return [others.index(x) for x in labels]

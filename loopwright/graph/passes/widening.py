"""Passes and rules that leave only the narrow form of a value in memory. Views move inwards:

transpose(cast(q) * scale) -> cast(transpose(q)) * transpose(scale)
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from loopwright.dtypes import BFLOAT16
from loopwright.graph.ir.dataflow import AnyGraph
from loopwright.graph.ir.node import CONSTANT, Array, Kind, Node, Value, compact, constant
from loopwright.graph.ir.replaying import replay
from loopwright.graph.ir.snapshots import evict
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.products import PRODUCT, contract, labels_of
from loopwright.graph.ops.views import (
    RESHAPE,
    SLICE,
    TRANSPOSE,
    Span,
    is_plain_reshape,
    reshape,
    runs,
    sliced,
    transpose,
)
from loopwright.graph.ops.widening import is_encoded, is_widening, widened_operand
from loopwright.graph.passes.rewriting import known, rewritten, with_operands
from loopwright.ir.sizes import Dim
from loopwright.target import Target
from loopwright.target.weights import STREAMED_BYTES

_HALVES = np.dtype([("low", "<u2"), ("high", "<u2")])


def narrow_constants(graph: AnyGraph, target: Target) -> AnyGraph:
    """Keeps large float32 weights as bfloat16 if that loses nothing.

    Most language models are trained so, and widened when they are exported.
    """

    def narrow(node: Node) -> Value | None:
        if (halves := _as_bfloat16(known(node))) is None:
            return None
        return cast(Node.of(CONSTANT, (), {"array": halves}), "float32")

    is_needed = not target.gpu and any(_may_be_bfloat16(known(x)) for x in graph.nodes)
    return rewritten(graph, (narrow,)) if is_needed else graph


def _may_be_bfloat16(array: Array | None) -> bool:
    if array is None or array.dtype != np.float32 or compact(array).nbytes < STREAMED_BYTES:
        return False
    return not array[(0,) * (array.ndim - 1)].view(_HALVES)["low"].any()


def _as_bfloat16(array: Array | None) -> Array | None:
    """Returns the high halves as a view, if all the low ones are zero."""
    if array is None or not _may_be_bfloat16(array):
        return None
    is_exact = not array.view(_HALVES)["low"].any()
    evict(array)
    return array.view(_HALVES)["high"].view(BFLOAT16.numpy) if is_exact else None


def widen_last(graph: AnyGraph, target: Target) -> AnyGraph:
    """Undoes what the layouts did to a widening: they move each reshape towards the outputs.

    Weights are folded after all for a reader that cannot decode them: a call, a sort, or a GPU.
    """

    def reshape_first(node: Node) -> Value | None:
        is_widened = node.primitive is RESHAPE and widened_operand(node.operands[0]) is not None
        return _viewed_inside(node) if is_widened else None

    def decode(node: Node) -> Value | None:
        if target.gpu and is_encoded(node):
            return replay([node], {})[0]
        needs_memory = "call" in node.params or node.kind is Kind.OPAQUE
        if not (needs_memory and any(map(is_encoded, node.operands))):
            return None
        wide = (constant(replay([x], {})[0]) if is_encoded(x) else x for x in node.operands)
        return Node.of(node.primitive, list(wide), node.params)

    needed = any(map(is_widening, graph.nodes))
    return rewritten(graph, (decode, reshape_first)) if needed else graph


def view_weights_first(node: Node) -> Value | None:
    """Applies a view of encoded weights to the constants that they are decoded from."""
    is_view = node.kind is Kind.VIEW and node.operands[0].kind is Kind.ELEMENTWISE
    return _viewed_inside(node) if is_view and is_encoded(node) else None


def split_blocks(node: Node) -> Value | None:
    """Gives a product an axis for each level of its weights' blocks, so no index is divided.

    product(x[m, 64], reshape(w[n, 2, 32])) -> product(reshape(x)[m, 2, 32], w[n, 2, 32])
    """
    if node.primitive is not PRODUCT:
        return None
    terms = labels_of(node.params["subscripts"])
    for side, merged in enumerate(node.operands):
        if not (is_plain_reshape(merged) and is_encoded(merged)):
            continue
        (blocked,), groups = merged.operands, list(runs(merged.operands[0].shape, merged.shape))
        if any(len(new) > 1 for _, new in groups) or all(len(old) == 1 for old, _ in groups):
            continue
        parts = {terms[side][new[0]]: old for old, new in groups}
        extents: dict[Hashable, Dim] = dict(enumerate(blocked.shape))
        for term, x in zip(terms, node.operands, strict=False):
            extents |= zip(term, x.shape, strict=True)
        left, right, made = ([d for x in term for d in parts.get(x, [x])] for term in terms)
        a, b = map(reshape, node.operands, ([extents[d] for d in own] for own in (left, right)))
        return reshape(contract(a, left, b, right, made), node.shape)
    return None


def _viewed_inside(view: Node) -> Value | None:
    """Applies `view` to the values that its operand is made of, unless one would have to grow."""

    def inside(x: Node) -> Value | None:
        if not x.ndim:
            return x
        if x.kind is Kind.ELEMENTWISE and is_widening(x):
            operands = [y for operand in x.operands if (y := inside(operand)) is not None]
            return with_operands(x, *operands) if len(operands) == len(x.operands) else None
        shape = (1,) * (view.operands[0].ndim - x.ndim) + x.shape
        return None if is_encoded(x) else _adapted(view, reshape(x, shape))

    result = inside(view.operands[0]) if is_widening(view.operands[0]) else None
    return result if result is not None and result.shape == view.shape else None


def _adapted(view: Node, x: Value) -> Value | None:
    """Applies `view` to a value that broadcasts to the view's own operand."""
    whole = view.operands[0].shape
    if view.primitive is TRANSPOSE:
        return transpose(x, view.params["axes"])
    if view.primitive is SLICE:
        axes = zip(view.params["spans"], x.shape, whole, strict=True)
        return sliced(x, [span if n == length else Span(0, 1) for span, n, length in axes])
    if not is_plain_reshape(view):
        return None
    after = list(view.shape)
    for old, new in runs(whole, view.shape):
        if len(repeated := {x.shape[d] == 1 for d in old}) > 1:
            return None
        for d in new if True in repeated else ():
            after[d] = 1
    return reshape(x, after)

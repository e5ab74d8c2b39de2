"""Algebraic simplification. Every rule keeps each bit of the result, NaN and -0.0 included."""

from __future__ import annotations

import numpy as np

from loopwright.graph.ir.dataflow import AnyGraph
from loopwright.graph.ir.node import Kind, Node, Value, bind, compact, is_float
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.derived import full, slice_along
from loopwright.graph.ops.moves import (
    CONCATENATE,
    GATHER,
    PAD,
    SCATTER,
    as_slice,
    concatenate,
)
from loopwright.graph.ops.reductions import ARGMAX, ARGMIN
from loopwright.graph.ops.views import (
    BROADCAST,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    Span,
    broadcast_to,
    reshape,
    sliced,
    transpose,
)
from loopwright.graph.passes.rewriting import Rule, known, rewritten, with_operands
from loopwright.graph.passes.size_arithmetic import folded
from loopwright.graph.passes.widening import view_weights_first
from loopwright.target import Target

_MOST_JOINED = 16


def simplify(graph: AnyGraph, target: Target) -> AnyGraph:
    return rewritten(graph, RULES)


def _drop_idle_views(node: Node) -> Value | None:
    """Turns a view that keeps all elements in their order into a reshape, or into nothing."""
    if node.kind is not Kind.VIEW or (x := node.operands[0]).size != node.size:
        return None
    if node.primitive is TRANSPOSE:
        moved = [d for d in node.params["axes"] if x.shape[d] != 1]
        is_idle = moved == sorted(moved)
    elif node.primitive is SLICE:
        is_idle = all(own.step > 0 or own.length == 1 for own in node.params["spans"])
    else:
        is_idle = node.primitive is BROADCAST or (node.primitive, x.shape) == (RESHAPE, node.shape)
    return reshape(x, node.shape) if is_idle else None


def _merge_repeats(node: Node) -> Value | None:
    """Merges a primitive applied twice, such as two transposes, or cancels it, as in -(-x)."""
    if len(node.operands) != 1 or (inner := node.operands[0]).primitive is not node.primitive:
        return None
    primitive, x, first, second = node.primitive, inner.operands[0], inner.params, node.params
    if primitive in (RESHAPE, BROADCAST):
        return with_operands(node, x)
    if primitive is TRANSPOSE:
        return transpose(x, [first["axes"][d] for d in second["axes"]])
    if primitive is SLICE:
        return sliced(x, list(map(Span.within, second["spans"], first["spans"])))
    if primitive is PAD and repr(first["value"]) == repr(second["value"]):
        pairs = zip(first["widths"], second["widths"], strict=True)
        widths = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
        return bind(PAD, x, widths=widths, value=first["value"])
    if primitive in (p.negative.primitive, p.invert.primitive):
        return x
    is_lossless = is_float(x.dtype) == is_float(inner.dtype) and (
        inner.dtype.itemsize > x.dtype.itemsize
    )
    return x if primitive is p.CAST and node.dtype == x.dtype and is_lossless else None


def _broadcast_last(node: Node) -> Value | None:
    """Moves broadcasts from the operands of an elementwise node to its result."""
    if node.kind is not Kind.ELEMENTWISE:
        return None
    operands: list[Value] = list(node.operands)
    for n, x in enumerate(node.operands):
        if (array := known(x)) is not None:
            least = compact(array) if compact(array).size > 1 else compact(array).reshape(())
            operands[n] = x if least.shape == x.shape else least
        elif x.primitive is BROADCAST:
            operands[n] = x.operands[0]
    if all(new is old for new, old in zip(operands, node.operands, strict=True)):
        return None
    return broadcast_to(with_operands(node, *operands), node.shape)


def _drop_identities(node: Node) -> Value | None:
    """Drops x * 1, x / 1, x ** 1, x - 0 and x + -0.0. It keeps x + 0.0, which changes -0.0."""
    primitive = node.primitive
    numbers = [x.params["array"] if known(x) is not None else None for x in node.operands]
    numbers = [None if x is None or x.ndim else x.item() for x in numbers]
    if primitive is p.WHERE and numbers[0] is not None:
        return broadcast_to(node.operands[1 if numbers[0] else 2], node.shape)
    if primitive not in _IDENTITIES:
        return None
    identity, is_commutative = _IDENTITIES[primitive]
    wanted = repr(identity if is_float(node.dtype) else int(identity))
    sides = (n for n in (1, 0)[: 1 + is_commutative] if repr(numbers[n]) == wanted)
    return next((node.operands[1 - n] for n in sides), None)


_IDENTITIES = {
    p.add.primitive: (-0.0, True),
    p.subtract.primitive: (0.0, False),
    p.multiply.primitive: (1.0, True),
    p.divide.primitive: (1.0, False),
    p.power.primitive: (1.0, False),
}


def _drop_empty_work(node: Node) -> Value | None:
    """Drops empty operands, and reductions over no element or just one."""
    if node.primitive is CONCATENATE and any(x.size == 0 for x in node.operands):
        return concatenate([x for x in node.operands if x.size != 0], node.params["axis"])
    if node.primitive is SCATTER and node.operands[1].size == 0:
        return node.operands[0]
    if node.kind is Kind.REDUCTION and (empty := node.operands[0]).size == 0:
        nothing = np.empty([int(n != 0) for n in empty.shape], empty.dtype)
        return broadcast_to(with_operands(node, nothing), node.shape)
    if node.kind is Kind.REDUCTION and node.shape == node.operands[0].shape:
        is_position = node.primitive in (ARGMAX, ARGMIN)
        return full(node.shape, 0, node.dtype) if is_position else node.operands[0]
    return None


def _concatenate_in_parts(node: Node) -> Value | None:
    """Turns a long concatenation into a tree, since a kernel's code grows with its operands."""
    if node.primitive is not CONCATENATE or len(parts := node.operands) <= _MOST_JOINED:
        return None
    starts, axis = range(0, len(parts), _MOST_JOINED), node.params["axis"]
    return concatenate([concatenate(parts[n : n + _MOST_JOINED], axis) for n in starts], axis)


def _slice_for_gather(node: Node) -> Value | None:
    """Turns a gather at constant, evenly spaced indices into a slice."""
    if node.primitive is not GATHER or len(node.operands) != 2:
        return None
    (x, indices), axis = node.operands, node.params["axis"]
    if (array := known(indices)) is None or type(x.shape[axis]) is not int:
        return None
    with_operands(node, np.broadcast_to(False, (*[1] * axis, x.shape[axis])), array)  # checks them
    if (part := as_slice(array, x.shape[axis])) is None:
        return None
    return reshape(slice_along(x, axis, part.start, part.stop, part.step), node.shape)


def _fold_sizes(node: Node) -> Value | None:
    return None if (simpler := folded(node)) is node else simpler


RULES: tuple[Rule, ...] = (
    _fold_sizes,
    _drop_idle_views,
    _merge_repeats,
    view_weights_first,
    _broadcast_last,
    _drop_identities,
    _drop_empty_work,
    _concatenate_in_parts,
    _slice_for_gather,
)

"""Recognizes the nodes that only widen a narrow value, as `(cast(q) - zero) * scale` does.

Such a node is never stored or folded. Each kernel that reads it widens the narrow value again.
"""

from __future__ import annotations

from loopwright.graph.ir.node import CONSTANT, Kind, Node, compact
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.views import RESHAPE, SLICE, TRANSPOSE
from loopwright.ir.dag import postorder
from loopwright.target.weights import FEW_WEIGHTS

_DEEPEST = 8  # operations on one weight
_FEW_BYTES = 64
_MOST_FIELDS = 16  # weights in one word
_SCALINGS = p.subtract.primitive, p.multiply.primitive
_DECODINGS = *_SCALINGS, p.CAST, p.right_shift.primitive, p.bitwise_and.primitive
_VIEWS = RESHAPE, TRANSPOSE, SLICE


def is_byte(node: Node) -> bool:
    return node.dtype.kind in "iu" and node.dtype.itemsize == 1


def constants_of(node: Node) -> list[Node] | None:
    """Returns the constants that a few elementwise nodes and views make `node` from, or None."""
    if node.depth > _DEEPEST + 1 or node.symbols:
        return None
    found = []
    for x in postorder([node], lambda x: x.operands):
        if x.primitive is CONSTANT:
            found.append(x)
        elif x.kind not in (Kind.ELEMENTWISE, Kind.VIEW) or x.symbols:
            return None
    return found


def is_encoded(node: Node) -> bool:
    """Whether `node` decodes large weights that take less memory than it would."""
    if node.primitive not in (*_DECODINGS, *_VIEWS) or not (constants := constants_of(node)):
        return False
    parts = list(postorder([node], lambda x: x.operands))
    arrays = [compact(x.params["array"]) for x in constants]
    # A product of bytes is faster than one of int32 even if it is small.
    is_of_bytes = node.dtype.kind == "i" and node.ndim > 1 and min(x.itemsize for x in arrays) == 1
    is_broadcast = node.size > _MOST_FIELDS * max(x.size for x in arrays)
    return (
        node.size >= (_FEW_BYTES if is_of_bytes else FEW_WEIGHTS)
        and not is_broadcast
        and sum(x.nbytes for x in arrays) < 0.8 * node.nbytes
        and all(x.primitive in (*_DECODINGS, *_VIEWS, CONSTANT) for x in parts)
        and any(x.primitive in (p.CAST, p.right_shift.primitive) for x in parts)
    )


def widened_operand(node: Node) -> Node | None:
    """Returns the operand that `node` widens, if it is a step on the way up from 8-bit integers."""
    steps = [node]
    while len(steps) <= 4 and (x := steps[-1]).primitive in (*_SCALINGS, p.CAST):
        steps.append(first := x.operands[0])
        if any(other.shape == x.shape and x.ndim for other in x.operands[1:]):
            return None
        if first.shape != x.shape or first.dtype.itemsize > x.dtype.itemsize:
            return None
        if is_byte(first):
            return steps[1] if x.dtype.itemsize > 1 else None
    return None


def is_widening(node: Node) -> bool:
    return widened_operand(node) is not None or is_encoded(node)

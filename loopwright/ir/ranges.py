"""The range of a value of integer data. A sum of three bytes is in [0, 765], whatever its type."""

from __future__ import annotations

from collections.abc import Mapping

from loopwright.dtypes import INDEX
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Apply, Cast, Const, Expr, Load, Op, Select, Source

Range = tuple[int, int]
"""The least and the greatest value."""


def is_integer_data(node: Expr) -> bool:
    return not node.type.is_float and node.type.scalar is not INDEX


def value_ranges(root: Expr, stored: Mapping[Source, Range] = {}) -> dict[Expr, Range]:
    """Bounds `root` and the integers that it is computed from. `stored` bounds some buffers.

    An operation that may wrap gets all the range of its type.
    """

    def parts(node: Expr) -> list[Expr]:
        return [] if isinstance(node, Load) else list(filter(is_integer_data, node.operands))

    ranges: dict[Expr, Range] = {}
    for node in postorder((root,), parts):
        low, high = limits = node.type.limits
        found = stored.get(node.source) if isinstance(node, Load) else _range(node, ranges)
        ranges[node] = found if found and low <= found[0] and found[1] <= high else limits
    return ranges


def _range(node: Expr, known: Mapping[Expr, Range]) -> Range | None:
    match node:
        case Const(_, value):
            return int(value), int(value)
        case Cast(_, value):
            return known.get(value)
        case Select(_, a, b):
            return min(known[a][0], known[b][0]), max(known[a][1], known[b][1])
        case Apply(Op.NEG, (a,)):
            return -known[a][1], -known[a][0]
        case Apply(Op.ABS, (a,)):
            return 0, max(map(abs, known[a]))
        case Apply(op, (a, b)) if a in known and node.type is a.type:
            return _binary(op, known[a], known[b])
    return None


def _binary(op: Op, a: Range, b: Range) -> Range | None:
    match op:
        case Op.ADD:
            return a[0] + b[0], a[1] + b[1]
        case Op.SUB:
            return a[0] - b[1], a[1] - b[0]
        case Op.MIN:
            return min(a[0], b[0]), min(a[1], b[1])
        case Op.MAX:
            return max(a[0], b[0]), max(a[1], b[1])
        case Op.MOD if b[0] > 0:
            return 0, b[1] - 1
        case Op.AND if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case Op.MUL:
            corners = [x * y for x in a for y in b]
        case Op.FLOORDIV if b[0] > 0:
            corners = [x // y for x in a for y in b]
        case Op.SHL | Op.SHR if b[0] >= 0 and b[1] < 64:
            corners = [x << y if op is Op.SHL else x >> y for x in a for y in b]
        case _:
            return None
    return min(corners), max(corners)

"""Counts the arithmetic in an expression, and guesses the extents that are not constant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod

from loopwright.dtypes import INDEX
from loopwright.ir import Apply, Axis, Call, Cast, Const, Expr, Op, Select, Var, substitute
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Reduce, Source, as_int, index
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute

_ASSUMED_SIZE = 1024  # the guess for a symbolic size that the user has not listed
_ASSUMED_RANGE = 16  # the guess for the length of a range that is read from data

# The cost of each operation in multiply-adds. Any other costs one.
_WEIGHTS = {
    **dict.fromkeys((Op.MIN, Op.MAX), 2.5),
    **dict.fromkeys((Op.DIV, Op.SQRT), 7),
    **dict.fromkeys((Op.LOG, Op.TANH, Op.SIGMOID, Op.ERF), 20),
    **dict.fromkeys((Op.EXPM1, Op.LOG1P, Op.LOG2, Op.LOG10), 20),
    **dict.fromkeys((Op.SIN, Op.COS, Op.FLOORDIV, Op.MOD), 40),
    **dict.fromkeys((Op.POWER, Op.FMOD), 100),
    **dict.fromkeys((Op.SINH, Op.COSH, Op.ASIN, Op.ACOS, Op.ATAN), 20),
    **dict.fromkeys((Op.TAN, Op.ATAN2, Op.HYPOT), 35),
    **dict.fromkeys((Op.EXP, Op.EXP2), 11),
    Op.ROUNDED: 0,
}


class Sizes:
    """Turns an extent into a number, from the `known` symbolic sizes or else from a guess."""

    def __init__(self, known: Mapping[Var, int]) -> None:
        self._known = known

    def __call__(self, extent: Expr) -> int:
        size = as_int(extent)
        if isinstance(extent, Select) and extent.condition.reads and not extent.then.reads:
            # One of two fixed lengths. The longer is the rare case.
            size = min(self(extent.then), self(extent.otherwise))
        if size is None and not extent.reads:
            # Each axis takes its middle value, so that a triangle gets its average extent.
            axes = (x for x in extent.variables if isinstance(x, Axis))
            middles = {axis: index(self(axis.extent) // 2) for axis in axes}
            size = as_int(self.fixed(substitute(extent, middles)))
        return _ASSUMED_RANGE if size is None else max(size, 1)

    def fixed(self, expr: Expr) -> Expr:
        """Returns `expr` with a number in place of each symbolic size."""
        sizes = (x for x in expr.variables if not isinstance(x, Axis) and not x.type.is_float)
        values = {x: Const(x.type, self._known.get(x, _ASSUMED_SIZE)) for x in sizes}
        return simplify(substitute(expr, values), Scope())

    def volume(self, axes: Iterable[Axis]) -> int:
        return prod(self(axis.extent) for axis in axes)

    def bytes(self, source: Source) -> int:
        return prod(map(self, source.extents)) * source.type.bytes


def data_operations(*roots: Expr) -> list[Expr]:
    """Returns the nodes that compute on data and not on indices. It does not enter reductions."""

    def parts(node: Expr) -> tuple[Expr, ...]:
        return () if isinstance(node, Reduce) else node.operands

    return [
        node
        for node in postorder(roots, parts)
        if isinstance(node, Apply | Cast | Select | Call) and not _is_about_indices(node)
    ]


def weighted(*roots: Expr) -> dict[Expr, float]:
    """Returns the cost of each of the `data_operations`. The product in a multiply-add is free."""
    weights: dict[Expr, float] = {}
    for node in data_operations(*roots):
        weights[node] = _WEIGHTS.get(node.op, 1) if isinstance(node, Apply) else 1
        match node:
            case Call():
                weights[node] = 200
            case Apply(Op.FLOORDIV | Op.MOD, (_, Const(_, int(divisor)))):
                weights[node] = 1 if divisor.bit_count() == 1 else 6
            case Apply(Op.MIN | Op.MAX) if not node.type.is_float:  # it has no NaN to keep
                weights[node] = 1
            case Apply(Op.POWER, (_, Const(_, 1 | 2 | 3 | 4 as count))):
                weights[node] = count - 1
        if isinstance(node, Apply) and node.op in (Op.ADD, Op.SUB) and node.type.is_float:
            products = [x for x in node.operands if isinstance(x, Apply) and x.op is Op.MUL]
            weights.update(dict.fromkeys(products[-1:], 0))
    return weights


def flops(op: Compute, sizes: Sizes) -> int:
    """Counts the operations of a stage. A multiply-add counts as two, and any function as one."""
    each = len(data_operations(*op.body))
    if (node := op.reduction) is not None:
        own = (x for x in data_operations(*node.values) if not isinstance(x, Cast))
        terms = len(list(own)) + len(node.values)
        each += terms * prod(map(sizes, node.extents))
    return each * sizes.volume(op.axis)


def _is_about_indices(node: Expr) -> bool:
    """Whether a node only computes or tests indices, which partitioning or unrolling removes."""
    if isinstance(node, Select):
        return not node.condition.reads
    return not node.reads and all(x.type is INDEX or x.dtype == "bool" for x in node.operands)

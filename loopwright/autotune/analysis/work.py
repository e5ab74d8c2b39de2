"""How much arithmetic an expression is, and how long a loop is likely to be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod

from loopwright.dtypes import INDEX
from loopwright.ir.dag import postorder
from loopwright.ir.expr import (
    Apply,
    Axis,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Reduce,
    Select,
    Source,
    Var,
    as_int,
    index,
    sorted_variables,
)
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import substitute

_ASSUMED_SIZE = 1024  # of a symbolic size that the user has not listed
_ASSUMED_RANGE = 16  # of a range that is read from data

# In multiply-adds. Whatever is not here counts as one.
_WEIGHTS = {
    **dict.fromkeys((Op.MIN, Op.MAX), 2.5),
    **dict.fromkeys((Op.DIV, Op.SQRT), 7),
    **dict.fromkeys((Op.LOG, Op.TANH, Op.SIGMOID, Op.ERF), 20),
    **dict.fromkeys((Op.EXPM1, Op.LOG1P, Op.LOG2, Op.LOG10), 20),
    **dict.fromkeys((Op.SIN, Op.COS, Op.FLOORDIV, Op.MOD), 40),
    **dict.fromkeys((Op.POWER, Op.FMOD), 100),
    Op.EXP: 11,
    Op.ROUNDED: 0,
}


class Sizes:
    """Gives each extent a number: the one that it has at the sizes listed, or a likely one."""

    def __init__(self, known: Mapping[Var, int]) -> None:
        self._known = known

    def __call__(self, extent: Expr) -> int:
        size = as_int(extent)
        if isinstance(extent, Select) and extent.condition.reads:  # data switches on an exception
            size = min(self(extent.then), self(extent.otherwise))
        if size is None and not extent.reads:
            size = as_int(self.fixed(substitute(extent, self._middles(extent))))
        return _ASSUMED_RANGE if size is None else max(size, 1)

    def fixed(self, expr: Expr) -> Expr:
        """`expr` with numbers for the sizes in it."""
        sizes = (x for x in expr.variables if not isinstance(x, Axis) and not x.type.is_float)
        values = {x: Const(x.type, self._known.get(x, _ASSUMED_SIZE)) for x in sizes}
        return simplify(substitute(expr, values), Scope())

    def volume(self, axes: Iterable[Axis]) -> int:
        return prod(self(axis.extent) for axis in axes)

    def bytes(self, source: Source) -> int:
        return prod(map(self, source.extents)) * source.type.bytes

    def _middles(self, extent: Expr) -> dict[Var, Expr]:
        axes = (x for x in sorted_variables(extent) if isinstance(x, Axis))
        return {axis: index(self(axis.extent) // 2) for axis in axes}


def data_operations(*roots: Expr) -> list[Expr]:
    """The nodes that do arithmetic on data, as opposed to indices, outside any reduction."""

    def parts(node: Expr) -> tuple[Expr, ...]:
        return () if isinstance(node, Load | Reduce) else node.operands

    return [
        node
        for node in postorder(roots, parts)
        if isinstance(node, Apply | Cast | Select | Call) and not _is_about_indices(node)
    ]


def weighted(*roots: Expr) -> dict[Expr, float]:
    """Each of the `data_operations` with its cost. A product that a sum absorbs has none."""
    weights: dict[Expr, float] = {}
    for node in data_operations(*roots):
        weights[node] = (
            200 if isinstance(node, Call) else _WEIGHTS.get(getattr(node, "op", Op.ADD), 1)
        )
        match node:
            case Apply(Op.POWER, (_, Const(_, 1 | 2 | 3 | 4 as count))):
                weights[node] = count - 1
        if isinstance(node, Apply) and node.op in (Op.ADD, Op.SUB) and node.type.is_float:
            products = [x for x in node.operands if isinstance(x, Apply) and x.op is Op.MUL]
            weights.update(dict.fromkeys(products[-1:], 0))
    return weights


def flops(op: Compute, sizes: Sizes) -> int:
    """Operations on data, where a multiply-add counts as two and any function as one."""
    each = len(data_operations(*op.body))
    if (node := op.reduction) is not None:
        terms = len(data_operations(*node.values)) + len(node.values)
        each += terms * prod(map(sizes, node.extents))
    return each * sizes.volume(op.axis)


def _is_about_indices(node: Expr) -> bool:
    """A select on indices is decided when loops are partitioned or unrolled."""
    if isinstance(node, Select):
        return not node.condition.reads
    return not node.reads and all(x.type is INDEX or x.dtype == "bool" for x in node.operands)

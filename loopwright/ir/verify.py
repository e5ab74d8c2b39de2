"""Checks that IR is well formed: types agree, and every variable and buffer is in scope."""

from __future__ import annotations

from collections.abc import Set

from loopwright.dtypes import BOOL, INDEX
from loopwright.errors import InternalError
from loopwright.ir.expr import Apply, Broadcast, Cast, Expr, Load, Op, Ramp, Reduce, Select, Source
from loopwright.ir.stmt import Block, For, Function, If, Prefetch, Stmt, Store
from loopwright.ir.visit import children, expressions, nodes

_UNARY = frozenset({Op.NEG, Op.ABS, Op.SQRT, Op.NOT})


def verify(function: Function) -> None:
    """Raises `InternalError` unless `function` is valid loop IR."""
    scalars = {param for param in function.params if isinstance(param, Expr)}
    _Verifier(function).stmt(function.body, scalars.union(function.sizes))


def is_well_typed(node: Expr) -> bool:
    """Whether the operands of `node` have the types that it needs."""
    match node:
        case Apply(op, operands):
            arity = 1 if op in _UNARY else 2
            return len(operands) == arity and operands[0].type is operands[-1].type
        case Select(condition, then, otherwise):
            tests = (BOOL, BOOL.vector(then.type.lanes))
            return condition.type in tests and then.type is otherwise.type
        case Load(source, indices):
            wanted = INDEX.vector(node.type.lanes)
            ranks = (len(source.extents), 1)
            return len(indices) in ranks and all(i.type is wanted for i in indices)
        case Cast(dtype, value):
            return dtype.lanes == value.type.lanes
        case Ramp(scalar) | Broadcast(scalar):
            return scalar.type.lanes == 1
        case Reduce(combiner):
            return [x.type for x in node.values] == [x.type for x in combiner.results]
    return True


class _Verifier:
    def __init__(self, function: Function) -> None:
        self._readable: set[Source] = {*function.buffers, *function.constants}
        self._read_only = self._readable.difference(function.outputs)

    def stmt(self, stmt: Stmt, bound: Set[Expr]) -> None:
        roots = expressions(stmt)
        if isinstance(stmt, Store | Prefetch):
            roots += (Load(stmt.target, stmt.indices),)
        _require(all(root.variables <= bound for root in roots), "an unbound variable", stmt)
        for node in nodes(*roots):
            _require(is_well_typed(node) and not isinstance(node, Reduce), "a bad operand", node)
            if isinstance(node, Load):
                _require(node.source in self._readable, "a buffer that is out of scope", node)

        allocated = []
        match stmt:
            case Store(target, _, value):
                _require(roots[-1].type is value.type, "a value of the wrong type", stmt)
                _require(target not in self._read_only, "a store to an input", stmt)
            case For(var, extent):
                _require(var.type is extent.type is INDEX, "a range that is not an index", stmt)
                _require(var not in bound, "a variable that is bound twice", stmt)
                bound = bound | {var}
            case If(condition):
                _require(condition.type.scalar is BOOL, "a condition that is not bool", stmt)
            case Block(_, allocations):
                allocated = [allocation.buffer for allocation in allocations]
        self._readable.update(allocated)
        for child in children(stmt):
            self.stmt(child, bound)
        self._readable.difference_update(allocated)


def _require(holds: bool, fault: str, where: Expr | Stmt) -> None:
    if not holds:
        raise InternalError(f"invalid IR: {fault} in `{str(where).splitlines()[0]}`")

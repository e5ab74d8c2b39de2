"""Checks that IR is well formed: types agree, and every variable and buffer is in scope."""

from __future__ import annotations

from collections.abc import Sequence, Set
from itertools import filterfalse

from loopwright.dtypes import BOOL, INDEX, DType
from loopwright.errors import InternalError
from loopwright.ir.dag import postorder
from loopwright.ir.expr import (
    COMPARISONS,
    ON_FLOATS,
    ON_INTEGERS,
    UNARY,
    Apply,
    Bitcast,
    Broadcast,
    Call,
    Cast,
    Expr,
    Load,
    Op,
    Ramp,
    Reduce,
    Select,
    Shuffle,
    Source,
)
from loopwright.ir.stmt import Block, For, Function, If, Invoke, Prefetch, Stmt, Store
from loopwright.ir.visit import children, expressions

_MAX_LANES = 1024
_ON_BOOLS = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, *COMPARISONS})


def verify(function: Function) -> None:
    """Raises `InternalError` unless `function` is valid loop IR."""
    scalars = {param for param in function.params if isinstance(param, Expr)}
    verifier, bound = _Verifier(function), scalars.union(function.sizes)
    for condition in function.requires:
        _require(condition.type is BOOL, "a requirement that is not bool", condition)
    extents = [n for buffer in (*function.buffers, *function.constants) for n in buffer.extents]
    verifier.sizes([*extents, *(slot.bytes for slot in function.workspace)], bound)
    verifier.exprs(function.requires, bound)
    verifier.stmt(function.body, bound)


def is_well_typed(node: Expr) -> bool:
    """Whether the operands of `node` have the types that it needs."""
    match node:
        case Apply(op, operands):
            dtype = operands[0].type
            is_alike = len(operands) == (1 if op in UNARY else 2) and dtype is operands[-1].type
            return is_alike and _takes(op, dtype.scalar)
        case Select(condition, then, otherwise):
            tests = (BOOL, BOOL.vector(then.type.lanes))
            return condition.type in tests and then.type is otherwise.type
        case Load(source, indices):
            wanted = INDEX.vector(node.type.lanes)
            ranks = (len(source.extents), 1)
            return len(indices) in ranks and all(i.type is wanted for i in indices)
        case Cast(dtype, value):
            return dtype.lanes == value.type.lanes
        case Bitcast(dtype, value):
            return (dtype.bits, dtype.lanes) == (value.type.bits, value.type.lanes)
        case Call(dtype, function, _, operands):
            is_plain = all(x.type.lanes == dtype.lanes and not x.type.is_half for x in operands)
            return is_plain and not dtype.is_half and is_c_name(function)
        case Ramp(base, _, lanes):
            return base.type.is_signed and base.type.lanes == 1 and 1 < lanes <= _MAX_LANES
        case Broadcast(value, lanes):
            return value.type.lanes == 1 and 1 < lanes <= _MAX_LANES
        case Shuffle(first, second, picks):
            is_inside = all(0 <= pick < 2 * first.type.lanes for pick in picks)
            return first.type is second.type and is_inside and min(first.type.lanes, len(picks)) > 1
        case Reduce(combiner):
            return [x.type for x in node.values] == [x.type for x in combiner.results]
    return True


def is_c_name(name: str) -> bool:
    """Whether `name` is a C identifier that the runtime does not reserve."""
    return name.isascii() and name.isidentifier() and not name.startswith("loopwright_")


def _takes(op: Op, dtype: DType) -> bool:
    if op is Op.CHECKED:
        return dtype is INDEX
    if dtype is BOOL:
        return op in _ON_BOOLS
    return op not in (ON_INTEGERS if dtype.is_float else ON_FLOATS)


class _Verifier:
    def __init__(self, function: Function) -> None:
        self._readable: set[Source] = {*function.buffers, *function.constants}
        self._read_only = self._readable.difference(function.outputs)
        self._pure: set[Expr] = set()  # the nodes that have passed, and that read no buffer

    def exprs(self, roots: Sequence[Expr], bound: Set[Expr]) -> None:
        for root in roots:
            _require(root.variables <= bound, "an unbound variable", root)
        for node in postorder(roots, lambda x: filterfalse(self._pure.__contains__, x.operands)):
            _require(is_well_typed(node) and not isinstance(node, Reduce), "a bad operand", node)
            if isinstance(node, Load):
                _require(node.source in self._readable, "a buffer that is out of scope", node)
            elif not node.reads:
                self._pure.add(node)

    def sizes(self, extents: Sequence[Expr], bound: Set[Expr]) -> None:
        self.exprs(extents, bound)
        for extent in extents:
            _require(extent.type is INDEX, "a size that is not an index", extent)

    def stmt(self, stmt: Stmt, bound: Set[Expr]) -> None:
        if not isinstance(stmt, Stmt):
            raise InternalError(f"invalid IR: {stmt!r} is not a statement")
        roots = expressions(stmt)
        if isinstance(stmt, Store | Prefetch):
            roots += (Load(stmt.target, stmt.indices),)
        self.exprs(roots, bound)

        allocated = []
        match stmt:
            case Store(target, _, value):
                _require(roots[-1].type is value.type, "a value of the wrong type", stmt)
                _require(target not in self._read_only, "a store to an input", stmt)
            case Invoke(routine):
                given = [x.type if isinstance(x, Load) else None for x in stmt.tiles]
                _require(given == [x.type for x in routine.tiles], "a tile of the wrong type", stmt)
                _require(stmt.tiles[0].source not in self._read_only, "a store to an input", stmt)
            case For(var, extent):
                _require(var.type is extent.type is INDEX, "a range that is not an index", stmt)
                _require(var not in bound, "a variable that is bound twice", stmt)
                bound = bound | {var}
            case If(condition):
                _require(condition.type.scalar is BOOL, "a condition that is not bool", stmt)
            case Block(_, allocations):
                allocated = [allocation.buffer for allocation in allocations]
                self.sizes([n for buffer in allocated for n in buffer.extents], bound)
        self._readable.update(allocated)
        for child in children(stmt):
            self.stmt(child, bound)
        self._readable.difference_update(allocated)


def _require(holds: bool, fault: str, where: Expr | Stmt) -> None:
    if not holds:
        raise InternalError(f"invalid IR: {fault} in `{str(where).splitlines()[0]}`")

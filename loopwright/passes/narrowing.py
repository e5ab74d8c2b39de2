"""Does integer arithmetic in 16 bits where the ranges of the values allow, for twice the lanes.

People widen bytes to int32 before they add them. A blur's sum of 16 bytes is below 4,096, so
uint16 gives the same answer. A temporary buffer that only ever holds such values shrinks too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from loopwright import dtypes, ir
from loopwright.dtypes import DType
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Op, Source
from loopwright.ir.ranges import Range, is_integer_data, value_ranges
from loopwright.ir.stmt import Function, Stmt
from loopwright.ir.visit import allocated, invocations, loads, redirect, rewrite_loads
from loopwright.target import Target

_NARROW = tuple(map(dtypes.parse, ("uint16", "int16")))
_DEPEND_ON_WIDTH = (Op.NOT, Op.POPCOUNT)


def narrow_integers(function: Function, target: Target) -> Function:
    """Rewrites each store whose integers all fit in 16 bits, and the buffers that hold them."""
    stores = [x for x in ir.statements(function.body) if isinstance(x, ir.Store)]
    if not any(x.type.bits <= 16 and is_integer_data(x) for x in loads(*(x.value for x in stores))):
        return function
    passed = {tile.source for call in invocations(function.body) for tile in call.tiles}
    ranges = _stored_ranges(stores, (x for x in allocated(function.body) if x not in passed))
    buffers: dict[Source, ir.Buffer] = {
        x: replace(x, type=t)
        for x, held in ranges.items()
        if isinstance(x, ir.Buffer) and x.type.bits > 16 and (t := _holding([held]))
    }

    def load(element: ir.Load) -> Expr:
        return arith.cast(redirect(buffers)(element), element.type)

    def widened(root: Expr) -> Expr:
        return _without_round_trips(rewrite_loads(root, load))

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Store | ir.Prefetch):
            stmt = replace(stmt, target=buffers.get(stmt.target, stmt.target))
        if isinstance(stmt, ir.Store):
            stmt = replace(stmt, value=_narrowed(stmt.value, stmt.target.type, ranges))
        if isinstance(stmt, ir.Block):
            own = (replace(x, buffer=buffers.get(x.buffer, x.buffer)) for x in stmt.allocations)
            stmt = ir.Block(stmt.body, tuple(own))
        return ir.map_parts(stmt, visit, widened)

    return replace(function, body=visit(function.body))


def _stored_ranges(stores: list[ir.Store], temporaries: Iterable[Source]) -> dict[Source, Range]:
    """Bounds the values in each temporary buffer of integers. One that feeds itself may wrap."""
    last = {store.target: store for store in stores}
    candidates = {
        x for x in temporaries if not x.type.is_float and x.type.scalar is not dtypes.INDEX
    }
    partial: dict[Source, Range] = {}
    complete: dict[Source, Range] = {}
    for store in (x for x in stores if x.target in candidates):
        low, high = value_ranges(store.value, complete)[store.value]
        before = partial.get(store.target, (low, high))
        partial[store.target] = min(low, before[0]), max(high, before[1])
        if last[store.target] is store:
            complete[store.target] = partial[store.target]
    return complete


def _narrowed(value: Expr, result: DType, stored: Mapping[Source, Range]) -> Expr:
    """Returns `value` as a `result`, computed in 16 bits if every wider part of it fits."""
    ranges = value_ranges(value, stored) if is_integer_data(value) else {}
    wide = [node for node in ranges if node.type.bits > 16]
    dtype = _holding(ranges[node] for node in wide)
    if not wide or dtype is None or any(getattr(x, "op", None) in _DEPEND_ON_WIDTH for x in wide):
        return arith.cast(value, result)
    done: dict[Expr, Expr] = {}
    for node in ranges:  # operands come first
        is_operation = isinstance(node, ir.Apply | ir.Select | ir.Cast)
        if is_operation and any(x in ranges for x in node.operands):
            operands = [done.get(x, x) for x in node.operands]
            is_abs = getattr(node, "op", None) is Op.ABS and not operands[0].type.is_signed
            is_copy = is_abs or isinstance(node, ir.Cast)
            done[node] = operands[0] if is_copy else node.with_operands(operands)
        done[node] = arith.cast(done.get(node, node), dtype if node.type.bits > 16 else node.type)
    return arith.cast(done[value], result)


def _without_round_trips(root: Expr) -> Expr:
    """Drops a widening of an integer that is at once narrowed again."""

    def rule(node: Expr) -> Expr:
        match node:
            case ir.Cast(dtype, ir.Cast(via, x) as wide) if via.bits >= dtype.bits:
                is_plain = all(y.type.kind in ("int", "uint") for y in (node, wide, x))
                is_plain &= all(map(is_integer_data, (node, wide, x)))
                return arith.cast(x, dtype) if is_plain else node
        return node

    return ir.rewrite(root, rule)


def _holding(ranges: Iterable[Range]) -> DType | None:
    ends = [end for each in ranges for end in each]
    return next((dtype for dtype in _NARROW if all(map(dtype.holds, ends))), None)

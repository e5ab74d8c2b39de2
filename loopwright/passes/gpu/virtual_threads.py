"""Interleaves virtual threads: their loop moves inwards, to each statement that depends on it.

    for v in vthread(2):            a = allocate(2, 4)
        a = allocate(4)             for k:
        for k:                          fetch(k)
            fetch(k)          ->        for v in unrolled(2): a[v, ...] += ...
            a[...] += ...

Code that is the same for all virtual threads runs once. A buffer that differs gets a copy for each.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright import ir
from loopwright.ir.expr import Expr, Source, as_int
from loopwright.ir.stmt import Function, Stmt
from loopwright.ir.visit import allocated, expressions, loads, map_buffers
from loopwright.passes.gpu.guard_sinking import Conditions, GuardSinker, guarded
from loopwright.passes.gpu.launches import has_role, map_kernels, results
from loopwright.target import Target


def interleave_virtual_threads(function: Function, target: Target) -> Function:
    """Replaces each "vthread" loop by unrolled loops around the statements that depend on it."""

    def visit(stmt: Stmt) -> Stmt:
        stmt = ir.map_parts(stmt, visit)
        if not (isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VIRTUAL):
            return stmt
        return _interleaved(stmt) if as_int(stmt.extent) else replace(stmt, kind=ir.LoopKind.SERIAL)

    return map_kernels(function, visit)


def _interleaved(loop: ir.For) -> Stmt:
    own = {buffer for buffer in allocated(loop.body) if not buffer.is_shared}
    copied: dict[Source, ir.Buffer] = {}

    def varies(expr: Expr) -> bool:
        return loop.var in expr.variables or any(x.source in copied for x in loads(expr))

    def move(element: ir.Load) -> tuple[Expr, ...]:
        return (loop.var, *element.indices)

    def finish(part: Stmt, guards: Conditions) -> Stmt:
        if has_role(part, ir.Role.COOPERATIVE):
            return part
        written = results(part)
        roots = (x for stmt in ir.statements(part) for x in expressions(stmt))
        if not (guards or written & copied.keys() or any(map(varies, roots))):
            return part
        for buffer in own.intersection(written).difference(copied):
            assert isinstance(buffer, ir.Buffer)
            copied[buffer] = replace(buffer, extents=(loop.extent, *buffer.extents))
        return ir.For(loop.var, loop.extent, ir.LoopKind.UNROLLED, guarded(part, guards))

    # Copying a buffer makes its readers differ too, so repeat until no new buffer is copied.
    while True:
        known, body = len(copied), GuardSinker(varies, _is_whole, finish)(loop.body)
        if len(copied) == known:
            return map_buffers(body, copied, move)


def _is_whole(stmt: Stmt) -> bool:
    is_vector = isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED
    return is_vector or not isinstance(stmt, ir.For | ir.If | ir.Block)

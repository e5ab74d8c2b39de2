"""Inserts the barriers that keep the threads of a block from racing on shared memory.

Only cooperative sections write shared memory, and in one of those each element has one writer. So a
barrier is needed before reading what was written since the last barrier, and before writing what
was read or written since then. After `converge`, every thread reaches these points.
"""

from __future__ import annotations

from functools import cache

from loopwright import ir
from loopwright.ir.expr import Source
from loopwright.ir.stmt import NOTHING, Function, Stmt, block, branch
from loopwright.ir.visit import accesses, allocated, children, map_parts, sources_read, statements
from loopwright.passes.gpu.launches import Launch, has_role, map_launches, results
from loopwright.passes.gpu.products import is_group_product
from loopwright.target import Target

_Pending = frozenset[tuple[Source, bool]]
"""The accesses since the last barrier. Each is a shared buffer, and whether it was written."""


def insert_barriers(function: Function, target: Target) -> Function:
    """Puts a barrier between each two conflicting accesses to a shared buffer."""
    return map_launches(function, _with_barriers)


def _with_barriers(launch: Launch) -> Stmt:
    shared = {buffer for buffer in allocated(launch.body) if buffer.is_shared}

    @cache
    def is_plain(stmt: Stmt) -> bool:
        if has_role(stmt, ir.Role.COOPERATIVE, ir.Role.ACROSS_THREADS):
            return False
        return not isinstance(stmt, ir.Barrier) and all(map(is_plain, children(stmt)))

    @cache  # or nested loops would take exponential time
    def visit(stmt: Stmt, before: _Pending) -> tuple[Stmt, _Pending]:
        """Returns `stmt` with its barriers, and the accesses that are pending after it."""
        if isinstance(stmt, ir.Barrier):
            return stmt, frozenset()
        own = sources_read(stmt) if is_plain(stmt) else [x.source for x in accesses(stmt)]
        written = results(stmt) if has_role(stmt, ir.Role.COOPERATIVE) else ()
        reads = frozenset((x, False) for x in own if x in shared)
        both = reads | {(x, True) for x in written if x in shared}
        must_wait = any(x is y and (writes or wrote) for x, writes in both for y, wrote in before)
        now = reads if must_wait else before | reads
        inside, after = (stmt, now) if is_plain(stmt) else visit_parts(stmt, now)
        return block([ir.Barrier() if must_wait else NOTHING, inside]), after | both

    def visit_parts(stmt: Stmt, now: _Pending) -> tuple[Stmt, _Pending]:
        match stmt:
            case ir.Section(_, body):
                return visit(body, now)
            case ir.For(var, extent, kind, body):
                while True:  # an iteration starts with whatever the one before it leaves
                    inside, after = visit(body, now)
                    if after <= now:
                        return ir.For(var, extent, kind, inside), now
                    now |= after
            case ir.If(condition, then, otherwise):
                (first, x), (second, y) = visit(then, now), visit(otherwise, now)
                return branch(condition, first, second), x | y
        assert isinstance(stmt, ir.Block)
        steps = []
        for child in stmt.body:
            step, now = visit(child, now)
            steps.append(step)
        return block(steps, stmt.allocations), now

    body = visit(launch.body, frozenset())[0]
    return _fenced(body) if any(map(is_group_product, statements(body))) else body


def _fenced(stmt: Stmt) -> Stmt:
    """Adds the fence without which `wgmma` may not see what was stored before a barrier."""
    inside = list(statements(stmt))
    if not any(isinstance(x, ir.Barrier) for x in inside):
        return stmt
    stored = (x.target for x in inside if isinstance(x, ir.Store))
    if any(isinstance(x, ir.Buffer) and x.is_shared for x in stored):
        return map_parts(stmt, _fenced)
    return block([ir.Instruction("fence_shared"), stmt])

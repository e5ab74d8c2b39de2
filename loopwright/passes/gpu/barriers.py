"""Inserts the barriers that keep the threads of a block from racing on shared memory.

Only cooperative sections write shared memory, and in one of those each element has one writer. So a
barrier is needed before reading what was written since the last barrier, and before writing what
was read or written since then. After `converge`, every thread reaches these points.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from loopwright.ir.expr import Source
from loopwright.ir.stmt import (
    NOTHING,
    Barrier,
    Block,
    For,
    Function,
    If,
    Role,
    Section,
    Stmt,
    block,
    branch,
)
from loopwright.ir.visit import allocated, children, expressions, loads, sources_read
from loopwright.passes.gpu.launches import Launch, has_role, map_launches, results
from loopwright.target import Target


class _Pending(NamedTuple):
    """The shared buffers that have been read and written since the last barrier."""

    read: frozenset[Source] = frozenset()
    written: frozenset[Source] = frozenset()

    def joined(self, other: _Pending) -> _Pending:
        return _Pending(self.read | other.read, self.written | other.written)


def insert_barriers(function: Function, target: Target) -> Function:
    """Puts a barrier between each two conflicting accesses to a shared buffer."""
    return map_launches(function, lambda x: _Inserter(x).visit(x.body, _Pending())[0])


class _Inserter:
    def __init__(self, launch: Launch) -> None:
        self._shared = frozenset(buffer for buffer in allocated(launch.body) if buffer.is_shared)
        self._is_plain = cache(self._has_no_sync)
        self.visit = cache(self._visit)  # or nested loops would take exponential time

    def _has_no_sync(self, stmt: Stmt) -> bool:
        is_sync = isinstance(stmt, Barrier) or (isinstance(stmt, Section) and not stmt.is_intrinsic)
        return not is_sync and all(map(self._is_plain, children(stmt)))

    def _visit(self, stmt: Stmt, before: _Pending) -> tuple[Stmt, _Pending]:
        """Returns `stmt` with its barriers, and the accesses that are pending after it."""
        if isinstance(stmt, Barrier):
            return stmt, _Pending()
        is_plain = self._is_plain(stmt)
        own = sources_read(stmt) if is_plain else {x.source for x in loads(*expressions(stmt))}
        read = self._shared & own
        written = self._shared & results(stmt) if has_role(stmt, Role.COOPERATIVE) else frozenset()
        must_wait = (read | written) & before.written or written & before.read
        now = (_Pending() if must_wait else before).joined(_Pending(frozenset(read)))
        inside, after = (stmt, now) if is_plain else self._parts(stmt, now)
        after = after.joined(_Pending(frozenset(read), frozenset(written)))
        return block([Barrier() if must_wait else NOTHING, inside]), after

    def _parts(self, stmt: Stmt, now: _Pending) -> tuple[Stmt, _Pending]:
        match stmt:
            case Section(_, body):
                return self.visit(body, now)
            case For(var, extent, kind, body):
                while True:  # an iteration starts with whatever the one before it leaves
                    inside, after = self.visit(body, now)
                    if now.joined(after) == now:
                        return For(var, extent, kind, inside), now
                    now = now.joined(after)
            case If(condition, then, otherwise):
                (first, x), (second, y) = self.visit(then, now), self.visit(otherwise, now)
                return branch(condition, first, second), x.joined(y)
        assert isinstance(stmt, Block)
        steps = []
        for child in stmt.body:
            step, now = self.visit(child, now)
            steps.append(step)
        return block(steps, stmt.allocations), now

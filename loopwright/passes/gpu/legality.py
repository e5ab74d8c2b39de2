"""Refuses a schedule that no GPU could run, and turns a GPU's loops into plain ones for a CPU."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from loopwright.errors import ScheduleError
from loopwright.ir.expr import Source
from loopwright.ir.stmt import Block, For, Function, LoopKind, Role, Section, Stmt, Store
from loopwright.ir.visit import children, map_parts, sources_read
from loopwright.passes.gpu.launches import has_role, label
from loopwright.target import Target


def require_bindings(function: Function, target: Target) -> Function:
    """Refuses a store outside every kernel, and a shared stage that reads a private buffer."""

    def on_host(stmt: Stmt, loops: tuple[For, ...]) -> None:
        if has_role(stmt, Role.KERNEL):
            return _in_kernel(stmt, frozenset(), is_in_threads=False)
        if isinstance(stmt, Store):
            ranges = ", ".join(f"{loop.var.name} of {loop.extent}" for loop in loops) or "none"
            raise ScheduleError(
                f"{stmt.target.name} is not bound to a GPU's blocks or threads.\n"
                f"  Its loops: {ranges}\n"
                '  Bind one, as in bind(axis, te.thread_axis("blockIdx.x")), or attach or inline '
                "the stage. fuse() gives a loop to a stage that has none."
            )
        for child in children(stmt):
            on_host(child, (*loops, stmt) if isinstance(stmt, For) else loops)

    on_host(function.body, ())
    return function


def _in_kernel(stmt: Stmt, private: Set[Source], is_in_threads: bool) -> None:
    """Checks the code of a kernel. `private` has the enclosing buffers that differ by thread."""
    if has_role(stmt, Role.COOPERATIVE):
        if names := sorted(buffer.name for buffer in sources_read(stmt) & private):
            raise ScheduleError(
                f"{label(stmt)} is shared, so it cannot read {names[0]}, which each thread has "
                f'for itself.\n  Give {names[0]} the scope "shared", inline it, or attach it to '
                f"a loop of {label(stmt)}."
            )
        is_in_threads = False
    if isinstance(stmt, Block) and is_in_threads:
        private = private | {x.buffer for x in stmt.allocations if not x.buffer.is_shared}
    if isinstance(stmt, For):
        is_in_threads |= stmt.kind.is_in_block
    for child in children(stmt):
        _in_kernel(child, private, is_in_threads)


def unbound(function: Function) -> Function:
    """Returns the function with every bound loop made serial, so that a CPU can run it."""

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_parts(stmt, visit)
        if isinstance(stmt, For) and stmt.kind.is_bound:
            return replace(stmt, kind=LoopKind.SERIAL)
        return stmt.body if isinstance(stmt, Section) else stmt

    return replace(function, body=visit(function.body))

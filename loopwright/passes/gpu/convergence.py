"""Moves the code that all threads of a block must run together out of divergent guards.

That code is cooperative sections and reductions across threads. The guards sink onto the statements
around it. This is safe: a cooperative section was lowered without relying on them, and a thread
that they exclude from a reduction is in a row whose result is never stored.
"""

from __future__ import annotations

from functools import cache

from loopwright import ir
from loopwright.errors import ScheduleError
from loopwright.ir.expr import Expr
from loopwright.ir.stmt import NOTHING, THREADS, Function, Stmt, block
from loopwright.ir.visit import allocated, children, loads, map_parts
from loopwright.passes.gpu.guard_sinking import Conditions, GuardSinker, guarded
from loopwright.passes.gpu.launches import Launch, has_role, label, map_launches
from loopwright.target import Target

_TOGETHER = (ir.Role.COOPERATIVE, ir.Role.ACROSS_THREADS)


def converge(function: Function, target: Target) -> Function:
    """Sinks divergent guards, so that all the threads of a block reach each barrier and shuffle."""
    return map_launches(function, _converged)


def _converged(launch: Launch) -> Stmt:
    threads = {var for kind, var in launch.variables.items() if kind in THREADS}
    private = {buffer for buffer in allocated(launch.body) if not buffer.is_shared}

    @cache
    def needs_all(stmt: Stmt) -> bool:
        return has_role(stmt, *_TOGETHER) or any(map(needs_all, children(stmt)))

    def varies(expr: Expr) -> bool:
        return bool(expr.variables & threads) or any(x.source in private for x in loads(expr))

    def finish(part: Stmt, guards: Conditions) -> Stmt:
        if isinstance(part, ir.For) and needs_all(part):
            raise ScheduleError(
                f"in {label(launch.body)}, threads may run {part.var.name} a different number of "
                f"times, `{part.extent}`, so they cannot work together inside it.\n"
                "  Attach the shared stage, or the reduction across threads, outside that loop."
            )
        if has_role(part, ir.Role.COOPERATIVE):
            return map_parts(part, sink)
        return part if needs_all(part) else guarded(part, guards)

    sink = GuardSinker(varies, lambda x: isinstance(x, ir.Section) or not needs_all(x), finish)
    return _merged(sink(launch.body))


def _merged(stmt: Stmt) -> Stmt:
    """Merges consecutive `If` statements that have the same condition."""
    stmt = map_parts(stmt, _merged)
    if not isinstance(stmt, ir.Block):
        return stmt
    body: list[Stmt] = []
    for child in stmt.body:
        match body[-1:], child:
            case [ir.If(test, first, otherwise)], ir.If(other, second) if (
                test is other and not test.reads and otherwise is child.otherwise is NOTHING
            ):
                body[-1] = ir.If(test, block([first, second]), NOTHING)
            case _:
                body.append(child)
    return block(body, stmt.allocations)

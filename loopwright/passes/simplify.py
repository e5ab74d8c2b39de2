"""Simplifies each expression in its scope, and drops the loops and branches that then vanish.

Unrolling is the same walk: it visits a loop's body once for each value of its variable.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from loopwright import ir
from loopwright.errors import ScheduleError
from loopwright.ir import simplify as algebra
from loopwright.ir.expr import FALSE, TRUE, Expr, as_int, index
from loopwright.ir.limits import MAX_UNROLLED_STORES
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, Function, Stmt, block, branch
from loopwright.ir.visit import children, map_parts
from loopwright.target import Target


def simplify(function: Function) -> Function:
    """Returns the function with its indices and conditions in normal form."""
    return replace(function, body=simplified(function.body, Scope.of_shapes(function.buffers)))


def unroll(function: Function, target: Target) -> Function:
    """Writes out unrolled loops. One whose extent is not constant stays a loop."""
    scope = Scope.of_shapes(function.buffers)
    return replace(function, body=_walk(function.body, scope, unrolling=True))


def simplified(stmt: Stmt, scope: Scope) -> Stmt:
    """Simplifies one statement. `scope` is what the loops and guards around it imply."""
    return _walk(stmt, scope, unrolling=False)


def iteration(loop: ir.For, number: int) -> Stmt:
    """Returns the body of `loop`, simplified for one value of its variable."""
    return _walk(loop.body, Scope().binding(loop.var, index(number)), unrolling=False)


def map_scoped(stmt: Stmt, scope: Scope, visit: Callable[[Stmt, Scope], Stmt]) -> Stmt:
    """Rebuilds `stmt` by calling `visit` on each child, with the scope that holds inside it."""
    if isinstance(stmt, ir.If):
        then = visit(stmt.then, scope.assume(stmt.condition))
        return branch(stmt.condition, then, visit(stmt.otherwise, scope.assume(~stmt.condition)))
    inner = scope.inside(stmt) if isinstance(stmt, ir.For) else _within(stmt, scope)
    return map_parts(stmt, lambda child: visit(child, inner))


def _within(stmt: Stmt, scope: Scope) -> Scope:
    """Returns the scope inside `stmt`. In a cooperative section, guards on threads do not hold."""
    is_cooperative = isinstance(stmt, ir.Section) and stmt.role == ir.Role.COOPERATIVE
    return scope.uniform if is_cooperative else scope


def code_size(stmt: Stmt) -> int:
    """Returns how many stores `stmt` will have once it is unrolled."""
    is_leaf = isinstance(stmt, ir.Store | ir.Invoke | ir.Instruction)
    size = 1 if is_leaf else sum(map(code_size, children(stmt)))
    if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.UNROLLED:
        return size * (as_int(stmt.extent) or 1)
    return size


def require_small(loop: ir.For) -> None:
    """Refuses an unrolled loop that would be too much code."""
    if (size := code_size(loop)) > MAX_UNROLLED_STORES:
        raise ScheduleError(
            f"unrolling {loop.var.name} and the loops in it would write out {size:,} statements, "
            f"and the limit is {MAX_UNROLLED_STORES:,}.\n  Split it, and unroll the inner part."
        )


def _walk(stmt: Stmt, scope: Scope, unrolling: bool) -> Stmt:
    def on_expr(expr: Expr) -> Expr:
        return algebra.simplify(expr, scope)

    match stmt:
        case ir.For(var, extent, kind, body):
            extent = on_expr(extent)
            count = as_int(extent)
            if count is not None and (count <= 1 or (unrolling and kind is ir.LoopKind.UNROLLED)):
                copies = (scope.binding(var, index(n)) for n in range(count))
                return block(_walk(body, copy, unrolling) for copy in copies)
            body = _walk(body, scope.inside(ir.For(var, extent, kind, body)), unrolling)
            return NOTHING if body is NOTHING else ir.For(var, extent, kind, body)
        case ir.If(condition, then, otherwise):
            condition = on_expr(condition)
            if condition is TRUE or condition is FALSE:
                return _walk(then if condition is TRUE else otherwise, scope, unrolling)
            if condition.type.lanes > 1:
                inside = outside = scope
            else:
                inside = scope.assume(condition)
                outside = scope if otherwise is NOTHING else scope.assume(~condition)
            then = _walk(then, inside, unrolling)
            return branch(condition, then, _walk(otherwise, outside, unrolling))
    inner = _within(stmt, scope)
    return map_parts(stmt, lambda child: _walk(child, inner, unrolling), on_expr)

"""Builds the loop nest of one stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwright.ir import arith
from loopwright.ir.expr import FALSE, TRUE, ZERO, Expr, Load
from loopwright.ir.extremes import greatest
from loopwright.ir.linear import at_least_zero, slack
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import NOTHING, Allocation, Buffer, For, Stmt, Store, block, branch
from loopwright.schedule.lowering.domain import Loop

Decorate = Callable[[Loop, Stmt, Scope], Stmt]
"""Adds the stages and prefetches that are attached to a loop to that loop's body."""


@dataclass(frozen=True, slots=True, eq=False)
class NestState:
    """The state at one depth of a loop nest: what is known, and the guards not yet tested."""

    scope: Scope
    guards: Sequence[Expr] = ()


def nest(
    loops: Sequence[Loop],
    state: NestState,
    innermost: Callable[[NestState], Stmt],
    decorate: Decorate = lambda loop, body, scope: body,
    later: Sequence[Loop] = (),
) -> Stmt:
    """Builds a nest of `loops`, with the guards of `state`, around the body from `innermost`.

    Each guard goes just inside the last loop that it depends on. Further out, a weaker form of it
    skips tiles that are wholly out of range. `later` lists the loops that `innermost` will add.
    """

    def enter(depth: int, state: NestState) -> Stmt:
        inner = [*loops[depth:], *later]
        outer = loops[depth - 1] if depth else None
        tests, state = _test(state, outer, inner)
        if any(test is FALSE for test in tests):
            return NOTHING
        if depth == len(loops):
            body = innermost(state)
        elif loops[depth].extent is ZERO:
            body = NOTHING
        else:
            loop = loops[depth]
            body = enter(depth + 1, NestState(state.scope.inside(loop), state.guards))
            body = NOTHING if body is NOTHING else For(loop.var, loop.extent, loop.kind, body)
        # A test that reads memory may need a producer that is attached here.
        free = [test for test in tests if not test.reads]
        for test in reversed(tests):
            body = branch(test, body) if test.reads else body
        return branch(arith.all_of(free), decorate(outer, body, state.scope) if outer else body)

    return enter(0, state)


def _test(
    state: NestState, outer: Loop | None, inner: Sequence[Loop]
) -> tuple[list[Expr], NestState]:
    """Returns the conditions to test between `outer` and `inner`, and the state inside them."""
    scope, tests = state.scope, []
    waiting: list[Expr] = []
    unbound = {loop.var for loop in inner}
    for guard in state.guards:
        if guard.variables.isdisjoint(unbound) and not (guard.reads and waiting):
            test = simplify(guard, scope)
        else:
            waiting.append(guard)
            test = _weaken(guard, outer, inner, scope)
        if test is not TRUE:
            tests.append(test)
            scope = scope if test.reads else scope.assume(test)
    return tests, NestState(scope, waiting)


def _weaken(guard: Expr, outer: Loop | None, inner: Sequence[Loop], scope: Scope) -> Expr:
    """Returns the weaker form of `guard` that is worth testing just inside `outer`."""
    if outer is None or outer.kind.is_expanded or outer.kind.is_in_block:
        return TRUE  # the iterations run in lockstep, so one cannot skip ahead
    if outer.var not in guard.variables or guard.reads:
        return TRUE
    return weakened(guard, inner, scope)


def weakened(guard: Expr, inner: Sequence[Loop], scope: Scope) -> Expr:
    """Returns a test, made outside the `inner` loops, that fails only if `guard` always would."""
    form = slack(guard)
    most = form and greatest(form, inner, scope)
    return TRUE if most is None else simplify(at_least_zero(most), scope)


def assign(targets: Sequence[Load], values: Sequence[Expr], at: NestState) -> Stmt:
    """Stores `values` in `targets`. Every value is computed before any is stored."""

    def store(target: Load, value: Expr) -> Stmt:
        indices = tuple(simplify(i, at.scope) for i in target.indices)
        return Store(target.source, indices, simplify(value, at.scope))

    if len(targets) == 1:
        return store(targets[0], values[0])
    buffers = [Buffer("next", value.type, (), is_accumulator=True) for value in values]
    held = [Load(buffer, ()) for buffer in buffers]
    return block([*map(store, held, values), *map(store, targets, held)], map(Allocation, buffers))

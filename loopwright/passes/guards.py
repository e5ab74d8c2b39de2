"""Finds the guards in a piece of code, and the conditions under which they are not needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from loopwright.ir import arith
from loopwright.ir.expr import FALSE, TRUE, Expr, Select, Var, as_int
from loopwright.ir.extremes import least
from loopwright.ir.linear import Linear, at_least_zero, slack
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import For, If, LoopKind, Stmt, Store
from loopwright.ir.visit import (
    children,
    expressions,
    map_expressions,
    nodes,
    rewrite,
    statements_in_loops,
)
from loopwright.passes.simplify import simplified

_SHORT = 7  # a serial loop of this extent, such as a window's, counts as part of the code around it
_MANY = 1024  # iterations, of a loop that is longer or of unknown length


@dataclass(slots=True, eq=False)
class Guard:
    """An inequality of indices, which gives `outcome` throughout if each of `steady` is >= 0."""

    outcome: Expr
    steady: list[Linear]
    work: int = 0  # under its control

    @property
    def variables(self) -> set[Var]:
        return {var for form in self.steady for atom in form.terms for var in atom.variables}

    def is_affine(self, var: Var) -> bool:
        return all(form.stride(var) for form in self.steady)


Guards = Mapping[Expr, Guard]


def is_long(stmt: Stmt) -> bool:
    """Whether `stmt` is a loop that deserves a steady state of its own."""
    if not isinstance(stmt, For) or stmt.kind.is_expanded:
        return False
    return stmt.kind is LoopKind.PARALLEL or (as_int(stmt.extent) or _SHORT + 1) > _SHORT


def work(stmt: Stmt) -> int:
    """Roughly how many stores `stmt` runs, a vector counting as one."""
    inside = 1 if isinstance(stmt, Store) else sum(map(work, children(stmt)))
    return inside * _trips(stmt) if isinstance(stmt, For) else inside


def _trips(loop: For) -> int:
    if loop.kind is LoopKind.VECTORIZED:
        return 1
    return int(min(Scope().bounds(Linear.of(loop.extent))[1], _MANY))


def find_guards(root: Stmt, scope: Scope) -> Guards:
    """The guards in `root` that can be steady, less those that depend on a long loop inside it."""
    guards: dict[Expr, Guard] = {}
    hopeless = set()
    for stmt, loops in statements_in_loops(root):
        for condition, form in _inequalities(stmt):
            if condition not in guards:
                guards[condition] = Guard(_usual_outcome(form, loops, scope), [])
            guard = guards[condition]
            guard.work += work(stmt) * prod(map(_trips, loops))
            steady = least(form if guard.outcome is TRUE else -form - 1, loops, scope)
            is_owned = any(is_long(loop) and loop.var in condition.variables for loop in loops)
            if is_owned or steady is None or scope.is_nonnegative(-steady - 1):
                hopeless.add(condition)
            elif steady not in guard.steady:
                guard.steady.append(steady)
    return {condition: guard for condition, guard in guards.items() if condition not in hopeless}


def without(guards: Guards, stmt: Stmt, scope: Scope) -> Stmt:
    """`stmt` with each of `guards` replaced by its outcome."""

    def decide(node: Expr) -> Expr:
        return guards[node].outcome if node in guards else node

    return simplified(map_expressions(stmt, lambda expr: rewrite(expr, decide)), scope)


def steady_test(guards: Guards, scope: Scope) -> Expr:
    """The condition under which all of `guards` have their usual outcome."""
    forms = (form for guard in guards.values() for form in guard.steady)
    test = arith.all_of(())
    for form in forms:
        test &= simplify(at_least_zero(form), scope.assume(test))
    return test


def steady_version(loop: For, scope: Scope) -> tuple[Expr, Stmt] | None:
    """A condition, and what `loop` comes to where that holds, if it has guards to lose."""
    guards = find_guards(loop, scope)
    test = steady_test(guards, scope)
    return (
        (test, without(guards, loop, scope.assume(test))) if guards and test is not FALSE else None
    )


def _inequalities(stmt: Stmt) -> Iterator[tuple[Expr, Linear]]:
    tests = [node.condition for node in nodes(*expressions(stmt)) if isinstance(node, Select)]
    for node in nodes(*tests, *([stmt.condition] if isinstance(stmt, If) else [])):
        if not node.reads and (form := slack(node)):
            yield node, form


def _usual_outcome(form: Linear, loops: tuple[For, ...], scope: Scope) -> Expr:
    """The outcome over most of the range: `i < 1` is usually false, and `i >= 1` true."""
    low, high = scope.over(loops).bounds(form)
    return FALSE if -low > high + 1 and low > float("-inf") else TRUE

"""Finds the guards in a piece of code, and when they can be dropped. `partition.py` uses this.

A guard is a comparison of indices, such as `i < n` at a tail or `i >= 1` at padding. It is *steady*
where it has its usual outcome in every iteration of the loops inside.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from loopwright import ir
from loopwright.ir import arith
from loopwright.ir.expr import FALSE, TRUE, Expr, as_int
from loopwright.ir.extremes import least
from loopwright.ir.linear import Linear, at_least_zero, slack
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Stmt
from loopwright.ir.visit import children, expressions, statements_in_loops
from loopwright.passes.simplify import simplified

_SHORT = 7  # a serial loop of this extent, such as a window's, counts as part of the code around it
_MANY = 1024  # the trip count assumed for a loop that is longer, or of unknown length


@dataclass(slots=True, eq=False)
class Guard:
    """One guard. It always evaluates to `outcome` where every form in `steady` is >= 0."""

    outcome: Expr
    steady: list[Linear]
    work: int = 0  # roughly how many stores it controls

    @property
    def variables(self) -> set[ir.Var]:
        return {var for form in self.steady for atom in form.terms for var in atom.variables}

    def is_affine(self, var: ir.Var) -> bool:
        return all(form.stride(var) for form in self.steady)


Guards = Mapping[Expr, Guard]


def is_long(stmt: Stmt) -> bool:
    """Whether `stmt` is a loop that runs long enough to be partitioned on its own."""
    if not isinstance(stmt, ir.For) or stmt.kind.is_expanded:
        return False
    return stmt.kind is ir.LoopKind.PARALLEL or (as_int(stmt.extent) or _SHORT + 1) > _SHORT


def work(stmt: Stmt) -> int:
    """Estimates how many stores `stmt` runs. A vector store counts as one."""
    inside = 1 if isinstance(stmt, ir.Store) else sum(map(work, children(stmt)))
    return inside * _trips(stmt) if isinstance(stmt, ir.For) else inside


def _trips(loop: ir.For) -> int:
    if loop.kind is ir.LoopKind.VECTORIZED:
        return 1
    return int(min(Scope().bounds(Linear.of(loop.extent))[1], _MANY))


def find_guards(root: Stmt, scope: Scope) -> Guards:
    """Returns the guards in `root` that can be steady, and depend on no long loop inside it."""
    guards: dict[Expr, Guard] = {}
    excluded = set()
    for stmt, loops in statements_in_loops(root):
        for condition, form in _inequalities(stmt):
            if condition not in guards:
                guards[condition] = Guard(_usual_outcome(form, loops, scope), [])
            guard = guards[condition]
            guard.work += work(stmt) * prod(map(_trips, loops))
            steady = least(form if guard.outcome is TRUE else -form - 1, loops, scope)
            is_inner = any(is_long(loop) and loop.var in condition.variables for loop in loops)
            if is_inner or steady is None or scope.is_nonnegative(-steady - 1):
                excluded.add(condition)
            elif steady not in guard.steady:
                guard.steady.append(steady)
    return {condition: guard for condition, guard in guards.items() if condition not in excluded}


def without(guards: Guards, stmt: Stmt, scope: Scope) -> Stmt:
    """Returns `stmt` with each of `guards` replaced by its usual outcome."""

    def decide(node: Expr) -> Expr:
        return guards[node].outcome if node in guards else node

    return simplified(ir.map_expressions(stmt, lambda expr: ir.rewrite(expr, decide)), scope)


def steady_test(guards: Guards, scope: Scope) -> Expr:
    """Returns the condition under which all of `guards` have their usual outcome."""
    forms = (form for guard in guards.values() for form in guard.steady)
    test = arith.all_of(())
    for form in forms:
        test &= simplify(at_least_zero(form), scope.assume(test))
    return test


def steady_version(loop: ir.For, scope: Scope) -> tuple[Expr, Stmt] | None:
    """Returns a condition and a copy of `loop` without guards that is valid under it, or None."""
    guards = find_guards(loop, scope)
    test = steady_test(guards, scope)
    if not guards or test is FALSE:
        return None
    return test, without(guards, loop, scope.assume(test))


def _inequalities(stmt: Stmt) -> Iterator[tuple[Expr, Linear]]:
    tests = [node.condition for node in ir.nodes(*expressions(stmt)) if isinstance(node, ir.Select)]
    for node in ir.nodes(*tests, *([stmt.condition] if isinstance(stmt, ir.If) else [])):
        if not node.reads and (form := slack(node)):
            yield node, form


def _usual_outcome(form: Linear, loops: tuple[ir.For, ...], scope: Scope) -> Expr:
    """Returns what `form >= 0` mostly is over `loops`: FALSE for `i < 1`, TRUE for `i >= 1`."""
    low, high = scope.over(loops).bounds(form)
    return FALSE if -low > high + 1 and low > float("-inf") else TRUE

"""Finds the guards in a piece of code, and when they can be dropped. `partition.py` uses this.

A guard is a comparison of indices, such as `i < n` at a tail or `i >= 1` at padding. So is a clamp
or a wrap, such as `max(i - 1, 0)`, whose usual outcome is `i - 1`. A guard is *steady* where it has
its usual outcome in every iteration of the loops inside.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from math import prod

from loopwright import ir
from loopwright.dtypes import BOOL
from loopwright.ir import arith
from loopwright.ir.division import undivided
from loopwright.ir.expr import FALSE, TRUE, Const, Expr, as_int
from loopwright.ir.extremes import least
from loopwright.ir.linear import Linear, at_least_zero, slack
from loopwright.ir.piecewise import is_piecewise, usual_piece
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

_Found = tuple[Expr, Expr, list[Linear]]
"""A guard, its usual outcome, and the forms that are >= 0 where it has that outcome."""


def is_long(stmt: Stmt) -> bool:
    """Whether `stmt` is a loop that runs long enough to be partitioned on its own."""
    if not isinstance(stmt, ir.For) or stmt.kind.is_expanded:
        return False
    return stmt.kind is ir.LoopKind.PARALLEL or (as_int(stmt.extent) or _SHORT + 1) > _SHORT


def work(stmt: Stmt) -> int:
    """Estimates how many stores `stmt` runs. A vector store counts as one."""
    inside = 1 if isinstance(stmt, ir.Store | ir.Invoke) else sum(map(work, children(stmt)))
    return inside * _trips(stmt) if isinstance(stmt, ir.For) else inside


def _trips(loop: ir.For) -> int:
    if loop.kind is ir.LoopKind.VECTORIZED:
        return 1
    return int(min(Scope().bounds(Linear.of(loop.extent))[1], _MANY))


def find_guards(root: Stmt, scope: Scope, innermost: ir.Var | None = None) -> Guards:
    """Returns the guards in `root` that can be steady, and depend on no long loop inside it.

    `innermost` is the variable of the loop whose body `root` is, if any.
    """
    guards: dict[Expr, Guard] = {}
    excluded = set()
    listed = list(statements_in_loops(root))
    hot = {_hottest(loops, innermost) for stmt, loops in listed if isinstance(stmt, ir.Store)}
    for stmt, loops in listed:
        found = (*_inequalities(stmt, loops, scope), *_edges(stmt, loops, scope, hot))
        for node, outcome, forms in found:
            guard = guards.setdefault(node, Guard(outcome, []))
            guard.work += work(stmt) * prod(map(_trips, loops))
            is_inner = any(is_long(loop) and loop.var in node.variables for loop in loops)
            for steady in (least(form, loops, scope) for form in forms):
                if is_inner or steady is None or scope.is_nonnegative(-steady - 1):
                    excluded.add(node)
                elif undivided(steady) not in guard.steady and not scope.is_nonnegative(steady):
                    guard.steady.append(undivided(steady))
            excluded.update([node] * (outcome is not guard.outcome))
    return {node: guard for node, guard in guards.items() if node not in excluded}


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


def plain_if_inside(load: ir.Load, lanes: ir.For, scope: Scope) -> Expr:
    """Makes a load in the vectorized loop `lanes` skip its clamps, if no lane is at the edge."""
    inside, tests = scope.inside(lanes), list[Expr]()

    def decide(node: Expr) -> Expr:
        if not (piece := usual_piece(node, inside)):
            return node
        for condition in (simplify(test, inside) for test in piece.conditions):
            steady = (form := slack(condition)) and least(form, [lanes], scope)
            tests.append(at_least_zero(steady) if steady else Const(BOOL, condition is TRUE))
        return piece.value

    plain = ir.rewrite(load, decide, lambda node: lanes.var in node.variables)
    return arith.select(simplify(arith.all_of(tests), scope), plain, load)


def _inequalities(stmt: Stmt, loops: tuple[ir.For, ...], scope: Scope) -> Iterator[_Found]:
    tests = [node.condition for node in ir.nodes(*expressions(stmt)) if isinstance(node, ir.Select)]
    for node in ir.nodes(*tests, *([stmt.condition] if isinstance(stmt, ir.If) else [])):
        if not node.reads and (form := slack(node)):
            outcome = _usual_outcome(form, loops, scope)
            yield node, outcome, [form if outcome is TRUE else -form - 1]


def _hottest(loops: tuple[ir.For, ...], around: ir.Var | None) -> ir.Var | None:
    """Returns the variable of the vector lanes, or else of the innermost loop."""
    lanes = [loop.var for loop in loops if loop.kind is ir.LoopKind.VECTORIZED]
    return lanes[-1] if lanes else loops[-1].var if loops else around


def _edges(
    stmt: Stmt, loops: tuple[ir.For, ...], scope: Scope, hot: Set[ir.Var | None]
) -> list[_Found]:
    """Returns the clamps and wraps that vary with a `hot` variable. Others cost next to nothing.

    One inside another is listed with the inner one at its usual outcome, as `without` will meet it.
    """
    roots = expressions(stmt)
    if not any(is_piecewise(x) and x.variables & hot for x in ir.nodes(*roots)):
        return []
    found: list[_Found] = []
    inside = scope.over(loops)

    def decide(node: Expr) -> Expr:
        piece = usual_piece(node, inside) if isinstance(node, ir.Apply) else None
        if piece is None:
            return node
        tests = (simplify(test, inside) for test in piece.conditions)
        forms = [slack(test) for test in tests if test is not TRUE]
        if all(forms):
            found.append((node, piece.value, list(filter(None, forms))))
        return piece.value if all(forms) else node

    for root in roots:
        ir.rewrite(root, decide, lambda node: node.variables & hot)
    return found


def _usual_outcome(form: Linear, loops: tuple[ir.For, ...], scope: Scope) -> Expr:
    """Returns what `form >= 0` mostly is over `loops`: FALSE for `i < 1`, TRUE for `i >= 1`."""
    low, high = scope.over(loops).bounds(form)
    return FALSE if -low > high + 1 and low > float("-inf") else TRUE

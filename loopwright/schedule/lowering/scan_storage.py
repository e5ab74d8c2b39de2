"""Folds the buffer of a scan along time, so that it keeps only the rows that are still read.

A stencil needs two rows, which take turns. If each element reads no old value but its own, as in
`X[t, i] = X[t - 1, i] + dt * V[t, i]`, one row is updated in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from loopwright.ir.expr import ZERO, Expr, Load, Source, as_int, index
from loopwright.ir.piecewise import bounds_by_cases
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import For, Stmt, Store
from loopwright.ir.visit import accesses, rewrite_loads, statements_in_loops
from loopwright.schedule.lowering.region import Access, Footprint, Region, Span


def folded_in_time(
    region: Region,
    state: Source,
    loops: Stmt,
    time: Expr,
    readers: Sequence[Access],
    scope: Scope,
) -> Region:
    """Returns the rows that the scan `loops` must keep, as a region that wraps, or else `region`.

    It keeps those that its steps reach back to from `time`, and the last ones, for its `readers`.
    """

    def oldest(age: Expr, access: Access) -> float:
        return bounds_by_cases(age, access.scope(scope))[1]

    end, stepping, previous = region[0].extent, [0.0], set[Expr]()
    others = [oldest(end - 1 - x.element.indices[0], x) for x in readers]
    for access in Footprint().add(loops)[state]:
        row = access.element.indices[0]
        if time.variables.isdisjoint(loop.var for loop in access.loops):
            others.append(oldest(row, access))  # the first rows are all stored together
        elif (age := oldest(time - row, access)) > 0:
            stepping.append(age)
            previous.add(access.element)
    if max(stepping) == 1 and _is_in_place(loops, state, time, previous, scope):
        stepping = [0]
    rows = max(*stepping, *others, 0) + 1
    if not rows < (as_int(end) or inf):
        return region
    return (Span(ZERO, index(int(rows)), index(int(rows))), *region[1:])


def _is_in_place(loops: Stmt, state: Source, time: Expr, previous: set[Expr], scope: Scope) -> bool:
    """Whether each of the `previous` elements is read before a step overwrites it.

    That holds for one that the step's only store reads at its own place, or an earlier nest reads.
    """
    steps = []  # each statement in a step, with the loops around it that the step has opened
    for stmt, around in statements_in_loops(loops):
        if timed := [n for n, loop in enumerate(around) if loop.var in time.variables]:
            steps.append((stmt, around[timed[-1] + 1 :]))
    writes = [n for n, (x, _) in enumerate(steps) if isinstance(x, Store) and x.target is state]
    if len(writes) != 1:
        return False
    store, own = steps[writes[0]]
    assert isinstance(store, Store)
    for n, (stmt, around) in enumerate(steps):
        is_earlier = n < writes[0] and not _share_a_loop(around, own)
        if stmt is not store and not is_earlier and not previous.isdisjoint(accesses(stmt)):
            return False

    def moved(element: Load) -> Load:
        at_home = Load(state, (*element.indices[:1], *store.indices[1:]))
        return at_home if element in previous else element

    # Under `x <= 0`, an element's own place is spelt with a 0, so compare after simplifying.
    inside = scope.over(next(nest for x, nest in statements_in_loops(loops) if x is store))
    if simplify(rewrite_loads(store.value, moved), inside) is not simplify(store.value, inside):
        return False
    # On a GPU, several threads may compute one element, and only one of them stores it.
    return not any(isinstance(x, For) and x.kind.is_bound for x, _ in steps)


def _share_a_loop(a: Sequence[For], b: Sequence[For]) -> bool:
    return bool(a and b) and a[0] is b[0]

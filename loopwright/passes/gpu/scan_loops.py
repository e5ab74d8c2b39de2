"""Moves a scan's loop over steps from the host into the kernel, if its columns are independent.

    for t: launch: S[t, x] = S[t - 1, x] + X[t, x]   ->   launch: for t: S[t, x] = ...

No thread reads what another wrote, so one launch does the work of a launch for each step.
"""

from __future__ import annotations

import operator
from dataclasses import replace

from loopwright.ir.arith import conjuncts
from loopwright.ir.stmt import NOTHING, For, Function, If, LoopKind, Section, Stmt, Store
from loopwright.ir.visit import loads, map_parts, statements
from loopwright.passes.gpu.launches import Launch
from loopwright.target import Target


def sink_scan_loops(function: Function, target: Target) -> Function:
    """Turns a launch for each step of a scan into one launch, where that is safe."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Section):
            return stmt
        match stmt := map_parts(stmt, visit):
            case For(body=Section(role, kernel)) if _keeps_to_its_columns(stmt, kernel):
                launch = Launch.of(kernel)
                steps = replace(stmt, kind=LoopKind.SERIAL, body=launch.body)
                return Section(role, launch.around(steps))
        return stmt

    return replace(function, body=visit(function.body))


def _keeps_to_its_columns(steps: For, kernel: Stmt) -> bool:
    """Whether each thread writes the same columns in every step, and reads back only those.

    All threads write the same row in a step, so they must be writing different columns.
    """
    control = [x for x in statements(kernel) if isinstance(x, For | If)]
    store, *others = (x for x in statements(kernel) if x not in control and x is not NOTHING)
    if others or not isinstance(store, Store) or not store.indices:
        return False
    row, *columns = store.indices
    inner = {x.var for x in control if isinstance(x, For)}
    ranges = (x.extent for x in control if isinstance(x, For))
    tests = (part for x in control if isinstance(x, If) for part in conjuncts(x.condition))
    fixed = [*columns, *ranges, *(test for test in tests if test.reads or test.variables & inner)]
    is_one_row = not (row.reads or row.variables & inner)
    if not is_one_row or any(x.reads or steps.var in x.variables for x in fixed):
        return False
    own = (x for x in loads(store.value) if x.source is store.target)
    return all(all(map(operator.is_, x.indices[1:], columns)) for x in own)

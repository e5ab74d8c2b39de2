"""Moves the host's loop into a kernel in which each thread only continues its own columns.

    for t: launch: S[t, x] = S[t - 1, x] + X[t, x]   ->   launch: for t: S[t, x] = ...

No thread then reads what another wrote, so the steps of such a scan need no launch between them.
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
    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Section):
            return stmt
        match stmt := map_parts(stmt, visit):
            case For(body=Section(role, kernel)) if _keeps_to_its_columns(stmt, kernel):
                launch = Launch.of(kernel)
                return Section(
                    role, launch.around(replace(stmt, kind=LoopKind.SERIAL, body=launch.body))
                )
        return stmt

    return replace(function, body=visit(function.body))


def _keeps_to_its_columns(steps: For, kernel: Stmt) -> bool:
    """All threads write the same row, so in one step they write different columns, and in every
    step the same ones."""
    control = [x for x in statements(kernel) if isinstance(x, For | If)]
    store, *others = (x for x in statements(kernel) if x not in control and x is not NOTHING)
    if others or not isinstance(store, Store) or not store.indices:
        return False
    row, *columns = store.indices
    inner = {x.var for x in control if isinstance(x, For)}
    ranges = (x.extent for x in control if isinstance(x, For))
    tests = (part for x in control if isinstance(x, If) for part in conjuncts(x.condition))
    fixed = [*columns, *ranges, *(test for test in tests if test.reads or test.variables & inner)]
    if (
        row.reads
        or row.variables & inner
        or any(x.reads or steps.var in x.variables for x in fixed)
    ):
        return False
    own = (x for x in loads(store.value) if x.source is store.target)
    return all(all(map(operator.is_, x.indices[1:], columns)) for x in own)

"""Keeps tests out of the hot loop of a register tile whose last rows may be past the end.

If a size is symbolic, the tile gets a version for each number of rows that can be left in it:

    if rows >= 4: ...the whole tile... elif rows >= 3: ...three rows... elif rows >= 2: ...

Otherwise the last tile would test each load and compute rows that nobody stores. That costs more
than a whole tile, and most of the time if a size is small, as it is when a decoder makes one token.

At a fixed size, `partition_loops` peels the last tile. It cannot if that tile's place depends on
several loops, so then the spare rows read the last row again, and one loop serves every tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from loopwright.ir import arith
from loopwright.ir.expr import Expr, Var, as_int, index
from loopwright.ir.linear import Linear, at_least_zero, slack
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import NOTHING, LoopKind, Stmt, branch
from loopwright.schedule.lowering.domain import Loop

MOST_VERSIONS = 8  # rows; the code grows with the square of this


def by_rows_left(
    tile: Sequence[Loop],
    overhang: Sequence[Expr],
    scope: Scope,
    build: Callable[[Sequence[Loop], Scope], Stmt],
) -> Stmt:
    """Builds the loops of `tile`, leaving out any rows that fail an `overhang` guard."""
    for rows in (x for x in tile if x.kind is LoopKind.UNROLLED and not x.axis.reduces):
        spare, count = _spare_rows(rows, tile, overhang, scope), as_int(rows.extent) or 0
        if 1 < count <= MOST_VERSIONS and any(scope.bounds(x)[1] == math.inf for x in spare):
            made: Stmt = NOTHING
            for n in range(1, count + 1):
                test = simplify(arith.all_of(at_least_zero(x - (n - 1)) for x in spare), scope)
                loops = tile if n == count else [_shortened(x, rows, n) for x in tile]
                made = branch(test, build(loops, scope.assume(test)), made)
            return made
    return build(tile, scope)


def last_rows(
    tile: Sequence[Loop], nest: Sequence[Loop], overhang: Sequence[Expr], scope: Scope
) -> dict[Var, Expr]:
    """Maps the variables of a tile's rows to values that stop at the last row that is in range."""
    peelable, clamped = [{x.var} for x in nest if x.kind is LoopKind.SERIAL], dict[Var, Expr]()
    for rows in (x for x in tile if x.kind is LoopKind.UNROLLED and not x.axis.reduces):
        if 1 < (as_int(rows.extent) or 0) <= MOST_VERSIONS:
            for last in _spare_rows(rows, tile, overhang, scope):
                if last.expr().variables not in peelable and scope.is_nonnegative(last):
                    clamped[rows.var] = arith.minimum(clamped.get(rows.var, rows.var), last.expr())
    return clamped


def _spare_rows(
    rows: Loop, tile: Sequence[Loop], overhang: Sequence[Expr], scope: Scope
) -> list[Linear]:
    """Returns, for each guard that is `row <= last` with `last` fixed in the tile, that `last`."""
    others = {x.var for x in tile if x is not rows}
    tests = (simplify(x, scope) for x in overhang if x.variables.isdisjoint(others))
    forms = (form for x in tests if (form := slack(x)) and form.stride(rows.var) == -1)
    return [form.without(rows.var) for form in forms]


def _shortened(loop: Loop, rows: Loop, count: int) -> Loop:
    """A short tile waits for its accumulators anyway, so its reduce loops are not unrolled."""
    if loop is rows:
        return replace(loop, extent=index(count))
    is_unrolled = loop.axis.reduces and loop.kind is LoopKind.UNROLLED
    return replace(loop, kind=LoopKind.SERIAL) if is_unrolled else loop

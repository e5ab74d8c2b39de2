"""Builds the loops that prefetch what a later iteration will touch."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import Var, as_int
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, For, LoopKind, Prefetch, Stmt
from loopwright.ir.visit import substitute
from loopwright.schedule.region import Access, covering

_LINE_BYTES = 64  # a CPU with longer lines only sees some requests twice
_LONGEST_UNROLLED = 8


def prefetch(touched: Sequence[Access], var: Var, offset: int, scope: Scope) -> Stmt:
    """Asks for each cache line that `touched` will cover when `var` is `offset` greater."""
    if not touched:
        return NOTHING
    tensor = touched[0].element.source
    region = covering(touched, scope)
    steps = [1] * (len(region) - 1) + [_LINE_BYTES // tensor.type.bytes]
    lines = [(Var(INDEX, f"line{n}"), span, steps[n]) for n, span in enumerate(region)]
    indices = [substitute(span.base, {var: var + offset}) + i * step for i, span, step in lines]
    stmt: Stmt = Prefetch(tensor, tuple(indices))
    for line, span, step in reversed(lines):
        count = arith.ceildiv(span.extent, step)
        is_short = (as_int(count) or _LONGEST_UNROLLED + 1) <= _LONGEST_UNROLLED
        stmt = For(line, count, LoopKind.UNROLLED if is_short else LoopKind.SERIAL, stmt)
    return stmt

"""Shares the loops that initialize a scatter's output among the threads."""

from __future__ import annotations

from dataclasses import replace

from loopwright.dtypes import INDEX
from loopwright.ir import For, LoopKind, Stmt, arith
from loopwright.ir.expr import Var, as_int
from loopwright.ir.visit import map_expressions, substitute

_BLOCK = 1 << 13  # elements; fewer are not worth a thread's while


def in_parallel(nest: Stmt) -> Stmt:
    """Cuts a perfect nest of independent loops into parallel blocks, unless it is small."""
    if not isinstance(nest, For) or _elements(nest) <= _BLOCK:
        return nest
    if as_int(nest.extent) == 1:
        return replace(nest, body=in_parallel(nest.body))
    step, block = -(-_BLOCK // _elements(nest.body)), Var(INDEX, f"{nest.var.name}.outer")
    body = map_expressions(nest.body, lambda x: substitute(x, {nest.var: block * step + nest.var}))
    inner = replace(nest, extent=arith.minimum(nest.extent - block * step, step), body=body)
    return For(block, arith.ceildiv(nest.extent, step), LoopKind.PARALLEL, inner)


def _elements(nest: Stmt) -> int:
    """Counts the iterations of a nest. A symbolic extent counts as more than a block."""
    if not isinstance(nest, For):
        return 1
    extent = as_int(nest.extent)
    return (_BLOCK + 1 if extent is None else max(extent, 1)) * _elements(nest.body)

"""Moves a scan's parallel loop outside its steps, if each thread keeps to its own columns.

    for t: parallel j: X[t, j] = f(X[:t, j])   ->   parallel j: for t: X[t, j] = f(X[:t, j])

The threads then start once and not for each step, and their columns stay in their caches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from loopwright.ir.expr import as_int
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import For, LoopKind, Stmt
from loopwright.ir.tensor import Tensor
from loopwright.schedule.lowering.region import Access, Footprint, covering


def with_threads_outside(steps: Stmt, states: Sequence[Tensor], scope: Scope) -> Stmt:
    """Returns the loop over a scan's `steps`, exchanged with its body's loop if that is safe."""
    if not (isinstance(steps, For) and isinstance(threads := steps.body, For)):
        return steps
    if threads.kind is not LoopKind.PARALLEL or threads.extent.reads:
        return steps
    if steps.var in threads.extent.variables:
        return steps
    inner, inside = replace(steps, body=threads.body), scope.inside(threads)
    footprint = Footprint().add(inner)
    if all(_is_private(footprint[state], threads, inside) for state in states):
        return replace(threads, body=inner)
    return steps


def _is_private(touched: Sequence[Access], threads: For, scope: Scope) -> bool:
    """Whether, along some dimension, the iterations of `threads` touch ranges that do not meet."""
    spans = covering(touched, scope) if touched else ()
    strides = ((Linear.of(span.base).stride(threads.var), as_int(span.extent)) for span in spans)
    return any(stride and extent and abs(stride) >= extent for stride, extent in strides)

"""Sliding windows and folded storage, for a stage whose buffer outlives the loop that computes it.

With `G` computed at `y` and stored outside it, each iteration needs three rows of `G`. It computes
only the row that the last iteration did not, over the row that is no longer needed:

    G = allocate(float32[3, 1920])
    for y in range(1080):
        for row in range(2 if y > 0 else 0, 3): G[(y + row) % 3, :] = ...
        V[y, :] = G[y % 3, :] + G[(y + 1) % 3, :] + G[(y + 2) % 3, :]

The invariant is that after any iteration, the buffer holds all of that iteration's region.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Load, Source, Var, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Block, Buffer, For, If, LoopKind, Stmt, block
from loopwright.ir.visit import (
    children,
    map_accesses,
    map_expressions,
    map_parts,
    statements,
    substitute,
)
from loopwright.schedule.lowering.region import Access, Pending, Region, Span, covering


class Window(NamedTuple):
    """A stage that was lowered over a region from `opened`, with its buffers beside it."""

    tensor: Source
    region: Region
    buffers: Sequence[Buffer]
    loops: Set[Var]  # those that the buffers may outlive


def opened(region: Region) -> Region:
    """Makes each span begin at a new variable, which `slide` replaces once it sees the loops."""
    return tuple(span._replace(begin=Pending(INDEX, "fresh")) for span in region)


def slide(root: Stmt, window: Window, scope: Scope) -> Stmt:
    """Makes a window in `root` skip what earlier iterations computed, and moves its buffers out."""
    path = _path(root, window.buffers[0])
    scopes = list(_scopes(path, scope))
    begins: list[Expr] = [ZERO] * len(window.region)
    outermost = None
    for depth, loop in reversed(list(enumerate(path))):
        if not isinstance(loop, For):
            continue
        if loop.var not in window.loops or not loop.kind.is_in_order:
            break
        if overlap := _overlap(window.region, loop, path[depth + 1 :], scopes[-1]):
            dimension, known = overlap
            begins[dimension] = arith.maximum(begins[dimension], known)
            outermost = depth, dimension
    if outermost:
        depth, dimension = outermost
        root = _replaced(root, path[depth], _stored(path[depth:], dimension, window, scopes[depth]))
    values = {span.begin: begin for span, begin in zip(window.region, begins, strict=True)}
    return map_expressions(root, lambda expr: substitute(expr, values))


def _overlap(
    region: Region, loop: For, inside: Sequence[Stmt], scope: Scope
) -> tuple[int, Expr] | None:
    """Returns the dimension that `loop` slides along, and how much of it is there already."""
    inner = [x for x in inside if isinstance(x, For)]
    tests = list(_tests(inside))
    moving = [n for n, span in enumerate(region) if loop.var in span.base.variables]
    is_regular = not any(x.extent.reads or loop.var in x.extent.variables for x in inner)
    if not region or len(moving) > 1 or not is_regular or any(test.reads for test in tests):
        return None
    dimension, previous = min(moving, default=0), {loop.var: loop.var - 1}
    base, extent, *_ = region[dimension]
    shift = simplify(base - substitute(base, previous), scope)
    if moving and any(x.var in base.variables for x in inner):
        return None
    low, _ = scope.bounds(Linear.of(shift))
    if not 0 <= low < (as_int(extent) or inf):
        return None
    has_run = substitute(arith.all_of([loop.var >= 0, *tests]), previous)
    return dimension, arith.select(simplify(has_run, scope), extent - shift, 0)


def _stored(path: Sequence[Stmt], along: int, window: Window, scope: Scope) -> Stmt:
    """Returns the loop `path[0]`, with the window's buffers allocated around it."""
    loop, *_, inner = path
    assert isinstance(loop, For) and isinstance(inner, Block)
    loops = tuple(x for x in path if isinstance(x, For))
    ends = zip(*((x.base, x.base + x.extent - 1) for x in window.region), strict=True)
    swept = covering([Access(Load(window.tensor, corner), loops) for corner in ends], scope)
    has_vectors = any(getattr(x, "kind", None) is LoopKind.VECTORIZED for x in statements(inner))

    def storage(n: int, span: Span) -> Span:
        if span.base.variables.isdisjoint(x.var for x in loops):
            return span
        is_in_vectors = has_vectors and n == len(swept) - 1  # a vector could straddle the fold
        if n == along and loop.var in span.base.variables and not is_in_vectors:
            return Span(ZERO, span.extent, span.extent)
        return swept[n] if span.period is None else Span(ZERO, span.period, span.period)

    spans = [storage(n, span) for n, span in enumerate(window.region)]
    buffers: dict[Source, Buffer] = {}
    for old in window.buffers:  # an extent that does not change keeps its padding
        sizes = zip(spans, window.region, old.extents, strict=True)
        buffers[old] = replace(old, extents=tuple(n if a is b else a.extent for a, b, n in sizes))

    def move(element: Load) -> Load:
        if element.source not in buffers:
            return element
        parts = zip(spans, window.region, element.indices, strict=True)
        offsets = (i if new is old else new.offset(old.base + i) for new, old, i in parts)
        return Load(buffers[element.source], tuple(offsets))

    bare = block(inner.body, (x for x in inner.allocations if x.buffer not in buffers))
    body = map_accesses(_replaced(loop, inner, bare), move)
    return block([body], map(Allocation, buffers.values()))


def _path(stmt: Stmt, buffer: Buffer) -> list[Stmt]:
    """Returns the statements from `stmt` in to the block that allocates `buffer`, or none."""
    if isinstance(stmt, Block) and any(x.buffer is buffer for x in stmt.allocations):
        return [stmt]
    return next(([stmt, *x] for child in children(stmt) if (x := _path(child, buffer))), [])


def _tests(path: Sequence[Stmt]) -> Iterator[Expr]:
    """Yields the conditions under which the last statement of `path` is reached."""
    for stmt, child in pairwise(path):
        if isinstance(stmt, If):
            yield stmt.condition if child is stmt.then else ~stmt.condition


def _scopes(path: Sequence[Stmt], scope: Scope) -> Iterator[Scope]:
    """Yields the scope around each statement of `path`."""
    for n, stmt in enumerate(path):
        yield scope
        if isinstance(stmt, For):
            scope = scope.inside(stmt)
        for test in _tests(path[n : n + 2]):
            scope = scope if test.reads else scope.assume(test)


def _replaced(root: Stmt, old: Stmt, new: Stmt) -> Stmt:
    return new if root is old else map_parts(root, lambda child: _replaced(child, old, new))

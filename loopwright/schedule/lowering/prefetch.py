"""Builds the hints that prefetch what a later iteration will touch.

A burst of hints stalls, because a CPU tracks only a few misses at once. So they are spread through
the iteration's busiest loop, if it has one, and the data arrives while that computes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import prod

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ONE, TRANSCENDENTALS, Apply, Expr, Load, Source, Var, as_int, index
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import For, If, LoopKind, Prefetch, Stmt, Store, block
from loopwright.ir.tensor import Constant, Placeholder, Tensor
from loopwright.ir.visit import (
    is_check,
    loads,
    map_parts,
    nodes,
    rewrite,
    statements_in_loops,
    substitute,
)
from loopwright.schedule.lowering.region import Access, Span, covering

_LINE_BYTES = 64  # a CPU with longer lines only sees some requests twice
_MAX_BURST = 8


def with_prefetch(
    body: Stmt, touched: Sequence[Access], var: Var, offset: int, scope: Scope
) -> Stmt:
    """Returns `body`, with prefetches of the lines that `touched` covers at `var + offset`.

    An index that is read from data is read ahead too, if it is from an input and is the same all
    through the iteration. Any other such access is skipped.
    """
    groups: dict[tuple[Expr | None, ...], list[Access]] = defaultdict(list)
    for access in touched:
        groups[tuple(i if i.reads else None for i in access.element.indices)].append(access)
    for gathered, group in groups.items():
        indices = [i for i in gathered if i is not None]
        inner = {loop.var for access in group for loop in access.loops}
        if all(inner.isdisjoint(i.variables) for i in indices) and all(
            map(_is_input, loads(*indices))
        ):
            pairs = zip(gathered, covering(group, scope), strict=True)
            region = [span if i is None else Span(i, ONE) for i, span in pairs]
            ahead = [
                x._replace(base=_harmless(substitute(x.base, {var: var + offset}))) for x in region
            ]
            body = _with_hints(body, group[0].element.source, ahead, offset > 0)
    return body


def _is_input(load: Load) -> bool:
    """Whether all of a load's tensor exists from the start. A scan's states are gone by now."""
    return isinstance(load.source, Tensor) and isinstance(load.source.op, Placeholder | Constant)


def _harmless(address: Expr) -> Expr:
    """Returns `address` with no checks, and with its loads kept in range. It may then be wild."""

    def relax(node: Expr) -> Expr:
        if isinstance(node, Load):
            return arith.guarded([arith.in_bounds(node)], node)
        return node.operands[0] if is_check(node) else node

    return rewrite(address, relax)


def _with_hints(body: Stmt, tensor: Source, region: Sequence[Span], is_early: bool) -> Stmt:
    steps = [1] * (len(region) - 1) + [_LINE_BYTES // tensor.type.bytes]
    extents = _with_rows_joined([span.extent for span in region], tensor.extents)
    counts = [arith.ceildiv(extent, step) for extent, step in zip(extents, steps, strict=False)]
    first = next((n for n, count in enumerate(counts) if as_int(count) != 1), 0)

    def hint(line: Expr) -> Prefetch:
        digits = (*[index(0)] * first, *arith.unravel(line, counts[first:]))
        return Prefetch(tensor, tuple(x.base + digits[n] * steps[n] for n, x in enumerate(region)))

    line, total = Var(INDEX, "line"), arith.product(counts)
    lines = as_int(total) or _MAX_BURST + 1
    if is_early and lines > _MAX_BURST and as_int(total) and (hosts := _host_loops(body, lines)):
        turn = arith.ravel((host.var for host in hosts), (host.extent for host in hosts))
        turns = prod(as_int(host.extent) or 1 for host in hosts)
        each, every = -(-lines // turns), max(turns // lines, 1)
        # A loop that may end early, as over a few rows of many, must not leave hints for later.
        is_hurried = every > 1 and isinstance(hosts[0].body, If)
        start = arith.minimum(turn, lines - 1) if is_hurried else turn // every * each
        hints = For(line, index(each), _kind(each), hint(start + line))
        return _inserted(body, hosts[-1], hints)
    return block([For(line, total, _kind(lines), hint(line)), body])


def _with_rows_joined(extents: list[Expr], shape: Sequence[Expr]) -> list[Expr]:
    """Merges a region's contiguous rows: `extents` (2, 3, 8) of `shape` (5, 3, 8) is (1, 1, 48).

    A prefetch may run past the end of a row, so its address then needs no division.
    """
    start = len(extents) - 1
    while start > 0 and extents[start] is shape[start]:
        start -= 1
    joined = [*[index(1)] * (len(extents) - start - 1), arith.product(extents[start:])]
    return [*extents[:start], *joined] if extents else []


def _kind(count: int) -> LoopKind:
    return LoopKind.UNROLLED if count <= 2 * _MAX_BURST else LoopKind.SERIAL


def _host_loops(body: Stmt, lines: int) -> list[For]:
    """Picks the loops of `body` over which to spread the prefetches of `lines` cache lines.

    They are the outer loops of the costliest store, enough for about one iteration per line.
    """

    def cost(found: tuple[Stmt, tuple[For, ...]]) -> int:
        stmt, loops = found
        parts = nodes(stmt.value) if isinstance(stmt, Store) else ()
        each = sum(
            20 if isinstance(x, Apply) and x.op in TRANSCENDENTALS else x.reads for x in parts
        )
        return each * prod(as_int(loop.extent) or 1 for loop in loops)

    hosts: list[For] = []
    for loop in max(statements_in_loops(body), key=cost)[1]:
        is_enough = 2 * prod(as_int(host.extent) or 1 for host in hosts) >= lines
        if is_enough or not loop.kind.is_in_order or not as_int(loop.extent):
            break
        hosts.append(loop)
    while hosts and hosts[-1].kind is not LoopKind.SERIAL:  # it may be part of a register tile
        hosts.pop()
    return hosts


def _inserted(stmt: Stmt, host: For, hints: Stmt) -> Stmt:
    if stmt is host:
        return For(host.var, host.extent, host.kind, block([hints, host.body]))
    return map_parts(stmt, lambda child: _inserted(child, host, hints))

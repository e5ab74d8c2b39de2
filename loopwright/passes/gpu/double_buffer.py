"""Fetches the next iteration's shared tiles while this one computes, with one barrier for both.

    tile[0] = source(0)
    for k:
        barrier()
        ahead = source(k + 1)       # into registers, so the loads are in flight during...
        use(tile[k % 2])            # ...this
        tile[(k + 1) % 2] = ahead

A fetch that reads anything else that the iteration writes is left as it is.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Load, Source, as_int, index
from loopwright.ir.stmt import (
    NOTHING,
    Allocation,
    Barrier,
    Block,
    Buffer,
    For,
    Function,
    If,
    LoopKind,
    Memory,
    Role,
    Section,
    Stmt,
    Store,
    block,
    branch,
)
from loopwright.ir.visit import (
    allocated,
    map_accesses,
    map_expressions,
    map_parts,
    sources_read,
    sources_written,
    statements,
    substitute,
)
from loopwright.passes.gpu.launches import has_role, map_launches, results
from loopwright.target import Target

_MAX_PREFETCHED_BYTES = 256  # of one tile, in one thread's registers


def double_buffer(function: Function, target: Target) -> Function:
    """Software-pipelines each loop that allocates a double-buffered tile."""

    def visit(stmt: Stmt, is_repeated: bool) -> Stmt:
        stmt = map_parts(stmt, lambda child: visit(child, is_repeated or isinstance(stmt, For)))
        if isinstance(stmt, For) and isinstance(stmt.body, Block):
            return _pipelined(stmt, stmt.body, is_repeated)
        return stmt

    return map_launches(function, lambda launch: visit(launch.body, False))


def _pipelined(loop: For, body: Block, is_repeated: bool) -> Stmt:
    wanted = {x.buffer for x in body.allocations if x.buffer.memory is Memory.DOUBLE}
    changing = sources_written(body) if wanted else set()

    def can_run_early(fetch: Section) -> bool:
        is_flat = not any(isinstance(x, Section | Barrier) for x in statements(fetch.body))
        needed = sources_read(fetch).difference(allocated(fetch), results(fetch))
        is_alone = all(results(fetch).isdisjoint(results(x)) for x in body.body if x is not fetch)
        return is_flat and is_alone and results(fetch) <= wanted and needed.isdisjoint(changing)

    sections = (x for x in body.body if has_role(x, Role.COOPERATIVE))
    if not wanted or not (fetches := list(filter(can_run_early, sections))):
        return loop
    early = {buffer for fetch in fetches for buffer in results(fetch)}
    doubled: dict[Source, Buffer] = {
        x.buffer: replace(x.buffer, extents=(index(2), *x.buffer.extents))
        for x in body.allocations
        if x.buffer in early
    }

    def at(stmt: Stmt, step: Expr) -> Stmt:
        def move(x: Load) -> Load:
            return Load(doubled[x.source], (step % 2, *x.indices)) if x.source in doubled else x

        return map_accesses(map_expressions(stmt, lambda e: substitute(e, {loop.var: step})), move)

    following = loop.var + 1
    starts, ends, registers = zip(*(_split_fetch(fetch.body) for fetch in fetches), strict=True)
    steps = [
        Barrier(),
        branch(following < loop.extent, at(block(starts), following)),
        at(block(x for x in body.body if x not in fetches), loop.var),
        branch(following < loop.extent, at(block(ends), following)),
    ]
    kept = [x for x in body.allocations if x.buffer not in doubled]
    kept += (Allocation(buffer) for buffer in registers if buffer)
    first = branch(loop.extent > 0, at(block(fetch.body for fetch in fetches), ZERO))
    return block(
        [Barrier() if is_repeated else NOTHING, first, replace(loop, body=block(steps, kept))],
        map(Allocation, doubled.values()),
    )


def _split_fetch(fetch: Stmt) -> tuple[Stmt, Stmt, Buffer | None]:
    """Splits a fetch into its loads and its stores, and returns the registers between them too.

    Only a small, plain copy is split. Any other fetch is returned whole, with no registers.
    """
    parts = list(statements(fetch))
    loops = [x for x in parts if isinstance(x, For)]
    store, *others = (x for x in parts if not isinstance(x, For | If) and x is not NOTHING)
    count = as_int(arith.product(loop.extent for loop in loops))
    if others or not isinstance(store, Store) or store.target in sources_read(fetch):
        return fetch, NOTHING, None
    if not count or count * store.value.type.bytes > _MAX_PREFETCHED_BYTES:
        return fetch, NOTHING, None
    ahead = Buffer(f"{store.target.name}.ahead", store.value.type, tuple(x.extent for x in loops))
    element = Load(ahead, tuple(loop.var for loop in loops))

    def doing(stmt: Stmt, step: Store) -> Stmt:
        if isinstance(stmt, For) and not stmt.kind.is_expanded:
            stmt = replace(stmt, kind=LoopKind.UNROLLED)
        return step if stmt is store else map_parts(stmt, lambda child: doing(child, step))

    load = Store(ahead, element.indices, store.value)
    return doing(fetch, load), doing(fetch, replace(store, value=element)), ahead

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

from loopwright import ir
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Source, as_int, index
from loopwright.ir.stmt import NOTHING, Function, Stmt, block, branch
from loopwright.ir.visit import allocated, map_accesses, sources_read, sources_written
from loopwright.passes.gpu.launches import has_role, map_launches, results
from loopwright.target import Target

_MAX_PREFETCHED_BYTES = 256  # of one tile, in one thread's registers


def double_buffer(function: Function, target: Target) -> Function:
    """Software-pipelines each loop that allocates a double-buffered tile."""

    def visit(stmt: Stmt, is_repeated: bool) -> Stmt:
        repeats = is_repeated or isinstance(stmt, ir.For)
        stmt = ir.map_parts(stmt, lambda child: visit(child, repeats))
        if isinstance(stmt, ir.For) and isinstance(stmt.body, ir.Block):
            return _pipelined(stmt, stmt.body, is_repeated)
        return stmt

    return map_launches(function, lambda launch: visit(launch.body, False))


def _pipelined(loop: ir.For, body: ir.Block, is_repeated: bool) -> Stmt:
    wanted = {x.buffer for x in body.allocations if x.buffer.memory is ir.Memory.DOUBLE}
    changing = sources_written(body) if wanted else set()

    def can_run_early(fetch: ir.Section) -> bool:
        is_flat = not any(isinstance(x, ir.Section | ir.Barrier) for x in ir.statements(fetch.body))
        needed = sources_read(fetch).difference(allocated(fetch), results(fetch))
        is_alone = all(results(fetch).isdisjoint(results(x)) for x in body.body if x is not fetch)
        return is_flat and is_alone and results(fetch) <= wanted and needed.isdisjoint(changing)

    sections = (x for x in body.body if has_role(x, ir.Role.COOPERATIVE))
    if not wanted or not (fetches := list(filter(can_run_early, sections))):
        return loop
    early = {buffer for fetch in fetches for buffer in results(fetch)}
    doubled: dict[Source, ir.Buffer] = {
        x.buffer: replace(x.buffer, extents=(index(2), *x.buffer.extents))
        for x in body.allocations
        if x.buffer in early
    }

    def at(stmt: Stmt, step: Expr) -> Stmt:
        def move(x: ir.Load) -> ir.Load:
            return ir.Load(doubled[x.source], (step % 2, *x.indices)) if x.source in doubled else x

        stepped = ir.map_expressions(stmt, lambda e: ir.substitute(e, {loop.var: step}))
        return map_accesses(stepped, move)

    following = loop.var + 1
    starts, ends, registers = zip(*(_split_fetch(fetch.body) for fetch in fetches), strict=True)
    steps = [
        ir.Barrier(),
        branch(following < loop.extent, at(block(starts), following)),
        at(block(x for x in body.body if x not in fetches), loop.var),
        branch(following < loop.extent, at(block(ends), following)),
    ]
    kept = [x for x in body.allocations if x.buffer not in doubled]
    kept += (ir.Allocation(buffer) for buffer in registers if buffer)
    first = branch(loop.extent > 0, at(block(fetch.body for fetch in fetches), ZERO))
    return block(
        [ir.Barrier() if is_repeated else NOTHING, first, replace(loop, body=block(steps, kept))],
        map(ir.Allocation, doubled.values()),
    )


def _split_fetch(fetch: Stmt) -> tuple[Stmt, Stmt, ir.Buffer | None]:
    """Splits a fetch into its loads and its stores, and returns the registers between them too.

    Only a small, plain copy is split. Any other fetch is returned whole, with no registers.
    """
    parts = list(ir.statements(fetch))
    loops = [x for x in parts if isinstance(x, ir.For)]
    store, *others = (x for x in parts if not isinstance(x, ir.For | ir.If) and x is not NOTHING)
    extents = tuple(loop.extent for loop in loops)
    count = as_int(arith.product(extents))
    if others or not isinstance(store, ir.Store) or store.target in sources_read(fetch):
        return fetch, NOTHING, None
    if not count or count * store.value.type.bytes > _MAX_PREFETCHED_BYTES:
        return fetch, NOTHING, None
    ahead = ir.Buffer(f"{store.target.name}.ahead", store.value.type, extents)
    element = ir.Load(ahead, tuple(loop.var for loop in loops))

    def doing(stmt: Stmt, step: ir.Store) -> Stmt:
        if isinstance(stmt, ir.For) and not stmt.kind.is_expanded:
            stmt = replace(stmt, kind=ir.LoopKind.UNROLLED)
        return step if stmt is store else ir.map_parts(stmt, lambda child: doing(child, step))

    load = ir.Store(ahead, element.indices, store.value)
    return doing(fetch, load), doing(fetch, replace(store, value=element)), ahead

"""Fetches the shared tiles of later iterations while this one computes, with one barrier for all.

    for n in range(ahead): tile[n] = source(n)
    for k:
        await_copies(ahead - 1); barrier()
        tile[(k + ahead) % stages] = source(k + ahead)
        use(tile[k % stages])

The code generator makes the copies into a pipelined buffer asynchronous, unless `tile_copies` takes
them. Any other fetch is split in two: it loads into registers before the use, and stores them after
it. A fetch that reads anything else that the iteration writes is left as it is.

If the use is only a `wgmma`, it is left running into the next iteration. That takes one stage.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright import ir
from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Source, as_int, index
from loopwright.ir.stmt import NOTHING, Function, LoopKind, Memory, Stmt, block, branch
from loopwright.ir.visit import allocated, map_accesses, map_buffers, sources_read, sources_written
from loopwright.passes.gpu.launches import Launch, has_role, map_launches, results
from loopwright.passes.gpu.tile_copies import tile_copies
from loopwright.target import Target
from loopwright.target.gpus import Gpu

_MAX_PREFETCHED_BYTES = 256  # of one tile, in one thread's registers
_SMALLEST_COPY = 4  # bytes


def pipeline_fetches(function: Function, target: Target) -> Function:
    """Software-pipelines each loop that allocates a double-buffered or a pipelined tile."""

    def visit(stmt: Stmt, is_repeated: bool, launch: Launch) -> Stmt:
        assert target.gpu
        repeats = is_repeated or isinstance(stmt, ir.For)
        stmt = ir.map_parts(stmt, lambda child: visit(child, repeats, launch))
        if isinstance(stmt, ir.For) and isinstance(stmt.body, ir.Block):
            return _pipelined(stmt, stmt.body, is_repeated, launch, target.gpu)
        return stmt

    def pipelined(launch: Launch) -> Stmt:
        body = visit(launch.body, False, launch)
        left_over = (x for x in allocated(body) if x.stages > 1)  # nothing waits for their copies
        plain: dict[Source, ir.Buffer] = {
            x: replace(x, memory=Memory.SHARED, stages=1) for x in left_over
        }
        return map_buffers(body, plain, lambda element: element.indices)

    return map_launches(function, pipelined)


def _pipelined(loop: ir.For, body: ir.Block, is_repeated: bool, launch: Launch, gpu: Gpu) -> Stmt:
    if not (fetches := _early_fetches(body)):
        return loop
    filled = {buffer: fetch for fetch in fetches for buffer in results(fetch)}
    tiles = [x.buffer for x in body.allocations if x.buffer in filled]
    copies = [filled[x] for x in tiles if x.stages > 1 and gpu.has_async_copies]
    copies = list(filter(_is_copy, copies))
    boxes = tile_copies(copies, launch) if gpu.has_tile_copies and not is_repeated else None
    tiles += [boxes.arrival] if boxes else []
    stages = max(2, *(x.stages for x in tiles))
    rings: dict[Source, ir.Buffer] = {
        x: replace(
            x,
            extents=(index(stages), *x.extents),
            memory=Memory.PIPELINED if filled.get(x) in copies else Memory.SHARED,
            stages=1,
        )
        for x in tiles
    }

    def at(stmt: Stmt, step: Expr) -> Stmt:
        def move(x: ir.Load) -> ir.Load:
            return ir.Load(rings[x.source], (step % stages, *x.indices)) if x.source in rings else x

        stepped = ir.map_expressions(stmt, lambda e: ir.substitute(e, {loop.var: step}))
        return map_accesses(stepped, move)

    def fetching(parts: list[Stmt], step: Expr) -> Stmt:
        return branch(step < loop.extent, at(block(parts), step))

    use, finish = block(x for x in body.body if x not in fetches), list[Stmt]()
    kept = [x for x in body.allocations if x.buffer not in rings]
    if stages > 2 and not kept and (overlapped := _left_running(use)):
        use, finish = overlapped
    ahead, early = stages - 1 - bool(finish), ir.Var(INDEX, "early")
    started = [boxes.start] if boxes else [x.body for x in copies]
    others = [x.body for x in fetches if x not in copies]
    parts = list(map(_split_fetch, others))
    commit, wait = (
        ir.Instruction(*x) if copies and not boxes else NOTHING
        for x in (("commit_copies", ()), ("await_copies", (ahead - 1,)))
    )
    steps = [
        wait,
        ir.Barrier(),
        fetching(started + [start for start, _, _ in parts], loop.var + ahead),
        commit,
        at(block([boxes.wait(loop.var // stages) if boxes else NOTHING, use]), loop.var),
        fetching([end for _, end, _ in parts], loop.var + ahead),
    ]
    kept += (ir.Allocation(buffer) for _, _, buffer in parts if buffer)
    before: list[Stmt] = [ir.Barrier()] if is_repeated else []
    if boxes:  # the others first touch an arrival after the loop's barrier
        stage = ir.Var(INDEX, "stage")
        before.append(ir.For(stage, index(stages), LoopKind.UNROLLED, at(boxes.prepare, stage)))
    first = block([fetching(started + others, early), commit])
    before.append(ir.For(early, index(ahead), LoopKind.SERIAL, first))
    whole = [*before, replace(loop, body=block(steps, kept)), *finish]
    return block(whole, map(ir.Allocation, rings.values()))


def _early_fetches(body: ir.Block) -> list[ir.Section]:
    """Returns the sections that fill the tiles to be pipelined, and that can run ahead."""
    buffers = (x.buffer for x in body.allocations)
    wanted = {x for x in buffers if x.memory is Memory.DOUBLE or x.stages > 1}
    changing = sources_written(body) if wanted else set()

    def can_run_early(fetch: ir.Section) -> bool:
        together = (ir.Section, ir.Barrier, ir.Instruction)
        is_flat = not any(isinstance(x, together) for x in ir.statements(fetch.body))
        needed = sources_read(fetch).difference(allocated(fetch), results(fetch))
        is_alone = all(results(fetch).isdisjoint(results(x)) for x in body.body if x is not fetch)
        return is_flat and is_alone and results(fetch) <= wanted and needed.isdisjoint(changing)

    sections = (x for x in body.body if wanted and has_role(x, ir.Role.COOPERATIVE))
    return list(filter(can_run_early, sections))


def _is_copy(fetch: ir.Section) -> bool:
    """Whether a fetch only copies, or pads with zeros, in pieces that can be asynchronous."""
    inside = list(ir.statements(fetch))
    store, *others = (x for x in inside if isinstance(x, ir.Store))
    vectors = (x for x in inside if isinstance(x, ir.For) and x.kind is LoopKind.VECTORIZED)
    lanes = max((as_int(x.extent) or 1 for x in vectors), default=1)
    is_wide = lanes * store.value.type.bytes >= _SMALLEST_COPY
    return is_wide and not others and arith.guarded_load(store.value) is not None


def _left_running(use: Stmt) -> tuple[Stmt, list[Stmt]] | None:
    """If `use` is one `wgmma` of shared tiles, returns it with a later wait, and the last wait."""
    steps = use.body if isinstance(use, ir.Block) and not use.allocations else ()
    names = [x.name if isinstance(x, ir.Instruction) else None for x in steps]
    if names[:2] + names[3:] != [
        "pin",
        "begin_products",
        "commit_products",
        "await_products",
        "pin",
    ]:
        return None
    return block([*steps[1:4], ir.Instruction("await_products", (1,))]), list(steps[4:])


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

"""Lowers each stage to a loop nest, and puts the nests together at their attach points.

Consumers are lowered first, with loads of tensors. At each attach point, the accesses just emitted
give the region of each producer. The producer is lowered over that region, the region gets a
buffer, and the accesses are redirected to the buffer.

A stage in a GPU's shared memory is lowered as if each thread computed all that the block needs.
That is correct as it stands. Later passes make the threads share the work.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import Allocation, Buffer, For, LoopKind, Memory, Role, Stmt, Store, arith
from loopwright.ir.expr import ONE, Axis, Expr, Load, Source, Var, as_int, index
from loopwright.ir.limits import MAX_LOOP_DEPTH
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, block, branch, section
from loopwright.ir.tensor import Compute, Extern, InPlace, Scan, Scatter, Tensor, reduction_in
from loopwright.ir.visit import map_accesses, substitute
from loopwright.schedule.lowering import kernels, sliding
from loopwright.schedule.lowering.atomics import atomic_loops
from loopwright.schedule.lowering.attach_points import AttachPoints, refuse_stray_read
from loopwright.schedule.lowering.domain import Domain, Loop, domain_of
from loopwright.schedule.lowering.filling import in_parallel
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest
from loopwright.schedule.lowering.online import OnlineReduction
from loopwright.schedule.lowering.padding import indexed_by_loops, without_redundant_guards
from loopwright.schedule.lowering.prefetch import with_prefetch
from loopwright.schedule.lowering.prefix import PrefixScan
from loopwright.schedule.lowering.reduction import Reduction
from loopwright.schedule.lowering.region import (
    Access,
    Footprint,
    Region,
    Span,
    covering,
    limited,
    needed,
    whole,
)
from loopwright.schedule.lowering.scan_columns import with_threads_outside
from loopwright.schedule.lowering.scan_storage import folded_in_time
from loopwright.schedule.lowering.summation import Summation
from loopwright.schedule.lowering.tensorization import TensorizedReduction, tensorized_map
from loopwright.schedule.lowering.warp_tiles import WarpReduction
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.online import ONLINE
from loopwright.schedule.primitives.schedule import Schedule
from loopwright.schedule.primitives.stage import Stage

_AT_ONCE = (LoopKind.PARALLEL, LoopKind.VECTORIZED)

_Hoist = Callable[[Iterable[Stage]], None]
"""Moves stages out to the attach point of the stage that is being lowered."""


class Placement:
    """Lowers the stages of one schedule. The entry point is `root`."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.attach_points = AttachPoints(schedule)
        self._inline = Inliner(self.attach_points.stages)
        self._times: dict[Axis, Expr] = {}  # the current time step of each enclosing scan
        self._parts: dict[Stage, Region | None] = {}  # of each scan, if it is computed in parts
        self._windows: dict[Stage, list[sliding.Window]] = defaultdict(list)  # by reader
        self.regions: dict[Stage, Region] = {}  # of the attached stages lowered so far
        self._depth = 0
        self._is_for_gpu = any(stage.bound for stage in self.attach_points.stages)
        self._is_in_kernel = False

    def root(
        self,
        wanted: Sequence[Tensor],
        storage: Mapping[Tensor, Buffer],
        skip: set[Stage],
        scope: Scope,
    ) -> tuple[Stmt, tuple[Tensor, ...]]:
        """Returns the loops that compute the `wanted` tensors, without the stages in `skip`.

        A tensor is stored in its buffer in `storage`, if it has one. The second result lists the
        tensors that the loops read, but that have no buffer and are not computed here.
        """
        roots = [stage for stage in self.attach_points.roots if stage not in skip]
        regions = {self._schedule[tensor]: whole(tensor) for tensor in wanted}
        body = self._place(roots, NOTHING, scope, storage, regions)
        left = [tensor for tensor in Footprint().add(body) if isinstance(tensor, Tensor)]
        for tensor in left:
            if self._schedule[tensor].attach_point:
                refuse_stray_read(self._schedule[tensor])
        return body, tuple(left)

    def _place(
        self,
        stages: Sequence[Stage],
        body: Stmt,
        scope: Scope,
        storage: Mapping[Tensor, Source],
        wanted: Mapping[Stage, Region],
        around: Sequence[Loop] = (),
    ) -> Stmt:
        """Returns `body`, preceded by those of `stages` that it reads or that are `wanted`.

        If the stages are attached to a loop, `around` has their reader's loops up to that one.
        """
        pending: list[int] = []

        def enqueue(more: Iterable[Stage]) -> None:
            for stage in more:
                heapq.heappush(pending, -self.attach_points.rank[stage])

        enqueue(stages)
        footprint = Footprint().add(body)
        moves: dict[Source, tuple[Source, Region]] = {t: (b, whole(t)) for t, b in storage.items()}
        steps, allocations = [body], list[Allocation]()
        while pending:
            stage = self.attach_points.stages[-heapq.heappop(pending)]
            touched = [access for tensor in stage.tensors for access in footprint[tensor]]
            if not touched and stage not in wanted:
                continue
            memory = kernels.memory_of(stage, scope) if self._is_in_kernel else Memory.PRIVATE
            is_shared, where = memory not in (Memory.PRIVATE, Memory.FRAGMENT), scope
            if is_shared:
                touched = [Access(x.element, (*scope.threads, *x.loops)) for x in touched]
                where = scope.uniform
            outlived = self._outlived(stage, around) if around and stage in stages else set()
            part = None if stage in wanted else self._part(stage, touched, where, bool(outlived))
            region = part if isinstance(stage.op, InPlace) else wanted.get(stage, part)
            self.regions.update({stage: part} if part else {})
            steps.append(self._stage(stage, region, where, enqueue, is_shared))
            buffers = []
            for tensor in (x for x in reversed(stage.tensors) if x not in moves):
                held = part or whole(tensor)
                if isinstance(stage.op, Scan) and stage.op.scan_axis in self._times:
                    time = self._times[stage.op.scan_axis]
                    held = folded_in_time(held, tensor, steps[-1], time, footprint[tensor], scope)
                buffers.append(kernels.buffer_for(stage, tensor, _aligned(stage, held), memory))
                moves[tensor] = (buffers[-1], held)
            footprint.add(steps[-1])
            allocations += map(Allocation, buffers)
            if part and outlived and stage.attach_point:
                window = sliding.Window(stage.tensors[0], part, buffers, outlived)
                self._windows[stage.attach_point.stage].append(window)

        def move(element: Load) -> Load:
            if element.source not in moves:
                return element
            buffer, region = moves[element.source]
            offsets = (span.offset(i) for i, span in zip(element.indices, region, strict=True))
            return Load(buffer, tuple(offsets))

        return map_accesses(block(reversed(steps), reversed(allocations)), move)

    def _part(
        self, stage: Stage, touched: Sequence[Access], scope: Scope, slides: bool
    ) -> Region | None:
        """Returns the region of `stage` that the accesses need, or None for all of it."""
        if self.attach_points.is_root(stage):
            return None
        if isinstance(stage.op, Compute):
            region = needed(touched, scope)
            if (
                stage.step_block
                and stage.is_per_block
                and (part := self._parts[stage.step_block.stage])
            ):
                return (region[0], *part[1:])
            if slides:
                return sliding.opened(region)
            return region if self._is_for_gpu else limited(region, touched, scope)
        is_cpu_scan = isinstance(stage.op, Scan) and not self._is_for_gpu
        if is_cpu_scan and stage.attach_point and (separate := self.attach_points.separate(stage)):
            pairs = zip(covering(touched, scope), whole(stage.tensors[0]), strict=True)
            return tuple(some if n in separate else every for n, (some, every) in enumerate(pairs))
        return None

    def _outlived(self, stage: Stage, around: Sequence[Loop]) -> set[Var]:
        """Returns those of the loops `around` a stage that `store_at` puts its buffer outside."""
        if self._is_for_gpu or not isinstance(stage.op, Compute):
            return set()
        if not stage.attach_point or stage.is_per_block:  # it is new for each block of steps
            return set()
        return {loop.var for loop in around[self.attach_points.storage_depth(stage) :]}

    def _stage(
        self, stage: Stage, region: Region | None, scope: Scope, hoist: _Hoist, is_shared: bool
    ) -> Stmt:
        if isinstance(stage.op, Extern):
            return stage.op.call
        kernels.require_redundant_writers(stage, scope)
        starts = list(self._starts(stage, region))
        is_kernel = bool(stage.bound) and not self._is_in_kernel
        self._is_in_kernel |= is_kernel
        loops = self._compute(stage, region, scope, hoist)
        for window in self._windows.pop(stage, ()):
            loops = sliding.slide(loops, window, scope)
        if is_kernel:
            self._is_in_kernel, loops = False, section(Role.KERNEL, loops)
        return block(section(Role.COOPERATIVE, x) if is_shared else x for x in (*starts, loops))

    def _compute(self, stage: Stage, region: Region | None, scope: Scope, hoist: _Hoist) -> Stmt:
        op, self._parts[stage] = stage.op, region
        if region is None or isinstance(op, InPlace):
            region = tuple(Span(axis.begin, axis.extent) for axis in op.axis)
        body = self._expanded(stage, op.body)
        domain = domain_of(stage, written := reduction_in(body), region, scope)
        if self.attach_points.is_root(stage):
            body = indexed_by_loops(body, stage, domain)
        reduce = reduction_in(body)
        decorate = self._decorator(stage, domain, hoist)
        hosts = (x for x in stage.loops if self.attach_points.attached.get((stage, x)))
        domain = replace(domain, attached=frozenset(hosts))
        point = tuple(domain.point[axis] for axis in op.axis)
        outputs = [Load(tensor, point) for tensor in stage.tensors]
        if reduce is not None and written is not None:
            summation = Summation(written, op.axis, self._is_in_kernel)
            tiles = self._shared_tiles(stage)
            if self._is_in_kernel:
                domain = without_redundant_guards(domain, reduce, tiles, scope)
            parts = domain, outputs, body, reduce, summation, decorate, self._is_in_kernel
            if not stage.tensorized:
                return Reduction(*parts).build(scope)
            is_for_warps = stage.tensorized[1].implementation is None
            if is_for_warps and reduce.combiner is ONLINE:
                return OnlineReduction(stage, tiles, *parts).build(scope)
            return (WarpReduction if is_for_warps else TensorizedReduction)(stage, *parts).build(
                scope
            )
        if isinstance(op, Scan) and any(x.kind in _AT_ONCE for x in domain.loops):
            return self._prefix_scan(stage, domain, decorate, scope)
        values = [substitute(value, domain.point) for value in body]
        if stage.tensorized:
            return tensorized_map(stage, domain, outputs[0], values[0], decorate, scope)

        def innermost(at: NestState) -> Stmt:
            if isinstance(op, Compute):
                return assign(outputs, values, at)
            if isinstance(op, Scan):
                return self._step(stage, domain.point[op.scan_axis], at.scope)
            element = Load(stage.tensors[0], tuple(values[1:]))
            return assign([element], [op.combine(element, arith.rounded(values[0]))], at)

        own = self._expanded(stage, op.guards) if isinstance(op, Scatter) else ()
        guards = [*domain.guards, *(substitute(guard, domain.point) for guard in own)]
        if stage.atomic_scope and self._is_in_kernel:
            return atomic_loops(stage, domain.loops, values, NestState(scope, guards), decorate)
        if stage.atomic_scope and (racing := [x.axis for x in domain.loops if x.kind in _AT_ONCE]):
            raise ScheduleError(
                f"{stage.name} is atomic only on a GPU, so {racing[0].name} would race.\n"
                f"  Bind its loops, or use s.rfactor or s.shard in place of s.atomic."
            )
        loops = nest(domain.loops, NestState(scope, guards), innermost, decorate)
        return with_threads_outside(loops, stage.tensors, scope) if isinstance(op, Scan) else loops

    def _shared_tiles(self, stage: Stage) -> dict[Source, Compute]:
        shared = (x for x in stage.producers() if x.scope == "shared" and len(x.tensors) == 1)
        return {
            x.tensors[0]: x.op for x in shared if isinstance(x.op, Compute) and not x.op.reduce_axis
        }

    def _expanded(self, stage: Stage, body: Sequence[Expr]) -> list[Expr]:
        return [substitute(value, self._times) for value in self._inline(stage.name, body)]

    def _starts(self, stage: Stage, part: Region | None) -> Iterable[Stmt]:
        """Yields the loops that initialize the outputs of a scan or a scatter."""
        for tensor, start in zip(stage.tensors, getattr(stage.op, "starts", ()), strict=False):
            (value,) = self._expanded(stage, start.body)
            point: dict[Var, Expr] = {}
            extents, guards = {}, []
            spans = zip(start.axis, part or whole(tensor), tensor.extents, strict=True)
            for axis, span, limit in spans:
                var, length = Var(INDEX, axis.name), arith.minimum(axis.extent, limit)
                point[axis], extents[var] = span.base + var, length
                if span.extent is not limit:
                    extents[var] = span.extent
                    guards.append(arith.in_range([point[axis]], [length]))
            store = Store(tensor, tuple(point.values()), substitute(value, point))
            stmt = branch(arith.all_of(guards), store)
            if self._is_for_gpu and not self._is_in_kernel:
                yield kernels.filling_kernel(stmt, extents)
                continue
            for var, extent in reversed(extents.items()):
                kind = LoopKind.VECTORIZED if not isinstance(stmt, For) else LoopKind.SERIAL
                stmt = For(var, extent, kind, stmt)
            is_threaded = LoopKind.PARALLEL in stage.kinds.values()
            yield in_parallel(stmt) if is_threaded and isinstance(stage.op, Scatter) else stmt

    def _prefix_scan(self, scan: Stage, domain: Domain, decorate: Decorate, scope: Scope) -> Stmt:
        """Lowers a scan whose steps run at once, column by column."""
        update, time = self._schedule[scan.op.updates[0]], domain.point[scan.op.scan_axis]
        (value,) = self._expanded(update, update.op.body)
        row, *others = update.op.axis
        spans = (self._parts[scan] or whole(scan.tensors[0]))[1:]
        pairs = zip(others, spans, strict=True)
        loops = [Loop(x, Var(INDEX, x.name), span.extent, LoopKind.SERIAL) for x, span in pairs]
        column = [span.at(loop.var) for span, loop in zip(spans, loops, strict=True)]
        point = {row: time, scan.op.scan_axis: time, **dict(zip(others, column, strict=True))}

        def one_column(at: NestState) -> Stmt:
            step = substitute(value, point)
            return PrefixScan(scan, domain, column, step, decorate, at.scope).build()

        inside = arith.conjuncts(arith.in_range(column, scan.tensors[0].extents[1:]))
        return nest(loops, NestState(scope, list(inside)), one_column)

    def _step(self, scan: Stage, time: Expr, scope: Scope) -> Stmt:
        """Lowers one time step of a scan. Its updates are stored straight into its outputs."""
        self._times[scan.op.scan_axis], part = time, self._parts[scan]
        storage = dict(zip(scan.op.updates, scan.tensors, strict=True))
        rows = {self._schedule[x]: (Span(time, ONE), *(part or whole(x))[1:]) for x in storage}
        return self._place(self.attach_points.scan_bodies[scan], NOTHING, scope, storage, rows)

    def _enter_block(self, scan: Stage, domain: Domain) -> list[Stage]:
        """Goes back to the first step of the current block. Returns what may have to run then."""
        (blocks, *steps), now = scan.relations[0].new, scan.op.scan_axis
        self._times[now] = now.begin + domain.values[blocks] * steps[0].extent
        return [x for x in self.attach_points.scan_bodies[scan] if x not in self._schedule.updates]

    def _decorator(self, stage: Stage, domain: Domain, hoist: _Hoist) -> Decorate:
        """Returns the function that adds attached stages and prefetches to the stage's loops."""
        # What is attached to a loop that runs once may as well come before the stage. That keeps
        # a long chain flat, even if each of its stages is attached to the next.
        once = [loop.axis for loop in takewhile(lambda loop: loop.extent is ONE, domain.loops)]
        once = [] if self._is_in_kernel or isinstance(stage.op, Scan) else once
        hoist(x for axis in once for x in self.attach_points.attached.get((stage, axis), ()))
        outside = self._depth
        if outside + len(domain.loops) > MAX_LOOP_DEPTH:
            raise ScheduleError(
                f"the loops of {stage.name} nest over {MAX_LOOP_DEPTH} deep, which is the limit.\n"
                "  Attach a chain of stages to one loop, not to each other."
            )

        def decorate(loop: Loop, body: Stmt, scope: Scope) -> Stmt:
            depth = stage.position(loop.axis) + 1
            producers = self.attach_points.attached.get((stage, loop.axis))
            if producers and depth > len(once):
                self._depth, times = outside + depth, dict(self._times)
                if any(x.is_per_block for x in producers):
                    producers = [*producers, *self._enter_block(stage, domain)]
                body = self._place(producers, body, scope, {}, {}, domain.loops[:depth])
                self._depth = outside
                self._times.update(times)  # folding measures ages from the step, not the block
            for tensor, axis, offset in stage.prefetches:
                if stage.loops_from(axis)[-1] is loop.axis:
                    touched = Footprint().add(body)[tensor]
                    body = with_prefetch(body, touched, loop.var, offset, scope)
            return body

        return decorate


def attached_regions(schedule: Schedule, roots: Sequence[Stage]) -> dict[Stage, Region]:
    """Lowers only `roots`, and returns the region of each stage that is attached inside them."""
    placement = Placement(schedule)
    others = set(placement.attach_points.roots).difference(roots)
    scope = Scope.of_shapes(tensor for stage in roots for tensor in stage.tensors)
    placement.root([stage.tensors[0] for stage in roots], {}, others, scope)
    return placement.regions


def _aligned(stage: Stage, region: Region) -> tuple[Expr, ...]:
    """Returns the extents of the stage's buffer. Constant ones are padded for `storage_align`."""
    extents = [span.extent for span in region]
    is_padded = stage.alignments and stage not in stage.schedule.extern_readers
    for n in reversed(range(len(extents) - 1) if is_padded else ()):
        factor, offset = stage.alignments.get(stage.op.axis[n], (1, 0))
        length, inner = as_int(extents[n + 1]), as_int(arith.product(extents[n + 2 :]))
        if length is not None and inner is not None:
            fits = (x for x in range(length, length + factor) if x * inner % factor == offset)
            extents[n + 1] = index(next(fits, length))
    return tuple(extents)

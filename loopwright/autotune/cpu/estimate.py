"""The analytic cost model for CPUs: estimates the cycles of a `LoopPlan` without lowering it.

It ranks plans before anything is measured. Its terms are also the features of the learned model, so
raise `features_version` in `search.space` when they change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import log2, prod
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.stage import Work
from loopwright.autotune.cpu.tiling import LoopPlan
from loopwright.autotune.cpu.traffic import WAYS, copy_cycles, traffic
from loopwright.passes.transposes import piece_length
from loopwright.schedule.lowering.tails import MOST_VERSIONS

_PORTS = 2  # execution ports for vector arithmetic, and as many for loads
_ISSUE_WIDTH = 4.5
_LATENCY = 4.4  # cycles, of one update of an accumulator
_LOOP_CYCLES = 12  # to start a loop, and now and then to mispredict its end
_BLOCK_CYCLES = 25
_DIVISION_CYCLES = 20
_SHARED_ROW_CYCLES = 460
_DECODED_STORE = 1  # cycles to write a vector of weights, and to bring it back from level 2
_FEW_ROWS = 7
_LONG_EPILOGUE = 12  # multiply-adds
_TESTING = 0.8  # what tests or masks add to the cost of a tile
_SIDE_BY_SIDE = 0.87  # the wait for several panels at once, over that for one after another


class StageCost(NamedTuple):
    cycles: float  # on one thread
    stalled: float  # the part of those spent waiting for the level 3 cache or for memory
    packing: float  # cycles, for the copies that are made once beforehand
    features: list[float]


class _Instructions(NamedTuple):
    arithmetic: float
    loads: float
    stores: float = 0

    def cycles(self, floor: float = 0) -> float:
        """Estimates the cycles, as a smooth maximum of `floor` and each execution port's load."""
        limits = (self.arithmetic / _PORTS, self.loads / _PORTS, self.stores, floor)
        return sum(x**6 for x in (*limits, sum(self) / _ISSUE_WIDTH)) ** (1 / 6)  # type: ignore[no-any-return]


def estimate(plan: LoopPlan, homes: Sequence[int]) -> StageCost:
    """Adds up the arithmetic of the register tiles, loop overheads, and waiting for memory."""
    analysis, placement = plan.analysis, plan.placement
    shape, tile, cpu = placement.shape, _RegisterTile(plan), analysis.machine.core
    lengths = [placement.length(dimension) for dimension, _ in plan.sides]
    batches = placement.length(plan.batch)
    tiles = batches * prod(_tiles_along(plan, axes, x.size) for axes, x in plan.sides)
    step, last = tile.step(), tile.ending()
    steps = prod(map(analysis.length, analysis.reduced)) / tile.terms if analysis.depth else 0
    spills = max(tile.registers - analysis.machine.target.registers, 0)
    step_cycles = (
        step.cycles(_LATENCY * tile.chain / plan.panels) + 1 / _ISSUE_WIDTH + spills * tile.chain
    )
    step_cycles *= 1 + sum(step) * 1e-4  # large code is slow to decode, and to compile
    loading = step.loads / (step.arithmetic + 1)
    step_cycles *= tile.cache_conflicts() + cpu.load_drag * loading
    if analysis.has_reuse:  # a tile with many loads, or vectorized on the depth, misses the peak
        step_cycles *= 1 + max(loading - 0.8, 0) + 0.1 * plan.axes.on_depth
    else:  # more rows only compete for the cache's ways
        step_cycles *= 1 + 0.03 * plan.rows.size
    loops = steps / max(tile.innermost_trips, 1) * (tile.innermost_trips > 1)
    rounds = plan.depth.blocks
    copies = 4 if any(x.edged.intersection(plan.axes.columns) for x in analysis.accesses) else 1
    ending = last.cycles() * (1 + sum(last) * copies * 2e-4) + 0.5  # each edge has its own code
    if (
        analysis.dot
        and analysis.final_cost > _LONG_EPILOGUE
        and plan.columns.size == analysis.lanes
    ):
        ending *= 1.5  # one long chain at a time waits for each instruction
    if plan.axes.on_depth and analysis.is_ragged:  # each row ends in a masked vector
        has_gather = any(x.is_gathered for x in analysis.operands)
        ending += _LOOP_CYCLES * (1 + analysis.lanes * has_gather)
    elif analysis.has_data_range and plan.depth.size > 1:  # the remainder loop mispredicts
        ending += 3 * _LOOP_CYCLES
    if not analysis.symbolic.isdisjoint(plan.axes.rows[1:]):  # each row's place takes a division
        ending += rounds * plan.rows.size * _DIVISION_CYCLES
    ending += (rounds - 1) * tile.vectors * cpu.reload_cycles
    core = tiles * (steps * step_cycles + ending + min(loops, rounds + loops / 3) * _LOOP_CYCLES)

    blocks = batches / plan.batch_block * plan.columns.blocks * plan.rows.blocks
    overhead = blocks * _BLOCK_CYCLES + tiles / plan.inner.tiles * rounds * 2
    overhead += batches * _false_sharing(plan, lengths) * (1 if analysis.has_reuse else 0.3)
    if not plan.axes.on_depth and lengths[0] % min(plan.columns.size, analysis.lanes):
        # The last vector of each row is masked.
        overhead += batches * lengths[1] * rounds * (4 + 16 * (plan.columns.blocks > 1))
    overhead += batches * lengths[1] * _edge_cycles(plan, steps * tile.terms)
    if any(shape[axis] < analysis.extents[axis] for axis in plan.axes.columns[1:]):
        overhead += core * analysis.lanes  # parts of rows are not contiguous

    if plan.decodes:
        vectors = batches * plan.rows.blocks * lengths[0] / analysis.lanes * steps * tile.terms
        overhead += vectors * (tile.decoding().total() / _PORTS + _DECODED_STORE)
    moved = traffic(plan, homes, core)
    near, far = moved.waiting[0], moved.waiting[1] + moved.waiting[2]
    far *= _SIDE_BY_SIDE if plan.panels > 1 else 1
    hints = (plan.prefetch_output, plan.prefetch_panel, plan.prefetch_block)
    cached = (core**3 + near**3) ** (1 / 3)
    stalled = (cached**3 + far**3) ** (1 / 3) - cached + cpu.exposed * far
    cycles = cached + stalled + near * (0.05 if analysis.has_reuse else 0.25)
    cycles = (cycles + moved.copying + overhead) * (1 + 0.003 * sum(hints))

    packing, kinds = 0.0, {True: 0, False: 0}
    for operand, how in plan.packing:
        kinds[operand.uses(plan.axes.columns)] = ("no", "block", "whole").index(how)
        if how == "whole" and operand.tensor not in analysis.program.constants:
            size = operand.volume(analysis.extents)
            waiting = 4 / cpu.bytes_per_cycle[analysis.machine.level(size + operand.size)]
            packing += size * (copy_cycles(plan, operand) + waiting)
    shares = (core, *moved.waiting, moved.copying, packing)
    features = [
        *(part / cycles for part in shares),
        *(log2(size + 1) for size in moved.footprints),
        *(step.arithmetic, loading, sum(last), tile.registers),
        *(lengths[0] / (_tiles(lengths[0], analysis.lanes) * analysis.lanes), log2(steps + 1)),
        *(*plan.columns, *plan.rows, *plan.depth, plan.depth.block, plan.batch_block),
        *(plan.axes.on_depth, len(plan.axes.columns), len(plan.axes.rows), plan.rows_outside),
        *(analysis.output.stride(plan.axes.columns) == 1, plan.unrolled_window, plan.copy_rows),
        *(*kinds.values(), *hints),
    ]
    return StageCost(cycles, stalled, packing, features)


def _false_sharing(plan: LoopPlan, lengths: Sequence[int]) -> float:
    """Returns the cycles lost when threads write parts of one row, and so share cache lines.

    It is far worse if they move along the row, as the hardware then prefetches past each part's
    end.
    """
    return sum(
        rows * min(plan.depth.blocks, 2) * (_SHARED_ROW_CYCLES if tiling is plan.inner else 60)
        for (dimension, tiling), rows in zip(plan.sides, reversed(lengths), strict=True)
        if plan.is_parallel and tiling.blocks > 1 and plan.analysis.output.stride(dimension) == 1
    )


def _edge_cycles(plan: LoopPlan, terms: float) -> float:
    """Returns the cycles that one row loses to clamps, if partitioning cannot fix their places.

    The tiles at each edge then test every load, and the vectors at the edge are gathered.
    """
    analysis, columns = plan.analysis, plan.axes.columns
    taps = sum(
        len(x.loads) * (terms if x in analysis.operands else 1)
        for x in analysis.accesses
        if x.edged.intersection(columns)
    )
    share = plan.placement.length(columns) / analysis.length(columns)
    is_fixed = plan.columns.blocks == 1 and share == 1 and analysis.symbolic.isdisjoint(columns)
    vectors = plan.columns.size / analysis.lanes
    return 2 * share * taps * (0.2 * vectors if is_fixed else 3 * vectors + 2 * analysis.lanes)


def _tiles(length: int, size: int) -> float:
    """Counts the tiles in `length`. A partial last tile costs most of a full one."""
    whole, rest = divmod(length, size)
    return whole + (0.7 + 0.4 * rest / size if rest else 0)


def _tiles_along(plan: LoopPlan, dimension: Dimension, size: int) -> float:
    """Like `_tiles`. A symbolic length stands for those near it, so it gets their average.

    Its last tile tests its loads, unless they are packed or there is a version for the rows left.
    """
    analysis, shape, length = plan.analysis, plan.placement.shape, plan.placement.length(dimension)
    varying = [n for n in dimension if n in analysis.symbolic and shape[n] == analysis.extents[n]]
    if not (varying and analysis.has_reuse):
        return _tiles(length, size)
    is_exact = dimension == plan.axes.rows and not plan.axes.on_depth and size <= MOST_VERSIONS
    is_tested = not is_exact and any(x.uses(dimension) for x, how in plan.packing if how == "no")
    if length < size:
        return _tiles(length, size) * (1 + _TESTING * is_tested)
    return length / size + (0.4 + _TESTING * is_tested) * (size - 1) / size


class _RegisterTile:
    """Counts the registers and instructions of the innermost loop, and of the code after it."""

    def __init__(self, plan: LoopPlan) -> None:
        analysis = plan.analysis
        self._analysis, self._plan = analysis, plan
        self._unpacked = [operand for operand, how in plan.packing if how == "no"]
        lanes, (columns, rows, on_depth) = analysis.lanes, plan.axes
        taps = analysis.window[len(analysis.window) - plan.unrolled_window :]

        # How many copies of an instruction there are along each dimension that it depends on.
        self._vector = analysis.depth if on_depth else columns
        self._spatial: dict[Dimension, int] = {(n,): analysis.extents[n] for n in analysis.cases}
        self._spatial |= {rows: plan.rows.size, columns: plan.columns.size}
        self._reduced = {x: analysis.length(x) for x in taps} | {analysis.depth: plan.depth.size}
        self.terms = prod(self._reduced.values())
        whole, rest = divmod((plan.depth if on_depth else plan.columns).size, lanes)
        (self._reduced if on_depth else self._spatial)[self._vector] = whole + (rest > 0)
        self._ragged = max(rest.bit_count() - 1, 0) / (whole + 1)  # 7 lanes move as 4, 2 and 1
        self.vectors = prod(self._spatial.values())
        self._totals = totals = self._reduced[self._vector] if on_depth else 1
        self.chain = prod(self._reduced.values()) / totals  # updates of one accumulator in a step

        rolled = [x for x in analysis.reduced if x not in taps]
        trips = [analysis.length(x) if x != analysis.depth else plan.depth.tiles for x in rolled]
        self.innermost_trips = next((n for n in reversed(trips) if n > 1), 1)
        self._step_work = (
            analysis.step_work - self.decoding() if plan.decodes else analysis.step_work
        )
        is_plain = self._step_work.total() <= 1 and analysis.machine.target.has_fma
        held = self._spatial[columns] * (plan.rows.size > 1) * analysis.has_reuse
        self.registers = self.vectors * totals * analysis.accumulators + held
        self.registers += (1 if is_plain else 2) + 2 * (self._ragged > 0)  # temporaries
        if not plan.decodes:  # a word, its scale, its zero point and a mask last for several steps
            self.registers += (
                2
                * (len(analysis.encoded) - 1)
                * self._spatial[columns]
                * (len(analysis.encoded) > 1)
            )
        if dot := analysis.dot:
            self.registers = self.vectors + held * dot.vectors + dot.intrinsic.cost.registers
        elif any(x.stride(self._vector) not in (0, 1, -1) for x in self._unpacked):
            self.registers += 4  # for shuffling strided loads
        if any(self._overlap(x) > 1 for x in analysis.operands):
            self.registers += max(self._spatial.values()) // 2  # loaded vectors that rows share

    def decoding(self) -> Work:
        """Returns the work of a step that all the rows share."""
        work, rows = self._analysis.step_work, self._plan.axes.rows
        return Work({axes: cost for axes, cost in work.items() if axes.isdisjoint(rows)})

    def step(self) -> _Instructions:
        """Returns the instructions of one iteration of the innermost reduce loop."""
        copies = self._spatial | self._reduced
        arithmetic, loads = _arithmetic(self._step_work, copies), 0.0
        decoded = self._analysis.encoded if self._plan.decodes else []
        loads += self._spatial[self._plan.axes.columns] * self.terms * bool(decoded)
        for operand, how in (x for x in self._plan.packing if x[0] not in decoded):
            count = _copies(operand, copies) / (self._overlap(operand) if how == "no" else 1)
            each = self._vector_access(operand, copies) if how == "no" else _Instructions(0, 1)
            if dot := self._analysis.dot:
                is_gathered = how == "no" and self._analysis.fills_lanes(operand)
                count *= dot.vectors if operand.uses(dot.group) else 1
                each = _Instructions(dot.lanes * is_gathered, 1 + dot.lanes * is_gathered)
            elif operand.uses(self._vector):
                each = _Instructions(each.arithmetic + self._ragged, each.loads + self._ragged)
            arithmetic, loads = arithmetic + count * each.arithmetic, loads + count * each.loads
        return _Instructions(arithmetic, loads)

    def cache_conflicts(self) -> float:
        """Returns the slowdown from many unpacked rows that share a cache set or need pointers."""
        rows, count = self._plan.axes.rows, self._plan.rows.size
        for operand in self._unpacked:
            if count > _FEW_ROWS and (stride := operand.stride(rows)) != 0:
                is_aliased = (stride or 1) * operand.tensor.type.bytes % 2048 == 0
                if is_aliased and count > WAYS:
                    return 2.5
                return 1.2 if is_aliased or len(self._analysis.runs(rows)) > 1 else 1
        return 1

    def ending(self) -> _Instructions:
        """Returns the instructions that finish a tile: its epilogue and its stores."""
        analysis, copies = self._analysis, self._spatial
        arithmetic, loads = _arithmetic(analysis.final_work, copies), 0.0
        if self._plan.axes.on_depth:
            folds = self._totals + 3 * log2(analysis.lanes)
            arithmetic += self.vectors * folds * analysis.accumulators + 2 * folds
            return _Instructions(arithmetic, self.vectors * len(analysis.others), self.vectors)
        for access in analysis.others:
            count, each = _copies(access, copies), self._vector_access(access, copies)
            count /= self._shared_taps(access)
            arithmetic, loads = arithmetic + count * each.arithmetic, loads + count * each.loads
        count = self.vectors * len(analysis.tensors)
        each = self._vector_access(analysis.output, copies)
        stores = count * (each.loads + self._ragged)
        return _Instructions(arithmetic + count * each.arithmetic * 1.3, loads, stores)

    def _vector_access(self, access: Access, copies: Mapping[Dimension, int]) -> _Instructions:
        """Returns the instructions that load or store one vector of `access`."""
        lanes, stride = self._analysis.lanes, access.stride(self._vector)
        if stride == 0:
            return _Instructions(0, 1)
        if stride in (1, -1):
            others = (x for n, x in enumerate(access.strides) if n not in self._vector)
            is_aligned = not access.is_shifted and not any(x % lanes for x in others)
            straddling = self._analysis.machine.core.straddling
            return _Instructions(stride < 0, 1 if is_aligned else 1 + straddling)
        if stride is None and self._vector[-1:] in self._analysis.periodic(access):
            return _Instructions(3, 2)
        if stride and 1 < stride <= 4 and access is not self._analysis.output:
            return _Instructions(stride, stride)
        piece = piece_length(access.tensor.type.bytes)
        across = [n for x, n in copies.items() if x != self._vector and access.stride(x) == 1]
        if stride and 1 < stride < piece and stride in across:  # whole pixels, interleaved
            return _Instructions(stride, 1)
        if stride and across and across[0] >= piece:
            waste = -(-across[0] // piece) * piece / across[0]
            return _Instructions((log2(piece) + lanes / piece - 1) * waste, lanes / piece * waste)
        return _Instructions(lanes * (1.5 if stride else 4), lanes)

    def _shared_taps(self, access: Access) -> float:
        """Returns how many of the unrolled rows use each vector that a stencil loads."""
        rows, count = self._plan.axes.rows, self._plan.rows.size
        if len(access.loads) == 1 or len(rows) != 1 or not 1 < count <= _FEW_ROWS:
            return 1
        return count * len(access.loads) / self._analysis.distinct_loads(access, rows[0], count)

    def _overlap(self, access: Access) -> float:
        """Returns how many times the unrolled rows and taps would load each element."""
        rows, count = self._plan.axes.rows, self._plan.rows.size
        stride = access.stride(rows) if access.uses(self._vector) else 0
        for dimension, taps in self._reduced.items():
            if stride and taps > 1 and access.stride(dimension) == stride:
                return count * taps / (count + taps - 1)
        return 1


def _copies(access: Access, copies: Mapping[Dimension, int]) -> float:
    return len(access.loads) * prod(n for dimension, n in copies.items() if access.uses(dimension))


def _arithmetic(work: Work, copies: Mapping[Dimension, int]) -> float:
    return sum(
        weight * prod(n for dimension, n in copies.items() if not axes.isdisjoint(dimension))
        for axes, weight in work.items()
    )

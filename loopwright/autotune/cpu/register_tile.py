"""Counts the registers and instructions of a plan's innermost loop, and of the code after it."""

from __future__ import annotations

from collections.abc import Mapping
from math import log2, prod
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.costs import CpuCosts
from loopwright.autotune.analysis.machine import PAGE_BYTES, WAYS
from loopwright.autotune.analysis.stage import Work
from loopwright.autotune.cpu.tiling import LoopPlan
from loopwright.passes.transposes import piece_length

_FEW_ROWS = 7


class Instructions(NamedTuple):
    arithmetic: float
    loads: float
    stores: float = 0

    def cycles(self, costs: CpuCosts, floor: float = 0) -> float:
        """Estimates the cycles, as a smooth maximum of `floor` and each execution port's load."""
        ports = (self.arithmetic / costs.arithmetic_ports) ** 6 + (
            self.loads / costs.load_ports
        ) ** 6
        total: float = ports + self.stores**6 + floor**6 + (sum(self) / costs.issue_width) ** 6
        return total ** (1 / 6)  # type: ignore[no-any-return]


class RegisterTile:
    """The innermost code of all the plans that have the same `key`."""

    @staticmethod
    def key(plan: LoopPlan) -> tuple[object, ...]:
        sizes = plan.columns.size, plan.rows.size, plan.depth.size, plan.unrolled_window
        return plan.analysis, plan.axes, sizes, plan.decodes, *[x == "no" for _, x in plan.packing]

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
        self._width = (plan.depth if on_depth else plan.columns).size
        whole, rest = divmod(self._width, lanes)
        (self._reduced if on_depth else self._spatial)[self._vector] = whole + (rest > 0)
        self._ragged = max(rest.bit_count() - 1, 0) / (whole + 1)  # 7 lanes move as 4, 2 and 1
        self.vectors = prod(self._spatial.values())
        self._totals = totals = self._reduced[self._vector] if on_depth else 1
        self.chain = prod(self._reduced.values()) / totals  # updates of one accumulator in a step

        self.rolled = [x for x in reversed(analysis.reduced) if x not in taps]  # innermost first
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
        scalars = (x for x in analysis.operands if x.uses(rows) and not x.uses(columns))
        if whole and rest and self.terms > 1 and not on_depth and any(scalars):
            self.registers += plan.rows.size  # LLVM broadcasts each again for the short vector
        if any(self._overlap(x) > 1 for x in analysis.operands):
            self.registers += max(self._spatial.values()) // 2  # loaded vectors that rows share
        self.step, self.ending = self._step(), self._ending()
        self.conflicts = self._cache_conflicts()

    def decoding(self) -> Work:
        """Returns the work of a step that all the rows share."""
        work, rows = self._analysis.step_work, self._plan.axes.rows
        return Work({axes: cost for axes, cost in work.items() if axes.isdisjoint(rows)})

    def _step(self) -> Instructions:
        """Returns the instructions of one iteration of the innermost reduce loop."""
        copies = self._spatial | self._reduced
        arithmetic, loads = _arithmetic(self._step_work, copies), 0.0
        decoded = self._analysis.encoded if self._plan.decodes else []
        loads += self._spatial[self._plan.axes.columns] * self.terms * bool(decoded)
        for operand, how in (x for x in self._plan.packing if x[0] not in decoded):
            count = _copies(operand, copies) / (self._overlap(operand) if how == "no" else 1)
            each = self._vector_access(operand, copies) if how == "no" else Instructions(0, 1)
            if dot := self._analysis.dot:
                is_gathered = how == "no" and self._analysis.fills_lanes(operand)
                count *= dot.vectors if operand.uses(dot.group) else 1
                each = Instructions(dot.lanes * is_gathered, 1 + dot.lanes * is_gathered)
            elif operand.uses(self._vector):
                each = Instructions(each.arithmetic + self._ragged, each.loads + self._ragged)
            arithmetic, loads = arithmetic + count * each.arithmetic, loads + count * each.loads
        return Instructions(arithmetic, loads)

    def _cache_conflicts(self) -> float:
        """Returns the drag from many unpacked rows that share a cache set or need pointers."""
        rows, count = self._plan.axes.rows, self._plan.rows.size
        costs = self._analysis.machine.costs
        for operand in self._unpacked:
            if count > _FEW_ROWS and (stride := operand.stride(rows)) != 0:
                is_aliased = (stride or 1) * operand.tensor.type.bytes % (PAGE_BYTES // 2) == 0
                if is_aliased and count > WAYS:
                    return costs.aliasing_drag
                return costs.pointer_drag * (is_aliased or len(self._analysis.runs(rows)) > 1)
        return 0

    def _ending(self) -> Instructions:
        """Returns the instructions that finish a tile: its epilogue and its stores."""
        analysis, copies = self._analysis, self._spatial
        arithmetic, loads = _arithmetic(analysis.final_work, copies), 0.0
        if self._plan.axes.on_depth:
            folds = self._totals + 3 * log2(analysis.lanes)
            arithmetic += self.vectors * folds * analysis.accumulators + 2 * folds
            return Instructions(arithmetic, self.vectors * len(analysis.others), self.vectors)
        for access in analysis.others:
            count, each = _copies(access, copies), self._vector_access(access, copies)
            count /= self._shared_taps(access)
            arithmetic, loads = arithmetic + count * each.arithmetic, loads + count * each.loads
        count = self.vectors * len(analysis.tensors)
        each = self._vector_access(analysis.output, copies)
        stores = count * (each.loads + self._ragged)
        shuffles = count * each.arithmetic * analysis.machine.costs.shuffled_store
        return Instructions(arithmetic + shuffles, loads, stores)

    def _vector_access(self, access: Access, copies: Mapping[Dimension, int]) -> Instructions:
        """Returns the instructions that load or store one vector of `access`."""
        lanes, stride = self._analysis.lanes, access.stride(self._vector)
        costs = self._analysis.machine.costs
        if stride == 0:
            return Instructions(0, 1)
        if stride in (1, -1):
            others = (x for n, x in enumerate(access.strides) if n not in self._vector)
            is_aligned = not access.is_shifted and not any(x % lanes for x in others)
            return Instructions(stride < 0, 1 if is_aligned else 1 + costs.straddling)
        period = self._analysis.periods(access).get(self._vector[-1:]) if stride is None else None
        if period and period <= lanes and (lanes % period == 0 or self._width % period == 0):
            return Instructions(3, 2)
        if stride and 1 < stride <= 4 and access is not self._analysis.output:
            return Instructions(stride, stride)
        piece = piece_length(access.tensor.type.bytes)
        across = [n for x, n in copies.items() if x != self._vector and access.stride(x) == 1]
        if stride and 1 < stride < piece and stride in across:  # whole pixels, interleaved
            return Instructions(stride, 1)
        if stride and across and across[0] >= piece:
            waste = -(-across[0] // piece) * piece / across[0]
            return Instructions((log2(piece) + lanes / piece - 1) * waste, lanes / piece * waste)
        return Instructions(lanes * (costs.strided_lane if stride else costs.gathered_lane), lanes)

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

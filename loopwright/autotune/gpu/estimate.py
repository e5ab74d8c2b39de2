"""The analytic cost model for GPUs.

The sizes of a GPU come from `target.gpus`. The numbers in `costs.json` are fitted to timings on an
H100 by `python -m benchmarks.gpu.calibrate`, and serve every architecture.
"""

from __future__ import annotations

import json
from importlib import resources
from math import ceil, gcd, log2
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.schedule.intrinsics.wmma import STEP_BYTES, MatrixProduct
from loopwright.target.gpus import WARP, Gpu, resident_blocks

_MOST_REGISTERS = 240  # a thread can have 255, but the estimated count is rough
VECTOR_BYTES, _SECTOR_BYTES, _LINE_BYTES = 16, 32, 128  # the first is the widest load
_GROUP_LANES = 2048  # multiply-adds of halves that `wgmma` starts in a cycle
_READING_SHARE = 0.8  # of shared memory's bandwidth, while copies write to it too
_BOOST = 0.85  # a real cycle, in those of the nominal clock
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 2048, 32
_CACHED_BYTES = 24 << 20  # what stays in the level 2 cache from one kernel to the next


class GpuCosts(NamedTuple):
    """What things take, in cycles of the nominal clock."""

    launch: float
    block: float  # to start one on a multiprocessor
    issue: float  # of an instruction, in units of its share of the lanes
    stall: float  # the same again, times the warps that a multiprocessor lacks to hide latency
    dependent: float  # an instruction in one thread's chain
    wavefront: float  # a pass over the banks of shared memory, or a line of the level 1 cache
    round_trip: float  # to memory
    barrier: float
    memory: float  # a cycle's worth of bytes from memory
    resident: float  # the same, if they were all left in the cache
    cache: float  # the same, from the level 2 cache
    intake: float  # a byte into one multiprocessor
    overlap: float  # the power of the norm by which the resources add up; 1 would be their sum


COSTS = GpuCosts(**json.loads((resources.files(__package__) / "costs.json").read_text()))


class Work(NamedTuple):
    """What a part of a kernel takes. The fields are as in a `Launch`."""

    instructions: float
    wavefronts: float
    matrix_cycles: float
    registers: float


class Launch(NamedTuple):
    """The resources that one kernel launch uses, which are also the learned model's features."""

    blocks: int
    threads: int  # in a block
    instructions: float  # of one thread, in multiply-adds
    round_trips: float  # how many memory latencies one thread waits for
    cache_bytes: float  # all that the blocks load and store
    memory_bytes: float  # the same, counting each address once
    registers: int = 32
    shared_bytes: int = 0
    wavefronts: float = 0  # of one warp
    matrix_cycles: float = 0  # for which a block keeps its multiprocessor's tensor cores busy
    barriers: float = 0
    takes_turns: bool = False  # whether a warp's other instructions wait for its matrix products
    unevenness: float = 1  # the work of the longest block, over the mean

    def cycles(self, gpu: Gpu, costs: GpuCosts = COSTS) -> float:
        """Estimates the time. The slowest resource counts in full, and the others in part."""
        warps, each = ceil(self.threads / WARP), ceil(self.blocks / gpu.multiprocessors)
        resident = min(
            _RESIDENT_THREADS // (warps * WARP),
            resident_blocks(self.registers, self.threads),
            gpu.shared_bytes // max(self.shared_bytes, 1),
            _RESIDENT_BLOCKS,
        )
        resident = min(max(resident, 1), each)
        issue = costs.issue + costs.stall / (resident * warps)
        matrix = self.matrix_cycles * _BOOST
        waiting = self.round_trips * costs.round_trip + self.barriers * costs.barrier
        chain = self.instructions * costs.dependent + matrix * self.takes_turns + waiting
        memory = costs.resident if self.memory_bytes < _CACHED_BYTES else costs.memory
        load = max(each, min(resident, 2) * self.unevenness)  # of the busiest multiprocessor
        limits = (
            load * (warps * self.instructions * WARP / gpu.lanes * issue + costs.block),
            load * warps * self.wavefronts * costs.wavefront,
            load * matrix,
            max((each / resident + ceil(each / resident)) / 2, self.unevenness) * chain,
            self.memory_bytes / gpu.bytes_per_cycle * memory,
            self.cache_bytes / gpu.bytes_per_cycle * costs.cache,
            self.cache_bytes / self.blocks * each * costs.intake,
        )
        total: float = sum(x**costs.overlap for x in limits) ** (1 / costs.overlap)
        return costs.launch + total * (10 if self.registers > _MOST_REGISTERS else 1)

    def features(self) -> list[float]:
        return [log2(x + 1) for x in self]


def matrix_work(product: MatrixProduct, gpu: Gpu) -> Work:
    """Returns a thread's work for an intrinsic, and the tensor cores' cycles for it."""
    rows, columns, steps = product.rows, product.columns, product.depth // product.step
    if not product.uses_tensor_cores:
        operands = rows / 8 + columns / 4
        count = rows * columns / WARP + operands / 3
        return Work(product.depth * count, product.depth * operands / 2, 0, 4 * operands)
    if product.is_by_group:  # each 64 rows read the columns from shared memory, as they multiply
        reading = (rows + columns * rows / 64) * STEP_BYTES / _LINE_BYTES / _READING_SHARE
        return Work(
            steps * rows / 8, 0, steps * max(rows * columns * 16 / _GROUP_LANES, reading), 0
        )
    lines, cycles = rows + columns, rows * columns * 16 / gpu.matrix_lanes
    instructions, reading = rows * columns / 128 + lines / 8, lines * STEP_BYTES / _LINE_BYTES
    return Work(steps * instructions, steps * reading, steps * cycles, lines / 2)


def aligned_lanes(analysis: StageAnalysis, access: Access, along: Dimension, most: int) -> int:
    """Returns how many elements along the axes one aligned vector load can take, up to `most`."""
    if access.is_shifted or access.irregular:
        return 1
    run, inside = 1, list[int]()
    long = [n for n, extent in enumerate(analysis.extents) if extent > 1]
    for axis in reversed([n for n in along if n in long]):
        if access.strides[axis] != run:
            break
        run, inside = run * analysis.extents[axis], [*inside, axis]
    others = (access.strides[n] for n in long if n not in inside)
    is_all = bool(inside) and run == analysis.length(along)  # then only the last vector is partial
    return gcd(most, VECTOR_BYTES // access.tensor.type.bytes, *others, 0 if is_all else run)


def wavefronts(
    analysis: StageAnalysis, access: Access, along: Dimension, lanes: int, run: int
) -> float:
    """Returns the lines that a warp touches for one vector in each thread.

    The threads take `run` adjacent elements `along` the axes, and the rest of the warp other runs.
    """
    stride = abs(access.strides[along[-1]]) * access.tensor.type.bytes if along else 0
    threads = min(max(run // lanes, 1), WARP)
    lines = min(ceil(threads * lanes * stride / _LINE_BYTES), threads) * WARP / threads
    return len(access.loads) * max(lines, 1) * lanes / aligned_lanes(analysis, access, along, lanes)


def moved_bytes(access: Access, along: Dimension) -> int:
    """Returns the bytes fetched per thread: the stride between threads, up to one sector."""
    stride, size = abs(access.strides[along[-1]]) if along else 0, access.tensor.type.bytes
    return min(stride * size, _SECTOR_BYTES)


def stored_bytes(*analyses: StageAnalysis) -> int:
    """Returns the total size of the distinct tensors that the stages read and write."""
    return sum({x.tensor: x.size for analysis in analyses for x in analysis.accesses}.values())


def fold_instructions(threads: int, is_along: bool) -> int:
    """Returns the instructions that combine the partial results of `threads` threads."""
    in_warp = min(threads, WARP) if is_along else 1
    return 4 * (in_warp.bit_length() - 1) + (20 + 3 * threads // in_warp) * (threads > in_warp)

"""The analytic cost model for GPUs. Its constants are typical figures, not measured ones."""

from __future__ import annotations

from math import ceil, log2
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.target.gpus import WARP, Gpu

_MOST_REGISTERS = 200  # a thread can have 255, but the estimated count is rough
_SECTOR_BYTES = 32  # the smallest transfer from memory
_LAUNCH_CYCLES = 3000
_ROUND_TRIP_CYCLES = 450
_CACHE_SPEEDUP = 2.5  # of the level 2 cache, over memory
_INTAKE = 48  # bytes that one multiprocessor receives in a cycle
_RESIDENT_THREADS, _RESIDENT_BLOCKS, _REGISTER_FILE = 1536, 16, 65536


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

    def cycles(self, gpu: Gpu) -> float:
        """Estimates the time. The slowest resource counts in full, and the others in part."""
        warps, each = ceil(self.threads / WARP), ceil(self.blocks / gpu.multiprocessors)
        resident = min(
            _RESIDENT_THREADS // (warps * WARP),
            _REGISTER_FILE // (self.registers * warps * WARP),
            gpu.shared_bytes // max(self.shared_bytes, 1),
            _RESIDENT_BLOCKS,
        )
        waves = ceil(each / max(resident, 1))
        arithmetic = each * warps * self.instructions * WARP / gpu.lanes
        latency = waves * (self.round_trips * _ROUND_TRIP_CYCLES + self.instructions)
        bandwidth = max(
            self.memory_bytes / gpu.bytes_per_cycle,
            self.cache_bytes / gpu.bytes_per_cycle / _CACHE_SPEEDUP,
            self.cache_bytes / self.blocks * each / _INTAKE,
        )
        limits = arithmetic, latency, bandwidth
        spills = 10 if self.registers > _MOST_REGISTERS else 1
        return _LAUNCH_CYCLES + (0.75 * max(limits) + 0.25 * sum(limits)) * spills

    def features(self) -> list[float]:
        return [log2(x + 1) for x in self]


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

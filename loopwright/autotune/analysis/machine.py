"""Describes the machine to the rules and the cost models: its threads, caches and latencies."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from loopwright.codegen.llvm import jit
from loopwright.runtime.library import valid_threads
from loopwright.target import Target

LAUNCH_CYCLES = 5000.0  # to start a parallel loop and join it, if the threads are awake
LINE_BYTES = 64

_USABLE = (0.9, 0.7, 0.7)  # the share of each cache that a tile can fill without being evicted


class CoreModel(NamedTuple):
    """The costs that differ between CPU families. The defaults were fitted to timings on Zen 3."""

    bytes_per_cycle: tuple[float, ...] = (64, 30, 24, 10)  # from each cache, and from memory
    streams: int = 12  # how many sequential streams the hardware prefetcher follows well
    exposed: float = 0.4  # the share of waiting for level 3 or memory that arithmetic never hides
    burst: float = 1.6  # the slowdown of reading a reused operand, which all arrives in one tile
    hides_copies: bool = True  # whether a copy too large for level 2 is read back with no wait
    load_drag: float = 0.04  # the slowdown of a loop that has a load for each multiply-add
    straddling: float = 0.4  # the extra cost of an unaligned load, as a share of an aligned one
    reload_cycles: float = 1.5  # to store an accumulator, and load it for the next depth block
    transpose_cycles: float = 3.5  # for each vector of a copy that transposes


# Fitted on Emerald Rapids. A vector is a whole cache line, shuffles take a port of the
# multiply-adds, and the level 3 cache is spread over a large mesh.
_XEON = CoreModel(
    bytes_per_cycle=(128, 32, 18, 10),
    streams=32,
    exposed=0.3,
    burst=4,
    hides_copies=False,
    load_drag=0.1,
    straddling=0.7,
    reload_cycles=3,
    transpose_cycles=7,
)


@dataclass(frozen=True)
class Machine:
    """A target, and the number of CPU threads to schedule for."""

    target: Target
    threads: int

    @staticmethod
    def of(target: Target | str | None, threads: int | None = None) -> Machine:
        chosen, count = Target(target), valid_threads(threads)
        return Machine(chosen, 1 if chosen.gpu else count or chosen.threads or jit.thread_count())

    @cached_property
    def capacities(self) -> tuple[float, ...]:
        """The usable bytes of each level of cache."""
        return tuple(n * share for n, share in zip(self.target.cpu.caches, _USABLE, strict=True))

    @cached_property
    def core(self) -> CoreModel:
        is_amd = self.target.cpu.name.startswith("znver")
        return _XEON if self.target.vector_bytes == LINE_BYTES and not is_amd else CoreModel()

    @property
    def cycles_per_second(self) -> float:
        """A nominal clock rate. It need not be accurate, as estimates are only compared."""
        return 1.6e9 if self.target.gpu else 3e9

    def level(self, size: float) -> int:
        """Returns the first level that holds `size` bytes: 0 to 2 for the caches, 3 for memory."""
        return sum(size > capacity for capacity in self.capacities)

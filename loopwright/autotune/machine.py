"""The numbers about a machine that rules size their tiles by, and that estimates start from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from loopwright.codegen.llvm import jit
from loopwright.runtime.library import valid_threads
from loopwright.target import Target

CYCLES_PER_SECOND = 3e9  # only ratios between estimates matter
LAUNCH_CYCLES = 5000.0  # to hand a loop to other threads and get it back, if they are awake
LINE_BYTES = 64

BYTES_PER_CYCLE = (64.0, 30.0, 24.0, 10.0)  # that one core streams from each cache, and from memory
_USABLE = (0.9, 0.7, 0.7)  # of each cache, before what else passes through it evicts the data


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int

    @staticmethod
    def of(target: Target | str | None, threads: int | None = None) -> Machine:
        chosen, count = Target(target), valid_threads(threads)
        return Machine(chosen, 1 if chosen.gpu else count or jit.thread_count())

    @cached_property
    def capacities(self) -> tuple[float, ...]:
        """The bytes that stay in each level of cache between uses."""
        return tuple(n * share for n, share in zip(self.target.cpu.caches, _USABLE, strict=True))

    def level(self, size: float) -> int:
        """Where `size` bytes stay: 0 to 2 for the caches, and 3 for memory."""
        return sum(size > capacity for capacity in self.capacities)

"""Describes the machine to the rules and the cost models: its threads, caches and costs."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

from loopwright.autotune.analysis.costs import CpuCosts, costs_of
from loopwright.codegen.llvm import jit
from loopwright.runtime.library import valid_threads
from loopwright.target import Target

LINE_BYTES = 64
PAGE_BYTES = 4096  # also the distance at which lines compete for a set of the level 1 cache
WAYS = 8


@dataclass(frozen=True)
class Machine:
    """A target, the number of CPU threads to schedule for, and what things cost on its CPU."""

    target: Target
    threads: int
    costs: CpuCosts

    @staticmethod
    def of(target: Target | str | None, threads: int | None = None) -> Machine:
        chosen = Target(target)
        return Machine(chosen, Machine.threads_of(chosen, threads), costs_of(chosen.host))

    @staticmethod
    def threads_of(target: Target, threads: int | None = None) -> int:
        count = valid_threads(threads)
        return 1 if target.gpu else count or target.threads or jit.thread_count()

    @property
    def identity(self) -> tuple[object, ...]:
        """All that a pick depends on, for a cache key."""
        return self.target.identity, self.threads, self.costs

    @cached_property
    def capacities(self) -> tuple[float, ...]:
        """The usable bytes of each level of cache."""
        shares = self.costs.usable_l1, self.costs.usable_l2, self.costs.usable_l3
        return tuple(sorted(n * x for n, x in zip(self.target.cpu.caches, shares, strict=True)))

    @cached_property
    def bandwidths(self) -> tuple[float, ...]:
        """The bytes that a core gets in a cycle from each level of cache, and from memory."""
        x = self.costs
        return x.bandwidth_l1, x.bandwidth_l2, x.bandwidth_l3, x.bandwidth_memory

    @cached_property
    def registers(self) -> int:
        return self.target.registers

    @property
    def cycles_per_second(self) -> float:
        """The clock rate. A GPU's is nominal, as its estimates are only compared."""
        return 1.6e9 if self.target.gpu else self.costs.hertz

    def level(self, size: float) -> int:
        """Returns the first level that holds `size` bytes: 0 to 2 for the caches, 3 for memory."""
        return bisect_left(self.capacities, size)

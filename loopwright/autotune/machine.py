"""The numbers about a machine that rules size their tiles by, and that estimates start from."""

from __future__ import annotations

from dataclasses import dataclass

from loopwright.codegen.llvm import jit
from loopwright.target import Target

CYCLES_PER_SECOND = 3e9  # only ratios between estimates matter
LAUNCH_CYCLES = 6000.0  # to hand a loop to other threads and get it back, if they are awake
LINE_BYTES = 64

_BYTES_PER_CYCLE = (64.0, 28.0, 14.0, 6.0)  # that one core streams from each cache, and from memory
_USABLE = (0.8, 0.6, 0.4)  # of each cache, before what else passes through it evicts the data


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int

    @staticmethod
    def of(target: Target | str | None) -> Machine:
        return Machine(Target(target), jit.thread_count())

    def level(self, size: float) -> int:
        """Where `size` bytes stay between uses: 0 to 2 for the caches, and 3 for memory."""
        room = zip(self.target.cpu.caches, _USABLE, strict=True)
        return sum(size > capacity * usable for capacity, usable in room)

    def bandwidth(self, size: float) -> float:
        """Bytes per cycle, when streaming through `size` bytes again and again."""
        return _BYTES_PER_CYCLE[self.level(size)]

"""Times repeated calls."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """What `time_evaluator` measured. Every figure is in seconds per call."""

    results: tuple[float, ...]
    """The mean of each batch of calls."""

    @property
    def mean(self) -> float:
        """The mean of the batches."""
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        """The median of the batches."""
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        """The fastest batch."""
        return min(self.results)

    @property
    def max(self) -> float:
        """The slowest batch."""
        return max(self.results)

    @property
    def std(self) -> float:
        """The standard deviation among the batches."""
        return statistics.pstdev(self.results)

    def __str__(self) -> str:
        figures = (f"{x} {getattr(self, x) * 1e3:.4g}" for x in ("mean", "median", "min", "std"))
        return f"{', '.join(figures)} (ms per call)"


def seconds_of(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_batches(batch: Callable[[int], float], number: int, repeat: int, least: float) -> Timing:
    """Times `repeat` batches of `number` calls. A batch grows until it lasts `least` seconds."""
    batch(1)  # starts the threads, and touches the memory
    results: list[float] = []
    while len(results) < repeat:
        elapsed = max(batch(number), 1e-9)
        if elapsed >= least:
            results.append(elapsed / number)
        else:
            number = math.ceil(number * 1.2 * least / elapsed)
    return Timing(tuple(results))

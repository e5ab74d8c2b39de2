"""The profile of an executable: how long each of its kernels takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class KernelInfo(NamedTuple):
    """Describes one kernel call or host step of an executable."""

    title: str
    key: str  # of its program
    is_tuned: bool


class Row(NamedTuple):
    """The time of one distinct kernel, or of one host step."""

    kernel: str
    calls: int
    seconds: float  # of all its calls
    is_tuned: bool
    key: str  # the workload, as a tuning log names it


@dataclass(frozen=True, repr=False)
class Profile:
    """What `Executable.profile` gives. It prints as a table."""

    rows: Sequence[Row]
    """Each has a `kernel`, its `calls`, their `seconds` and `is_tuned`, the costliest first."""

    @staticmethod
    def of(kernels: Sequence[KernelInfo], times: Iterable[Sequence[float]]) -> Profile:
        """`times` has the (seconds, calls) of each kernel."""
        seconds, calls = defaultdict[KernelInfo, float](float), Counter[KernelInfo]()
        for kernel, (spent, count) in zip(kernels, times, strict=True):
            seconds[kernel] += float(spent)
            calls[kernel] += int(count)
        rows = (Row(x.title, calls[x], own, x.is_tuned, x.key) for x, own in seconds.items())
        return Profile(sorted(rows, key=lambda row: -row.seconds))

    @property
    def seconds(self) -> float:
        """The time of one run."""
        return sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        total, lines = self.seconds, ["      ms  share  calls  tuned  kernel"]
        for kernel, calls, seconds, is_tuned, _ in self.rows:
            share, tuned = seconds / (total or 1), "yes" if is_tuned else "no"
            lines.append(f"{seconds * 1e3:8.3f} {share:6.1%} {calls:6} {tuned:>6}  {kernel}")
        return "\n".join([*lines, f"{total * 1e3:8.3f}  in all"])

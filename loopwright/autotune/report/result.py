"""`TuningResult`, which `tune` returns."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.database.records import Record
from loopwright.autotune.formatting import counted, speed
from loopwright.driver import CompiledModule, build, lower
from loopwright.driver.building import DEFAULT_NAME
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.schedule import Lowered, Schedule
from loopwright.schedule.lowering import dispatch
from loopwright.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class TuningResult:
    """The fastest schedule that was found. `lw.lower` and `lw.build` take `schedule` and `args`.

    If several sizes were listed, `parts` has a result for each, and the schedule and the speed here
    are those of the last. `lower` and `build` then give a kernel that picks among them.
    """

    schedule: Schedule
    """The fastest schedule."""
    args: list[Argument]
    """The kernel's arguments. For a template, they are those that the winning knobs gave."""
    target: Target
    """The target that it was tuned for."""
    threads: int | None
    """The `threads` that `tune` was given."""
    sizes: Mapping[Var, int]
    """The value that each symbolic size was timed at."""
    seconds: float
    """The time of one call, or NaN if no trial finished within the budget."""
    gflops: float
    """Billions of operations a second, counted from the definition even if Winograd won."""
    trials: int
    """How many candidates this run tried, the failed ones included."""
    failures: tuple[str, ...]
    """The error of each candidate that failed."""
    parts: tuple[TuningResult, ...] = ()
    """A result for each set of sizes, if there were several."""
    _recipe: Recipe = field(kw_only=True)
    _records: tuple[Record, ...] = field(kw_only=True)

    @property
    def rewrite(self) -> str | None:
        """The algorithm that replaced the written one, such as "Winograd F(4, 3)", or None."""
        return self._recipe.rewrite

    @property
    def config(self) -> Mapping[str, str] | None:
        """For a template, the value of each knob, as text."""
        return self._recipe.config

    def lower(self, name: str = DEFAULT_NAME) -> Lowered:
        """Returns the loops of the best schedule, as `lw.lower` does."""
        parts = self.parts or (self,)
        versions = [lower(part.schedule, part.args, name) for part in parts]
        return dispatch.nearest(versions, [[part.sizes] for part in parts])

    def build(self, name: str = DEFAULT_NAME) -> CompiledModule:
        """Compiles the winner, as a function `name` to call or to export."""
        return build(self.lower(name), self.args, self.target).with_threads(self.threads)

    def script(self) -> str:
        """Returns the schedule as the source of a Python function, to read, paste and edit."""
        return self._recipe.script(self.schedule, Program(self.args))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file about the trials of this task, those of earlier runs included."""
        from loopwright.autotune.report.page import write_report  # it imports matplotlib

        write_report(self._records, path)

    @property
    def summary(self) -> str:
        """One line, such as "1.25 ms, 86.1 GFLOPS; 40 trials, 1 failed"."""
        rewrite = f" by {self.rewrite}" if self.rewrite else ""
        failed = f", {len(self.failures)} failed" if self.failures else ""
        tried = counted(self.trials, "trial")
        measured = "not measured" if math.isnan(self.seconds) else speed(self.seconds, self.gflops)
        return f"{measured}{rewrite}; {tried}{failed}"

    def __repr__(self) -> str:
        return f"<TuningResult {self.summary}>"

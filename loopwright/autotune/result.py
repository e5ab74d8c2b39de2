"""What tuning returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from loopwright.autotune.recipe import Recipe
from loopwright.autotune.records import Record
from loopwright.driver import CompiledModule, build, lower
from loopwright.driver.building import DEFAULT_NAME
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.schedule import Lowered, Schedule, dispatch
from loopwright.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class TuningResult:
    """The fastest schedule that was found. `lw.lower` and `lw.build` take `schedule` and `args`.

    If several sizes were listed, `parts` has a result for each, and the schedule and the speed here
    are those of the last. `lower` and `build` then give a kernel that picks among them.
    """

    schedule: Schedule
    args: list[Argument]
    target: Target
    threads: int | None  # as the job was given them
    sizes: Mapping[Var, int]
    seconds: float  # of one call
    gflops: float
    trials: int  # made by this run, failed ones included
    failures: tuple[str, ...]  # why each of those failed
    parts: tuple[TuningResult, ...] = ()
    _recipe: Recipe = field(kw_only=True)
    _records: tuple[Record, ...] = field(kw_only=True)

    @property
    def rewrite(self) -> str | None:
        """The change of algorithm that won, if one did."""
        tile = self._recipe.winograd
        return f"Winograd F({tile}, 3)" if tile else None

    @property
    def config(self) -> Mapping[str, str] | None:
        """For a template, the value of each knob, as text."""
        return self._recipe.config

    def lower(self, name: str = DEFAULT_NAME) -> Lowered:
        parts = self.parts or (self,)
        versions = [lower(part.schedule, part.args, name) for part in parts]
        return dispatch.nearest(versions, [part.sizes for part in parts])

    def build(self, name: str = DEFAULT_NAME) -> CompiledModule:
        return build(self.lower(name), self.args, self.target).with_threads(self.threads)

    def script(self) -> str:
        """The schedule as the source of a Python function, to read, paste and edit."""
        return self._recipe.script(self.schedule, Program(self.args))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file about the trials of this task, those of earlier runs included."""
        from loopwright.autotune.report import write_report  # it imports matplotlib

        write_report(self._records, path)

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        speed = f"{self.seconds * 1e3:.4g} ms, {self.gflops:.1f} GFLOPS"
        rewrite = f" by {self.rewrite}" if self.rewrite else ""
        return f"<TuningResult {speed}{rewrite}; {self.trials} trials{failed}>"

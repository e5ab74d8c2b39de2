"""What tuning returns."""

from __future__ import annotations

from dataclasses import dataclass

from loopwright.driver import CompiledModule, build
from loopwright.driver.building import DEFAULT_NAME
from loopwright.ir.program import Argument
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule
from loopwright.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class TuningResult:
    """The fastest schedule that was found. `lw.lower` and `lw.build` take `schedule` and `args`."""

    schedule: Schedule
    args: list[Argument]
    target: Target
    seconds: float  # of one call
    gflops: float
    trials: int  # made by this run, failed ones included
    failures: tuple[str, ...]  # why each of those failed

    def build(self, name: str = DEFAULT_NAME) -> CompiledModule:
        return build(self.schedule, self.args, self.target, name=name)

    def script(self) -> str:
        """The schedule as the source of a Python function, to read, paste and edit."""
        return self.schedule.script([arg for arg in self.args if isinstance(arg, Tensor)])

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        speed = f"{self.seconds * 1e3:.4g} ms, {self.gflops:.1f} GFLOPS"
        return f"<TuningResult {speed}; {self.trials} trials{failed}>"

"""`Recipe`: a schedule as plain data, to send to workers and to store in logs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Argument, Program
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule, create_schedule
from loopwright.schedule.primitives.trace import TraceStep


class Recipe(NamedTuple):
    """All that is needed to make a schedule of a program again."""

    trace: list[TraceStep]
    winograd: int = 0  # the tile size of a Winograd rewrite to apply before the trace, or 0
    config: Mapping[str, str] | None = None  # the value of each knob of a template, as text
    fingerprint: str | None = None  # the key of the program that the template gave with those
    # A template's knobs may change its program. This is that program as JSON, the number of
    # its tensors that are arguments, and the positions of the schedule's outputs. Logs omit it.
    program: tuple[str, int, Sequence[int]] | None = None
    error: str | None = None  # why the template made no schedule
    intrinsics: Sequence[str] = ()  # the template's own, as JSON. They are code, so logs omit them.

    @property
    def logged(self) -> Recipe:
        """The recipe without the fields that only a worker needs."""
        return self._replace(program=None, error=None, intrinsics=())

    @property
    def rewrite(self) -> str | None:
        return f"Winograd F({self.winograd}, 3)" if self.winograd else None

    def schedule(self, program: Program) -> Schedule:
        return create_schedule(rewritten(program, self.winograd)).replay(self.trace)

    def instantiate(self, program: Program) -> tuple[Schedule, Sequence[Argument]]:
        """Returns the schedule and the kernel's arguments. Templates do not use `program`."""
        if self.error:
            raise LoopwrightError(self.error)
        if self.program is None:
            return self.schedule(program), program.args
        text, count, outputs = self.program
        args = Program.from_json(text).args
        schedule = create_schedule([args[n] for n in outputs])  # type: ignore[misc]
        intrinsics = list(map(te.Intrinsic.from_json, self.intrinsics))
        return schedule.replay(self.trace, intrinsics), args[:count]

    def script(self, schedule: Schedule, program: Program) -> str:
        """Returns the source of a function from the program's tensors to the schedule."""
        outputs = [f"{{{n}}}" for n, x in enumerate(program.tensors) if x in program.outputs]
        names = outputs[0] if len(outputs) == 1 else f"[{', '.join(outputs)}]"
        opening = [f"{names} = te.winograd({names}, tile={self.winograd})"] if self.winograd else []
        return f"from loopwright import te\n\n\n{schedule.script(program.tensors, opening)}"


@lru_cache(maxsize=4)  # or every trial would transform the weights again
def rewritten(program: Program, winograd: int) -> Sequence[Tensor]:
    """Returns the program's outputs, after the Winograd rewrite if `winograd` is not 0."""
    return te.winograd(program.outputs, winograd) if winograd else program.outputs

"""The interface of a GPU rule, and the helpers that several rules use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.gpu.estimate import Launch
from loopwright.ir.expr import Axis
from loopwright.schedule import Stage
from loopwright.schedule.primitives.threads import ThreadAxis, thread_axis

BLOCKS = thread_axis("blockIdx.x")  # the only grid dimension that is long enough for any size
X, Y, Z = (thread_axis(f"threadIdx.{direction}") for direction in "xyz")


class Rule(Protocol):
    """One way to make a kernel of a stage. Each rule has its own hashable type of plan."""

    knobs: Knobs

    def plan(self, choice: Mapping[str, Any]) -> Any:
        """Turns knob values into a plan that fits. Values with one schedule give equal plans."""

    def launches(self, plan: Any) -> list[Launch]:
        """Returns the resources that each kernel launch of the plan uses."""

    def apply(self, stage: Stage, plan: Any, replay: Replay) -> None:
        """Schedules `stage`. `replay` maps the tensors of the analysis to its schedule's."""


def split_and_bind(
    stage: Stage, loop: Axis, threads: Sequence[tuple[ThreadAxis, int]], lanes: int
) -> list[Axis]:
    """Splits `loop` into an outer loop, a bound loop for each of `threads`, and a vector.

    Returns them outermost first. A thread loop or a vector of length 1 is left out.
    """
    parts = []
    for thread, count in reversed([*threads, (None, lanes)]):
        if count > 1:
            loop, inner = stage.split(loop, count)
            stage.bind(inner, thread) if thread is not None else stage.vectorize(inner)
            parts.append(inner)
    return [loop, *reversed(parts)]

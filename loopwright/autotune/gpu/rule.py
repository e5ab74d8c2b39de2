"""The interface of a GPU rule, and the helpers that several rules use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd
from typing import Any, Protocol

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import Launch
from loopwright.ir.expr import Axis
from loopwright.schedule import Stage
from loopwright.schedule.primitives.threads import ThreadAxis, thread_axis

BLOCKS = thread_axis("blockIdx.x")  # the only grid dimension that is long enough for any size
X, Y, Z = (thread_axis(f"threadIdx.{direction}") for direction in "xyz")
VECTOR_BYTES = 16  # in the widest load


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


def aligned_lanes(analysis: StageAnalysis, access: Access, along: Dimension, most: int) -> int:
    """Returns how many elements along the axes one aligned vector load can take, up to `most`."""
    if access.is_shifted or access.irregular:
        return 1
    run, inside = 1, list[int]()
    long = [n for n, extent in enumerate(analysis.extents) if extent > 1]
    for axis in reversed([n for n in along if n in long]):
        if access.strides[axis] != run:
            break
        run, inside = run * analysis.extents[axis], [*inside, axis]
    others = (access.strides[n] for n in long if n not in inside)
    is_all = bool(inside) and run == analysis.length(along)  # then only the last vector is partial
    return gcd(most, VECTOR_BYTES // access.tensor.type.bytes, *others, 0 if is_all else run)

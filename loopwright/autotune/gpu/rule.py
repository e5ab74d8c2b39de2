"""What every rule offers, and the steps that several of them take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import gcd
from typing import Any, Protocol

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import SECTOR_BYTES, Demand
from loopwright.ir.expr import Axis
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Stage
from loopwright.schedule.primitives.threads import ThreadAxis, thread_axis

BLOCKS = thread_axis("blockIdx.x")  # the only direction that is long enough for any size
X, Y, Z = (thread_axis(f"threadIdx.{direction}") for direction in "xyz")
WIDEST = 16  # bytes in one load

Own = Callable[[Tensor], Tensor]
"""Gives, for a tensor that a rule knows, the same one in the schedule that is being made."""


class Rule(Protocol):
    """One way to make a kernel of a stage."""

    knobs: Mapping[str, Sequence[Any]]

    def plan(self, choice: Mapping[str, Any]) -> Any:
        """The options, cut down to what fits. Choices with one schedule give equal plans."""

    def demands(self, plan: Any) -> list[Demand]: ...

    def apply(self, stage: Stage, plan: Any, own: Own) -> None: ...


def joinable(analysis: StageAnalysis, axes: Sequence[int]) -> Dimension:
    """The last of the axes that can be fused with no division by a symbolic size."""
    symbolic = [n for n, axis in enumerate(axes) if axis in analysis.symbolic]
    return tuple(axes[max(symbolic, default=0) :])


def share(
    stage: Stage, loop: Axis, threads: Sequence[tuple[ThreadAxis, int]], lanes: int
) -> list[Axis]:
    """Splits a loop into the rest, a loop for each of `threads`, and a vector, less any of 1."""
    parts = []
    for thread, count in reversed([*threads, (None, lanes)]):
        if count > 1:
            loop, inner = stage.split(loop, count)
            stage.bind(inner, thread) if thread is not None else stage.vectorize(inner)
            parts.append(inner)
    return [loop, *reversed(parts)]


def aligned_lanes(analysis: StageAnalysis, access: Access, along: Dimension, most: int) -> int:
    """How many neighbours along the axes one wide load can take, wherever it is in the stage."""
    if access.is_shifted or access.irregular:
        return 1
    run, inside = 1, list[int]()
    for axis in reversed([n for n in along if analysis.extents[n] > 1]):
        if access.strides[axis] != run:
            break
        run, inside = run * analysis.extents[axis], [*inside, axis]
    others = (
        x for n, x in enumerate(access.strides) if n not in inside and analysis.extents[n] > 1
    )
    is_all = bool(inside) and run == analysis.length(along)  # then only the last vector is partial
    return gcd(most, WIDEST // access.tensor.type.bytes, *others, 0 if is_all else run)


def moved_bytes(access: Access, along: Dimension) -> int:
    """What each element costs, when neighbouring threads take neighbours along the axes."""
    stride, size = abs(access.strides[along[-1]]) if along else 0, access.tensor.type.bytes
    return min(stride * size, SECTOR_BYTES)


def stored_bytes(*analyses: StageAnalysis) -> int:
    return sum({x.tensor: x.size for analysis in analyses for x in analysis.accesses}.values())

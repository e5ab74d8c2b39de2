"""Helpers around the loop primitives. `fuse` and `reorder` skip a call that would do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_not

from loopwright.ir.expr import Axis
from loopwright.schedule import Stage


def fuse(stage: Stage, loops: Sequence[Axis]) -> Axis:
    return loops[0] if len(loops) == 1 else stage.fuse(*loops)


def reorder(stage: Stage, loops: Sequence[Axis]) -> None:
    if any(map(is_not, loops, stage.loops)):
        stage.reorder(*loops)


def split(stage: Stage, loop: Axis, factors: Sequence[int]) -> list[Axis]:
    """Splits an inner loop off `loop` for each of `factors`. Returns all, the outermost first."""
    parts: list[Axis] = []
    for factor in reversed(factors):
        loop, inner = stage.split(loop, factor)
        parts.insert(0, inner)
    return [loop, *parts]

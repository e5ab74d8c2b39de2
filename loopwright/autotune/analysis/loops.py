"""Fuses and reorders loops, and leaves out of the trace any call that would change nothing."""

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

"""Tells text that is only printed from text that a program may go on to use."""

from __future__ import annotations

import dis
from types import FrameType


def is_printing(frame: FrameType) -> bool:
    """Whether what a frame is doing now is written inside a call of `print`."""
    instructions = list(dis.get_instructions(frame.f_code))
    now = _span([x for x in instructions if x.offset <= frame.f_lasti][-1])
    prints = (x for x in instructions if x.opname == "LOAD_GLOBAL" and x.argval == "print")
    starts = {span[0] for span in map(_span, prints) if span}
    calls = (_span(x) for x in instructions if x.opname.startswith("CALL"))
    return any(now and x and x[0] in starts and x[0] <= now[0] and now[1] <= x[1] for x in calls)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """The line and the column of its start and of its end, if Python has kept them."""
    first, last, start, end = instruction.positions or (None,) * 4
    if first is None or last is None or start is None or end is None:
        return None
    return (first, start), (last, end)

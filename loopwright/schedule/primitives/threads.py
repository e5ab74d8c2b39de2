"""Thread axes: the GPU blocks and threads that `bind` assigns loops to."""

from __future__ import annotations

import re
from dataclasses import dataclass

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import Apply, Const, Expr, Op, Var
from loopwright.ir.stmt import LoopKind

_TAGS = {kind.value: kind for kind in LoopKind if kind.is_bound}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ThreadAxis(Var):
    """One dimension of a GPU's grid or block. Two with the same tag are interchangeable."""

    kind: LoopKind

    @property
    def var(self) -> ThreadAxis:
        return self

    @property
    def thread_tag(self) -> str:
        return self.kind.value


def thread_axis(dom: object = None, tag: str = "", name: str = "") -> ThreadAxis:
    """Returns an axis for `bind`: "blockIdx.x", "threadIdx.x", their y and z, or "vthread".

    As in TVM, a range may come before the tag. It is ignored: the loops decide the launch's size.
    """
    tag = dom if isinstance(dom, str) else tag
    known = (
        re.sub(r"^(vthread(\.[xyz])?|cthread)$", "vthread", tag) if isinstance(tag, str) else None
    )
    if known not in _TAGS:
        raise ScheduleError(f"unknown thread axis {tag!r}. Use one of: {', '.join(_TAGS)}.")
    return ThreadAxis(INDEX, str(name or tag), _TAGS[known])


def picked_threads(predicate: Expr) -> dict[LoopKind, int] | None:
    """Returns the thread that `tx == 0 and ty == 0` picks on each axis, or None for other forms."""
    parts, picks = list(arith.conjuncts(predicate)), {}
    for part in parts:
        match part.operands if isinstance(part, Apply) and part.op is Op.EQ else ():
            case (ThreadAxis() as x, Const() as n) | (Const() as n, ThreadAxis() as x):
                picks[x.kind] = int(n.value)
    return picks if len(picks) == len(parts) else None

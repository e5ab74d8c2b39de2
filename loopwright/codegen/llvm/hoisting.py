"""Finds the outermost loop that an expression does not depend on, so that it is computed before it.

LLVM's own pass for this comes only as part of its whole pipeline, which takes five times as long
as the few passes that a scheduled kernel needs.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from loopwright.codegen.llvm.builder import Cursor, Value
from loopwright.ir.expr import Expr, Source
from loopwright.ir.stmt import For
from loopwright.ir.visit import allocated, sources_written


@dataclass(eq=False)
class Preheader:
    """The code that runs once before a loop's first iteration, if it has one."""

    loop: For
    cursor: Cursor
    values: ChainMap[Expr, Value]  # that are known there
    certain: int  # the first of the enclosing preheaders after which this one is sure to run
    read: ChainMap[Expr, Value] = field(default_factory=ChainMap)

    @cached_property
    def changed(self) -> set[Source]:
        return {*sources_written(self.loop), *allocated(self.loop)}


def outermost(node: Expr, preheaders: Sequence[Preheader], first: int, sources: Set[Source]) -> int:
    """Returns the position of the earliest preheader, from `first` on, that can compute `node`.

    `sources` are the buffers that it reads. If there is none, that is `len(preheaders)`.
    """
    position = len(preheaders)
    while position > first:
        before = preheaders[position - 1]
        if before.loop.var in node.variables or (
            sources and not sources.isdisjoint(before.changed)
        ):
            break
        position -= 1
    return position

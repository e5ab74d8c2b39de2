"""Moves work out of loops: what they do not change, and the arithmetic of their addresses.

LLVM can do both, but slowly. It hoists only as part of its whole pipeline, which takes five times
as long as the passes that a kernel needs. Its strength reduction weighs each access of an unrolled
loop, which takes as long as the rest of its code generator.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from loopwright.codegen.llvm.builder import Builder, Loop, Value, i64
from loopwright.codegen.llvm.memory import element_type
from loopwright.ir.expr import Expr, Source, Var
from loopwright.ir.linear import Linear
from loopwright.ir.stmt import Block, For, LoopKind
from loopwright.ir.visit import allocated, sources_written

_LONG_BODY = 8  # statements


class Stream(NamedTuple):
    """The elements `source[start + stride * i]` that iteration i of a loop accesses."""

    source: Source
    start: Expr
    stride: int
    is_vector: bool


@dataclass(eq=False)
class Preheader:
    """The code that runs once before a loop's first iteration, if it has one."""

    loop: For
    code: Loop
    values: ChainMap[Expr, Value]  # that are known there
    certain: int  # the first of the enclosing preheaders after which this one is sure to run
    read: ChainMap[Expr, Value] = field(default_factory=ChainMap)
    pointers: dict[Stream, Value] = field(default_factory=dict)
    _indices: dict[int, Value] = field(default_factory=dict)  # by stride

    @cached_property
    def _allocated(self) -> set[Source]:
        return set(allocated(self.loop))

    @cached_property
    def changed(self) -> set[Source]:
        return sources_written(self.loop) | self._allocated

    def stream(self, source: Source, offset: Expr, is_vector: bool) -> Stream | None:
        """Returns the stream that an access in an unrolled body is a constant away from, if any."""
        var, body = self.loop.var, self.loop.body
        is_unrolled = isinstance(body, Block) and len(body.body) >= _LONG_BODY
        if not is_unrolled or self.loop.kind is LoopKind.PARALLEL or offset.reads:
            return None
        if not (stride := (form := Linear.of(offset)).stride(var)) or source in self._allocated:
            return None
        return Stream(source, _start(tuple(form.terms.items()), var), stride, is_vector)

    def follow(self, b: Builder, stream: Stream, buffer: Value, start: Value) -> None:
        """Emits a stream's pointer. The many scalar streams of a tile's rows share an index."""
        element, stride = stream.source.type, stream.stride
        with b.at(self.code.preheader):
            first = b.offset(buffer, element_type(element), start)
        if stream.is_vector:
            self.pointers[stream] = b.induction(self.code, first, stride * element.bytes)
            return
        if stride not in self._indices:
            self._indices[stride] = b.induction(self.code, i64(0), stride)
        with b.at(self.code.start):
            self.pointers[stream] = b.offset(first, element_type(element), self._indices[stride])


@lru_cache(64)
def _start(terms: Sequence[tuple[Expr, int]], var: Var) -> Expr:
    return Linear(dict(terms)).without(var).expr()


def outermost(node: Expr, preheaders: Sequence[Preheader], first: int, sources: Set[Source]) -> int:
    """Returns the position of the earliest preheader, from `first` on, that can compute `node`.

    `sources` are the buffers that it reads. If there is none, that is `len(preheaders)`.
    """
    position = len(preheaders)
    while position > first:
        before = preheaders[position - 1]
        if before.loop.var in node.variables or (sources and sources & before.changed):
            break
        position -= 1
    return position

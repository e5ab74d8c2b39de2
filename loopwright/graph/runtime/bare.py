"""A segment on a GPU, for a framework that checks the arguments and allocates the memory itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loopwright import dtypes
from loopwright.codegen.llvm.sequence import Address, Allocate, Block, Call, Release
from loopwright.driver.sequences import SequenceCode
from loopwright.graph.runtime.segments import Segment
from loopwright.ir.expr import ZERO
from loopwright.ir.sizes import Dim, size_of
from loopwright.ir.stmt import Buffer


class BareSegment:
    """Takes the addresses of the inputs, of the outputs and of an arena, then the `sizes`."""

    def __init__(self, segment: Segment) -> None:
        arrays = [*segment.inputs, *segment.outputs]
        sequence = _with_arena_given(segment.code.sequence, len(arrays))
        self._module = segment.linked(segment.name, sequence=sequence)
        read = (arrays[x.param].shape[x.dimension] for x in self._module.signature.sizes)
        self.sizes: tuple[Dim, ...] = (*map(size_of, segment.extra), *read)
        self.arena_bytes = segment.code.arena_bytes

    def __call__(self, words: Sequence[int], device: int, stream: int) -> None:
        self._module.call_unchecked(words, device, stream)


def _with_arena_given(code: SequenceCode, position: int) -> SequenceCode:
    """Makes the arena a parameter. On a GPU, a sequence has no other block and no regions."""
    arena, params = Buffer("arena", dtypes.parse("uint8"), (ZERO,)), list(code.function.params)
    params.insert(position, arena)

    def moved(x: Any) -> Any:
        return x._replace(base=arena) if isinstance(x, Address) and type(x.base) is Block else x

    body = [
        Call(x.callee, list(map(moved, x.arguments))) if isinstance(x, Call) else x
        for x in code.body
        if not isinstance(x, Allocate | Release)
    ]
    return code._replace(function=replace(code.function, params=tuple(params)), body=body)

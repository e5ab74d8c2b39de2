"""A segment: consecutive kernels of a graph, linked into one native function over one arena."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopwright.driver import CompiledModule
from loopwright.driver.sequences import SequenceStep, link_sequence
from loopwright.graph.ir.node import Array, Node, as_list
from loopwright.graph.runtime.outputs import Allocator
from loopwright.graph.runtime.profile import KernelInfo
from loopwright.ir import Buffer
from loopwright.target import Target


class SegmentCode(NamedTuple):
    """The compiled kernels of a segment, and where each finds its arguments."""

    target: Target
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    variants: Sequence[Sequence[SequenceStep]]  # the calls, for each variant of the target
    arena_bytes: int
    live_bytes: int  # the most that are in use at once


class Segment:
    """Calls `code` on the arrays of `inputs`, and returns those of `outputs`."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        code: SegmentCode,
        kernels: Sequence[KernelInfo],
        threads: int | None,
    ) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self.code, self.target, self.kernels, self._threads = code, code.target, kernels, threads
        self._allocators = list(map(Allocator, outputs))
        self.module = self.linked(name)

    def linked(self, name: str, clock: Array | None = None) -> CompiledModule:
        """Links the kernels into a function `name`, which may write timestamps to `clock`."""
        code, variants = self.code, []
        for n, (steps, target) in enumerate(zip(code.variants, self.target.variants, strict=True)):
            layout = code.inputs, code.outputs, steps, code.arena_bytes, target
            variants.append([link_sequence(name, *layout, f"loopwright_graph{n}", clock)])
        return CompiledModule(variants, self.target).with_threads(self._threads)

    def __call__(self, *arrays: Any) -> list[Any]:
        if self.target.gpu:  # the results are then of the inputs' library, and on their device
            return as_list(self.module(*arrays))
        results = self._allocated()
        self.module(*arrays, *results)
        return results

    def timed(self, *arrays: Any) -> tuple[list[Array], Array]:
        """Runs the segment. Returns its results, and the seconds that each kernel took."""
        (module, clock), results = self._timed, self._allocated()
        module(*arrays, *results)
        return results, np.diff(clock, axis=0) @ [1, 1e-9]

    @cached_property
    def _timed(self) -> tuple[CompiledModule, Array]:
        clock = np.zeros((len(self.kernels) + 1, 2), np.int64)
        return self.linked(self.name, clock), clock

    def _allocated(self) -> list[Array]:
        return [allocate() for allocate in self._allocators]

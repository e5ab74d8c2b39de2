"""A segment: consecutive steps of a graph, linked into one native function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopwright.driver import CompiledModule
from loopwright.driver.artifacts import KernelArtifact
from loopwright.driver.sequences import SequenceCode, link_sequence
from loopwright.errors import SizeError
from loopwright.graph.ir.node import Array, Node, Type, as_list
from loopwright.graph.runtime.outputs import Allocator
from loopwright.graph.runtime.profile import KernelInfo
from loopwright.graph.runtime.weights import Weights
from loopwright.ir.sizes import Dim, Symbol, value_at
from loopwright.runtime.outputs import adopted, first_array, is_known_array, new_array
from loopwright.runtime.signature import Signature
from loopwright.target import Target

Sizes = Mapping[Symbol, Any]


class CompiledKernel(NamedTuple):
    """A kernel's code for each variant of the target, with the weights for it to pack."""

    variants: Sequence[tuple[KernelArtifact, Sequence[Array]]]
    is_tuned: bool

    @property
    def signature(self) -> Signature:
        return self.variants[0][0].kernel.entry.signature


class SegmentCode(NamedTuple):
    """A function from the arrays of `inputs` and the `extra` sizes to the arrays of `outputs`."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    extra: Sequence[Symbol]
    target: Target
    sequence: SequenceCode
    callees: Sequence[CompiledKernel]
    kernels: Sequence[KernelInfo]  # of each callee
    arena_bytes: Dim
    live_bytes: Dim  # the most that are in use at once


class Segment:
    """A `SegmentCode` that is loaded, with its weights packed."""

    def __init__(self, code: SegmentCode, weights: Weights, threads: int | None) -> None:
        self.inputs, self.outputs, self.extra = inputs, outputs, _ = code[:3]
        self.code, self.target, self.kernels, self._threads = (
            code,
            code.target,
            code.kernels,
            threads,
        )
        self.name = code.sequence.function.name
        self._constants = {key: weights.plain(x) for key, x in code.sequence.constants.items()}
        self._callees = [
            [(artifact.kernel, weights.packed(artifact, given)) for artifact, given in x.variants]
            for x in code.callees
        ]
        self._allocated = {n - len(inputs): dtype for n, dtype in code.sequence.allocated}
        types, word = list[Type](), np.dtype(np.int64)
        for x in outputs:
            is_allocated = len(types) in self._allocated
            types += (
                [Type((), word), Type((x.ndim,), word)]
                if is_allocated
                else [Type(x.shape, x.dtype)]
            )
        self._shapes = list(dict.fromkeys(x.shape for x in types))
        self._allocators = [(Allocator(x), self._shapes.index(x.shape)) for x in types]
        self._results = [(self._shapes.index(x.shape), x.dtype.name) for x in types]
        self.module = self.linked(self.name)

    def linked(
        self, name: str, clock: Array | None = None, sequence: SequenceCode | None = None
    ) -> CompiledModule:
        """Links the kernels into a function `name`, which may add their times to `clock`."""
        sequence, variants = sequence or self.code.sequence, []
        named = sequence._replace(
            function=replace(sequence.function, name=name), constants=self._constants
        )
        for n, target in enumerate(self.target.variants):
            callees = [x[n] for x in self._callees]
            variants.append([link_sequence(named, callees, target, f"loopwright_graph{n}", clock)])
        return CompiledModule(variants, self.target).with_threads(self._threads)

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        if not self.target.gpu:
            return self._through(self.module, arrays, sizes)
        # The results are of the inputs' library, and on their device.
        extra = map(sizes.__getitem__, self.extra)
        if not is_known_array(like := first_array(arrays)):
            return as_list(self.module(*arrays, *extra))
        shapes = self._shapes_at(sizes)
        results = [new_array(like, shapes[n], dtype)[0] for n, dtype in self._results]
        self.module(*arrays, *results, *extra)
        return results

    def timed(self, arrays: Sequence[Any], sizes: Sizes) -> tuple[list[Array], Array]:
        """Runs the segment. Returns its results, and the (seconds, calls) of each kernel."""
        module, clock = self._timed
        clock[...] = 0
        return self._through(module, arrays, sizes), clock * [1e-9, 1]

    @cached_property
    def _timed(self) -> tuple[CompiledModule, Array]:
        clock = np.zeros((len(self.kernels), 2), np.int64)
        return self.linked(self.name, clock), clock

    def _shapes_at(self, sizes: Sizes) -> Sequence[Any]:
        if not sizes:
            return self._shapes
        shapes = [tuple([value_at(n, sizes) for n in shape]) for shape in self._shapes]
        if any(n < 0 for shape in shapes for n in shape):
            raise SizeError(f"{self.name}: at these sizes, an extent of a result is negative.")
        return shapes

    def _through(self, module: CompiledModule, arrays: Sequence[Any], sizes: Sizes) -> list[Array]:
        shapes = self._shapes_at(sizes)
        results = [allocate(shapes[n]) for allocate, n in self._allocators]
        module(*arrays, *results, *map(sizes.__getitem__, self.extra))
        return adopted(results, self._allocated) if self._allocated else results

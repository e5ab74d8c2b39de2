"""A compiled graph: native segments, with any host steps between them."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import (
    Inputs,
    as_array,
    checked_inputs,
    in_order,
    require,
    size_sources,
)
from loopwright.graph.ir.node import CONSTANT, Array, Node, type_of
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.bare import BareSegment
from loopwright.graph.runtime.host import HostStep
from loopwright.graph.runtime.profile import KernelInfo, Profile
from loopwright.graph.runtime.segments import Segment, SegmentCode, Sizes
from loopwright.graph.runtime.weights import Weights
from loopwright.ir.sizes import Dim, Symbol, maximum, symbols_in, value_at
from loopwright.runtime.transfers import outline, through_host, to_host
from loopwright.target import Target

_NO_SIZES: Sizes = MappingProxyType({})


class HostCode(NamedTuple):
    """A call that Python makes: the nodes of its results, and the code of any regions."""

    outputs: Sequence[Node]
    title: str
    regions: Sequence[GraphCode]


class GraphCode(NamedTuple):
    """A compiled graph as plain data, which the cache stores. Its weights are not yet packed."""

    optimized: Dataflow
    planned: Dataflow  # has the nodes of the steps
    steps: Sequence[SegmentCode | HostCode]


class Executable:
    """What `Graph.compile` returns. Any number of threads may run it at once.

    An ordinary model is one segment: a native function with no Python between its kernels.
    """

    def __init__(
        self, code: GraphCode, options: Mapping[str, Any], weights: Weights | None = None
    ) -> None:
        """Loads `code`. `options` are those of `Graph.compile`."""
        (graph, planned, parts), shared = code, weights or Weights()
        steps = [
            Segment(x, shared, options["threads"])
            if isinstance(x, SegmentCode)
            else HostStep(x.outputs, x.title, [Executable(y, options, shared) for y in x.regions])
            for x in parts
        ]
        self.inputs = {name: type_of(x) for name, x in graph.inputs.items()}
        """The `shape` and `dtype` of each input, by name and in order."""
        self.outputs = {name: type_of(x) for name, x in graph.outputs.items()}
        """The `shape` and `dtype` of each output, by name and in order."""
        self._names, self._steps = list(graph.inputs), steps
        self._segments = [x for x in steps if isinstance(x, Segment)]
        self._only = self._segments[0] if len(steps) == len(self._segments) == 1 else None
        self._graph, self._planned, self.options = graph, planned, options
        self._is_for_gpu = bool(Target(options["target"]).gpu)
        self._sources = size_sources(list(graph.inputs.values()))

    @property
    def graph(self) -> Dataflow:
        """The graph that it computes, after the passes."""
        return self._graph

    @property
    def is_all_on_gpu(self) -> bool:
        """Whether it takes arrays that are on a GPU, and leaves its outputs there."""
        return self._only is not None and bool(self._only.target.gpu)

    def __reduce__(self) -> Any:
        """Pickles the graph and the options. Unpickling compiles again, or reads the cache."""
        return operator.methodcaller("compile", **self.options), (self.graph,)

    def run(self, inputs: Inputs) -> list[Any]:
        """Returns the outputs as new arrays. `inputs` is a dict by name, or a list in order."""
        return self.run_at(in_order(inputs, self._names), _NO_SIZES)

    def run_at(self, arrays: Sequence[Any], outer: Sizes) -> list[Any]:
        """Like `run`, with values for the sizes that the inputs' shapes do not give."""
        if (segment := self._only) is None:
            stepwise = partial(self._through_steps, outer=outer, run=operator.call)
            return through_host(stepwise, arrays) if self._is_for_gpu else stepwise(arrays)
        if not segment.target.gpu and not all(type(x) is np.ndarray for x in arrays):
            arrays = list(map(as_array, arrays, self._names))
        if not self._graph.sizes:
            return segment(arrays, outer)
        try:
            sizes = {symbol: arrays[n].shape[d] for symbol, (n, d) in self._sources.items()}
            return segment(arrays, {**sizes, **outer} if outer else sizes)
        except (LoopwrightError, LookupError, AttributeError, ValueError):
            self._checked(list(map(outline, arrays)), outer)  # which can say more than native code
            raise

    def run_into(
        self, inputs: Sequence[Array], outputs: Sequence[Array], outer: Sizes = _NO_SIZES
    ) -> None:
        """Like `run`, but fills `outputs`: contiguous NumPy arrays that overlap no input."""
        if (only := self._only) and not only.target.gpu and not only.code.sequence.allocated:
            only.module(*inputs, *outputs, *map(outer.__getitem__, only.extra))
        else:
            for output, result in zip(outputs, self.run_at(inputs, outer), strict=True):
                output[...] = result

    def bare(self) -> BareSegment:
        """Returns it as a function of addresses on a GPU, for a framework that owns the memory."""
        if self._only is None:
            raise LoopwrightError(
                f"{self._graph.name} is not all native: {self._why_not_native()}."
            )
        return BareSegment(self._only)

    def profile(self, inputs: Inputs | None = None, runs: int = 10) -> Profile:
        """Times each kernel in its place among the others: the median of `runs` runs.

        Without `inputs`, it runs on zeros, for which the shapes must be fixed.
        """
        if inputs is None and self._graph.sizes:
            raise LoopwrightError(
                f"a profile needs typical inputs, to give {self._graph.sizes[0]}."
            )
        zeros = [np.zeros(*x) for x in self.inputs.values()] if inputs is None else inputs
        return self.profile_at(in_order(zeros, self._names), _NO_SIZES, runs)

    def profile_at(self, given: Sequence[Any], outer: Sizes, runs: int) -> Profile:
        if not isinstance(runs, int) or runs < 1:
            raise LoopwrightError(f"runs must be a positive integer, got {runs!r}.")
        rounds, given = (
            list[list[Array]](),
            list(map(to_host, given)) if self._is_for_gpu else given,
        )

        def timed(step: Segment | HostStep, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
            results, times = step.timed(arrays, sizes)
            rounds[-1] += list(times)
            return results

        for _ in range(runs + 1):  # the first warms up
            rounds.append([])
            if self._only is None:
                self._through_steps(given, outer, timed)
            else:
                timed(self._only, *self._checked(given, outer))
        return Profile.of(self._kernel_infos, np.median(rounds[1:], axis=0))

    def export_library(
        self, path: str | os.PathLike[str], cc: str | None = None, name: str | None = None
    ) -> None:
        """Writes one library with the weights inside, and its C header.

        Its function has the graph's name, or else `name`. It takes the inputs and then the outputs.
        """
        if (segment := self._only) is None:
            raise LoopwrightError(f"cannot export {self._graph.name}: {self._why_not_native()}.")
        (segment.module if name is None else segment.linked(name)).export_library(path, cc)

    @property
    def kernels(self) -> list[str]:
        """A description of each kernel or host step, in the order in which they run."""
        return [x.title for x in self._kernel_infos]

    @property
    def arena_bytes(self) -> Dim:
        """The memory that a run takes for the values between its kernels. It may be a `Size`."""
        return reduce(maximum, [0, *(x.code.arena_bytes for x in self._segments)])

    @property
    def peak_live_bytes(self) -> Dim:
        """The most bytes of those values that are needed at once: a floor for `arena_bytes`."""
        return reduce(maximum, [0, *(x.code.live_bytes for x in self._segments)])

    @property
    def _kernel_infos(self) -> list[KernelInfo]:
        return [x for step in self._steps for x in step.kernels]

    def _checked(self, given: Sequence[Any], outer: Sizes) -> tuple[list[Any], dict[Symbol, Any]]:
        nodes = list(self._graph.inputs.values())
        return checked_inputs(nodes, given, self._graph.sizes, outer, self._graph.requirements)

    def _through_steps(
        self, given: Sequence[Any], outer: Sizes, run: Callable[..., Sequence[Array]]
    ) -> list[Array]:
        arrays, sizes = self._checked(given, outer)
        values: dict[Node, Any] = dict(zip(self._planned.inputs.values(), arrays, strict=True))

        def value(node: Node) -> Array:
            source = storage(node)
            array: Array = (
                source.params["array"] if source.primitive is CONSTANT else values[source]
            )
            return array.reshape([value_at(n, sizes) for n in node.shape])

        last = {storage(x): step for step in self._steps for x in step.inputs}
        kept = set(map(storage, self._planned.outputs.values()))
        for step in self._steps:
            known, results = len(sizes), run(step, list(map(value, step.inputs)), sizes)
            for node, result in zip(step.outputs, results, strict=True):
                values[storage(node)] = result
                found = size_sources([node]).items() if node.symbols else ()
                sizes |= {x: result.shape[d] for x, (_, d) in found if x not in sizes}
            if len(sizes) > known:
                require(self._graph.requirements, sizes)
            for x in {x for x in map(storage, step.inputs) if last[x] is step} - kept:
                values.pop(x, None)
        return list(map(value, self._planned.outputs.values()))

    def _why_not_native(self) -> str:
        hosted = [x.kernels[0].title for x in self._steps if isinstance(x, HostStep)]
        if hosted:
            return f"it has a step that runs in Python ({hosted[0]})"
        on_cpu = [x.kernels[0].title for x in self._segments if not x.target.gpu]
        return f"a part falls back to the CPU ({on_cpu[0]})" if on_cpu else "it has no outputs"

    def __repr__(self) -> str:
        native = [x for segment in self._segments for x in segment.kernels]
        distinct = {x.key: x.is_tuned for x in native}
        hosted = len(self._kernel_infos) - len(native)
        sizes = ", ".join(map(str, symbols_in(size := self.arena_bytes)))
        arena = f"an arena that grows with {sizes}" if sizes else f"an arena of {size:,} bytes"
        return (
            f"<Executable {self._graph.name}: {len(native)} kernels, {len(distinct)} distinct, "
            f"{sum(distinct.values())} tuned{f', {hosted} host steps' * bool(hosted)}; "
            f"{arena}>"
        )

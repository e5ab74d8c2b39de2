"""A compiled graph: native segments, with any host steps between them."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import Inputs, as_array, checked_input, in_order
from loopwright.graph.ir.node import CONSTANT, Array, Node, type_of
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.profile import KernelInfo, Profile
from loopwright.graph.runtime.segments import Segment


class HostStep:
    """A call of Python between two segments. `outputs` are the nodes of its results."""

    def __init__(self, outputs: Sequence[Node], title: str) -> None:
        first = outputs[0]
        self.inputs, self.outputs, self._call = first.operands, outputs, first.params["call"]
        self.kernels = [KernelInfo(f"on the host, {title}", "", False)]

    def __call__(self, *arrays: Array) -> list[Array]:
        views = [x.view() for x in arrays]
        for view in views:
            view.flags.writeable = False
        results = self._call(*views)
        own = (results[x.params["result"]] for x in self.outputs)
        return [x if x.flags.owndata and x.flags.writeable else x.copy() for x in own]

    def timed(self, *arrays: Array) -> tuple[list[Array], Array]:
        """Runs and times the call. A collective is skipped, since other ranks may not join in."""
        if self._call.has_effects:
            return [np.zeros(x.shape, x.dtype) for x in self.outputs], np.zeros(1)
        start = time.perf_counter()
        return self(*arrays), np.array([time.perf_counter() - start])


class Executable:
    """What `Graph.compile` returns. Any number of threads may run it at once.

    An ordinary model is one segment: a native function with no Python between its kernels.
    """

    def __init__(
        self, graph: Dataflow, steps: Sequence[Segment | HostStep], options: Mapping[str, Any]
    ) -> None:
        """`options` are those that `Graph.compile` was given."""
        self.inputs = {name: type_of(x) for name, x in graph.inputs.items()}
        """The `shape` and `dtype` of each input, by name and in order."""
        self.outputs = {name: type_of(x) for name, x in graph.outputs.items()}
        """The `shape` and `dtype` of each output, by name and in order."""
        self._names, self._steps = list(graph.inputs), steps
        self._segments = [x for x in steps if isinstance(x, Segment)]
        self._only = self._segments[0] if len(steps) == len(self._segments) == 1 else None
        self._graph, self.options = graph, options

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
        given = in_order(inputs, self._names)
        if self._only is None:
            return self._through_steps(given, lambda step, arrays: step(*arrays))
        if not self._only.target.gpu and not all(type(x) is np.ndarray for x in given):
            given = list(map(as_array, given, self._names))
        return self._only(*given)

    def run_into(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Like `run`, but fills `outputs`: contiguous NumPy arrays that overlap no input."""
        if self._only is not None and not self._only.target.gpu:
            self._only.module(*inputs, *outputs)
        else:
            for output, result in zip(outputs, self.run(inputs), strict=True):
                output[...] = result

    def profile(self, inputs: Inputs | None = None, runs: int = 10) -> Profile:
        """Times each kernel in its place among the others: the median of `runs` runs.

        Without `inputs`, it runs on zeros.
        """
        if not isinstance(runs, int) or runs < 1:
            raise LoopwrightError(f"runs must be a positive integer, got {runs!r}.")
        zeros = [np.zeros(*x) for x in self.inputs.values()] if inputs is None else inputs
        given, rounds = in_order(zeros, self._names), list[list[float]]()

        def timed(step: Segment | HostStep, arrays: Sequence[Array]) -> list[Array]:
            results, seconds = step.timed(*arrays)
            rounds[-1] += seconds.tolist()
            return results

        for _ in range(runs + 1):  # the first warms up
            rounds.append([])
            self._through_steps(given, timed)
        return Profile.of(self._kernel_infos, np.median(rounds[1:], axis=0))

    def export_library(
        self, path: str | os.PathLike[str], cc: str | None = None, name: str | None = None
    ) -> None:
        """Writes one library with the weights inside, and its C header.

        Its function has the graph's name, or else `name`. It takes the inputs and then the outputs.
        """
        if (segment := self._only) is None:
            raise LoopwrightError(f"cannot export {self._graph.name}: {self._obstacle()}.")
        (segment.module if name is None else segment.linked(name)).export_library(path, cc)

    @property
    def kernels(self) -> list[str]:
        """A description of each kernel or host step, in the order in which they run."""
        return [x.title for x in self._kernel_infos]

    @property
    def arena_bytes(self) -> int:
        """The memory that a run takes for the values between its kernels."""
        return max((x.code.arena_bytes for x in self._segments), default=0)

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes of those values that are needed at once: a floor for `arena_bytes`."""
        return max((x.code.live_bytes for x in self._segments), default=0)

    @property
    def _kernel_infos(self) -> list[KernelInfo]:
        return [x for step in self._steps for x in step.kernels]

    def _through_steps(
        self, given: Sequence[Any], run: Callable[[Any, Sequence[Array]], Sequence[Array]]
    ) -> list[Array]:
        nodes = self._graph.inputs.values()
        values: dict[Node, Any] = {
            x: checked_input(x, y) for x, y in zip(nodes, given, strict=True)
        }

        def value(node: Node) -> Array:
            source = storage(node)
            array: Array = (
                source.params["array"] if source.primitive is CONSTANT else values[source]
            )
            return array.reshape(node.shape)

        last = {storage(x): step for step in self._steps for x in step.inputs}
        kept = set(map(storage, self._graph.outputs.values()))
        for step in self._steps:
            results = run(step, list(map(value, step.inputs)))
            values.update(zip(map(storage, step.outputs), results, strict=True))
            for x in {x for x in map(storage, step.inputs) if last[x] is step} - kept:
                values.pop(x, None)
        return list(map(value, self._graph.outputs.values()))

    def _obstacle(self) -> str:
        hosted = [x.kernels[0].title for x in self._steps if isinstance(x, HostStep)]
        if hosted:
            return f"it has a step that runs in Python ({hosted[0]})"
        on_cpu = [x.kernels[0].title for x in self._segments if not x.target.gpu]
        return f"a part falls back to the CPU ({on_cpu[0]})" if on_cpu else "it has no outputs"

    def __repr__(self) -> str:
        native = [x for segment in self._segments for x in segment.kernels]
        distinct = {x.key: x.is_tuned for x in native}
        hosted = len(self._kernel_infos) - len(native)
        return (
            f"<Executable {self._graph.name}: {len(native)} kernels, {len(distinct)} distinct, "
            f"{sum(distinct.values())} tuned{f', {hosted} host steps' * bool(hosted)}; "
            f"an arena of {self.arena_bytes:,} bytes>"
        )

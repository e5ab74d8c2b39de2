"""The `Graph` and the `Executable` of a dynamic model, which cannot be traced as one graph."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from loopwright.autotune.database.records import LogPath
from loopwright.bridges.onnx.program import Body, NotStatic, ValueInfo
from loopwright.bridges.onnx.running import Calls, PartitionRunner
from loopwright.bridges.onnx.tracing import scope_of, trace
from loopwright.errors import LoopwrightError
from loopwright.graph.compile.compiling import CompileOptions
from loopwright.graph.graph import Graph
from loopwright.graph.ir.inputs import Inputs, as_array, in_order
from loopwright.graph.ir.node import Node, Traced, as_list, type_of
from loopwright.graph.runtime.executable import Executable
from loopwright.graph.runtime.profile import KernelInfo, Profile
from loopwright.target import Target


def output_names(body: Body) -> list[str]:
    """Returns a distinct name for each output. If `y` is listed twice, the second is `y.1`."""
    names, seen = [], Counter[str]()
    for x in body.outputs:
        names.append(f"{x.name}.{seen[x.name]}" if seen[x.name] else x.name)
        seen[x.name] += 1
    return names


class DynamicGraph(Graph):
    """A model with symbolic shapes or control flow. `obstacle` says why it is not static.

    Its `inputs` and `outputs` are not nodes, but have a `dtype` and a `shape` as nodes do.
    """

    def __init__(self, body: Body, obstacle: str) -> None:
        self.name, self.obstacle, self._body = "model", obstacle, body
        self.inputs: Mapping[str, Any] = {x.name: x for x in body.inputs}
        self.outputs: Mapping[str, Any] = dict(zip(output_names(body), body.outputs, strict=True))
        self._in_numpy = PartitionRunner()

    @property
    def nodes(self) -> Sequence[Node]:
        self.refuse("list the nodes of")

    def with_outputs(self, outputs: object) -> NoReturn:
        self.refuse("replace the outputs of")

    def evaluate(self, inputs: Inputs) -> list[Any]:
        given = in_order(inputs, list(self.inputs))
        if not any(isinstance(x, Traced) for x in given):
            return self.run_with(self._in_numpy, given)
        try:
            return list(trace(self._body, self._scope(given)))
        except NotStatic as obstacle:
            raise LoopwrightError(f"cannot apply {self.name} to nodes: {obstacle}.") from None

    def optimized(self, target: Target | str | None = None) -> Graph:
        """Returns the graph itself. The passes run on each partition once its shapes are known."""
        return self

    def compile(
        self,
        target: Target | str | None = None,
        log: LogPath = None,
        *,
        threads: int | None = None,
        exact: bool = True,
        progress: bool = False,
    ) -> DynamicExecutable:
        """Returns an executable that compiles when it first meets a shape, and caches the code."""
        return DynamicExecutable(self, CompileOptions.of(target, log, threads, exact, progress))

    def _parts(self, inputs: Inputs | None) -> Sequence[tuple[Graph, Inputs | None]]:
        if inputs is None:
            raise LoopwrightError(
                f"tuning needs fixed shapes, but {self.obstacle}.\n"
                "  Pass typical inputs as inputs=, or give from_onnx the shapes as shapes=."
            )
        self.run_with(self._in_numpy, inputs, calls := Calls())
        return [(part.graph, arrays) for part, (arrays, _) in calls.items()]

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        self.refuse("draw")

    def _repr_svg_(self) -> Any:
        return None  # so that a notebook shows the text

    def run_with(
        self, runner: PartitionRunner, inputs: Inputs, calls: Calls | None = None
    ) -> list[Any]:
        """Runs the model. No output shares memory with an input, a constant or another output."""
        scope = self._scope(in_order(inputs, list(self.inputs)))
        taken = [x for name in self.inputs for x in as_list(scope[name]) if x is not None]

        def unshared(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x and list(map(unshared, x))
            is_plain = x.flags.writeable and x.flags.c_contiguous
            if not is_plain or any(np.may_share_memory(x, other) for other in taken):
                return x.copy()
            taken.append(x)
            return x

        return list(map(unshared, runner.run(self._body, scope, calls)))

    def refuse(self, action: str) -> NoReturn:
        """Raises the error for an `action` that needs a static graph."""
        way_out = (
            "Give from_onnx the shapes of the inputs as shapes=."
            if not all(x.is_fixed or x.is_sequence for x in self._body.inputs)
            else "Run it from Python, or take that operator out of the model."
        )
        raise LoopwrightError(f"cannot {action} {self.name}: {self.obstacle}.\n  {way_out}")

    def _scope(self, given: Sequence[Any]) -> dict[str, Any]:
        return scope_of(self._body, list(map(_checked, self._body.inputs, given)), {})

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {x}" for name, x in own.items())
            for own in (self.inputs, self.outputs)
        )
        operations = len(self._body.operations)
        return (
            f"graph {self.name}({inputs}) -> ({outputs})\n  {operations} operators; {self.obstacle}"
        )


class DynamicExecutable(Executable):
    """Runs a dynamic model, and compiles each of its partitions on first use.

    A sequence goes in and out as a list of arrays, and an empty optional as None.
    """

    def __init__(self, graph: DynamicGraph, options: CompileOptions) -> None:
        self.inputs, self.outputs = dict(graph.inputs), dict(graph.outputs)
        self._model, self._runner = graph, PartitionRunner(options)

    @property
    def graph(self) -> Graph:
        self._model.refuse("make one graph of")

    @property
    def is_all_on_gpu(self) -> bool:
        return False  # values pass through NumPy between its partitions

    @property
    def specializations(self) -> Sequence[Executable]:
        """The compiled partitions that are in the cache."""
        return self._runner.executables

    def run(self, inputs: Inputs) -> list[Any]:
        return self._model.run_with(self._runner, inputs)

    def profile(self, inputs: Inputs | None = None, runs: int = 10) -> Profile:
        """Times the kernels of a run on `inputs`. The Python between them is not counted."""
        if inputs is None:
            raise LoopwrightError(f"a profile needs typical inputs, since {self._model.obstacle}.")
        self._model.run_with(self._runner, inputs, calls := Calls())
        kernels, seconds = [], []
        for part, (arrays, count) in calls.items():
            for row in part.executable.profile(arrays, runs).rows if part.executable else ():
                kernels += [KernelInfo(row.kernel, row.key, row.is_tuned)] * (count * row.calls)
                seconds += [row.seconds / row.calls] * (count * row.calls)
        return Profile.of(kernels, seconds)

    def export_library(
        self, path: str | os.PathLike[str], cc: str | None = None, name: str | None = None
    ) -> None:
        self._model.refuse("export")

    @property
    def kernels(self) -> list[str]:
        return [title for part in self.specializations for title in part.kernels]

    @property
    def arena_bytes(self) -> int:
        return max((part.arena_bytes for part in self.specializations), default=0)

    @property
    def peak_live_bytes(self) -> int:
        return max((part.peak_live_bytes for part in self.specializations), default=0)

    def __repr__(self) -> str:
        count = len(self.specializations)
        return f"<Executable {self._model.name}: dynamic; {count} partitions compiled>"


def _checked(declared: ValueInfo, given: Any) -> Any:
    """Returns an input as an array, a node or a list of them, if it has the declared type."""

    def tensor(x: Any) -> Any:
        value = x if isinstance(x, Traced) else as_array(x, declared.name)
        if value.dtype != declared.dtype or not declared.admits(value.shape):
            raise LoopwrightError(
                f"the input {declared.name} must be {declared}, got {type_of(value)}."
            )
        return value

    if given is None and declared.is_optional:
        return None
    if declared.is_sequence and not isinstance(given, list | tuple):
        got = type(given).__name__
        raise LoopwrightError(f"the input {declared.name} must be a list of arrays, got {got}.")
    return list(map(tensor, given)) if declared.is_sequence else tensor(given)

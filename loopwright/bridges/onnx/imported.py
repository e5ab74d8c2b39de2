"""The `Graph` and the `Executable` of a model whose graph may not cover every call."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from loopwright.bridges.onnx.program import NotStatic
from loopwright.bridges.onnx.running import Model, Runner
from loopwright.bridges.onnx.tracing import Tracer, scope_of
from loopwright.bridges.onnx.translation import Translation, output_names, translate
from loopwright.errors import LoopwrightError
from loopwright.graph.graph import Graph
from loopwright.graph.ir.calls import regions_of
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import Inputs, in_order
from loopwright.graph.ir.node import Node, Traced
from loopwright.graph.runtime.executable import Executable
from loopwright.graph.runtime.profile import Profile
from loopwright.target import Target


def graph_of(model: Model, traced: Translation | None = None) -> Graph:
    """Traces a model. One of fixed shapes, with no defaults, needs no more than a plain graph."""
    translation = traced or translate(model.body, model.inputs)
    if translation.obstacle:
        return InterpretedGraph(model, translation)
    is_plain = not (model.optional or _has_sizes(translation.graph))
    return translation.graph if is_plain else ImportedGraph(model, translation)


def _has_sizes(graph: Dataflow) -> bool:
    regions = (x for node in graph.nodes for x in regions_of(node))
    return bool(graph.sizes or graph.kept) or any(map(_has_sizes, regions))


class ImportedGraph(Graph):
    """The graph of a model, which keeps the model for the calls that need a variant of it."""

    def __init__(self, model: Model, translation: Translation) -> None:
        vars(self).update(vars(translation.graph))
        self._in_numpy = Runner(model, translation, operator.attrgetter("evaluate"))

    def like(self, *parts: Any) -> Any:
        return self._in_numpy.translation.graph.like(*parts)

    def evaluate(self, inputs: Inputs) -> list[Any]:
        runner, values = self._in_numpy, inputs.values() if hasattr(inputs, "values") else inputs
        if not isinstance(inputs, dict | list | tuple) or not any(
            isinstance(x, Traced) for x in values
        ):
            return runner.run(inputs)
        runner = runner.feeding(fed) if (fed := runner.model.fed(inputs)) else runner
        body, tracer = runner.model.body, Tracer()
        given = runner.checked(in_order(inputs, [x.name for x in body.inputs]))
        try:
            return tracer.outputs(tracer.run(body, scope_of(body, given, {})))
        except NotStatic as obstacle:
            raise LoopwrightError(f"cannot apply {self.name} to nodes: {obstacle}.") from None

    @functools.wraps(Graph.compile)
    def compile(self, *args: Any, **options: Any) -> Executable:
        if options.get("state") is not None:  # which no variant could share
            if self.obstacle:
                refuse("keep the state of", self.obstacle)
            return self._in_numpy.translation.graph.compile(*args, **options)
        model, translation = self._in_numpy.model, self._in_numpy.translation
        return ImportedExecutable(model, translation, translation.graph.compile(*args, **options))

    def __reduce__(self) -> Any:
        return graph_of, (self._in_numpy.model,)


class InterpretedGraph(ImportedGraph):
    """A model that is not one graph. From its `obstacle` on, it runs in NumPy.

    Its `inputs` and `outputs` are not nodes, but have a `dtype` and a `shape` as nodes do.
    """

    def __init__(self, model: Model, translation: Translation) -> None:
        super().__init__(model, translation)
        self.obstacle = translation.obstacle
        self.inputs: Any = {x.name: x for x in model.inputs}
        self.outputs: Any = dict(zip(output_names(model.outputs), model.outputs, strict=True))

    @property
    def nodes(self) -> Sequence[Node]:
        refuse("list the nodes of", self.obstacle)

    def like(self, *parts: Any) -> NoReturn:
        refuse("transform", self.obstacle)

    def gradient(self, *args: Any, **options: Any) -> NoReturn:
        refuse("differentiate", self.obstacle)

    vjp = jvp = gradient

    def optimized(self, target: Target | str | None = None) -> Graph:
        return self

    @functools.wraps(Graph.tune)
    def tune(self, *args: Any, **options: Any) -> Any:
        return self._in_numpy.translation.graph.tune(*args, **options)

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        refuse("draw", self.obstacle)

    def _repr_svg_(self) -> Any:
        return None  # so that a notebook shows the text

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {x}" for name, x in own.items())
            for own in (self.inputs, self.outputs)
        )
        return f"graph {self.name}({inputs}) -> ({outputs})\n  partly in NumPy: {self.obstacle}"


def refuse(action: str, obstacle: str | None) -> NoReturn:
    """Raises the error for an `action` that needs the whole model as one graph."""
    way_out = "Give from_onnx the inputs' shapes as shapes=, or take that out of the model."
    raise LoopwrightError(f"cannot {action} the model: {obstacle}.\n  {way_out}")


class ImportedExecutable(Executable):
    """Runs a model. A sequence goes in and out as a list, and an empty optional as None."""

    def __init__(self, model: Model, translation: Translation, usual: Executable) -> None:
        vars(self).update(vars(usual))
        self._obstacle, options = translation.obstacle, usual.options
        self._runner = Runner(model, translation, lambda graph: graph.compile(**options).run)
        self._runner.function = usual.run
        if self._obstacle:
            self.inputs = {x.name: x for x in model.inputs}  # type: ignore[misc]
            self.outputs = dict(zip(output_names(model.outputs), model.outputs, strict=True))  # type: ignore[arg-type]

    @property
    def graph(self) -> Dataflow:
        return refuse("make one graph of", self._obstacle) if self._obstacle else super().graph

    @property
    def is_all_on_gpu(self) -> bool:
        return not self._obstacle and super().is_all_on_gpu

    def run(self, inputs: Inputs) -> list[Any]:
        return self._runner.run(inputs)

    def profile(self, inputs: Inputs | None = None, runs: int = 10) -> Profile:
        """Times the compiled part of the model."""
        runner = self._runner
        runner = runner.feeding(fed) if (fed := runner.model.fed(inputs)) else runner
        executable: Executable = runner.function.__self__  # type: ignore[attr-defined]
        return executable.profile(inputs if executable.inputs else [], runs)

    def export_library(
        self, path: str | os.PathLike[str], cc: str | None = None, name: str | None = None
    ) -> None:
        if self._obstacle:
            refuse("export", self._obstacle)
        super().export_library(path, cc, name)

    def __reduce__(self) -> Any:
        return _compiled, (self._runner.model, dict(self.options))


def _compiled(model: Model, options: dict[str, Any]) -> Executable:
    return graph_of(model).compile(**options)

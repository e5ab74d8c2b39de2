"""Calls a compiled graph as one step of eager code. Its derivatives are compiled graphs too."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

from loopwright.errors import LoopwrightError
from loopwright.graph.control.batching import mapped
from loopwright.graph.graph import Graph
from loopwright.graph.ir.effects import Listeners, listeners
from loopwright.graph.ir.inputs import checked_inputs
from loopwright.graph.ir.node import (
    HOST,
    Array,
    Node,
    Traced,
    Value,
    bind_call,
    input,
    is_float,
    is_symbolic,
    type_of,
)
from loopwright.graph.ir.tracers import Tangents, Tracer, primal
from loopwright.graph.ops.calls import AtSizes
from loopwright.ir.sizes import substitute

if TYPE_CHECKING:
    from loopwright.graph.runtime.executable import Executable


class GraphCall:
    """A call of a graph, compiled on first use. `options` go to `Graph.compile`."""

    has_effects = False

    def __init__(self, graph: Graph, **options: Any) -> None:
        graph.nodes  # noqa: B018  a model that is not one graph refuses this, and says what to do
        self.graph, self.names, self._options = graph, list(graph.inputs), options
        self._executables: dict[str | None, Executable] = {}
        self.types = tuple(map(type_of, graph.outputs.values()))
        self._derived: dict[Hashable, GraphCall] = {}

    @staticmethod
    def of_executable(executable: Executable) -> GraphCall:
        """Wraps a compiled graph, reusing its code. Its derivatives get the same options."""
        call = GraphCall(cast(Graph, executable.graph), **executable.options)
        call._executables[None] = executable
        return call

    def executable(self, is_for_gpu: bool = False) -> Executable:
        """Returns the compiled graph. `is_for_gpu` counts only if the options name no target."""
        target = "cuda" if is_for_gpu and "target" not in self._options else None
        if target not in self._executables:
            options: dict[str, Any] = {"target": target, **self._options}
            self._executables[target] = self.graph.compile(**options)
        return self._executables[target]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.executable().run(arrays)

    def apply(self, operands: Sequence[Value]) -> Sequence[Value]:
        """Calls the graph on `operands`, as one compiled call where possible.

        It is inlined instead if an operand is a node, or if the graph has side effects that a
        differentiation or a journal must see.
        """
        _, sizes = checked_inputs(list(self.graph.inputs.values()), operands, self.graph.sizes)
        is_heard = any(type(x) is Tracer for x in operands) or listeners() != Listeners()
        if (self.graph.effects and is_heard) or any(isinstance(primal(x), Node) for x in operands):
            return self.graph.evaluate(list(operands))
        if not is_symbolic(self.types):
            return bind_call(HOST, self, operands)
        # Arrays and tracers need no types. Whatever else records the call needs fixed ones.
        types = substitute(self.types, sizes)
        if is_symbolic(types) and any(isinstance(primal(x), Traced) for x in operands):
            raise LoopwrightError(f"the shapes that {self} gives depend on data. Run it by itself.")
        return bind_call(HOST, AtSizes(types=types, inner=self), operands)

    def jvp(self, tangents: Tangents, operands: Sequence[Value], results: Tangents) -> Tangents:
        given, wanted = [t is not None for t in tangents], [is_float(x.dtype) for x in self.types]
        found = self._derivative("jvp", given, wanted).apply([*operands, *_present(tangents)])
        return _spread(found, wanted)

    def vjp(
        self,
        cotangents: Tangents,
        operands: Sequence[Value],
        results: Tangents,
        wanted: Sequence[bool],
    ) -> Tangents:
        call = self._derivative("vjp", wanted, [g is not None for g in cotangents])
        return _spread(call.apply([*operands, *_present(cotangents)]), wanted)

    def batched(self, size: int, flags: Sequence[bool]) -> GraphCall:
        """Returns the call for `size` examples. The flagged operands have a first axis of those."""
        if (key := (size, *flags)) not in self._derived:
            named = zip(self.graph.inputs.items(), flags, strict=True)
            given = [input(name, (*[size] * own, *x.shape), x.dtype) for (name, x), own in named]
            outputs = mapped(lambda *x: self.graph.evaluate(list(x)), size, given, flags)
            graph = Graph(given, outputs, self.graph.name, effects=())
            self._derived[key] = GraphCall(graph, **self._options)
        return self._derived[key]

    def _derivative(self, mode: str, inputs: Sequence[bool], outputs: Sequence[bool]) -> GraphCall:
        if (key := (mode, *inputs, *outputs)) not in self._derived:
            names = (
                [name for name, is_used in zip(named, used, strict=True) if is_used]
                for named, used in ((self.graph.inputs, inputs), (self.graph.outputs, outputs))
            )
            self._derived[key] = GraphCall(getattr(self.graph, mode)(*names), **self._options)
        return self._derived[key]

    def __repr__(self) -> str:
        return self.graph.name


def _present(values: Tangents) -> list[Value]:
    return [x for x in values if x is not None]


def _spread(values: Sequence[Value], places: Sequence[bool]) -> Tangents:
    rest = iter(values)
    return [next(rest) if is_taken else None for is_taken in places]

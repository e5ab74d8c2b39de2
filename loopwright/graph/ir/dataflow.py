"""The graph as the compiler sees it: named inputs and outputs, and the nodes between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.calls import defined_by
from loopwright.graph.ir.effects import claim, deferring, has_effects, in_turn
from loopwright.graph.ir.inputs import Inputs, checked_inputs, in_order
from loopwright.graph.ir.node import INPUT, Node, Operand, Value, as_list, as_node
from loopwright.graph.ir.replaying import replay, with_definers
from loopwright.graph.ir.snapshots import Origin
from loopwright.graph.ir.tracers import primal
from loopwright.ir.sizes import Condition, Dim, Symbol


class Dataflow:
    """The data of a `Graph`, without the methods that differentiate, compile and draw it.

    A pass builds its result with `like`, so a user's `Graph` stays one. Besides calls
    with side effects, `effects` may list nodes that find sizes. `outer` are sizes that were found
    outside, which a run is told.
    """

    origin: Origin | None = None  # of a graph that was imported from files

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Operand | Sequence[Operand] | Mapping[str, Operand],
        name: str = "model",
        effects: Sequence[Node] | None = None,
        outer: Iterable[Symbol] = (),
    ) -> None:
        if not isinstance(inputs, list | tuple) or not all(
            isinstance(x, Node) and x.primitive is INPUT for x in inputs
        ):
            raise LoopwrightError(f"expected a list of nodes from graph.input, got {inputs!r}.")
        if not isinstance(outputs, Mapping):
            outputs = {f"output{n}": value for n, value in enumerate(as_list(outputs))}
        if not isinstance(name, str) or not name:
            raise LoopwrightError(f"a graph's name must be a string, got {name!r}.")
        self.name = name
        """The name of an exported function, unless another is given."""
        self.inputs: Mapping[str, Node] = {x.params["name"]: x for x in inputs}
        """The node of each input, in order."""
        self.outputs: Mapping[str, Node] = {str(key): as_node(x) for key, x in outputs.items()}
        """The node of each output, in order."""
        if len(self.inputs) < len(inputs):
            raise LoopwrightError(f"the inputs of a graph need different names, got {inputs}.")
        if not all(
            isinstance(x, Node) and (has_effects(x) or defined_by(x)) for x in effects or ()
        ):
            raise LoopwrightError(f"expected a list of calls with effects, got {effects!r}.")
        self.outer = tuple(dict.fromkeys([*(n for x in inputs for n in x.symbols), *outer]))
        given, self._kept = set(inputs), tuple(claim(inputs) if effects is None else effects)
        if strays := [x for x in self.nodes if x.primitive is INPUT and x not in given]:
            raise LoopwrightError(f"{strays[0]} is read, but is not among the graph's inputs.")

    @cached_property
    def nodes(self) -> Sequence[Node]:
        """Every node that has to run, each after its operands, and the effects in order."""
        return with_definers([*self._kept, *self.outputs.values()], self.outer.__contains__)

    @cached_property
    def effects(self) -> Sequence[Node]:
        """The calls that run even if nothing reads their results, in order."""
        return in_turn(self.nodes)

    @cached_property
    def kept(self) -> Sequence[Node]:
        """The effects, and the nodes that find sizes. No operand need lead to either."""
        return [*self.effects, *filter(defined_by, self.nodes)]

    @cached_property
    def sizes(self) -> Sequence[Symbol]:
        """The symbols that a run starts with. Usually, the shapes of its inputs give them all."""
        found = {symbol for x in self.kept for symbol in defined_by(x)}
        used = (symbol for x in self.nodes for symbol in x.symbols if symbol not in found)
        return list(dict.fromkeys([*(n for x in self.inputs.values() for n in x.symbols), *used]))

    @cached_property
    def requirements(self) -> Sequence[Condition]:
        """What the sizes must satisfy in a run."""
        nodes = (*self.inputs.values(), *self.nodes)
        return list(dict.fromkeys(condition for x in nodes for condition in x.requirements))

    @cached_property
    def readers(self) -> Mapping[Node, Sequence[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                found[operand].append(node)
        return found

    def with_outputs(self, outputs: Iterable[Value]) -> Self:
        """Returns the same graph, with other nodes under the names of its outputs."""
        named = dict(zip(self.outputs, outputs, strict=True))
        return self.like(list(self.inputs.values()), named, self.name, self.kept)

    def like(self, inputs: Sequence[Node], outputs: Any, name: str, kept: Sequence[Node]) -> Self:
        """Returns another graph of the same class, with the same `outer` sizes."""
        return type(self)(inputs, outputs, name, kept, self.outer)

    def evaluate(self, inputs: Inputs) -> list[Value]:
        """Computes the outputs node by node in NumPy. Given nodes, it builds more nodes instead."""
        return self.evaluate_at(in_order(inputs, list(self.inputs)), {})

    def evaluate_at(self, arrays: Sequence[Any], outer: Mapping[Symbol, Dim]) -> list[Value]:
        """Like `evaluate`, with values for the sizes that the inputs' shapes do not give."""
        nodes = list(self.inputs.values())
        given, sizes = checked_inputs(nodes, arrays, self.sizes, outer)
        values, roots = dict(zip(nodes, given, strict=True)), [*self.kept, *self.outputs.values()]
        is_running = not any(isinstance(primal(x), Node) for x in given)
        with deferring(given if self.effects else ()):
            return replay(roots, values, sizes=sizes, is_running=is_running)[len(self.kept) :]

    def __reduce__(self) -> Any:
        """Pickles each node after its operands, so that a deep graph does not recurse."""
        parts = list(self.inputs.values()), dict(self.outputs), self.name, self.kept, self.outer
        return _unpickled, (self.nodes, type(self), *parts)


AnyGraph = TypeVar("AnyGraph", bound=Dataflow)


def _unpickled(nodes: Sequence[Node], kind: type[Dataflow], *parts: Any) -> Dataflow:
    finders = [(symbol, x) for x in nodes for symbol in defined_by(x) if not symbol.origins]
    for symbol, node in finders:  # a symbol is pickled without them, as they refer to it
        symbol.origins.append(node)
    return kind(*parts)

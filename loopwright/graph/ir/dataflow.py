"""The graph as the compiler sees it: named inputs and outputs, and the nodes between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.effects import claim, deferring, has_effects, in_turn, perform
from loopwright.graph.ir.inputs import Inputs, checked_input, in_order
from loopwright.graph.ir.node import INPUT, Node, Operand, Value, as_list, as_node, bind, bind_call
from loopwright.ir.dag import postorder


class Dataflow:
    """The data of a `Graph`, without the methods that differentiate, compile and draw it.

    A pass builds its result with `type(graph)`, so a user's `Graph` stays one.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Operand | Sequence[Operand] | Mapping[str, Operand],
        name: str = "model",
        effects: Sequence[Node] | None = None,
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
        if not all(isinstance(x, Node) and has_effects(x) for x in effects or ()):
            raise LoopwrightError(f"expected a list of calls with effects, got {effects!r}.")
        given, self._kept = set(inputs), tuple(claim(inputs) if effects is None else effects)
        if strays := [x for x in self.nodes if x.primitive is INPUT and x not in given]:
            raise LoopwrightError(f"{strays[0]} is read, but is not among the graph's inputs.")

    @cached_property
    def nodes(self) -> Sequence[Node]:
        """Every node that has to run, each after its operands, and the effects in order."""
        return upstream([*self._kept, *self.outputs.values()])

    @cached_property
    def effects(self) -> Sequence[Node]:
        """The calls that run even if nothing reads their results, in order."""
        return in_turn(self.nodes)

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
        return type(self)(list(self.inputs.values()), named, self.name, self._kept)

    def evaluate(self, inputs: Inputs) -> list[Value]:
        """Computes the outputs node by node in NumPy. Given nodes, it builds more nodes instead."""
        given = in_order(inputs, list(self.inputs))
        values = {x: checked_input(x, y) for x, y in zip(self.inputs.values(), given, strict=True)}
        with deferring(values.values() if self.effects else ()):
            return replay([*self.effects, *self.outputs.values()], values)[len(self.effects) :]

    def __reduce__(self) -> Any:
        """Pickles each node after its operands, so that a deep graph does not recurse."""
        if "_kept" not in vars(self):  # a subclass that has no nodes, such as a dynamic model
            return super().__reduce__()
        parts = list(self.inputs.values()), dict(self.outputs), self.name, self.effects
        return _unpickled, (self.nodes, type(self), *parts)


AnyGraph = TypeVar("AnyGraph", bound=Dataflow)


def _unpickled(nodes: Sequence[Node], kind: type[Dataflow], *parts: Any) -> Dataflow:
    return kind(*parts)


def upstream(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """Returns the nodes that `roots` depend on, in running order. It stops at `ends`."""

    def operands(node: Node) -> Sequence[Node]:
        return () if node in ends else node.operands

    nodes = list(postorder(roots, operands))
    return list(postorder([*effects, *nodes], operands)) if (effects := in_turn(nodes)) else nodes


def _again(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    return perform(node.params["call"], operands)


def replay(
    roots: Sequence[Node],
    given: Mapping[Node, Value],
    effect: Callable[[Node, Sequence[Value]], Sequence[Value]] = _again,
) -> list[Value]:
    """Computes `roots` again, with the `given` values in place of some nodes.

    An input that is given no value stays a node. `effect` makes a call that has side effects, from
    its node and its new operands.
    """
    nodes = upstream(roots, given)
    uses = Counter([*roots, *(x for node in nodes if node not in given for x in node.operands)])
    values: dict[Node, Value] = dict(given)
    results: dict[Hashable, Sequence[Value]] = {}  # of each call
    for node in (x for x in nodes if x not in given):
        operands = [values[x] for x in node.operands]
        if "call" in node.params:
            if (key := (call := node.params["call"], node.operands)) not in results:
                results[key] = (
                    effect(node, operands)
                    if call.has_effects
                    else bind_call(node.primitive, call, operands)
                )
            values[node] = results[key][node.params["result"]]
        elif node.primitive is INPUT:
            values[node] = node
        else:
            values[node] = bind(node.primitive, *operands, **node.params)
        uses.subtract(node.operands)
        for done in {x for x in node.operands if not uses[x]}:
            del values[done]
    return [values[x] for x in roots]

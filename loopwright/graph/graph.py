"""A graph: named inputs and outputs, and the nodes between them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.effects import claim, deferring, has_effects, in_turn, perform
from loopwright.graph.ir.node import (
    INPUT,
    Array,
    Node,
    Traced,
    Value,
    as_list,
    as_node,
    bind,
    bind_call,
    type_of,
)
from loopwright.ir.visit import postorder
from loopwright.runtime.dlpack import host_view

if TYPE_CHECKING:
    from loopwright.autotune.database.records import LogPath
    from loopwright.graph.compile.tuning import GraphTuning
    from loopwright.graph.runtime.executable import Executable
    from loopwright.target import Target

Inputs = Mapping[str, Any] | Sequence[Any]
"""An array for each input: by name, or in order."""
Names = str | Sequence[str] | None


class Graph:
    """A model: named inputs and outputs, and the nodes between them. A graph never changes.

    `Graph(inputs, outputs, name="model")` takes a list of nodes from `input`. `outputs` is a value,
    a list of them, or a dict that names them.

    It holds only the nodes that the outputs need, so there is no dead code to remove, and the calls
    with `effects`, such as collectives. By default, those are the ones that were made on its inputs
    and that no earlier graph has taken.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Any,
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
        """Every node that has to run, each after its operands, and each effect in its turn."""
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

    def with_outputs(self, outputs: Iterable[Value]) -> Graph:
        """The same graph, with other nodes under the names of its outputs."""
        named = dict(zip(self.outputs, outputs, strict=True))
        return Graph(list(self.inputs.values()), named, self.name, self._kept)

    def evaluate(self, inputs: Inputs) -> list[Value]:
        """The outputs, computed node by node in NumPy. Given nodes, it adds to their graph."""
        given = in_order(inputs, list(self.inputs))
        values = {x: checked(x, y) for x, y in zip(self.inputs.values(), given, strict=True)}
        with deferring(values.values() if self.effects else ()):
            return replay([*self.effects, *self.outputs.values()], values)[len(self.effects) :]

    def gradient(self, inputs: Names = None, outputs: Names = None) -> Graph:
        """A graph of the same inputs, that gives `d_x`: the gradient by x of the outputs' sum.

        `inputs` and `outputs` name those that take part. By default, all floats do.
        """
        from loopwright.graph.autodiff.transforms import backward_graph

        return backward_graph(self, inputs, outputs, takes_heads=False)

    def vjp(self, inputs: Names = None, outputs: Names = None) -> Graph:
        """As `gradient`, with one more input `d_y` for each output y, which weighs its elements."""
        from loopwright.graph.autodiff.transforms import backward_graph

        return backward_graph(self, inputs, outputs, takes_heads=True)

    def jvp(self, inputs: Names = None, outputs: Names = None) -> Graph:
        """A graph that also takes a tangent `d_x` for each input x, and gives each `d_y`."""
        from loopwright.graph.autodiff.transforms import forward_graph

        return forward_graph(self, inputs, outputs)

    def optimized(self, target: Target | str | None = None) -> Graph:
        """The graph as the passes leave it, before it is cut into kernels."""
        from loopwright.graph.passes import optimize

        if not self.effects:
            return optimize(self, target)
        # Passes keep only what outputs need, so the effects are outputs meanwhile.
        inputs, roots = list(self.inputs.values()), [*self.outputs.values(), *self.effects]
        done = optimize(Graph(inputs, roots, self.name, ()), target)
        named = dict(zip(self.outputs, done.outputs.values(), strict=False))
        return Graph(inputs, named, self.name, done.effects)

    def compile(
        self,
        target: Target | str | None = None,
        log: LogPath = None,
        *,
        threads: int | None = None,
        exact: bool = True,
        progress: bool = False,
    ) -> Executable:
        """Native code for the graph. Each kernel gets its schedule as in `lw.compile`.

        That is the best in `log`, or else the analytic model's pick. `progress` shows a bar.
        """
        from loopwright.graph.compile.compiling import Options, compile_graph

        return compile_graph(self, Options.of(target, log, threads, exact, progress))

    def tune(
        self,
        target: Target | str | None = None,
        seconds: float | None = 60,
        log: LogPath = None,
        *,
        trials: int | None = None,
        threads: int | None = None,
        exact: bool = True,
        progress: bool = True,
        inputs: Inputs | None = None,
        seed: int = 0,
        cluster: Any = None,
    ) -> GraphTuning:
        """Tunes the kernels within one budget, which goes where the time goes.

        The records go to `log`, where `compile` finds them. `inputs` are typical ones, which a
        model with open shapes needs. The other options are those of `autotune.tune`.

        A profile says where the time goes. If compiling for it would take over half the budget,
        estimates do. At least one schedule is measured, however small the budget.
        """
        from loopwright.graph.compile.compiling import Options
        from loopwright.graph.compile.tuning import tune_graphs

        options = Options.of(target, log, threads, exact, progress)
        return tune_graphs(lambda: self._parts(inputs), options, seconds, trials, seed, cluster)

    def _parts(self, inputs: Inputs | None) -> Sequence[tuple[Graph, Inputs | None]]:
        """The graphs with fixed shapes that a run goes through, each with its inputs if known."""
        return [(self, inputs)]

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """A picture of the graph, which is also written to `path` if that is given."""
        from loopwright.graph.ir.picture import picture

        return picture(self, path)

    def __reduce__(self) -> Any:
        """Each node is pickled after its operands, so depth is no concern."""
        if type(self) is not Graph:
            return super().__reduce__()
        parts = list(self.inputs.values()), dict(self.outputs), self.name, self.effects
        return _unpickled, (self.nodes, *parts)

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __repr__(self) -> str:
        from loopwright.graph.ir.printer import show

        return show(self)


def _unpickled(nodes: Sequence[Node], *parts: Any) -> Graph:
    return Graph(*parts)


def upstream(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """What `roots` need, as far back as `ends`, in an order in which it can run."""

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
    """The values of `roots`, if some nodes had the `given` ones. An input that has none stays.

    `effect` gives the results of a call with effects, from its node and its new operands.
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


def in_order(inputs: Inputs, names: Sequence[str]) -> list[Any]:
    """The value of each named input."""
    if isinstance(inputs, Mapping):
        if len(inputs) == len(names) and all(name in inputs for name in names):
            return [inputs[name] for name in names]
        got = ", ".join(map(str, inputs)) or "none"
    elif isinstance(inputs, list | tuple) and len(inputs) == len(names):
        return list(inputs)
    else:
        got = str(len(inputs)) if isinstance(inputs, list | tuple) else type(inputs).__name__
    wanted = ", ".join(names) or "none"
    raise LoopwrightError(f"expected a dict or a list with the inputs ({wanted}), got {got}.")


def as_array(value: Any, name: str) -> Array:
    """An input on the CPU, from any library."""
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = host_view(value) if is_foreign else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise LoopwrightError(f"the input {name} is not an array on the CPU: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def checked(node: Node, given: Any) -> Value:
    name = node.params["name"]
    value = given if isinstance(given, Traced) else as_array(given, name)
    if type_of(value) != type_of(node):
        raise LoopwrightError(f"the input {name} must be {type_of(node)}, got {type_of(value)}.")
    return value

"""Differentiates nodes and whole graphs, by replaying them on tracers. The result is more nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.modes import Forward, Tape
from loopwright.graph.ir.dataflow import AnyGraph, Dataflow
from loopwright.graph.ir.effects import deferring, listening, made_beside
from loopwright.graph.ir.node import (
    Node,
    Operand,
    Value,
    as_list,
    as_node,
    input,
    is_float,
    type_of,
)
from loopwright.graph.ir.replaying import replay
from loopwright.graph.ir.tracers import Mode
from loopwright.graph.ops.derived import full
from loopwright.graph.ops.pointwise import cast

Operands = Operand | Sequence[Operand]
Names = str | Sequence[str] | None


@overload
def gradient(output: Operands, inputs: Node, head: Operands | None = None) -> Node: ...
@overload
def gradient(
    output: Operands, inputs: Sequence[Node], head: Operands | None = None
) -> list[Node]: ...
def gradient(
    output: Operands, inputs: Node | Sequence[Node], head: Operands | None = None
) -> Node | list[Node]:
    """The gradient of `sum(output * head)` by each of `inputs`, which may be any nodes.

    `head` defaults to ones. For a list of outputs, it is a list too.
    """
    outputs, sources = list(map(as_node, as_list(output))), _floats(inputs)
    heads = [] if head is None else _like(outputs, head if _is_list(output) else [head], "head")
    found = _pulled(outputs, sources, heads, made_beside([*outputs, *sources]))
    return found if _is_list(inputs) else found[0]


@overload
def jvp(output: Value, inputs: Node | Sequence[Node], tangents: Operands) -> Node: ...
@overload
def jvp(
    output: Sequence[Value], inputs: Node | Sequence[Node], tangents: Operands
) -> list[Node]: ...
def jvp(output: Operands, inputs: Node | Sequence[Node], tangents: Operands) -> Node | list[Node]:
    """How `output`, or each of a list, changes as `inputs` move along `tangents`."""
    outputs, sources = list(map(as_node, as_list(output))), _floats(inputs)
    given = _like(sources, tangents if _is_list(inputs) else [tangents], "tangent")
    found = _pushed(outputs, sources, given, made_beside([*outputs, *sources]))
    return found if _is_list(output) else found[0]


def derivative_graph(
    graph: AnyGraph, mode: Literal["gradient", "vjp", "jvp"], inputs: Names, outputs: Names
) -> AnyGraph:
    """Implements the method of `Graph` that `mode` names."""
    sources = _named(graph.inputs, inputs, "input")
    results = _named(graph.outputs, outputs, "output")
    seeded, derived = (sources, results) if mode == "jvp" else (results, sources)
    seeds = [] if mode == "gradient" else _derivative_inputs(graph, seeded)
    derive, suffix = (_pushed, "tangent") if mode == "jvp" else (_pulled, "backward")
    with listening(journal=(effects := list(graph.effects))):
        found = derive([*results.values()], [*sources.values()], seeds, graph.effects)
    named = {f"d_{name}": x for name, x in zip(derived, found, strict=True)}
    given, kept = [*graph.inputs.values(), *seeds], [*effects, *graph.kept]
    return graph.like(given, named, f"{graph.name}_{suffix}", kept)


def _pulled(
    outputs: list[Node], sources: list[Node], heads: Sequence[Value], effects: Sequence[Node]
) -> list[Node]:
    tape, given = Tape(), heads or [full(x.shape, 1, x.dtype) for x in outputs]
    tracers = {x: tape.input(x) for x in sources}
    with listening(modes=()), deferring([*outputs, *sources]):
        results = _replayed(tape, outputs, tracers, effects)
        tape.is_open = False
        return list(map(as_node, tape.pull(results, given, [tracers[x] for x in sources])))


def _pushed(
    outputs: list[Node], sources: list[Node], tangents: Sequence[Value], effects: Sequence[Node]
) -> list[Node]:
    mode = Forward()
    tracers = {x: mode.input(x, t) for x, t in zip(sources, tangents, strict=True)}
    with listening(modes=()), deferring([*outputs, *sources]):
        return list(map(as_node, mode.close(_replayed(mode, outputs, tracers, effects))[1]))


def _replayed(
    mode: Mode, outputs: list[Node], tracers: Mapping[Node, Value], effects: Sequence[Node]
) -> list[Value]:
    """Replays the nodes on tracers. A call with side effects is tracked, but not made again."""

    def attached(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        values, payloads = mode.unwrapped(operands)
        return mode.wrap_results(node.params["call"], payloads, values, [node])

    return replay([*effects, *outputs], tracers, attached)[len(effects) :]


def _derivative_inputs(graph: Dataflow, named: dict[str, Node]) -> list[Node]:
    """Makes an input d_x for each x, with more underscores if that name is taken."""
    prefix = "d_"
    while any(prefix + name in graph.inputs for name in named):
        prefix += "_"
    return [input(prefix + name, x.shape, x.dtype) for name, x in named.items()]


def _named(nodes: Any, names: Names, what: str) -> dict[str, Node]:
    """Returns the nodes with these names, or by default all that are floats."""
    floats = [name for name, x in nodes.items() if is_float(x.dtype)]
    chosen = floats if names is None else as_list(names)
    if not chosen or not set(chosen) <= set(floats):
        raise LoopwrightError(
            f"a derivative needs {what}s that are floats, got {list(chosen)}. This graph has: "
            f"{', '.join(floats) or 'none'}."
        )
    return {name: nodes[name] for name in chosen}


def _floats(inputs: Any) -> list[Node]:
    for x in (listed := as_list(inputs)):
        if not (isinstance(x, Node) and is_float(x.dtype)):
            raise LoopwrightError(f"a derivative is taken by nodes that are floats, got {x!r}.")
    return listed


def _like(nodes: Sequence[Node], given: Any, what: str) -> list[Value]:
    if not _is_list(given) or len(given) != len(nodes):
        raise LoopwrightError(f"expected a list with a {what} for each of {len(nodes)} nodes.")
    values = [cast(y, x.dtype) for x, y in zip(nodes, given, strict=True)]
    for x, y in zip(nodes, values, strict=True):
        if x.shape != y.shape:
            raise LoopwrightError(f"the {what} of {x} must have its shape, got {type_of(y)}.")
    return values


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)

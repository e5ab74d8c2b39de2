"""Traces a model into one graph or, if something is in the way, traces the part before that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loopwright import graph as G
from loopwright.bridges.onnx.program import Body, NotStatic, ValueInfo
from loopwright.bridges.onnx.tracing import Tracer, scope_of
from loopwright.graph.ir.node import INPUT, Node, as_list

_ANONYMOUS = None, "?", "-1", "None"  # what exporters write for a dimension that has no name


class Translation(NamedTuple):
    """The graph of a model. With an `obstacle`, it has only the operations before `stop`."""

    graph: G.Graph
    obstacle: str | None = None
    stop: int = 0
    scope: Mapping[str, Any] = {}  # what the rest reads: nodes, arrays, lists of them and None
    results: Sequence[Node] = ()  # the node in `scope` that each output of `graph` stands for


def translate(body: Body, inputs: Sequence[ValueInfo]) -> Translation:
    """Traces `body` for inputs of these types."""
    for x in inputs:
        if x.is_sequence or x.is_optional or x.shape is None:
            return Translation(G.Graph([], []), f"the input {x.name} is of the type {x}")
    nodes, tracer = [G.input(x.name, _named_extents(x), x.dtype) for x in inputs], Tracer()
    scope = scope_of(body, nodes, {})
    for stop, operation in enumerate(body.operations):
        try:
            tracer.step(operation, scope)
        except NotStatic as obstacle:
            return _first_part(body, nodes, scope, tracer, str(obstacle), stop)
    try:
        outputs = tracer.outputs([scope[x.name] for x in body.outputs])
    except NotStatic as obstacle:
        return _first_part(body, nodes, scope, tracer, f"it {obstacle}", len(body.operations))
    return Translation(G.Graph(nodes, dict(zip(output_names(body.outputs), outputs, strict=True))))


def output_names(outputs: Sequence[ValueInfo]) -> list[str]:
    """Returns a distinct name for each output. If `y` is listed twice, the second is `y.1`."""
    names, seen = [], Counter[str]()
    for x in outputs:
        names.append(f"{x.name}.{seen[x.name]}" if seen[x.name] else x.name)
        seen[x.name] += 1
    return names


def _named_extents(x: ValueInfo) -> list[Any]:
    return [f"{x.name}_dim{d}" if n in _ANONYMOUS else n for d, n in enumerate(x.shape or ())]


def _first_part(
    body: Body,
    inputs: Sequence[Node],
    scope: Mapping[str, Any],
    tracer: Tracer,
    obstacle: str,
    stop: int,
) -> Translation:
    live = {name: x for name, x in scope.items() if body.last_reads.get(name, -1) >= stop}
    nodes = (x for value in live.values() for x in as_list(value) if isinstance(x, Node))
    is_needed = bool(tracer.assumptions.conditions)  # an output, for them to be checked
    results = list(dict.fromkeys(x for x in nodes if is_needed or x.primitive is not INPUT))
    if is_needed and not results:
        return Translation(G.Graph([], []), obstacle)
    graph = G.Graph(inputs, list(map(tracer.assumptions.attached, results)))
    return Translation(graph, obstacle, stop, live, results)

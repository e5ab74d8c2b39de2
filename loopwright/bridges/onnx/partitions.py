"""A stretch: the steps from one position on that make a static graph, for the values in hand."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.converters.registry import NotStatic
from loopwright.bridges.onnx.files import read_only
from loopwright.bridges.onnx.program import Body
from loopwright.bridges.onnx.tracing import trace_operation
from loopwright.graph.ir.dataflow import upstream
from loopwright.graph.ir.node import INPUT, Array, Node, as_list, is_float

_MAX_SHAPE_ELEMENTS = 16  # elements: the pads of eight dimensions


@dataclass(frozen=True, eq=False)
class Partition:
    """It holds for values with its `forms`, of which those in `pins` also have the same bytes.

    If it stops where it starts, the step there runs on the host.
    """

    stop: int
    forms: Mapping[str, object]
    pins: Mapping[str, bytes]
    inputs: Mapping[str, Node]
    results: Mapping[str, Any]  # what later steps read: nodes, arrays, lists of them and None
    graph: G.Graph  # of the nodes among the results
    is_cut_short: bool  # it stops at a value that it was not allowed to pin

    def has_forms_of(self, scope: Mapping[str, Any]) -> bool:
        return all(_form(scope[name]) == form for name, form in self.forms.items())

    def holds_for(self, scope: Mapping[str, Any]) -> bool:
        is_pinned = (scope[name].tobytes() == value for name, value in self.pins.items())
        return self.has_forms_of(scope) and all(is_pinned)

    def run(
        self, scope: Mapping[str, Any], compute: Callable[[list[Array]], list[Any]]
    ) -> dict[str, Any]:
        """The results. `compute` runs the graph."""
        arrays = {node: scope[name] for name, node in self.inputs.items()}
        if self.graph.outputs:
            computed = compute([scope[name] for name in self.graph.inputs])
            arrays.update(zip(self.graph.outputs.values(), computed, strict=True))

        def value(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(value, x))
            return arrays[x] if isinstance(x, Node) else x

        return {name: value(x) for name, x in self.results.items()}


def trace_partition(body: Body, start: int, scope: Mapping[str, Any], may_pin: bool) -> Partition:
    pinned: set[str] = set()
    while True:
        given, made, stop, needed = _trace(body, start, scope, pinned)
        names = set() if needed is None else _to_pin(needed)
        if not (may_pin and names):
            break
        pinned |= names
    read = dict.fromkeys(
        x for operation in body.operations[start : max(stop, start + 1)] for x in operation.reads
    )
    results = {name: x for name, x in made.items() if body.last_reads.get(name, -1) >= stop}
    outputs = list(dict.fromkeys(x for x in _nodes(results.values()) if x.primitive is not INPUT))
    return Partition(
        stop,
        {name: _form(scope[name]) for name in read if name not in made},
        {name: scope[name].tobytes() for name in pinned if name in read},
        {name: x for name, x in given.items() if isinstance(x, Node) and name in read},
        results,
        G.Graph([x for x in upstream(outputs) if x.primitive is INPUT], outputs),
        bool(names),
    )


def _trace(
    body: Body, start: int, scope: Mapping[str, Any], pinned: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any], int, Node | None]:
    """What was read and what was made, where it stopped, and the value that would take it on."""
    given: dict[str, Any] = {}
    made: dict[str, Any] = {}
    for position, operation in enumerate(body.operations[start:], start):
        for name in (x for x in operation.reads if x not in made and x not in given):
            if isinstance(value := scope[name], list):  # its length would have to be in the key
                return given, made, position, None
            if value is None or name in body.constants:
                given[name] = value
            elif name in pinned:
                given[name] = read_only(value.copy())
            else:
                given[name] = G.input(name, value.shape, value.dtype)
        try:
            trace_operation(operation, ChainMap(made, given))
        except NotStatic as obstacle:
            return given, made, position, obstacle.needed
    return given, made, len(body.operations), None


def _to_pin(needed: Node) -> set[str]:
    """The inputs that decide a value, if they look like shapes rather than like data."""
    inputs = [x for x in upstream([needed]) if x.primitive is INPUT]
    if all(
        x.ndim < 2 and x.size <= _MAX_SHAPE_ELEMENTS and (x is needed or not is_float(x.dtype))
        for x in inputs
    ):
        return {x.params["name"] for x in inputs}
    return set()


def _form(value: Any) -> object:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else type(value)


def _nodes(values: Collection[Any]) -> Iterator[Node]:
    return (x for value in values for x in as_list(value) if isinstance(x, Node))

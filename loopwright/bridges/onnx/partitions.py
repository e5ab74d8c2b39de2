"""Traces one partition of a dynamic model: the longest run of operations that is a static graph.

An operator such as Reshape needs the *value* of an operand. If that follows from small inputs, the
partition is specialized on them: they become constants, and other values need another version.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.files import read_only
from loopwright.bridges.onnx.program import Body, NotStatic
from loopwright.bridges.onnx.tracing import trace_operation
from loopwright.graph.ir.dataflow import upstream
from loopwright.graph.ir.node import INPUT, Node, as_list, is_float
from loopwright.graph.runtime.executable import Executable

_MAX_SHAPE_ELEMENTS = 16  # enough for the pads of eight dimensions


@dataclass(frozen=True, eq=False)
class Partition:
    """The operations of a body from some position up to `stop`, traced for particular inputs.

    If `stop` is that same position, the operation there cannot be traced, and runs on arrays.
    """

    stop: int
    types: Mapping[str, object]  # the shape and dtype that each value it reads must have
    values: Mapping[str, bytes]  # the contents of those that it is specialized on
    inputs: Mapping[str, Node]
    results: Mapping[str, Any]  # what later operations read: nodes, arrays, lists of them and None
    graph: G.Graph  # computes the nodes among the results
    is_cut_short: bool  # it stops at a value that it was not allowed to specialize on
    executable: Executable | None = None  # of `graph`, which runs in NumPy if there is none

    def matches_types(self, scope: Mapping[str, Any]) -> bool:
        return all(_type(scope[name]) == wanted for name, wanted in self.types.items())

    def matches(self, scope: Mapping[str, Any]) -> bool:
        """Whether this version of the partition is valid for the values in `scope`."""
        are_same = (scope[name].tobytes() == value for name, value in self.values.items())
        return self.matches_types(scope) and all(are_same)

    def run(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the results by name."""
        arrays = {node: scope[name] for name, node in self.inputs.items()}
        if self.graph.outputs:
            compute = self.executable.run if self.executable else self.graph.evaluate
            computed = compute([scope[name] for name in self.graph.inputs])
            arrays.update(zip(self.graph.outputs.values(), computed, strict=True))

        def value(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(value, x))
            return arrays[x] if isinstance(x, Node) else x

        return {name: value(x) for name, x in self.results.items()}


def trace_partition(body: Body, start: int, scope: Mapping[str, Any], by_value: bool) -> Partition:
    """Traces from `start` as far as possible. `by_value` lets it specialize on input values."""
    static: set[str] = set()
    while True:
        given, made, stop, needed = _trace(body, start, scope, static)
        names = set() if needed is None else _shape_inputs(needed)
        if not (by_value and names):
            break
        static |= names
    read = dict.fromkeys(
        x for operation in body.operations[start : max(stop, start + 1)] for x in operation.reads
    )
    results = {name: x for name, x in made.items() if body.last_reads.get(name, -1) >= stop}
    nodes = (x for value in results.values() for x in as_list(value) if isinstance(x, Node))
    outputs = list(dict.fromkeys(x for x in nodes if x.primitive is not INPUT))
    return Partition(
        stop,
        {name: _type(scope[name]) for name in read if name not in made},
        {name: scope[name].tobytes() for name in static if name in read},
        {name: x for name, x in given.items() if isinstance(x, Node) and name in read},
        results,
        G.Graph([x for x in upstream(outputs) if x.primitive is INPUT], outputs),
        bool(names),
    )


def _trace(
    body: Body, start: int, scope: Mapping[str, Any], static: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any], int, Node | None]:
    """Traces `body` from `start` as far as it can, with the names in `static` as constants.

    Returns the values read, those made, the position reached, and any node whose value was needed.
    """
    given: dict[str, Any] = {}
    made: dict[str, Any] = {}
    for position, operation in enumerate(body.operations[start:], start):
        for name in (x for x in operation.reads if x not in made and x not in given):
            if isinstance(value := scope[name], list):  # a graph cannot take a sequence
                return given, made, position, None
            if value is None or name in body.constants:
                given[name] = value
            elif name in static:
                given[name] = read_only(value.copy())
            else:
                given[name] = G.input(name, value.shape, value.dtype)
        try:
            trace_operation(operation, ChainMap(made, given))
        except NotStatic as obstacle:
            return given, made, position, obstacle.needed
    return given, made, len(body.operations), None


def _shape_inputs(needed: Node) -> set[str]:
    """Returns the inputs that `needed` depends on, if they all look like shapes and not data."""
    inputs = [x for x in upstream([needed]) if x.primitive is INPUT]
    if all(
        x.ndim < 2 and x.size <= _MAX_SHAPE_ELEMENTS and (x is needed or not is_float(x.dtype))
        for x in inputs
    ):
        return {x.params["name"] for x in inputs}
    return set()


def _type(value: Any) -> object:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else type(value)

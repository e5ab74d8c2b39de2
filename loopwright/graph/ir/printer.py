"""Prints a graph as text, one node to a line, which `graph.parse` reads back.

    graph model(x: float32[n, 4]):
        %0: float32[n, 4] = product(x, $c0: float32[4, 4], subscripts="ab,bc->ac")
        %1: float32[n, 4] = add(%0, float32[4]{1.0, 2.0, 3.0, 4.0})
        ...
        %4: float32[extent.1, 4] = cond(%3, %1, sizes=[n], finds=[extent.1]):
            region if_true(arg0: float32[n, 4]):
                ...
        return y=%4

Constants are written where they are used, and a large one by a name. A size that comes from data
has a number after its name. The numbers follow the order in which the sizes were made, since the
normal form of a `Size` depends on that.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.graph.ir.calls import SizedCall, regions_of
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import size_sources
from loopwright.graph.ir.node import CONSTANT, Array, Kind, Node, compact, is_float
from loopwright.graph.ir.replaying import upstream
from loopwright.graph.ir.spelling import name_text, number_text, quoted
from loopwright.ir import sizes
from loopwright.ir.sizes import Condition, Size, Symbol, size_of

INDENT = "    "
_MOST_WRITTEN = 8  # elements of a constant
_BARE = ("float32", "int64", "bool")  # the dtypes of Python's numbers in a graph


def show(graph: Dataflow) -> str:
    return "\n".join(Printer.of(graph).lines(graph))


def constants_of(graph: Dataflow) -> dict[str, Array]:
    """Returns the arrays that the text of `graph` only names, as `parse` takes them."""
    return dict(Printer.of(graph).named.values())


class Printer:
    """Writes one graph, and keeps the names that it gives to sizes and to constants."""

    def __init__(self) -> None:
        self.named: dict[int, tuple[str, Array]] = {}  # by the identity of the array
        self._numbers: dict[Symbol, int] = {}

    @staticmethod
    def of(graph: Dataflow) -> Printer:
        """Returns a printer that has met all of the graph's sizes and constants."""
        list((printer := Printer()).lines(graph))
        found = sorted(printer._numbers, key=lambda x: x.key)
        printer._numbers = {x: n for n, x in enumerate(found, 1)}
        return printer

    def lines(self, graph: Dataflow) -> Iterator[str]:
        return self._block("graph", graph, itertools.count())

    def type(self, value: Any) -> str:
        return f"{value.dtype.name}[{', '.join(map(self._text, value.shape))}]"

    def params(self, node: Node) -> list[str]:
        """Formats a node's parameters, leaving out those that its type already shows."""
        params = dict(node.params)
        if (call := params.get("call")) is not None:
            params = self._options(call) if node.kind is Kind.CONTROL else {"call": str(call)}
        shown = {"shape": node.shape, "dtype": node.dtype}
        kept = (
            pair for pair in params.items() if pair[0] not in shown or pair[1] != shown[pair[0]]
        )
        return [f"{key}={self._text(x)}" for key, x in kept]

    def constant(self, node: Node) -> str:
        array = node.params["array"]
        elements = compact(array) if compact(array).size == 1 else array
        if elements.size > _MOST_WRITTEN or _has_payload(elements):
            name, _ = self.named.setdefault(id(array), (f"c{len(self.named)}", array))
            return f"${name}: {self.type(node)}"
        listed = ", ".join(map(number_text, elements.flat))
        return listed if not node.ndim and node.dtype in _BARE else f"{self.type(node)}{{{listed}}}"

    def _block(self, keyword: str, graph: Dataflow, counter: Iterator[int]) -> Iterator[str]:
        names = {node: name_text(name) for name, node in graph.inputs.items()}
        head = [f"{name}: {self.type(node)}" for node, name in names.items()]
        given = size_sources(list(names)) if keyword == "graph" else graph.sizes
        if others := sorted((x for x in graph.sizes if x not in given), key=lambda x: x.key):
            head.append(f"sizes={self._text(tuple(others))}")
        yield f"{keyword} {name_text(graph.name)}({', '.join(head)}):"

        def operand(node: Node) -> str:
            return self.constant(node) if node.primitive is CONSTANT else names[node]

        calls: dict[Hashable, list[str]] = {}
        # What finds sizes comes first, so that the order follows from the text alone.
        for node in upstream([*graph.kept, *graph.outputs.values()]):
            if node.kind is Kind.SOURCE:
                continue
            call = node.params.get("call")
            if (key := node if call is None else (call, node.operands)) not in calls:
                types: Sequence[Any] = [node] if call is None else call.types
                calls[key] = [f"%{next(counter)}" for _ in types]
                results = (f"{x}: {self.type(y)}" for x, y in zip(calls[key], types, strict=True))
                function = call if node.kind is Kind.CONTROL else node.primitive
                arguments = ", ".join([*map(operand, node.operands), *self.params(node)])
                colon = ":" * bool(regions_of(node))
                yield f"{INDENT}{', '.join(results)} = {function}({arguments}){colon}"
                for region in regions_of(node):
                    yield from (2 * INDENT + x for x in self._block("region", region, counter))
            names[node] = calls[key][node.params.get("result", 0)]
        outputs = (
            f"{name_text(name)}=" * (keyword == "graph") + operand(x)
            for name, x in graph.outputs.items()
        )
        yield f"{INDENT}return {', '.join(outputs)}".rstrip()

    def _options(self, call: SizedCall) -> dict[str, Any]:
        given = tuple(x if size == size_of(x) else {x: size} for x, size in call.sizes)
        lists = {"sizes": given, "finds": call.defines}
        return {**call.options, **{key: x for key, x in lists.items() if x}}

    def _symbol(self, symbol: Symbol) -> str:
        number = f".{self._numbers.setdefault(symbol, 0)}" if symbol.serial else ""
        return name_text(symbol.name) + number

    def _text(self, value: Any) -> str:
        match value:
            case Size():
                return sizes.text(value, self._symbol)
            case Symbol():
                return self._symbol(value)
            case Condition():
                return f" {'==' if value.is_equality else '<='} ".join(
                    map(self._text, value.sides())
                )
            case str():
                return quoted(value, '"')
            case numbers.Real():
                return number_text(value)
            case Mapping():
                return ", ".join(f"{self._text(x)}={self._text(y)}" for x, y in value.items())
            case (start, length, step) if hasattr(value, "as_slice"):
                parts = start, start + length * step, *[step] * (step != 1)
                return ":".join(map(self._text, parts))
            case tuple() | list():
                listed = ", ".join(map(self._text, value))
                is_named = hasattr(value, "_fields")
                return f"{type(value).__name__}({listed})" if is_named else f"[{listed}]"
            case np.dtype():
                return quoted(value.name, '"')
        return str(value)


def _has_payload(array: Array) -> bool:
    """Whether `array` has a NaN that neither `nan` nor `-nan` gives, as a bitcast may make."""
    if not is_float(array.dtype):
        return False
    usual = {np.array(x, array.dtype).tobytes() for x in (np.nan, -np.nan)}
    with np.errstate(all="ignore"):
        return any(x != x and np.array(x).tobytes() not in usual for x in array.flat)

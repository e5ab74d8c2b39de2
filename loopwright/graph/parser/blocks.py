"""Reads the lines of a graph and of its regions, and makes a node for each."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.control import Cond, Loop
from loopwright.graph.graph import Graph
from loopwright.graph.ir.calls import SizedCall
from loopwright.graph.ir.dataflow import AnyGraph, Dataflow
from loopwright.graph.ir.inputs import as_array
from loopwright.graph.ir.node import (
    CONTROL,
    PRIMITIVES,
    Kind,
    Node,
    Primitive,
    Type,
    as_value,
    constant,
    input,
    is_float,
    is_symbolic,
    type_of,
)
from loopwright.graph.ir.verify import verify_node
from loopwright.graph.ops.sizes import ReadSize
from loopwright.graph.parser import tokens
from loopwright.graph.parser.params import read_param, require_params
from loopwright.graph.parser.tokens import Line
from loopwright.ir.sizes import Symbol, size_of

_INT64 = np.dtype(np.int64)
_CALLS = {
    "cond": (),
    "scan": ("carried", "scanned", "count", "reverse"),
    "while_loop": ("carried",),
    "read_size": (),
}
# What a type rule or NumPy raises for parameters that no function of `graph` would give it.
_MISUSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def parse(text: str, constants: Mapping[str, Any] | None = None) -> Graph:
    """Parses the printed form of a graph, as `str(graph)` gives it.

    The text only names a large constant, as in `$c0`. `constants` has an array for each such name,
    as `constants_of` returns them. A graph that calls Python or a `te` kernel cannot be parsed.
    """
    if not isinstance(text, str):
        raise LoopwrightError(f"expected the text of a graph, got {type(text).__name__}.")
    if not isinstance(constants, Mapping | None):
        raise LoopwrightError(f"expected a dict of constants, got {type(constants).__name__}.")
    parser = _Parser(text, constants or {})
    try:
        return parser.graph()
    except (RecursionError, MemoryError):
        problem = "it nests too deeply."
    except (LoopwrightError, *_MISUSE) as error:
        problem = f"{str(error).rstrip('.')}."
    raise LoopwrightError(f"cannot read the graph: line {parser.number}: {problem}")


class _Row(NamedTuple):
    number: int
    indent: int
    tokens: list[str]


class _Scope(NamedTuple):
    """What a graph or a region has defined so far. A region sees nothing of the graph around it."""

    inputs: dict[str, Node]
    values: dict[str, Node]
    known: set[Symbol]
    finders: list[Node]


class _Parser:
    def __init__(self, text: str, constants: Mapping[str, Any]) -> None:
        lines = enumerate(re.split(r"\r\n?|\n", text.lstrip("\ufeff")), 1)
        rows = (_Row(n, len(x) - len(x.lstrip()), tokens.split(x)) for n, x in lines)
        self._rows = [x for x in rows if x.tokens][::-1]
        self._symbols = tokens.found_sizes(x for row in self._rows for x in row.tokens)
        self._arrays, self._named = constants, dict[str, Node]()
        self.number = 1  # of the line that an error is about

    def graph(self) -> Graph:
        graph = self._block("graph", Graph, -1)
        if self._rows:
            self._next(-1, "").refuse("nothing after the graph's return")
        return graph

    def _next(self, outer: int, wanted: str) -> Line:
        """Returns the next line, which must be indented by more than `outer`."""
        if not self._rows:
            raise LoopwrightError(f"the text ends here, before {wanted}.")
        self.number, self._indent, own = self._rows.pop()
        if self._indent <= outer:
            raise LoopwrightError(f"expected {wanted}, indented further.")
        return Line(own, self._symbols)

    def _block(
        self, keyword: str, kind: type[AnyGraph], outer: int, told: Sequence[Symbol] = ()
    ) -> AnyGraph:
        """Reads a graph, or a region whose call has `told` it some sizes."""
        line, scope = self._next(outer, f"a {keyword}"), _Scope({}, {}, set(), [])
        line.expect(keyword)
        if not (name := line.name()):
            raise LoopwrightError(f"a {keyword} needs a name.")
        line.expect("(")
        given = [x for own in line.items(lambda: self._input(line, scope), ")") for x in own]
        line.expect(":", "")
        scope.known.update(given, told)
        indent = self._indent
        while not (line := self._next(indent, f"the return of {name}")).accept("return"):
            self._statement(line, scope)
        outputs: dict[str, Node] = {}

        def output() -> None:
            key = f"output{len(outputs)}"
            if line.peek(1) == "=":
                key, _ = line.name(), line.take()
            if key in outputs:
                raise LoopwrightError(f"two outputs are named {key}.")
            outputs[key] = self._operand(line, scope)

        line.items(output, "")
        return kind(list(scope.inputs.values()), outputs, name, scope.finders, [*given, *told])

    def _input(self, line: Line, scope: _Scope) -> Sequence[Symbol]:
        """Reads an input, or the list of other sizes that a run is told. Returns the symbols."""
        if line.peek(1) == "=":
            line.expect("sizes", "=", "[")
            return line.items(line.symbol, "]")
        if (name := line.name()) in scope.inputs:
            raise LoopwrightError(f"two inputs are named {name}.")
        line.expect(":")
        scope.inputs[name] = input(name, *line.type())
        return scope.inputs[name].symbols

    def _statement(self, line: Line, scope: _Scope) -> None:
        def result() -> tuple[str, Type]:
            if not re.fullmatch(r"%\w+", name := line.peek()):
                line.refuse("a value such as %0, or return")
            line.expect(name, ":")
            return name, line.type()

        results, operands, params = line.items(result, "="), list[Node](), dict[str, Any]()
        function, types = line.name(), tuple(x for _, x in results)

        def argument() -> None:
            if line.peek(1) != "=":
                operands.append(self._operand(line, scope))
            elif (key := line.name()) in params:
                raise LoopwrightError(f"{key} is given twice.")
            else:
                line.take()
                params[key] = read_param(key, line)

        line.expect("(")
        line.items(argument, ")")
        if function in ("host", "kernel"):
            what = "Python" if function == "host" else "a te kernel"
            raise LoopwrightError(
                f"{params.get('call', function)} is a call of {what}, which text cannot hold.\n"
                "  To keep such a graph, pickle it."
            )
        if function in _CALLS:
            call = self._call(line, function, types, operands, params)
            own = ({"call": call, "result": n} for n in range(len(types)))
            nodes = [Node.of(CONTROL, operands, x) for x in own]
            call.verify(operands)
            for symbol in call.defines:
                symbol.origins[:] = symbol.origins or nodes
            scope.finders.extend(nodes if call.defines else ())
        else:
            line.expect("")
            nodes = [_applied(function, types, operands, params)]
        for (name, _), node in zip(results, nodes, strict=True):
            if name in scope.values:
                raise LoopwrightError(f"{name} is defined twice.")
            scope.values[name] = node
            verify_node(node, scope.known)
        scope.known.update(params.get("finds", ()))

    def _call(
        self,
        line: Line,
        function: str,
        types: tuple[Type, ...],
        operands: Sequence[Node],
        params: Mapping[str, Any],
    ) -> SizedCall:
        options = {key: x for key, x in params.items() if key not in ("sizes", "finds")}
        require_params(function, options, _CALLS[function], operands)
        defines, sizes = params.get("finds", ()), params.get("sizes", ())
        if not types or not all(x.serial for x in defines):
            raise LoopwrightError(f"{function} needs results, and finds only sizes such as n.1.")
        if function == "read_size":
            line.expect("")
            wanted = [Type((), _INT64), *(Type((size_of(x), 0), _INT64) for x in defines)]
            if [*map(type_of, operands), *types] != wanted or len(defines) != 1 or sizes:
                raise LoopwrightError("read_size maps an int64[] to int64[n.1, 0], and finds n.1.")
            return ReadSize(types=types, defines=defines)
        line.expect(":", "")
        number, indent, outer = self.number, self._indent, [x for x, _ in sizes]
        count = 2 if function == "cond" else 1
        regions = tuple(self._block("region", Dataflow, indent, outer) for _ in range(count))
        self.number = number
        parts: dict[str, Any] = {
            "types": types,
            "defines": defines,
            "sizes": sizes,
            "regions": regions,
        }
        if function == "cond":
            return Cond(**parts)
        return Loop(**{"scanned": 0, "count": None, **parts, **options})

    def _operand(self, line: Line, scope: _Scope) -> Node:
        if line.has_number():
            return constant(_array([line.number()]))
        if line.peek(1) == "[":
            shape, dtype = type = _fixed(line.type())
            line.expect("{")
            if len(values := line.items(line.number, "}")) not in (1, np.prod(shape)):
                raise LoopwrightError(f"{type} takes one value or all, got {len(values)}.")
            array = _array(values, dtype)
            return constant(array.reshape(shape) if array.ndim else np.broadcast_to(array, shape))
        if line.peek().startswith("$"):
            name = line.take()[1:]
            line.expect(":")
            return self._named_constant(name, _fixed(line.type()))
        is_value = line.peek().startswith("%")
        name, named = (line.take(), scope.values) if is_value else (line.name(), scope.inputs)
        if name not in named:
            raise LoopwrightError(f"{name} is not defined here.")
        return named[name]

    def _named_constant(self, name: str, wanted: Type) -> Node:
        if name not in self._arrays:
            raise LoopwrightError(
                f"the constant {name} has no value. Pass it in `constants`, as `constants_of` "
                "gives them."
            )
        if name not in self._named:
            self._named[name] = constant(as_array(self._arrays[name], name))
        if (got := type_of(self._named[name])) != wanted:
            raise LoopwrightError(f"the constant {name} must be {wanted}, got {got}.")
        return self._named[name]


def _fixed(type: Type) -> Type:
    if is_symbolic(type.shape):
        raise LoopwrightError(f"a constant needs a fixed shape, got {type}.")
    return type


def _array(values: Sequence[Any], dtype: np.dtype[Any] | None = None) -> Any:
    """Returns the numbers as a vector, or one of them as a scalar."""
    with np.errstate(all="ignore"):
        if dtype is None:
            dtype = _INT64 if type(values[0]) is int else as_value(values[0]).dtype
        array = np.array(values, dtype)
    if not is_float(dtype) and array.tolist() != list(values):
        raise LoopwrightError(f"not all of {', '.join(map(str, values))} are of type {dtype}.")
    return array.reshape(()) if len(values) == 1 else array


def _applied(
    function: str, types: Sequence[Type], operands: Sequence[Node], params: Mapping[str, Any]
) -> Node:
    primitive = PRIMITIVES.get(function)
    if primitive is None or primitive.kind in (Kind.SOURCE, Kind.CONTROL):
        raise LoopwrightError(f"no operation is named {function}.")
    if len(types) != 1:
        raise LoopwrightError(f"{function} has one result, got {len(types)}.")
    wanted = _param_names(primitive, len(operands))
    given = {key: x for key, x in types[0]._asdict().items() if key in wanted} | dict(params)
    require_params(function, given, wanted, operands)
    try:
        node = Node.of(primitive, operands, given)
    except _MISUSE as error:
        listed = ", ".join(str(type_of(x)) for x in operands) or "no operands"
        raise LoopwrightError(f"{function} cannot take {listed} with these parameters.") from error
    if type_of(node) != types[0]:
        raise LoopwrightError(f"this {function} gives {type_of(node)}, not {types[0]}.")
    return node


@cache
def _param_names(primitive: Primitive, operands: int) -> list[str]:
    """Returns the parameters of the type rule that the operands leave."""
    found = list(inspect.signature(primitive.infer).parameters.values())
    rest = next((n + 1 for n, x in enumerate(found) if x.kind is x.VAR_POSITIONAL), operands)
    return [x.name for x in found[rest:]]

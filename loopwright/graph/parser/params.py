"""Reads the parameters of an operation, and refuses those that no function of `graph` gives."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Node
from loopwright.graph.ir.spelling import unquoted
from loopwright.graph.ops.views import Span
from loopwright.graph.parser.tokens import Line
from loopwright.ir.sizes import Condition, Dim, Size, Symbol, size_of
from loopwright.ops.definitions.namespace import Window


def read_param(name: str, line: Line) -> Any:
    return _finds(line) if name == "finds" else _sizes(line) if name == "sizes" else _value(line)


def require_params(
    function: str, params: Mapping[str, Any], wanted: Sequence[str], operands: Sequence[Node]
) -> None:
    """Makes the checks that the functions of `graph` make before a type rule sees parameters."""
    if set(params) != set(wanted):
        names, got = (", ".join(x) or "none" for x in (wanted, params))
        raise LoopwrightError(
            f"after {len(operands)} operands, {function} takes the parameters {names}, not {got}."
        )
    rank = operands[0].ndim if operands else 0
    for key, value in params.items():
        if key in _VALID and not _VALID[key](value, rank):
            raise LoopwrightError(f"{function} cannot have {key}={value}.")


def _is_size(value: Any, least: int = 0) -> bool:
    return type(value) is Size or (type(value) is int and value >= least)


def _is_axis(value: Any, rank: int) -> bool:
    return type(value) is int and 0 <= value < rank


def _is_window(x: Any, _: int) -> bool:
    steps = (x.stride, x.dilation) if type(x) is Window else (0,)
    return all(type(n) is int and n > 0 for n in steps) and _is_size(x.taps) and x.axis >= 0


def _is_subscripts(value: Any, _: int) -> bool:
    if not (match := re.fullmatch(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)", str(value))):
        return False
    labels = "".join(match.groups())
    is_plain = all(len(set(x)) == len(x) for x in match.groups())
    return is_plain and all(labels.count(x) > 1 for x in labels)


def _each(test: Callable[[Any, int], bool]) -> Callable[[Any, int], bool]:
    return lambda items, rank: type(items) is tuple and all(test(x, rank) for x in items)


_VALID: Mapping[str, Callable[[Any, int], bool]] = {
    "axis": _is_axis,
    "axes": lambda x, rank: _each(_is_axis)(x, rank) and len(set(x)) == len(x),
    "windows": _each(_is_window),
    "spans": _each(lambda x, _: type(x) is Span),
    "conditions": _each(lambda x, _: type(x) is Condition or x is True),
    "values": _each(lambda x, _: _is_size(x, -(2**63))),
    "starts": _each(lambda x, _: _is_size(x)),
    "widths": _each(lambda x, _: type(x) is tuple and len(x) == 2 and all(map(_is_size, x))),
    "value": lambda x, _: type(x) in (bool, int, float),
    "subscripts": _is_subscripts,
    "combine": lambda x, _: x in (None, "add", "multiply", "maximum", "minimum"),
    "count": lambda x, _: _is_size(x),
    **dict.fromkeys(("carried", "scanned"), lambda x, _: type(x) is int and x >= 0),
    **dict.fromkeys(("descending", "reverse"), lambda x, _: type(x) is bool),
}


def _value(line: Line) -> Any:
    """Reads the value of a parameter."""
    if line.accept("["):
        return tuple(line.items(lambda: _value(line), "]"))
    if (line.peek(), line.peek(1)) == ("Window", "("):
        line.expect("Window", "(")
        return Window._make(line.items(line.size, ")"))
    if line.accept("None"):
        return None
    if len(line.peek()) > 1 and line.peek().startswith('"'):
        return unquoted(line.take())
    if line.has_number() and not line.peek(line.peek() == "-").isdigit():
        return line.number()
    size = line.size()
    if line.peek() in ("<=", "=="):
        return Condition(is_equality=line.take() == "==", slack=line.size() - size)
    if not line.accept(":"):
        return size
    stop, step = line.size(), line.size() if line.accept(":") else 1
    if type(step) is not int or not step:
        raise LoopwrightError(f"a slice cannot have the step {step}.")
    return Span(size, -((size - stop) // step), step)


def _finds(line: Line) -> tuple[Symbol, ...]:
    line.expect("[")
    return tuple(line.items(line.symbol, "]"))


def _sizes(line: Line) -> tuple[tuple[Symbol, Dim], ...]:
    """Reads what a call tells its regions: `n` for a size of the same name, or `n=2 * m`."""

    def pair() -> tuple[Symbol, Dim]:
        return (symbol := line.symbol()), line.size() if line.accept("=") else size_of(symbol)

    line.expect("[")
    return tuple(line.items(pair, "]"))

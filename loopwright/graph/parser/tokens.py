"""Reads the parts of one line of a graph's text: names, numbers, sizes and types."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Type, valid_dtype, valid_shape
from loopwright.graph.ir.spelling import LITERALS, WORD, unquoted
from loopwright.ir.sizes import OPERATIONS, Dim, Symbol, floor_divide, polynomial, size_of

_T = TypeVar("_T")

_NAME = rf"(?:{WORD}|'(?:\\.|[^'\\])*')"
_NUMBER = r"[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?"
_TOKEN = re.compile(
    rf"""#.*|{_NAME}(?:\.[0-9]+)?|"(?:\\.|[^"\\])*"|{_NUMBER}|[%$]\w+|//|[<=]=|\S"""
)
_FOUND_SIZE = re.compile(rf"({_NAME})\.([0-9]{{1,18}})")
_MOST_TERMS = 10_000  # of a product of sizes, which doubles with each factor such as (a + b)


def split(text: str) -> list[str]:
    """Returns the tokens of one line, without its comment."""
    return [x for x in _TOKEN.findall(text) if x[0] != "#"]


def found_sizes(tokens: Iterator[str]) -> dict[str, Symbol]:
    """Returns a new symbol for each token such as `extent.2`, made in the order of the numbers."""
    matches = filter(None, map(_FOUND_SIZE.fullmatch, dict.fromkeys(tokens)))
    ordered = sorted(matches, key=lambda x: int(x[2]))
    return {x[0]: Symbol.fresh(_name_in(x[1])) for x in ordered}


def _name_in(token: str) -> str:
    return unquoted(token) if token[0] == "'" else token


class Line:
    """The tokens of a line that are left to read. `symbols` are the text's `found_sizes`."""

    def __init__(self, tokens: list[str], symbols: Mapping[str, Symbol]) -> None:
        self._tokens, self._position, self._symbols = tokens, 0, symbols

    def peek(self, ahead: int = 0) -> str:
        """Returns a token without reading it. Past the end, that is the empty string."""
        return self._tokens[n] if (n := self._position + ahead) < len(self._tokens) else ""

    def take(self) -> str:
        self._position += 1
        return self.peek(-1)

    def accept(self, token: str) -> bool:
        if is_next := self.peek() == token:
            self.take()
        return is_next

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                self.refuse(repr(token) if token else "the end of the line")

    def refuse(self, wanted: str) -> NoReturn:
        got = repr(self.peek()) if self.peek() else "the end of the line"
        raise LoopwrightError(f"expected {wanted}, got {got}.")

    def items(self, read: Callable[[], _T], end: str) -> list[_T]:
        """Reads items with commas between them, and then the token `end`."""
        found: list[_T] = []
        while not self.accept(end):
            if found and not self.accept(","):
                self.refuse(f"',' or {repr(end) if end else 'the end of the line'}")
            found.append(read())
        return found

    def name(self) -> str:
        if not re.fullmatch(_NAME, self.peek()):
            self.refuse("a name")
        return _name_in(self.take())

    def has_number(self) -> bool:
        """Whether a number comes next, such as `3`, `-0.5`, `inf` or `True`."""
        token = self.peek(self.peek() == "-")
        return token in LITERALS or bool(re.fullmatch(_NUMBER, token))

    def number(self) -> Any:
        if not self.has_number():
            self.refuse("a number")
        is_negative, token = self.accept("-"), self.take()
        value = LITERALS[token] if token in LITERALS else (int if token.isdigit() else float)(token)
        return -value if is_negative else value

    def type(self) -> Type:
        dtype = valid_dtype(self.name())
        self.expect("[")
        return Type(valid_shape(self.items(self.size, "]")), dtype)

    def symbol(self) -> Symbol:
        return self._symbols[self.take()] if self.peek() in self._symbols else Symbol(self.name())

    def size(self) -> Dim:
        total = self._product()
        while self.peek() in ("+", "-"):
            total += self._product() if self.take() == "+" else -self._product()
        return total

    def _product(self) -> Dim:
        value = self._factor()
        while self.peek() in ("*", "//"):
            is_product, other = self.take() == "*", self._factor()
            if len(polynomial(value)) * len(polynomial(other)) > _MOST_TERMS:
                raise LoopwrightError(f"a size has more than {_MOST_TERMS:,} terms.")
            value = value * other if is_product else floor_divide(value, other)
        return value

    def _factor(self) -> Dim:
        if self.accept("-"):
            return -self._factor()
        if self.accept("("):
            value = self.size()
        elif self.peek() in ("min", "max") and self.peek(1) == "(":
            operation, _, first = OPERATIONS[self.take()], self.take(), self.size()
            self.expect(",")
            value = operation(first, self.size())
        elif self.has_number():
            return int(self.take()) if self.peek().isdigit() else self.refuse("a size")
        else:
            is_name = self.peek() in self._symbols or re.fullmatch(_NAME, self.peek())
            return size_of(self.symbol()) if is_name else self.refuse("a size")
        self.expect(")")
        return value

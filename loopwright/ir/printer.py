"""Prints the IR as text that reads like Python, and that `parser` reads back.

Each kind of node gives its own syntax, in its `_print` method. This module has what they share:
unique names, parentheses, and abbreviations for repeated subexpressions.
"""

from __future__ import annotations

import keyword
import operator
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from loopwright.ir.dag import postorder

_MIN_NAMED_SIZE = 24  # a repeated subexpression this large gets a name, to keep the text short
_MAX_DEPTH = 50  # a deeper one gets a name too, because Python's parser limits nesting


class Precedence(IntEnum):
    """How tightly Python's operators bind, loosest first."""

    SELECT, OR, AND, NOT, COMPARE, BIT_OR, BIT_XOR, BIT_AND = range(8)
    SHIFT, SUM, TERM, SIGN, ATOM = range(8, 13)


class Text(NamedTuple):
    """A printed expression, and the precedence of its outermost operator."""

    text: str
    precedence: Precedence = Precedence.ATOM


class Node(Protocol):
    """What the printer needs of an expression."""

    @property
    def operands(self) -> Sequence[Node]: ...
    def _print(self, printer: Printer) -> Text: ...


class Named(Protocol):
    """A variable, a tensor or a buffer."""

    @property
    def name(self) -> str: ...


_operands = operator.attrgetter("operands")


class Names:
    """Gives each object a unique Python identifier, close to the name that it asks for."""

    def __init__(self, reserved: Sequence[str] = ()) -> None:
        self._given: dict[object, str] = {}
        self._taken = Counter(reserved)

    def __call__(self, owner: object, wanted: str) -> str:
        if owner not in self._given:
            name = base = ".".join(map(_identifier, wanted.split(".")))
            while self._taken[name]:
                name = f"{base}_{self._taken[base]}"
                self._taken[base] += 1
            self._taken[name] = 1
            self._given[owner] = name
        return self._given[owner]


def _identifier(text: str) -> str:
    normal = unicodedata.normalize("NFKC", text)  # as Python reads it
    text = "".join(c if c.isalnum() and f"_{c}".isidentifier() else "_" for c in normal)
    return text if text.isidentifier() and not keyword.iskeyword(text) else f"_{text}"


class Printer:
    """Prints one piece of IR. Two variables with the same name print as `i` and `i_1`."""

    def __init__(self) -> None:
        self._names = Names(reserved=("inf", "nan"))
        self._texts: dict[Node, Text] = {}  # used in place of printing these nodes again

    def name(self, owner: Named) -> str:
        return self._names(owner, owner.name)

    def line(self, template: str, *roots: Node) -> list[str]:
        """Formats `template` with `roots`, after `t = ...` lines for repeated or deep parts.

        Such a name is only an abbreviation: its expression is evaluated where the name is used.
        """
        ordered = list(postorder(roots, _operands))
        uses = Counter(operand for node in ordered for operand in node.operands)
        sizes: dict[Node, int] = {}
        depths: dict[Node, int] = {}
        lines, self._texts = [], {}
        for node in ordered:
            sizes[node] = 1 + sum(sizes[x] for x in node.operands)
            depths[node] = 1 + max((depths[x] for x in node.operands), default=0)
            is_repeated = uses[node] > 1 and sizes[node] >= _MIN_NAMED_SIZE
            if (is_repeated or depths[node] > _MAX_DEPTH) and node not in set(roots):
                text = self.operand(node)
                self._texts[node] = Text(name := self._names(node, "t"))
                lines.append(f"{name} = {text}")
                sizes[node] = depths[node] = 1
        return [*lines, template.format(*map(self.operand, roots))]

    def shape(self, dtype: object, extents: Sequence[Node]) -> str:
        """Returns the type of an array as text, such as `float32[n, 4]`."""
        self._texts = {}
        for node in postorder(extents, _operands):  # operands first, so that any depth works
            self._texts[node] = node._print(self)
        return f"{dtype}{self.subscript(extents)}"

    def operand(self, node: Node, context: int = Precedence.SELECT) -> str:
        """Returns the text of `node`, in parentheses if it binds less tightly than `context`."""
        text, precedence = self._texts.get(node) or node._print(self)
        return f"({text})" if precedence < context else text

    def listed(self, items: Iterable[Node | str | int]) -> str:
        return ", ".join(str(x) if isinstance(x, str | int) else self.operand(x) for x in items)

    def subscript(self, indices: Sequence[Node]) -> str:
        return f"[{self.listed(indices) or '()'}]"

    def call(self, function: str, *arguments: Node | str | int) -> Text:
        return Text(f"{function}({self.listed(arguments)})")

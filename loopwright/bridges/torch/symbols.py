"""Translates the symbolic integers of an ATen graph to `Size`s, and reads them from a call."""

from __future__ import annotations

import functools
import math
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from loopwright.ir import sizes
from loopwright.ir.sizes import Atom, Dim, Size, Symbol, Term, size_of

SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
RECENT_SIZES = 64  # the sets of sizes for which a subgraph remembers its tensors' layouts

Forms = dict[Atom, Dim]
"""The graph's form of each term that PyTorch writes another way, such as `(h + 3) // 4`."""


class SymbolTable:
    """The symbols of one ATen graph. `arguments` are those of its first call.

    An integer that no `Size` can express, such as `int(1.5 * h)`, becomes a symbol of its own,
    which Python computes. Symbols are never negative, so one that may be is a difference of two.
    """

    def __init__(self, graph: fx.Graph, arguments: Sequence[Any], forms: Forms) -> None:
        self._arguments, self._forms = list(arguments), forms
        self._sources: dict[sympy.Symbol, str] = {}  # Python that reads each from the arguments
        self._extents: set[sympy.Symbol] = set()
        self._code: dict[Symbol, str] = {}
        self._first: dict[Symbol, int] = {}
        self._translated: dict[Any, Dim] = {}
        for n, node in enumerate(graph.find_nodes(op="placeholder")):
            given = node.meta.get("val")
            if isinstance(given, torch.Tensor) and not given.is_nested:
                self._extents.update(free_symbols(given.shape))
            for value, code in _parts(given, f"arguments[{n}]"):
                if type(value) in SYMBOLIC and value.node.expr.is_Symbol:
                    self._sources.setdefault(value.node.expr, code)
                    self._shape_env = value.node.shape_env

    @property
    def symbols(self) -> list[Symbol]:
        return list(self._code)

    def reader(self) -> Callable[..., tuple[int, ...]]:
        """Returns a function from a call's arguments to the values of `symbols`."""
        return _function(f"lambda *arguments: ({''.join(f'{x}, ' for x in self._code.values())})")

    def forget_arguments(self) -> None:
        self._arguments.clear()

    def knows(self, expr: Any) -> bool:
        """Whether the arguments of a call give `expr` its value."""
        return expr.free_symbols <= self._sources.keys()  # type: ignore[no-any-return]

    def is_of_extents(self, expr: Any) -> bool:
        """Whether each symbol of `expr` is an extent of a tensor among the arguments."""
        return expr.free_symbols <= self._extents  # type: ignore[no-any-return]

    def first_value(self, extent: Dim) -> int:
        """Returns the value in the first call. It can show that sizes differ, but never decide."""
        return sizes.value_at(extent, self._first)

    def size(self, expr: Any) -> Dim:
        """Translates an integer expression that the table `knows`."""
        made: Dim = sizes.substitute(self._size(expr), self._forms)
        return made

    def adopt(self, term: Term, traced: Dim, own: Dim) -> bool:
        """Tries to make later translations give `own` for `traced`, by a new form for `term`."""
        form = own - traced + size_of(term)
        inner = set(terms_in(form))
        is_plain = term not in inner and all(x.op == "//" for x in inner)
        is_new = traced != own and term not in self._forms
        if is_new and is_plain and set(sizes.symbols_in(form)) <= set(size_of(term).symbols):
            self._forms[term] = form
            return True
        return False

    def _size(self, expr: Any) -> Dim:
        if expr not in self._translated:
            self._translated[expr] = self._translate(expr)
        return self._translated[expr]

    def _translate(self, expr: Any) -> Dim:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol or not all(x.is_integer for x in expr.args):
            return self._as_symbol(expr)
        if isinstance(expr, sympy.Pow | functions.PowByNatural):
            base, power = expr.args
            if power.is_Integer and power >= 0:
                return math.prod([self._size(base)] * int(power))
        elif isinstance(expr, functions.Min | functions.Max | sympy.Min | sympy.Max):
            return self._extreme(expr)
        elif combine := _OPERATIONS.get(type(expr)):
            return combine(*map(self._size, expr.args))
        return self._as_symbol(expr)

    def _extreme(self, expr: Any) -> Dim:
        """Translates a minimum or a maximum, which the ranges of PyTorch's symbols may decide."""
        sign = 1 if isinstance(expr, functions.Max | sympy.Max) else -1
        for x in expr.args:
            if all(self._is_nonnegative(sign * (x - other)) for other in expr.args):
                return self._size(x)
        pick = sizes.maximum if sign > 0 else sizes.minimum
        return functools.reduce(pick, map(self._size, expr.args))

    def _as_symbol(self, expr: Any) -> Dim:
        name, code = str(expr), _Printer(self._sources).doprint(expr)
        if not expr.is_Symbol:  # the backward graph must give it the same name
            name, code = f"n{zlib.crc32(name.encode()):x}", f"int({code})"
        if self._is_nonnegative(expr):
            return self._symbol(name, code)
        above = self._symbol(f"{name}_above", f"max({code}, 0)")
        gap: Dim = above - self._symbol(f"{name}_below", f"max(-({code}), 0)")
        return gap

    def _symbol(self, name: str, code: str) -> Size:
        self._code[symbol := Symbol(name)] = code
        self._first[symbol] = _function(f"lambda arguments: {code}")(self._arguments)
        return size_of(symbol)

    def _is_nonnegative(self, expr: Any) -> bool:
        return bool(self._shape_env.bound_sympy(expr).lower >= 0)


_OPERATIONS: dict[type, Callable[..., Dim]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    functions.FloorDiv: sizes.floor_divide,
    functions.CleanDiv: sizes.floor_divide,  # PyTorch writes a CeilDiv with these two
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    sympy.Mod: operator.mod,
    functions.Identity: lambda *alone: alone[0],
}


class _Printer(PythonPrinter):
    def __init__(self, sources: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self._sources = sources

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        return self._sources[expr]

    def _print_Float(self, expr: sympy.Expr) -> str:
        return repr(float(expr))  # with every digit


def _parts(value: Any, code: str) -> Iterator[tuple[Any, str]]:
    """Yields an argument and its sizes and strides, each with the Python that reads it."""
    yield value, code
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        yield from ((n, f"{code}.size({d})") for d, n in enumerate(value.shape))
        yield from ((n, f"{code}.stride({d})") for d, n in enumerate(value.stride()))


def terms_in(value: Any) -> Iterator[Term]:
    """Yields the divisions, minima and maxima in a size or in nested tuples, at any depth."""
    if isinstance(value, tuple):
        for item in value:
            yield from terms_in(item)
    elif isinstance(value, Size):
        for atom in (x for monomial in value.terms for x in monomial if isinstance(x, Term)):
            yield atom
            yield from terms_in((atom.a, atom.b))


def evaluator(value: Any, symbols: Sequence[Symbol]) -> Callable[[Sequence[int]], Any]:
    """Returns a function from the values of `symbols` to that of a size, or of nested tuples.

    It is one Python expression, since it runs on every call.
    """
    names = {symbol: f"sizes[{n}]" for n, symbol in enumerate(symbols)}

    def written(x: Any) -> str:
        if isinstance(x, tuple):
            return f"({''.join(f'{written(item)}, ' for item in x)})"
        return sizes.text(x, names.__getitem__)

    return _function(f"lambda sizes: {written(value)}")


def _function(code: str) -> Callable[..., Any]:
    function: Callable[..., Any] = eval(code, {"math": math, "torch": torch})
    return function

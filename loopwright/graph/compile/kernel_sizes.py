"""Chooses the variables of a kernel, which stand for the graph's sizes in it.

They are as few and as plain as can be. A kernel that sees only `batch * length` gets one variable
for that, and one that sees only `(height + 1) // 2` gets one for that. So its index arithmetic is
simple, the tuner has fewer sizes to cover, and kernels at different depths of a model are equal.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from loopwright import te
from loopwright.graph.ir.node import Node
from loopwright.ir.expr import Var
from loopwright.ir.size_expressions import to_expr
from loopwright.ir.sizes import (
    OPERATIONS,
    Dim,
    Monomial,
    Size,
    Symbol,
    Term,
    from_polynomial,
    is_nonnegative,
    polynomial,
    size_of,
    substitute,
    symbols_in,
    without,
)
from loopwright.ops.definitions.extents import extent


class KernelSizes:
    """The variables for the sizes in a group. `values` has the meaning of each in the graph."""

    def __init__(self, inputs: Sequence[Node], nodes: Sequence[Node]) -> None:
        extents = list(dict.fromkeys(n for x in (*inputs, *nodes) for n in _sizes_in(x.shape)))
        others = (n for x in nodes if x.symbols for n in _sizes_in(tuple(x.params.values())))
        listed = list(dict.fromkeys([*extents, *others]))
        forms: list[Dim] = list(listed)
        meanings: dict[Symbol, Dim] = {}
        while simpler := _simplified(forms, len(extents), symbol := Symbol.fresh("n")):
            forms, meanings[symbol] = simpler[0], substitute(simpler[1], meanings)
        # The names decide the order of terms, so they must follow from the kernel alone.
        used = dict.fromkeys(symbols_in(tuple(forms)))
        names = {x: Symbol(f"n{n}") for n, x in enumerate(used)}
        variables = {x: te.var(x.name) for x in names.values()}
        self.values: dict[Var, Dim] = {
            variables[name]: meanings.get(x, size_of(x)) for x, name in names.items()
        }
        renamed = substitute(tuple(forms), {x: size_of(name) for x, name in names.items()})
        self._extents = {
            x: extent(to_expr(form, variables)) for x, form in zip(listed, renamed, strict=True)
        }

    def __call__(self, value: Any) -> Any:
        """Returns a shape or a parameter of one of the nodes, with expressions for its sizes."""
        if isinstance(value, tuple) and self._extents:
            return (
                tuple(map(self, value)) if type(value) is tuple else type(value)(*map(self, value))
            )
        return self._extents[value] if type(value) is Size else value


def _sizes_in(value: Any) -> Iterator[Size]:
    if type(value) is Size:
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _sizes_in(item)


def _simplified(forms: list[Dim], extents: int, symbol: Symbol) -> tuple[list[Dim], Dim] | None:
    """Returns simpler forms in which `symbol` stands for a part of them, and that part.

    The first `extents` forms are extents. Like them, the part must never be negative.
    """
    parts = [*forms[:extents], *filter(is_nonnegative, (x for n in forms for x in _parts(n)))]
    best, found = _cost(forms), None
    for part in dict.fromkeys(parts):
        for monomial in (x for x, c in polynomial(part).items() if x and c == 1):
            meaning = size_of(symbol) - part + from_polynomial({monomial: 1})
            new = [_replaced(form, monomial, meaning) for form in forms]
            if (cost := _cost(new)) < best and cost[1] < _cost(forms)[1]:
                best, found = cost, (new, part)
    return found


def _parts(form: Dim) -> Iterator[Dim]:
    """Yields each product and each term in `form`, at any depth."""
    for monomial in filter(None, polynomial(form)):
        yield from_polynomial({monomial: 1})
        for atom in (x for x in monomial if isinstance(x, Term)):
            yield from (size_of(atom), atom.a, *_parts(atom.a), *_parts(atom.b))


def _replaced(form: Dim, factor: Monomial, value: Dim) -> Dim:
    """Puts `value` in place of each multiple of `factor`."""
    total: Dim = 0
    for monomial, c in polynomial(form).items():
        rest = without(monomial, factor)
        is_multiple = len(rest) + len(factor) == len(monomial)
        atoms = (
            OPERATIONS[x.op](_replaced(x.a, factor, value), _replaced(x.b, factor, value))
            if isinstance(x, Term)
            else size_of(x)
            for x in (rest if is_multiple else monomial)
        )
        total += math.prod(atoms, start=c * value if is_multiple else c)
    return total


def _cost(forms: Sequence[Dim]) -> tuple[int, int]:
    """Returns the number of symbols, and the length of the forms."""
    return len(set(symbols_in(tuple(forms)))), sum(map(_length, forms))


def _length(form: Dim) -> int:
    atoms = (x for monomial in polynomial(form) for x in monomial)
    inner = (1 + _length(x.a) + _length(x.b) if isinstance(x, Term) else 1 for x in atoms)
    return len(polynomial(form)) + sum(inner)

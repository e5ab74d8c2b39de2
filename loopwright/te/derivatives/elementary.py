"""Differentiates one expression, forwards or backwards.

A branch of a select that is not taken adds nothing to the derivative, not even a NaN.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.dag import postorder
from loopwright.ir.expr import FALSE, TRUE, Apply, Call, Cast, Const, Expr, Load, Select
from loopwright.ir.functions import FUNCTIONS
from loopwright.te import expressions
from loopwright.te.derivatives.repeatable import repeatable

Path = tuple[Expr, ...]
"""Conditions, each of which is evaluated only if those before it hold."""


def zero(like: Any) -> Expr:
    return arith.const(0, like.type)


def total(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


class _ExprMath:
    """The functions that the partials in `ir.functions` call, on expressions."""

    where, equal = staticmethod(arith.select), staticmethod(Expr.equal)
    multiply, floor_divide = staticmethod(operator.mul), staticmethod(operator.floordiv)

    def times_sign(self, g: Expr, x: Expr) -> Expr:
        return arith.select(x > 0, g, arith.select(x < 0, -g, zero(g)))

    def comparable(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        is_exact = isinstance(a, Const) or isinstance(b, Const)
        return (a, b) if is_exact else (repeatable(a), repeatable(b))

    def known(self, x: Expr) -> Any:
        return x.type.numpy.type(x.value) if isinstance(x, Const) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(expressions, name)


def _parts(node: Expr) -> Sequence[Expr]:
    """Returns the operands that `node` is differentiable in."""
    if not node.type.is_float:
        return ()
    if isinstance(node, Select):
        return node.operands[1:]
    is_smooth = isinstance(node, Apply) and FUNCTIONS[node.op].partials
    return node.operands if is_smooth or isinstance(node, Cast | Call) else ()


def _through(node: Expr, n: int, g: Expr, result: Expr) -> Expr:
    if isinstance(node, Call):
        raise LoopwrightError(f"the C function {node.function} has no derivative.")
    if not isinstance(node, Apply):
        return g
    term: Expr = FUNCTIONS[node.op].partials[n](_ExprMath(), g, result, *node.operands)
    return term


def tangents(roots: Sequence[Expr], of_leaf: Callable[[Expr], Expr | None]) -> list[Expr | None]:
    """Returns the tangent of each root, given those of loads and variables. None means zero."""
    found: dict[Expr, Expr | None] = {}
    for node in postorder(roots, _parts):
        if not (given := [found[x] for x in _parts(node)]):
            found[node] = of_leaf(node) if node.type.is_float else None
        elif all(t is None for t in given):
            found[node] = None
        elif isinstance(node, Select):
            found[node] = arith.select(
                node.condition, *(zero(node) if t is None else t for t in given)
            )
        else:
            terms = [_through(node, n, t, node) for n, t in enumerate(given) if t is not None]
            found[node] = arith.cast(total(terms), node.type)
    return [found[x] for x in roots]


def adjoints(
    seeds: Sequence[tuple[Expr, Expr]], is_live: Callable[[Load], bool], stored: Mapping[Expr, Expr]
) -> Iterator[tuple[Load, Path, Expr]]:
    """Yields each load that `is_live`, the conditions under which it is read, and its adjoint.

    `seeds` pairs each root with its adjoint. A root in `stored` is read back, not computed again.
    """
    order, live = list(postorder([root for root, _ in seeds], _parts)), set[Expr]()
    for node in order:
        if (isinstance(node, Load) and is_live(node)) or not live.isdisjoint(_parts(node)):
            live.add(node)
    arrived: dict[Expr, list[tuple[Path, Expr]]] = defaultdict(list)
    for root, seed in seeds:
        arrived[root].append(((), seed))
    for node in (x for x in reversed(order) if x in live):
        path, g = _merged(arrived.pop(node))
        if isinstance(node, Load):
            yield node, path, g
        for n, part in enumerate(_parts(node)):
            if part in live and isinstance(node, Select):
                arrived[part].append(((*path, ~node.condition if n else node.condition), g))
            elif part in live:
                term = _through(node, n, g, stored.get(node, node))
                arrived[part].append((path, arith.cast(term, part.type)))


def _merged(arrivals: Sequence[tuple[Path, Expr]]) -> tuple[Path, Expr]:
    """Sums the adjoints that reach one node, and merges their conditions into a single path."""
    paths = [path for path, _ in arrivals]
    shared = 0
    while all(len(x) > shared and x[shared] is paths[0][shared] for x in paths):
        shared += 1
    rests = dict.fromkeys(x[shared:] for x in paths)
    adjoint = total([arith.guarded(path[shared:], g) for path, g in arrivals])
    if () in rests or any(len(x) == 1 and (~x[0],) in rests for x in rests):
        return paths[0][:shared], adjoint
    either = functools.reduce(operator.or_, (arith.guarded(x, TRUE, FALSE) for x in rests))
    return (*paths[0][:shared], either), adjoint

"""Piecewise linear indices: those that clamp, mirror or wrap at the edge of a tensor.

Away from the edges, such an index is one plain piece. For most x in [0, n), both
`min(max(x - 1, 0), n - 1)` and `(x + n - 1) % n` are `x - 1`.
"""

from __future__ import annotations

from math import inf, isfinite
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir.expr import Apply, Expr, Op, Select, as_int
from loopwright.ir.linear import Linear, slack
from loopwright.ir.scope import Interval, Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.visit import nodes, replace_nodes, rewrite

_MOST_CHOICES = 5  # that one index is split into cases on; the cases double with each


class Piece(NamedTuple):
    """An index equals `value` wherever all of `conditions` hold."""

    value: Expr
    conditions: tuple[Expr, ...]


def is_piecewise(node: Expr) -> bool:
    """Whether `node` is a minimum, a maximum, a remainder or a select of indices, and no data."""
    if node.type is not INDEX or node.reads:
        return False
    return isinstance(node, Select) or getattr(node, "op", None) in (Op.MIN, Op.MAX, Op.MOD)


def usual_piece(node: Expr, scope: Scope) -> Piece | None:
    """Returns the piece that `node` is for most values of its variables, if there is one."""
    if not is_piecewise(node):
        return None
    if choice := _choice(node):
        condition, then, otherwise = choice
        if _is_usual(condition, scope):
            return Piece(then, (condition,))
        return Piece(otherwise, (~condition,))
    x, period = node.operands
    if (turns := _usual_turns(Linear.of(x), period, scope)) is None:
        return None
    value = Linear.of(x - period * turns).expr()
    return Piece(value, (value >= 0, value < period))


def interior(expr: Expr, scope: Scope) -> Expr:
    """Returns what `expr` is away from the edges: each piecewise index becomes its usual piece."""

    def plain(node: Expr) -> Expr:
        return piece.value if (piece := usual_piece(node, scope)) else node

    return rewrite(expr, plain) if any(map(is_piecewise, nodes(expr))) else expr


def bounds_by_cases(index: Expr, scope: Scope, choices: int = _MOST_CHOICES) -> Interval:
    """Bounds an index piece by piece. So `max(y - 1, 0) - y` is in [-1, 0], if y is at least 0."""
    index = simplify(index, scope)
    for node in nodes(index) if choices else ():
        if is_piecewise(node) and (choice := _choice(node)):
            condition, then, otherwise = choice
            a, b = (
                bounds_by_cases(replace_nodes(index, {node: x}), scope.assume(test), choices - 1)
                for test, x in ((condition, then), (~condition, otherwise))
            )
            return min(a[0], b[0]), max(a[1], b[1])
    return scope.bounds(Linear.of(index))


def _choice(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Returns a select, a minimum or a maximum as (condition, then, otherwise)."""
    match node:
        case Select(condition, then, otherwise):
            return condition, then, otherwise
        case Apply(Op.MIN, (a, b)):
            return a <= b, a, b
        case Apply(Op.MAX, (a, b)):
            return a >= b, a, b
    return None


def _is_usual(condition: Expr, scope: Scope) -> bool:
    if (form := slack(condition)) is None:
        return getattr(condition, "op", None) not in (Op.EQ, Op.OR)
    low, high = scope.bounds(form)
    return high == inf or low + high >= 0


def _usual_turns(x: Linear, period: Expr, scope: Scope) -> int | None:
    """Returns what `x // period` mostly is, or None if `x` ranges over several periods."""
    if (length := as_int(period)) is None:
        turns = x.terms.get(period, 0)
        rest = x.plus(Linear.of(period), -turns)
        before, beyond = scope.bounds(rest)[0], scope.bounds(rest - Linear.of(period))[1]
        return turns if isfinite(before) and isfinite(beyond) else None
    low, high = scope.bounds(x)
    return int((low + high) // 2 // length) if high - low < 1.5 * length else None

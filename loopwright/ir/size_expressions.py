"""Converts between the sizes of graphs and the index expressions of kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from loopwright.dtypes import FLOAT64
from loopwright.ir import arith, sizes
from loopwright.ir.expr import Apply, Cast, Const, Expr, Op, Select, Var, index
from loopwright.ir.sizes import Atom, Dim, Symbol

_ON_EXPRESSIONS: Mapping[str, Callable[[Expr, Expr], Expr]] = {
    "//": operator.floordiv,
    "min": arith.minimum,
    "max": arith.maximum,
}
_ON_SIZES: Mapping[Op, Callable[[Any, Any], Dim]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: sizes.floor_divide,
    Op.MOD: lambda a, b: a % b if b != 0 else 0,
    Op.MIN: sizes.minimum,
    Op.MAX: sizes.maximum,
}


def to_expr(extent: Dim, values: Mapping[Symbol, Expr]) -> Expr:
    """Returns `extent` as an index, with these expressions for its symbols."""

    def factor(atom: Atom) -> Expr:
        if isinstance(atom, Symbol):
            return values[atom]
        return _ON_EXPRESSIONS[atom.op](to_expr(atom.a, values), to_expr(atom.b, values))

    terms = (
        reduce(operator.mul, [*map(factor, monomial), *[index(c)] * (c != 1 or not monomial)])
        for monomial, c in sizes.polynomial(extent).items()
    )
    return reduce(operator.add, terms) if extent != 0 else index(0)


def magnitude(extent: Dim, values: Mapping[Symbol, Expr]) -> Expr:
    """Returns a float that is about as large as any step of computing `extent` gets, or larger."""

    def factor(atom: Atom) -> Expr:
        if isinstance(atom, Symbol):
            return values[atom].astype(FLOAT64)
        return magnitude(atom.a, values) + magnitude(atom.b, values) * int(atom.op != "//")

    terms = (
        reduce(operator.mul, map(factor, monomial), arith.const(abs(c), FLOAT64))
        for monomial, c in sizes.polynomial(extent).items()
    )
    return reduce(operator.add, terms, arith.const(0, FLOAT64))


def from_expr(extent: Expr, values: Callable[[Var], Dim | None]) -> Dim | None:
    """Returns an index as a size, or None if it is more than integer arithmetic on variables."""
    match extent:
        case Const(_, value) if not extent.type.is_float:
            return int(value)
        case Var() if not extent.type.is_float:
            return values(extent)
        case Cast(_, value) if extent.type.bits == 64 and not extent.type.is_float:
            return from_expr(value, values)
        case Apply(op, (x, y)) if op in _ON_SIZES:
            a, b = from_expr(x, values), from_expr(y, values)
            return None if a is None or b is None else _ON_SIZES[op](a, b)
        case Select(Apply(Op.LT | Op.LE as op, (x, y)), then, otherwise):
            gap, a, b = (from_expr(e, values) for e in (y - x, then, otherwise))
            if gap is not None and a is not None and b is not None:
                return b + (a - b) * sizes.minimum(sizes.maximum(gap + (op is Op.LE), 0), 1)
    return None


def multiply_out_alike(a: Expr, b: Expr) -> bool:
    """Whether two indices are the same polynomial, such as `(n + 1) * m` and `n * m + m`."""

    def signed(var: Var) -> Any:  # unlike a symbol, a variable may be negative
        above, below = (sizes.size_of(Symbol(sign, var.serial)) for sign in "+-")
        return above - below

    form = from_expr(a, signed)
    return form is not None and form == from_expr(b, signed)

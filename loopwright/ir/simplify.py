"""Simplifies indices and the conditions on them. Arithmetic on data is left alone."""

from __future__ import annotations

from functools import partial, reduce
from math import gcd, inf

from loopwright.dtypes import BOOL, INDEX
from loopwright.ir import arith
from loopwright.ir.dag import Recursion, postorder, run
from loopwright.ir.division import floordiv, floormod, recombine, undivided
from loopwright.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Cast,
    Const,
    Expr,
    Op,
    Select,
    Var,
    index,
)
from loopwright.ir.linear import Linear, at_least_zero, slack
from loopwright.ir.scope import Scope
from loopwright.ir.visit import rebuild


def simplify(expr: Expr, scope: Scope) -> Expr:
    """Returns a simpler expression that equals `expr` wherever the facts of `scope` hold."""
    known = _known(expr, scope)
    return run(_simplify(expr, scope)) if known is None else known


def proves(scope: Scope, condition: Expr) -> bool:
    """Whether `condition` can be shown to hold in `scope`. False may mean that it is unknown."""
    return simplify(condition, scope) is TRUE


def _known(expr: Expr, scope: Scope) -> Expr | None:
    """Returns the simplest form of `expr`, if that takes no work."""
    if isinstance(expr, Const):
        return expr
    while scope.copy_of and scope.copy_of[1] not in expr.variables:
        scope = scope.copy_of[0]
    known = scope.simplified.get(expr)
    return scope.values.get(expr) if known is None else known


def _simplify(expr: Expr, scope: Scope) -> Recursion[Expr]:
    if (result := _known(expr, scope)) is not None:
        return result
    while scope.copy_of and scope.copy_of[1] not in expr.variables:
        scope = scope.copy_of[0]
    if expr.type is INDEX and expr not in (form := Linear.of(expr)).terms:
        total = Linear({}, form.constant)
        for atom, c in form.terms.items():
            known = _known(atom, scope)
            simple = (yield _simplify(atom, scope)) if known is None else known
            total = total.plus(Linear.of(simple), c)
        result = recombine(total, scope).expr()
    elif isinstance(expr, Select) and expr.condition.type is BOOL:
        result = yield _select(expr, scope)
    else:
        operands = []
        for operand in expr.operands:
            known = _known(operand, scope)
            operands.append((yield _simplify(operand, scope)) if known is None else known)
        result = _node(rebuild(expr, operands), scope)
    assert result is not None
    scope.simplified[expr] = result
    return result


def _select(expr: Select, scope: Scope) -> Recursion[Expr]:
    condition = yield _simplify(expr.condition, scope)
    if isinstance(condition, Const):
        taken: Expr = yield _simplify(expr.then if condition is TRUE else expr.otherwise, scope)
        return taken
    # The branches of `i == 0`, `i == 1`... often share parts. One scope simplifies those only once.
    is_case = isinstance(condition, Apply) and condition.op is Op.EQ
    then = yield _simplify(expr.then, scope if is_case else scope.assume(condition))
    otherwise = yield _simplify(expr.otherwise, scope if is_case else scope.assume(~condition))
    return arith.select(condition, then, otherwise)


def _node(expr: Expr, scope: Scope) -> Expr:
    """Simplifies a node whose operands are already simplified."""
    match expr:
        case Var() if expr.type is INDEX:
            low, high = scope.rough_bounds(form := Linear.of(expr))
            if low > -inf and scope.is_nonnegative(-form + int(low)):
                return index(int(low))
            if high < inf and scope.is_nonnegative(form - int(high)):
                return index(int(high))
        case Apply(op, (a, b)) if a.type is INDEX:
            return _compare(expr, scope) if op in COMPARISONS else _arithmetic(op, a, b, scope)
        case Apply(Op.AND | Op.OR as op, (a, b)) if a.type is BOOL:
            return arith.binary(op, a, b)
        case Apply(Op.NOT, (a,)) if a.type is BOOL:
            return ~a
        case Cast(_, Cast(via, value)) if expr.type is INDEX is value.type and not via.is_float:
            low, high = scope.bounds(Linear.of(value))
            return value if via.limits[0] <= low and high <= via.limits[1] else expr
        case Cast(dtype, Const() as value):
            return arith.cast(value, dtype)
    return expr


def _arithmetic(op: Op, a: Expr, b: Expr, scope: Scope) -> Expr:
    x, y = Linear.of(a), Linear.of(b)
    match op:
        case Op.FLOORDIV if not y.terms and y.constant > 0:
            return floordiv(x, y.constant, scope).expr()
        case Op.MOD if not y.terms and y.constant > 0:
            return floormod(x, y.constant, scope).expr()
        case Op.XOR if b is ZERO:
            return a
        case Op.MIN | Op.MAX:
            return _extreme(op, a, b, scope)
        case Op.CHECKED if scope.is_nonnegative(x) and scope.is_nonnegative(y - x - 1):
            return a
    return Linear.of(arith.binary(op, a, b)).expr()


def _extreme(op: Op, a: Expr, b: Expr, scope: Scope) -> Expr:
    """Drops the operands of a min or max that cannot win: min(min(n, i + 1), i) is min(n, i)."""

    def beats(x: Expr, y: Expr) -> bool:
        gap = Linear.of(y) - Linear.of(x)
        return scope.is_nonnegative(gap if op is Op.MIN else -gap)

    kept: list[Expr] = []
    for candidate in postorder((a, b), lambda x: x.operands if _is(op, x) else ()):
        if not _is(op, candidate) and not any(beats(other, candidate) for other in kept):
            kept = [*(other for other in kept if not beats(candidate, other)), candidate]
    return reduce(partial(arith.binary, op), kept)


def _is(op: Op, node: Expr) -> bool:
    return isinstance(node, Apply) and node.op is op


def _compare(comparison: Apply, scope: Scope) -> Expr:
    a, b = map(Linear.of, comparison.operands)
    if (form := slack(comparison)) is None:
        difference = a - b
        if scope.is_nonnegative(difference - 1) or scope.is_nonnegative(-difference - 1):
            return Const(BOOL, comparison.op is Op.NE)
        if scope.is_nonnegative(difference) and scope.is_nonnegative(-difference):
            return Const(BOOL, comparison.op is Op.EQ)
        return comparison
    form = undivided(form)
    # 4 * i - 6 >= 0 is i - 2 >= 0: the integers let the constant round down.
    form, _ = form.divide(gcd(*form.terms.values()) or 1)
    if scope.is_nonnegative(form):
        return TRUE
    return FALSE if scope.is_nonnegative(-form - 1) else at_least_zero(form)

"""Masks: the inequalities of indices that say which terms of a reduction count.

`te.sum(A[i, k] * B[k], axis=k, where=k <= i)` has the mask `k <= i`. Lowering turns a mask into
the ranges of loops, so what it hides costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Apply, Const, Expr, Op, Reduce, Select, Var
from loopwright.ir.linear import slack


def inequalities(condition: Expr) -> list[Expr] | None:
    """Returns a condition as inequalities of indices that must all hold, or None if it is not so.

    `abs(i - j) < 4` is a maximum compared with a number, and gives `i - j < 4` and `j - i < 4`.
    """
    found, pending = [], list(arith.conjuncts(condition))[::-1]
    while pending:
        match part := pending.pop():
            case _ if part.reads or slack(part) is None:
                return None
            case Apply(op, (Apply(Op.MAX, sides), b)):
                pending += (Apply(op, (a, b)) for a in sides)
            case Apply(op, (a, Apply(Op.MIN, sides))):
                pending += (Apply(op, (a, b)) for b in sides)
            case _:
                found.append(part)
    return found


def range_under(condition: Expr, axis: Var) -> tuple[Expr | None, Expr | None]:
    """Returns the first and the last value of `axis` for which `condition` may hold, or None.

    For k, both `(k <= i) & Keep[k]` and `k < i + 1` end at i, and `(k <= i) | (k < 16)` ends at
    `max(i, 15)`.
    """
    match condition:
        case Apply(Op.AND | Op.OR as op, (a, b)):
            (low, high), (other_low, other_high) = range_under(a, axis), range_under(b, axis)
            lows, highs = (Op.MAX, Op.MIN) if op is Op.AND else (Op.MIN, Op.MAX)
            return _joined(lows, low, other_low, op), _joined(highs, high, other_high, op)
        case Apply(Op.NOT, (Apply(Op.AND | Op.OR as op, (a, b)),)):
            return range_under(~a | ~b if op is Op.AND else ~a & ~b, axis)
        case Apply(Op.EQ, (a, b)) if a.type is INDEX:
            return range_under((a <= b) & (b <= a), axis)
    parts = inequalities(condition) or []
    if len(parts) > 1:
        return range_under(arith.all_of(parts), axis)
    form = slack(parts[0]) if parts else None
    atoms = [atom for atom in (form.terms if form else ()) if axis in atom.variables]
    if form is None or len(atoms) != 1:
        return None, None
    c, rest = form.terms[atoms[0]], form.without(atoms[0]).expr()
    match atoms[0]:
        case Apply(Op.FLOORDIV, (x, Const(_, int(width)))) if x is axis and width > 0:
            pass
        case atom if atom is axis:
            width = 1
        case _:
            return None, None
    return (-(rest // c) * width, None) if c > 0 else (None, rest // -c * width + (width - 1))


def _joined(pick: Op, a: Expr | None, b: Expr | None, logic: Op) -> Expr | None:
    """Combines a bound from each side of `&`, which needs only one of them, or of `|`."""
    if a is None or b is None:
        return None if logic is Op.OR else b if a is None else a
    return arith.binary(pick, a, b)


def unmasked(reduce: Reduce) -> tuple[list[Expr], Sequence[Expr]]:
    """Returns the masks of a reduction, and its terms for where those hold."""
    masks: list[Expr] = []
    terms: Sequence[Expr] = reduce.values
    while True:
        conditions, inner = zip(*map(_peeled, terms, reduce.combiner.identity), strict=True)
        if len(set(conditions)) > 1 or conditions[0] is None:
            return masks, terms
        if not (parts := inequalities(conditions[0])):
            return masks, terms
        masks, terms = masks + parts, inner


def restricted(node: Reduce, conditions: Sequence[Expr]) -> Reduce:
    """Returns a reduction that equals `node` where the conditions hold, and else reads nothing."""

    def guard(value: Expr, otherwise: Expr) -> Expr:
        return arith.guarded(conditions, value, otherwise) if value.reads else value

    ranges = [guard(end, ZERO) for end in (*node.begins, *node.extents)]
    return node.with_operands([*ranges, *map(guard, node.values, node.combiner.identity)])


def _peeled(term: Expr, identity: Expr) -> tuple[Expr | None, Expr]:
    """Returns the condition under which a term is not the identity, and its value there."""
    if isinstance(term, Select) and term.otherwise is identity:
        return term.condition, term.then
    if isinstance(term, Select) and term.then is identity:
        return ~term.condition, term.otherwise
    return None, term

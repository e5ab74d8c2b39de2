"""Masks: the inequalities of indices that say which terms of a reduction count.

`te.sum(A[i, k] * B[k], axis=k, where=k <= i)` has the mask `k <= i`. Lowering turns a mask into
the ranges of loops, so what it hides costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Apply, Expr, Op, Reduce, Select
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

"""Symbolic bounds: the least and greatest values of an index over some loops.

Over `j` in [0, 16), `i * 16 + j` is at least `i * 16` and at most `i * 16 + 15`. The bounds read no
memory, so they can be evaluated anywhere outside those loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from loopwright.ir import arith
from loopwright.ir.expr import Apply, Expr, Op, Var
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Range, Scope
from loopwright.ir.simplify import simplify


def least(form: Linear, loops: Sequence[Range], scope: Scope) -> Linear | None:
    """Returns a lower bound on `form` over `loops`, which nest in this order inside `scope`."""
    bound = greatest(-form, loops, scope)
    return bound and -bound


def greatest(form: Linear, loops: Sequence[Range], scope: Scope) -> Linear | None:
    """Returns an upper bound on `form` over `loops`, or None if none is found."""
    if not all(isinstance(atom, Var) for atom in form.terms):
        scope = scope.over(loops)
    bound: Linear | None = form
    for varying in (*reversed(loops), None):  # the last round drops what reads memory
        bound = bound and _eliminate(bound, varying, scope)
    return bound


def _eliminate(form: Linear, loop: Range | None, scope: Scope) -> Linear | None:
    """Returns an upper bound on `form` without `loop`'s variable, or for None, without loads."""
    total = Linear({}, form.constant)
    for atom, c in form.terms.items():
        varies = loop.var in atom.variables if loop is not None else atom.reads
        bound = _extreme(atom, c > 0, loop, scope) if varies else Linear.of(atom)
        if bound is None:
            return None
        total = total.plus(bound, c)
    return total


def _extreme(atom: Expr, upper: bool, loop: Range | None, scope: Scope) -> Linear | None:
    if loop is not None and atom is loop.var:
        return Linear.of(loop.extent) - 1 if upper else Linear({})
    if isinstance(atom, Apply) and _is_increasing(atom, loop, scope):
        sign = 1 if upper else -1
        a, b = (_eliminate(Linear.of(x) * sign, loop, scope) for x in atom.operands)
        if a and b:
            extreme = arith.binary(atom.op, (a * sign).expr(), (b * sign).expr())
            return Linear.of(simplify(extreme, scope))
    bound = scope.bounds(Linear.of(atom))[upper]
    return None if abs(bound) == inf else Linear({}, int(bound))


def _is_increasing(atom: Apply, loop: Range | None, scope: Scope) -> bool:
    """Whether the atom is nondecreasing in each operand that varies."""
    if atom.op in (Op.MIN, Op.MAX):
        return True
    if atom.op not in (Op.MUL, Op.FLOORDIV):
        return False
    fixed = atom.operands if atom.op is Op.MUL else atom.operands[1:]
    return any(
        not x.reads
        and (loop is None or loop.var not in x.variables)
        and scope.is_nonnegative(Linear.of(x))
        for x in fixed
    )

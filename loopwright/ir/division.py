"""Simplifies floor division and remainder of linear forms by a positive constant.

The rules hold for negative values too. They exist so that splits and fuses cancel: with `j` in
[0, 16), `(i * 16 + j) // 16` is `i`, and `(f // 6) * 6 + f % 6` is `f`.
"""

from __future__ import annotations

from math import gcd, inf

from loopwright.ir.expr import Apply, Expr, Op, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope


def floordiv(form: Linear, divisor: int, scope: Scope) -> Linear:
    """Returns `form // divisor`, with as many terms as possible moved out of the division."""
    quotient, rest = form.divide(divisor)
    if (whole := _constant_quotient(rest, divisor, scope)) is not None:
        return quotient + whole
    if digits := _split_digits(rest, divisor, scope):
        high, base, _ = digits
        return quotient + floordiv(high, divisor // base, scope)
    for atom, c in rest.terms.items():
        if c == 1 and (inner := _by_constant(atom, Op.FLOORDIV)):
            # (x // a + y) // b == (x + a * y) // (a * b)
            x, a = inner
            return quotient + floordiv(x.plus(rest.without(atom), a), a * divisor, scope)
    return quotient + Linear.of(Apply(Op.FLOORDIV, (rest.expr(), index(divisor))))


def floormod(form: Linear, divisor: int, scope: Scope) -> Linear:
    """Returns `form % divisor`, with as many terms as possible moved out of the remainder."""
    _, rest = form.divide(divisor)
    if (whole := _constant_quotient(rest, divisor, scope)) is not None:
        return rest - whole * divisor
    if digits := _split_digits(rest, divisor, scope):
        high, base, low = digits
        return low.plus(floormod(high, divisor // base, scope), base)
    for atom, c in rest.terms.items():
        if (inner := _by_constant(atom, Op.MOD)) and inner[1] * c % divisor == 0:
            # x % a differs from x by a multiple of a, which does not change this remainder.
            return floormod(rest.without(atom).plus(inner[0], c), divisor, scope)
    return Linear.of(Apply(Op.MOD, (rest.expr(), index(divisor))))


def recombine(form: Linear, scope: Scope) -> Linear:
    """Rewrites `(x // d) * d + x % d` to `x`, wherever it occurs in `form`."""
    for atom, c in form.terms.items():
        if inner := _by_constant(atom, Op.MOD):
            x, divisor = inner
            quotient = floordiv(x, divisor, scope)
            parts = quotient.terms.items()
            if parts and all(form.terms.get(a) == q * c * divisor for a, q in parts):
                whole = form.without(atom).plus(quotient, -c * divisor).plus(x, c)
                return recombine(whole, scope)
    return form


def undivided(form: Linear) -> Linear:
    """Returns a form that is >= 0 just where `form` is, with no division if that is possible.

    For example `x // 4 < 3` is `x < 12`, which loops can be partitioned on.
    """
    match list(form.terms.items()):
        case [(atom, 1 | -1 as sign)] if inner := _by_constant(atom, Op.FLOORDIV):
            x, divisor = inner
            return x * sign + (form.constant * divisor + (divisor - 1) * (sign < 0))
    return form


def _constant_quotient(form: Linear, divisor: int, scope: Scope) -> int | None:
    low, high = scope.bounds(form)
    if low > -inf and high < inf and low // divisor == high // divisor:
        return int(low // divisor)
    return None


def _split_digits(form: Linear, divisor: int, scope: Scope) -> tuple[Linear, int, Linear] | None:
    """Writes `form` as `high * base + low`, where base divides `divisor` and 0 <= low < base."""
    bases = {gcd(c, divisor) for c in form.terms.values()} - {1, divisor}
    for base in sorted(bases, reverse=True):
        high, low = form.divide(base)
        if (carry := _constant_quotient(low, base, scope)) is not None:
            return high + carry, base, low - carry * base
    return None


def _by_constant(atom: Expr, op: Op) -> tuple[Linear, int] | None:
    if isinstance(atom, Apply) and atom.op is op:
        divisor = as_int(atom.operands[1])
        if divisor is not None and divisor > 0:
            return Linear.of(atom.operands[0]), divisor
    return None

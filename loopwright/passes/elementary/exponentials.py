"""The exponentials, the hyperbolic functions, and the two other S-curves: sigmoid and erf."""

from __future__ import annotations

import math

from loopwright.dtypes import FLOAT32, FLOAT64
from loopwright.ir.arith import bitcast, minimum, select
from loopwright.ir.expr import Expr
from loopwright.passes.elementary import coefficients
from loopwright.passes.elementary.floats import (
    bits_of,
    clamp,
    copysign,
    either,
    from_libm,
    layout_of,
    ln2_for,
    odd_polynomial,
    polynomial,
)

# exp(x) rounds to 0 at the first, and to infinity at the second.
_VANISHING, _OVERFLOWING = {FLOAT32: -104, FLOAT64: -745.5}, {FLOAT32: 89, FLOAT64: 710}
_DOMINANT = {FLOAT32: 20, FLOAT64: 40}  # from here on, exp(x) + 1 rounds to exp(x)


def exp(x: Expr) -> Expr:
    """Computes exp(x). `x` is clamped to a range at whose ends the result is 0 and infinity."""
    layout, inside = layout_of(x), clamp(x, _VANISHING[x.type], _OVERFLOWING[x.type])
    shifter, (high, low) = layout.shifter + 2 * layout.bias, ln2_for(x)
    shifted = inside * (1 / math.log(2)) + shifter
    n = shifted - shifter
    rest = inside - n * high - n * low
    return _scaled(1 + rest * polynomial(rest, coefficients.EXP), shifted, x)


def exp2(x: Expr) -> Expr:
    """Computes 2 ** x, exactly if x is whole."""
    layout = layout_of(x)
    shifter = layout.shifter + 2 * layout.bias
    inside = clamp(x, -1 - layout.bias - layout.mantissa, layout.bias + 1)
    shifted = inside + shifter
    rest = inside - (shifted - shifter)
    return _scaled(1 + rest * polynomial(rest, coefficients.EXP2), shifted, x)


def _scaled(near: Expr, shifted: Expr, x: Expr) -> Expr:
    """Returns `near * 2 ** n`. n has the sign of x, and the low bits of `shifted` are n + 2 * bias.

    No float holds the powers at either end of the range, so it scales in two steps.
    """
    factor = either(bits_of(x) < 0, 0.5 ** (layout_of(x).mantissa + 3), 2, like=x)
    return near * _quotient(_as_exponent(shifted), factor) * factor


def expm1(x: Expr) -> Expr:
    """Computes exp(x) - 1. For x < 0 it is -e / (e + 1), with e = expm1(-x), so nothing cancels."""
    size = abs(clamp(x, -_DOMINANT[x.type], _OVERFLOWING[x.type]))
    rest, scale = _split_exponent(size, cap=layout_of(x).bias)
    e = _expm1(rest) * scale + (scale - 1)
    return copysign(select(x < 0, e / (e + 1), e), x)


def sinh(x: Expr) -> Expr:
    """Computes sinh(x). Below 1, where the two exponentials would cancel, it is a polynomial."""
    size, half = abs(x), _half_exp(abs(x))
    near = odd_polynomial(size, size * size, coefficients.SINH)
    return copysign(select(size < 1, near, half - 0.25 / half), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Expr) -> Expr:
    """Computes tanh(x) as e / (e + 2), with e = expm1(2|x|), so that nothing cancels near 0."""
    size = minimum(abs(x), _DOMINANT[x.type] / 2)
    rest, scale = _split_exponent(size + size)
    e = _expm1(rest) * scale + (scale - 1)
    return copysign(e / (e + 2), x)


def sigmoid(x: Expr) -> Expr:
    """Computes sigmoid(x) as e / (e + 1). e = exp(x) is scaled down last, to keep subnormals."""
    inside, bias = clamp(x, _VANISHING[x.type] - 1, _DOMINANT[x.type]), x.type.bits
    rest, scale = _split_exponent(inside, bias)
    e = (_expm1(rest) * scale + scale) * 0.5**bias
    return e / (e + 1)


def erf(x: Expr) -> Expr:
    """Computes erf(x) by one polynomial below 1 and another up to 4, where erf rounds to 1."""
    if x.type is FLOAT64:
        return from_libm("erf", x)
    size = minimum(abs(x), 4)
    near = size + size * polynomial(size * size, coefficients.ERF_NEAR)
    root = polynomial(size - 1, coefficients.ERF_FAR)
    return copysign(select(size < 1, near, 1 - (root * root) * (root * root)), x)


def _half_exp(size: Expr) -> Expr:
    """Computes exp(size) / 2, which is finite a little further than exp(size) is."""
    inside = minimum(size, _OVERFLOWING[size.type] + 1)
    rest, scale = _split_exponent(inside, bias=-1, cap=layout_of(size).bias + 1)
    return _expm1(rest) * scale + scale


def _split_exponent(x: Expr, bias: int = 0, cap: int | None = None) -> tuple[Expr, Expr]:
    """Returns r and 2 ** (n + bias), such that x = n * ln 2 + r and r is in [0, ln 2].

    Rounding may make n too large by 1, and so the power infinite where the result is not. With a
    `cap` on n, r grows instead, and the result overflows just where it should.
    """
    layout, (high, low) = layout_of(x), ln2_for(x)
    shifter = layout.shifter + layout.bias + bias
    capped = x if cap is None else minimum(x, (cap + 0.5) * math.log(2))
    shifted = (capped - 0.3465735) * (1 / math.log(2)) + shifter  # under ln 2 / 2: 0 gives n = 0
    n = shifted - shifter
    return x - n * high - n * low, _as_exponent(shifted)


def _as_exponent(shifted: Expr) -> Expr:
    """Returns the power of two whose exponent field is the low bits of `shifted`."""
    return bitcast(bits_of(shifted) << layout_of(shifted).mantissa, shifted.type)


def _quotient(power: Expr, factor: Expr) -> Expr:
    """Divides powers of two by their exponent fields. That of `power` must have twice the bias."""
    return bitcast(bits_of(power) - bits_of(factor), power.type)


def _expm1(r: Expr) -> Expr:
    return r + r * r * polynomial(r, coefficients.EXPM1)

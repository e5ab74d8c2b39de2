"""The functions of an angle, their inverses, and `hypot`."""

from __future__ import annotations

import math

from loopwright.dtypes import FLOAT32, FLOAT64, INT64
from loopwright.ir.arith import bitcast, cast, maximum, rounded, select, unary
from loopwright.ir.expr import Expr, Op
from loopwright.passes.elementary import coefficients
from loopwright.passes.elementary.floats import (
    PI,
    bits_of,
    copysign,
    either,
    from_libm,
    in_parts,
    is_infinite,
    layout_of,
    odd_polynomial,
    polynomial,
)

_LARGEST_REDUCED = 2.0**20  # a larger angle needs more bits of pi, and goes to the C library

# Angles are reduced in float64. To stay accurate near a zero, where all the leading bits cancel, an
# angle that is itself a float64 needs 140 bits of pi. Only the last two subtractions round.
_HALF_PI = {FLOAT32: in_parts(PI / 2, 30), FLOAT64: in_parts(PI / 2, 32, 53, 86)}


def sin(x: Expr) -> Expr:
    if x.type is FLOAT32:
        return _unless_huge("sin", x, _rough_sine(x, 0))
    return _unless_huge("sin", x, _times_sign(_sine(abs(x), 0), x))


def cos(x: Expr) -> Expr:
    return _unless_huge("cos", x, _rough_sine(x, 0.5) if x.type is FLOAT32 else _sine(abs(x), 1))


def tan(x: Expr) -> Expr:
    quarters, sine, cosine = _in_quadrant(abs(x))
    is_odd = (quarters & 1) != 0
    ratio = select(is_odd, -cosine, sine) / select(is_odd, sine, cosine)
    return _unless_huge("tan", x, _times_sign(ratio, x))


def asin(x: Expr) -> Expr:
    is_near, angle = _small_arcsine(abs(x))
    return copysign(select(is_near, angle, _complement(angle + angle)), x)


def acos(x: Expr) -> Expr:
    is_near, angle = _small_arcsine(abs(x))
    far = select(x < 0, math.pi - (angle + angle), angle + angle)
    return select(is_near, _complement(copysign(angle, x)), far)


def atan(x: Expr) -> Expr:
    is_steep = abs(x) > 1
    return copysign(_arctangent(select(is_steep, 1 / abs(x), abs(x)), is_steep), x)


def atan2(y: Expr, x: Expr) -> Expr:
    """Computes the angle of the point (x, y). Two zeros have a slope of 0, and two infinities 1."""
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    angle = _arctangent(select(rise.equal(run), cast(run != 0, x.type), slope), is_steep)
    return copysign(select(bits_of(x) < 0, math.pi - angle, angle), y)


def hypot(a: Expr, b: Expr) -> Expr:
    """Computes sqrt(a * a + b * b), in a type or on a scale that keeps the squares in range."""
    if a.type is FLOAT32:
        length = cast(_length(cast(a, FLOAT64), cast(b, FLOAT64)), FLOAT32)
    else:
        size, far, step = maximum(abs(a), abs(b)), 2.0**400, 2.0**600
        scale = select(size > far, 1 / step, either(size < 1 / far, step, 1, like=a))
        inverse = select(size > far, step, either(size < 1 / far, 1 / step, 1, like=a))
        length = _length(a * scale, b * scale) * inverse
    return select(is_infinite(a) | is_infinite(b), math.inf, length)  # even if the other is NaN


def _length(a: Expr, b: Expr) -> Expr:
    """Both squares are rounded, or swapping `a` and `b` could change the result."""
    return unary(Op.SQRT, rounded(a * a) + rounded(b * b))


def _unless_huge(name: str, x: Expr, value: Expr) -> Expr:
    return select(abs(x) < _LARGEST_REDUCED, value, from_libm(name, x))


def _rough_sine(angle: Expr, phase: float) -> Expr:
    """Computes sin(angle + phase * pi) of a float32. In float64, one polynomial serves all over."""
    x = cast(angle, FLOAT64)
    shifter, (high, low) = layout_of(x).shifter, _HALF_PI[FLOAT32]
    shifted = (x * (1 / math.pi) + phase if phase else x * (1 / math.pi)) + shifter
    turns = shifted - shifter - phase
    rest = x - turns * (2 * high) - turns * (2 * low)  # both are positive, which keeps a -0.0
    value = rest * (1 + rest * rest * polynomial(rest * rest, coefficients.ROUGH_SIN))
    flipped = bits_of(value) ^ (bitcast(shifted, INT64) << 63)  # an odd count negates it
    return cast(bitcast(flipped, FLOAT64), FLOAT32)


def _sine(size: Expr, phase: int) -> Expr:
    """Computes sin(size + phase * pi / 2)."""
    quarters, sine, cosine = _in_quadrant(size)
    quarters += phase
    value = select((quarters & 1) != 0, cosine, sine)
    return _times_sign(value, bitcast(quarters << (size.type.bits - 2), size.type))


def _in_quadrant(size: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns n's low bits, sin(r) and cos(r), where size = n * pi / 2 + r and |r| <= pi / 4."""
    rest = cast(size, FLOAT64)
    shifter = layout_of(rest).shifter
    shifted = rest * (2 / math.pi) + shifter
    for part in _HALF_PI[size.type]:
        rest -= (shifted - shifter) * part
    rest = cast(rest, size.type)
    square = rest * rest
    sine = odd_polynomial(rest, square, coefficients.SIN)
    cosine = 1 + square * polynomial(square, coefficients.COS)
    return cast(bits_of(shifted), layout_of(size).integer), sine, cosine


def _times_sign(value: Expr, x: Expr) -> Expr:
    """Negates `value` where the sign bit of `x` is set."""
    return bitcast(bits_of(value) ^ (bits_of(x) & layout_of(x).integer.limits[0]), x.type)


def _small_arcsine(size: Expr) -> tuple[Expr, Expr]:
    """Returns whether `size` is at most 1/2, and if so asin(size), or else acos(size) / 2."""
    is_near = size <= 0.5
    square = select(is_near, size * size, 0.5 - 0.5 * size)
    sine = select(is_near, size, unary(Op.SQRT, square))
    return is_near, odd_polynomial(sine, square, coefficients.ASIN)


def _arctangent(slope: Expr, is_steep: Expr) -> Expr:
    """Computes atan(slope), or where `is_steep` atan(1 / slope), for a slope in [0, 1]."""
    angle = odd_polynomial(slope, slope * slope, coefficients.ATAN)
    return select(is_steep, _complement(angle), angle)


def _complement(angle: Expr) -> Expr:
    """Computes pi / 2 - angle, with the bits of pi that one float would lose."""
    high, low = in_parts(PI / 2, layout_of(angle).mantissa)
    return high - angle + low

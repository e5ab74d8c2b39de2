"""The elementary functions of a float32, as arithmetic without branches, so that it vectorizes.

NaN needs no test of its own: it passes through every clamp and polynomial.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.dtypes import FLOAT32, FLOAT64, INT32, INT64
from loopwright.ir.arith import bitcast, cast, const, maximum, minimum, select
from loopwright.ir.expr import Apply, Call, Expr, Op
from loopwright.passes import coefficients

# Adding one of these to a small number rounds it to a whole one, which the low bits then hold.
_SHIFTER, _SHIFTER64 = 1.5 * 2**23, 1.5 * 2**52

# A constant in two parts. The first is so short that its product with a count is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.141592651605606, 1.984187159361081e-09)
_LARGEST_REDUCED = 2.0**20  # a larger angle needs more bits of pi, and goes to the C library


def exp(x: Expr) -> Expr:
    """At the ends of the clamp, the power of two is 0 and infinity, which is the right answer.

    An exponent field cannot hold a subnormal power, so below 0 a factor is taken out of it.
    """
    rest, power = _split_exponent(_clamp(x, -104, 89), bias=127)  # the factor has that bias too
    factor = select(bitcast(x, INT32) < 0, const(2.0**-24, FLOAT32), 1)
    quotient = bitcast(bitcast(power, INT32) - bitcast(factor, INT32), FLOAT32)
    return (1 + rest * _polynomial(rest, coefficients.EXP)) * (quotient * factor)


def expm1(x: Expr) -> Expr:
    """Below 0 it is -e / (e + 1), where e is that of -x, so nothing cancels on either side."""
    rest, scale = _split_exponent(abs(_clamp(x, -20, 89)))
    e = _expm1(rest) * scale + (minimum(scale, 2.0**127) - 1)
    return copysign(select(x < 0, e / (e + 1), e), x)


def sigmoid(x: Expr) -> Expr:
    """exp is scaled down last, so that a subnormal result is kept."""
    rest, scale = _split_exponent(_clamp(x, -105, 20), bias=32)
    e = (_expm1(rest) * scale + scale) * 2.0**-32
    return e / (e + 1)


def tanh(x: Expr) -> Expr:
    """By way of exp(2|x|) - 1, whose terms are all positive, so nothing cancels near 0."""
    size = minimum(abs(x), 10)
    rest, scale = _split_exponent(size + size)
    e = _expm1(rest) * scale + (scale - 1)
    return copysign(e / (e + 2), x)


def log(x: Expr) -> Expr:
    n, f = _split_mantissa(x)
    return _if_positive(x, _natural_log(n, f))


def log1p(x: Expr) -> Expr:
    """What rounding takes from 1 + x comes back as the next term of the logarithm's series."""
    u = 1 + x
    n, f = _split_mantissa(u)
    value = _natural_log(n, f) + (x - (u - 1)) / u
    return _if_positive(u, copysign(value, x))


def log2(x: Expr) -> Expr:
    return _log_to_base(x, 2)


def log10(x: Expr) -> Expr:
    return _log_to_base(x, 10)


def erf(x: Expr) -> Expr:
    """One polynomial below 1, and another up to 4, from where the answer rounds to 1."""
    size = minimum(abs(x), 4)
    near = size + size * _polynomial(size * size, coefficients.ERF_NEAR)
    root = _polynomial(size - 1, coefficients.ERF_FAR)
    return copysign(select(size < 1, near, 1 - (root * root) * (root * root)), x)


def sin(x: Expr) -> Expr:
    return select(abs(x) < _LARGEST_REDUCED, _sine(x, 0), Call(FLOAT32, "sinf", "", (x,)))


def cos(x: Expr) -> Expr:
    return select(abs(x) < _LARGEST_REDUCED, _sine(x, 0.5), Call(FLOAT32, "cosf", "", (x,)))


def copysign(size: Expr, sign: Expr) -> Expr:
    return Apply(Op.COPYSIGN, (size, sign))


def _sine(angle: Expr, phase: float) -> Expr:
    """sin(angle + phase * pi). Near a multiple of pi, only float64 keeps enough of the rest."""
    x = cast(angle, FLOAT64)
    shifted = (x * (1 / math.pi) + phase if phase else x * (1 / math.pi)) + _SHIFTER64
    turns = shifted - _SHIFTER64 - phase
    rest = x - turns * _PI[0] - turns * _PI[1]
    value = rest * (1 + rest * rest * _polynomial(rest * rest, coefficients.SIN))
    flipped = bitcast(value, INT64) ^ (bitcast(shifted, INT64) << 63)  # an odd count negates it
    return cast(bitcast(flipped, FLOAT64), FLOAT32)


def _split_exponent(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """r in [0, ln 2] and 2 ** (n + bias), where x = n * ln 2 + r."""
    shifter = _SHIFTER + 127 + bias  # the low bits become the exponent field
    shifted = (x - 0.3465735) * (1 / math.log(2)) + shifter  # just under ln 2 / 2: 0 gives n = 0
    n = shifted - shifter
    return x - n * _LN2[0] - n * _LN2[1], bitcast(bitcast(shifted, INT32) << 23, FLOAT32)


def _split_mantissa(x: Expr) -> tuple[Expr, Expr]:
    """n and f, where x = 2 ** n * (1 + f), and 1 + f is within a factor of sqrt(2) of 1."""
    is_subnormal = x < 2.0**-126
    bits = bitcast(select(is_subnormal, x * 2.0**23, x), INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # those are the bits of sqrt(1/2)
    f = bitcast(bits - (exponent << 23), FLOAT32) - 1
    return cast(exponent, FLOAT32) - select(is_subnormal, 23.0, 0.0), f


def _natural_log(n: Expr, f: Expr) -> Expr:
    return n * _LN2[0] + (f + (f * f * _polynomial(f, coefficients.LOG) + n * _LN2[1]))


def _log_to_base(x: Expr, base: int) -> Expr:
    """The small terms are summed first, so that a power of the base gives a whole number."""
    n, f = _split_mantissa(x)
    per_bit, per_nat = _in_two_parts(math.log(2, base)), _in_two_parts(1 / math.log(base))
    small = f * (f * _polynomial(f, coefficients.LOG) * (1 / math.log(base)) + per_nat[1])
    small = small + n * per_bit[1] if per_bit[1] else small
    return _if_positive(x, n * per_bit[0] + (f * per_nat[0] + small))


def _in_two_parts(value: float) -> tuple[float, float]:
    short = round(value * 2**12) / 2**12
    return short, value - short


def _if_positive(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm`, or else the value that every logarithm has at `x`."""
    special = select(x.equal(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, special)


def _expm1(r: Expr) -> Expr:
    return r + r * r * _polynomial(r, coefficients.EXPM1)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return maximum(minimum(x, high), low)


def _polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    value: Expr = const(terms[-1], x.type)
    for term in reversed(terms[:-1]):
        value = value * x + term
    return value

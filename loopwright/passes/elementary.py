"""Float32 exp, log, tanh and the like, written as arithmetic without branches so they vectorize.

NaN needs no test of its own: it passes through every clamp and polynomial.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.dtypes import FLOAT32, FLOAT64, INT32, INT64
from loopwright.ir.arith import bitcast, cast, const, maximum, minimum, select
from loopwright.ir.expr import Apply, Call, Expr, Op
from loopwright.passes import coefficients

# Adding one of these to a small float rounds it to an integer, which is left in the low bits.
_SHIFTER, _SHIFTER64 = 1.5 * 2**23, 1.5 * 2**52

# Each has a high and a low part. The high part is short, so its product with an integer is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.141592651605606, 1.984187159361081e-09)
_LARGEST_REDUCED = 2.0**20  # a larger angle needs more bits of pi, and goes to the C library


def exp(x: Expr) -> Expr:
    """Computes exp(x). `x` is clamped to a range at whose ends the result is 0 and infinity.

    The exponent field cannot hold a subnormal power of two, so for x < 0 the power is built 2 ** 24
    too large, and then scaled down.
    """
    rest, power = _split_exponent(_clamp(x, -104, 89), bias=127)  # the factor has that bias too
    factor = select(bitcast(x, INT32) < 0, const(2.0**-24, FLOAT32), 1)
    quotient = bitcast(bitcast(power, INT32) - bitcast(factor, INT32), FLOAT32)
    return (1 + rest * _polynomial(rest, coefficients.EXP)) * (quotient * factor)


def expm1(x: Expr) -> Expr:
    """Computes exp(x) - 1. For x < 0 it is -e / (e + 1), with e = expm1(-x), so nothing cancels."""
    rest, scale = _split_exponent(abs(_clamp(x, -20, 89)))
    e = _expm1(rest) * scale + (minimum(scale, 2.0**127) - 1)
    return copysign(select(x < 0, e / (e + 1), e), x)


def sigmoid(x: Expr) -> Expr:
    """Computes sigmoid(x) as e / (e + 1). e = exp(x) is scaled down last, to keep subnormals."""
    rest, scale = _split_exponent(_clamp(x, -105, 20), bias=32)
    e = (_expm1(rest) * scale + scale) * 2.0**-32
    return e / (e + 1)


def tanh(x: Expr) -> Expr:
    """Computes tanh(x) as e / (e + 2), with e = expm1(2|x|), so that nothing cancels near 0."""
    size = minimum(abs(x), 10)
    rest, scale = _split_exponent(size + size)
    e = _expm1(rest) * scale + (scale - 1)
    return copysign(e / (e + 2), x)


def log(x: Expr) -> Expr:
    n, f = _split_mantissa(x)
    return _if_positive(x, _natural_log(n, f))


def log1p(x: Expr) -> Expr:
    """Computes log(1 + x), with a first-order correction for the rounding of 1 + x."""
    u = 1 + x
    n, f = _split_mantissa(u)
    value = _natural_log(n, f) + (x - (u - 1)) / u
    return _if_positive(u, copysign(value, x))


def log2(x: Expr) -> Expr:
    return _log_to_base(x, 2)


def log10(x: Expr) -> Expr:
    return _log_to_base(x, 10)


def erf(x: Expr) -> Expr:
    """Computes erf(x) by one polynomial below 1 and another up to 4, where erf rounds to 1."""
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
    """Computes sin(angle + phase * pi). It works in float64, to stay accurate near its zeros."""
    x = cast(angle, FLOAT64)
    shifted = (x * (1 / math.pi) + phase if phase else x * (1 / math.pi)) + _SHIFTER64
    turns = shifted - _SHIFTER64 - phase
    rest = x - turns * _PI[0] - turns * _PI[1]
    value = rest * (1 + rest * rest * _polynomial(rest * rest, coefficients.SIN))
    flipped = bitcast(value, INT64) ^ (bitcast(shifted, INT64) << 63)  # an odd count negates it
    return cast(bitcast(flipped, FLOAT64), FLOAT32)


def _split_exponent(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """Returns r and 2 ** (n + bias), such that x = n * ln 2 + r and r is in [0, ln 2]."""
    shifter = _SHIFTER + 127 + bias  # the low bits become the exponent field
    shifted = (x - 0.3465735) * (1 / math.log(2)) + shifter  # just under ln 2 / 2: 0 gives n = 0
    n = shifted - shifter
    return x - n * _LN2[0] - n * _LN2[1], bitcast(bitcast(shifted, INT32) << 23, FLOAT32)


def _split_mantissa(x: Expr) -> tuple[Expr, Expr]:
    """Returns n and f, such that x = 2 ** n * (1 + f) and 1 + f is in [sqrt(1/2), sqrt(2)]."""
    is_subnormal = x < 2.0**-126
    bits = bitcast(select(is_subnormal, x * 2.0**23, x), INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # those are the bits of sqrt(1/2)
    f = bitcast(bits - (exponent << 23), FLOAT32) - 1
    return cast(exponent, FLOAT32) - select(is_subnormal, 23.0, 0.0), f


def _natural_log(n: Expr, f: Expr) -> Expr:
    return n * _LN2[0] + (f + (f * f * _polynomial(f, coefficients.LOG) + n * _LN2[1]))


def _log_to_base(x: Expr, base: int) -> Expr:
    """Computes log(x, base). Small terms are summed first, so a power of the base is exact."""
    n, f = _split_mantissa(x)
    per_bit, per_nat = _in_two_parts(math.log(2, base)), _in_two_parts(1 / math.log(base))
    small = f * (f * _polynomial(f, coefficients.LOG) * (1 / math.log(base)) + per_nat[1])
    small = small + n * per_bit[1] if per_bit[1] else small
    return _if_positive(x, n * per_bit[0] + (f * per_nat[0] + small))


def _in_two_parts(value: float) -> tuple[float, float]:
    short = round(value * 2**12) / 2**12
    return short, value - short


def _if_positive(x: Expr, logarithm: Expr) -> Expr:
    """Adds log's special cases to `logarithm`: -inf at 0, NaN below 0, and inf at inf."""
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

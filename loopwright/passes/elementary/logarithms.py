"""The logarithms. Each splits its argument into an exponent, and a mantissa near 1."""

from __future__ import annotations

import math
from fractions import Fraction

from loopwright.dtypes import FLOAT32, FLOAT64, INT32
from loopwright.ir.arith import bitcast, cast, select
from loopwright.ir.expr import Expr
from loopwright.passes.elementary import coefficients
from loopwright.passes.elementary.floats import (
    LN2,
    LN10,
    bits_of,
    copysign,
    either,
    in_parts,
    layout_of,
    ln2_for,
    polynomial,
)

_ROOT_OF_HALF = {FLOAT32: 0x3F3504F3, FLOAT64: 0x3FE6A09E667F3BCD}  # the bits of sqrt(1/2)


def log(x: Expr) -> Expr:
    return _if_positive(x, _natural_log(x))


def log1p(x: Expr) -> Expr:
    """Computes log(1 + x), with a first-order correction for the rounding of 1 + x."""
    u = 1 + x
    return _if_positive(u, copysign(_natural_log(u) + (x - (u - 1)) / u, x))


def log2(x: Expr) -> Expr:
    return _log_to_base(x, LN2)


def log10(x: Expr) -> Expr:
    return _log_to_base(x, LN10)


def _natural_log(x: Expr) -> Expr:
    (n, f), (high, low) = _split_mantissa(x), ln2_for(x)
    return n * high + (f + (_excess(f, f) + n * low))


def _log_to_base(x: Expr, log_of_base: Fraction) -> Expr:
    """Computes log(x, base). Small terms are summed first, so a power of the base is exact."""
    n, f = _split_mantissa(x)
    per_bit, per_nat = in_parts(LN2 / log_of_base, 12), in_parts(1 / log_of_base, 12)
    small = f * (_excess(f, float(1 / log_of_base)) + per_nat[1])
    small = small + n * per_bit[1] if per_bit[1] else small
    return _if_positive(x, n * per_bit[0] + (f * per_nat[0] + small))


def _split_mantissa(x: Expr) -> tuple[Expr, Expr]:
    """Returns n and f, such that x = 2 ** n * (1 + f) and 1 + f is in [sqrt(1/2), sqrt(2)]."""
    _, places, bias = layout_of(x)
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = bits_of(select(is_subnormal, x * 2.0**places, x))
    exponent = (bits - _ROOT_OF_HALF[x.type]) >> places
    f = bitcast(bits - (exponent << places), x.type) - 1
    n = cast(cast(exponent, INT32), x.type)  # AVX2 cannot convert a vector of int64
    return n - either(is_subnormal, places, 0, like=x), f


def _excess(f: Expr, factor: Expr | float) -> Expr:
    """Returns factor * q, where log(1 + f) = f + f * q.

    In float64 a polynomial in f would need over 20 terms. So 1 + f is written as (1 + s) / (1 - s),
    whose logarithm is odd in s. Its leading term 2 * s is f - f * s.
    """
    if f.type is FLOAT32:
        return factor * f * polynomial(f, coefficients.LOG)
    s = f / (2 + f)
    return factor * (s * s * (0.5 - 0.5 * s) * polynomial(s * s, coefficients.LOG_OF_RATIO) - s)


def _if_positive(x: Expr, logarithm: Expr) -> Expr:
    """Adds log's special cases to `logarithm`: -inf at 0, NaN below 0, and inf at inf."""
    special = select(x.equal(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, special)

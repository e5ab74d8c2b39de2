"""What the elementary functions share: the layouts of floats, long constants, and polynomials."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from loopwright.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from loopwright.ir.arith import bitcast, const, maximum, minimum, select
from loopwright.ir.expr import Apply, Call, Expr, Op

LN2 = Fraction("0.6931471805599453094172321214581765680755")
LN10 = Fraction("2.3025850929940456840179914546843642076011")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582")


class Layout(NamedTuple):
    """The fields of a type of float."""

    integer: DType  # of the same width
    mantissa: int  # the number of bits below the exponent field
    bias: int  # what that field holds for 2 ** 0, which is also the greatest exponent

    @property
    def shifter(self) -> float:
        """Adding this to a small float rounds it to an integer, which is left in the low bits."""
        return 1.5 * 2.0**self.mantissa


_LAYOUTS = {FLOAT32: Layout(INT32, 23, 127), FLOAT64: Layout(INT64, 52, 1023)}


def layout_of(x: Expr) -> Layout:
    return _LAYOUTS[x.type]


def bits_of(x: Expr) -> Expr:
    return bitcast(x, layout_of(x).integer)


def in_parts(value: Fraction, *places: int) -> list[float]:
    """Splits a constant into a sum, with a part that ends at each binary place, and the rest.

    All but the last are short, so that their products with a small integer are exact.
    """
    parts = []
    for place in places:
        parts.append(Fraction(round(value * 2**place), 2**place))
        value -= parts[-1]
    return [*map(float, parts), float(value)]


def ln2_for(x: Expr) -> list[float]:
    """Returns ln 2 in two parts. The first has an exact product with any exponent of x's type."""
    return in_parts(LN2, 9 if x.type is FLOAT32 else 40)


def either(condition: Expr, then: float, otherwise: float, like: Expr) -> Expr:
    """Selects between two numbers, in the type of `like`."""
    return select(condition, const(then, like.type), otherwise)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return maximum(minimum(x, high), low)


def copysign(size: Expr, sign: Expr) -> Expr:
    return Apply(Op.COPYSIGN, (size, sign))


def is_infinite(x: Expr) -> Expr:
    return abs(x).equal(math.inf)


def from_libm(name: str, *operands: Expr) -> Expr:
    """Calls the C library's function for the operands' type, once for each lane."""
    dtype = operands[0].type
    return Call(dtype, name + "f" * (dtype is FLOAT32), "", operands)


def polynomial(x: Expr, table: Mapping[int, Sequence[float]]) -> Expr:
    """Evaluates one of `coefficients`, by Horner's rule."""
    *terms, last = table[x.type.bits]
    value: Expr = const(last, x.type)
    for term in reversed(terms):
        value = value * x + term
    return value


def odd_polynomial(x: Expr, square: Expr, table: Mapping[int, Sequence[float]]) -> Expr:
    """Returns x + x ** 3 * P(x * x), given the `square` of x."""
    return x + x * square * polynomial(square, table)

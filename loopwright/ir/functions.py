"""The table of elementwise functions: NumPy meaning, partial derivatives, and C and LLVM spelling.

The interpreter, `te`'s derivatives, `ops`, the graph and both code generators read it. To add a
function, add an `Op` and a row here. A transcendental one also needs a polynomial in
`passes/elementary/`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from loopwright.ir.expr import Op


class Math(Protocol):
    """What a partial derivative may call. `te` supplies it for expressions, `graph` for arrays.

    Each function of the table is an attribute too, as in `xp.cos(x)`.
    """

    def where(self, condition: Any, a: Any, b: Any, /) -> Any:
        """Returns `a` where `condition` holds, else `b`. Both may be evaluated."""

    def times_sign(self, g: Any, x: Any, /) -> Any:
        """Returns `g * sign(x)`."""

    def comparable(self, a: Any, b: Any, /) -> tuple[Any, Any]:
        """Returns `a` and `b` with their rounding fixed, so every stage compares them alike."""

    def known(self, x: Any, /) -> Any:
        """Returns `x` as a NumPy value if it is a constant, else None."""

    def __getattr__(self, name: str, /) -> Callable[..., Any]: ...


Partial = Callable[..., Any]
"""Takes `(xp, g, y, *operands)`, where `y` is the result, and returns `g * dy/d(operand)`."""


class Function(NamedTuple):
    """One row of the table."""

    name: str  # as in NumPy, where NumPy has it
    doc: str
    evaluate: Callable[..., Any]  # on NumPy arrays and scalars
    partials: tuple[Partial, ...] = ()  # one per operand, or none if the derivative is always 0
    c: str = ""  # the function of doubles in math.h, which CUDA has too
    llvm: str = ""  # an intrinsic, or the instructions for "float | signed | unsigned"


def _power(a: Any, b: Any) -> Any:
    """C's `pow` for floats. NumPy may take a root for `** 0.5`, which differs at -0.0 and -inf."""
    if a.dtype.kind in "iu":
        return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))
    if (is_root := b == 0.5).any():
        a = np.where(is_root & ((a == 0) | np.isinf(a)), np.abs(a), a)
    return np.power(a, b)


def _sigmoid(x: Any) -> Any:
    wide = x.astype(np.float32) if x.itemsize == 2 else x
    small = np.exp(-np.abs(wide))
    return (np.where(wide < 0, small, 1) / (1 + small)).astype(x.dtype, copy=False)


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, [np.float64])(x.astype(np.float64)).astype(x.dtype)


def _popcount(x: Any) -> Any:
    return np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype)


def _same(xp: Math, g: Any, *_: Any) -> Any:
    return g


def _if_greater(xp: Math, g: Any, a: Any, b: Any) -> Any:
    """Returns `g` where a > b, half of it at a tie, and else 0."""
    a, b = xp.comparable(a, b)
    return xp.where(a > b, g, xp.where(xp.equal(a, b), g * 0.5, 0))


def _by_base(xp: Math, g: Any, y: Any, a: Any, b: Any) -> Any:
    """Returns `g` times the derivative of `a ** b` by `a`, which is `b * a ** (b - 1)`.

    At 0 ** 0 that is 0, and cannot be differentiated again by `b`. The 0 is written as sqrt(b), so
    that such a second derivative comes out infinite, and not silently wrong.
    """
    if (n := xp.known(b)) is not None:
        is_square = not n.ndim and n == 2  # the usual case, where NumPy's `power` would be slow
        return g * b * (a if is_square else xp.power(a, (n - (n != 0)).astype(n.dtype)))
    is_corner = xp.equal(b, 0) & xp.equal(abs(1 / a), math.inf)
    factor = xp.where(is_corner, xp.sqrt(xp.where(is_corner, b, 1)), b)
    return g * factor * xp.power(xp.where(is_corner, a + 1, a), b - 1)


def _by_exponent(xp: Math, g: Any, y: Any, a: Any, b: Any) -> Any:
    """Returns `g` times the derivative of `y = a ** b` by `b`, which is `y * log(a)`.

    At a = 0 that would be 0 * inf, so `-a ** c` is used there, with c the float just below b. It
    has the same limit, as do its derivatives.
    """
    if (base := xp.known(a)) is not None and base.all():
        return g * y * xp.log(a)
    is_edge = xp.equal(a, 0) & (b > 0)
    inside = y * xp.log(xp.where(is_edge, 1, a))
    if base is not None:
        return g * inside
    below = xp.multiply(b, float(np.nextafter(*np.array([1, 0], b.dtype))))
    return g * xp.where(is_edge, -xp.power(xp.where(is_edge, a, 1), below), inside)


def _by_leg(xp: Math, g: Any, y: Any, leg: Any) -> Any:
    """Returns `g` times the derivative of `y = hypot(a, b)` by one of them, which is `leg / y`.

    At the origin it is 0. That is written as sqrt(0), which makes a second derivative NaN.
    """
    is_origin = xp.equal(y, 0)
    return g * xp.where(is_origin, xp.sqrt(y), leg / xp.where(is_origin, 1, y))


def _over_squares(xp: Math, g: Any, a: Any, b: Any) -> Any:
    """Returns `g * a / (a * a + b * b)`, even where the squares would be out of range."""
    length = xp.hypot(a, b)
    return g * (a / length / length)


def _if_signs_agree(xp: Math, g: Any, y: Any, a: Any, b: Any) -> Any:
    return xp.where(xp.equal(xp.copysign(1, a), xp.copysign(1, b)), g, -g)


# fmt: off
FUNCTIONS: dict[Op, Function] = {
    Op.ADD: Function("add", "`a + b`.", np.add, (_same, _same), llvm="fadd | add | add"),
    Op.SUB: Function("subtract", "`a - b`.", np.subtract,
        (_same, lambda xp, g, y, a, b: -g), llvm="fsub | sub | sub"),
    Op.MUL: Function("multiply", "`a * b`.", np.multiply,
        (lambda xp, g, y, a, b: g * b, lambda xp, g, y, a, b: g * a), llvm="fmul | mul | mul"),
    Op.DIV: Function("divide", "`a / b`. Integers give a float32.", np.divide,
        (lambda xp, g, y, a, b: g / b, lambda xp, g, y, a, b: -g * y / b), llvm="fdiv | | "),
    Op.FLOORDIV: Function("floor_divide", "`a // b`: the quotient, rounded down.", np.floor_divide),
    Op.MOD: Function("mod", "`a % b`: the remainder, with the sign of `b`.", np.mod,
        (_same, lambda xp, g, y, a, b: -g * xp.floor_divide(a, b))),
    Op.FMOD: Function("fmod", "The remainder with the sign of `a`, as in C.", np.fmod,
        (_same, lambda xp, g, y, a, b: -g * xp.round((a - y) / b)), "fmod", "frem | | "),
    Op.POWER: Function("power", "`a ** b`. For integers, it is rounded towards zero.", _power,
        (_by_base, _by_exponent), "pow"),
    Op.MAX: Function("maximum", "The greater of the two, or NaN if either is.", np.maximum, (
        lambda xp, g, y, a, b: _if_greater(xp, g, a, b),
        lambda xp, g, y, a, b: _if_greater(xp, g, b, a))),
    Op.MIN: Function("minimum", "The lesser of the two, or NaN if either is.", np.minimum, (
        lambda xp, g, y, a, b: _if_greater(xp, g, b, a),
        lambda xp, g, y, a, b: _if_greater(xp, g, a, b))),
    Op.NEG: Function("negative", "`-x`.", np.negative, (lambda xp, g, y, x: -g,)),
    Op.ABS: Function("abs", "The absolute value.", np.abs,
        (lambda xp, g, y, x: xp.times_sign(g, x),), "fabs"),
    Op.COPYSIGN: Function("copysign", "`a` with the sign of `b`.", np.copysign,
        (_if_signs_agree, lambda xp, g, *_: xp.where(False, g, 0)), "copysign", "@llvm.copysign"),

    Op.LT: Function("less", "`a < b`.", np.less, llvm="fcmp olt | icmp slt | icmp ult"),
    Op.LE: Function("less_equal", "`a <= b`.", np.less_equal,
        llvm="fcmp ole | icmp sle | icmp ule"),
    Op.EQ: Function("equal", "`a == b`.", np.equal, llvm="fcmp oeq | icmp eq | icmp eq"),
    Op.NE: Function("not_equal", "`a != b`.", np.not_equal, llvm="fcmp une | icmp ne | icmp ne"),

    Op.AND: Function("bitwise_and", "`a & b`, bit by bit.", np.bitwise_and, llvm=" | and | and"),
    Op.OR: Function("bitwise_or", "`a | b`, bit by bit.", np.bitwise_or, llvm=" | or | or"),
    Op.XOR: Function("bitwise_xor", "`a ^ b`, bit by bit.", np.bitwise_xor, llvm=" | xor | xor"),
    Op.NOT: Function("invert", "`~x`, of integers or bools.", np.invert),
    Op.SHL: Function("left_shift", "`a << b`.", np.left_shift),
    Op.SHR: Function("right_shift", "`a >> b`.", np.right_shift),
    Op.POPCOUNT: Function("popcount", "The number of set bits.", _popcount, llvm="@llvm.ctpop"),

    Op.FLOOR: Function("floor", "Rounds down.", np.floor, (), "floor", "@llvm.floor"),
    Op.CEIL: Function("ceil", "Rounds up.", np.ceil, (), "ceil", "@llvm.ceil"),
    Op.TRUNC: Function("trunc", "Rounds towards zero.", np.trunc, (), "trunc", "@llvm.trunc"),
    Op.ROUND: Function("round", "Rounds to the nearest integer, and a tie to even.", np.rint,
        (), "rint", "@llvm.rint"),

    Op.SQRT: Function("sqrt", "The square root.", np.sqrt,
        (lambda xp, g, y, x: g * 0.5 / y,), "sqrt", "@llvm.sqrt"),
    Op.EXP: Function("exp", "e to the power `x`.", np.exp, (lambda xp, g, y, x: g * y,), "exp"),
    Op.EXP2: Function("exp2", "2 to the power `x`, exact where `x` is whole.", np.exp2,
        (lambda xp, g, y, x: g * (y * math.log(2)),), "exp2"),
    Op.EXPM1: Function("expm1", "`exp(x) - 1`, accurate near zero.", np.expm1,
        (lambda xp, g, y, x: g * xp.exp(x),), "expm1"),
    Op.LOG: Function("log", "The natural logarithm.", np.log, (lambda xp, g, y, x: g / x,), "log"),
    Op.LOG1P: Function("log1p", "`log(1 + x)`, accurate near zero.", np.log1p,
        (lambda xp, g, y, x: g / (1 + x),), "log1p"),
    Op.LOG2: Function("log2", "The logarithm to base 2, exact at powers of 2.", np.log2,
        (lambda xp, g, y, x: g / x * (1 / math.log(2)),), "log2"),
    Op.LOG10: Function("log10", "The logarithm to base 10, exact at powers of 10.", np.log10,
        (lambda xp, g, y, x: g / x * (1 / math.log(10)),), "log10"),
    Op.SINH: Function("sinh", "The hyperbolic sine.", np.sinh,
        (lambda xp, g, y, x: g * xp.cosh(x),), "sinh"),
    Op.COSH: Function("cosh", "The hyperbolic cosine.", np.cosh,
        (lambda xp, g, y, x: g * xp.sinh(x),), "cosh"),
    Op.TANH: Function("tanh", "The hyperbolic tangent.", np.tanh,
        (lambda xp, g, y, x: g * (1 - y * y),), "tanh"),
    Op.SIGMOID: Function("sigmoid", "`1 / (1 + exp(-x))`.", _sigmoid,
        (lambda xp, g, y, x: g * (y * (1 - y)),)),
    Op.ERF: Function("erf", "The error function.", _erf,
        (lambda xp, g, y, x: g * (2 / math.sqrt(math.pi)) * xp.exp(-x * x),), "erf"),
    Op.SIN: Function("sin", "The sine of an angle in radians.", np.sin,
        (lambda xp, g, y, x: g * xp.cos(x),), "sin"),
    Op.COS: Function("cos", "The cosine of an angle in radians.", np.cos,
        (lambda xp, g, y, x: -g * xp.sin(x),), "cos"),
    Op.TAN: Function("tan", "The tangent of an angle in radians.", np.tan,
        (lambda xp, g, y, x: g * (1 + y * y),), "tan"),
    Op.ASIN: Function("arcsin", "The inverse of the sine, from -pi/2 to pi/2.", np.arcsin,
        (lambda xp, g, y, x: g / xp.sqrt((1 - x) * (1 + x)),), "asin"),
    Op.ACOS: Function("arccos", "The inverse of the cosine, from 0 to pi.", np.arccos,
        (lambda xp, g, y, x: -g / xp.sqrt((1 - x) * (1 + x)),), "acos"),
    Op.ATAN: Function("arctan", "The inverse of the tangent, from -pi/2 to pi/2.", np.arctan,
        (lambda xp, g, y, x: g / (1 + x * x),), "atan"),
    Op.ATAN2: Function("arctan2", "The angle of the point `(b, a)`, from -pi to pi.", np.arctan2, (
        lambda xp, g, y, a, b: _over_squares(xp, g, b, a),
        lambda xp, g, y, a, b: _over_squares(xp, -g, a, b)), "atan2"),
    Op.HYPOT: Function("hypot", "`sqrt(a * a + b * b)`, without overflow on the way.", np.hypot, (
        lambda xp, g, y, a, b: _by_leg(xp, g, y, a),
        lambda xp, g, y, a, b: _by_leg(xp, g, y, b)), "hypot"),

    # Only the compiler makes these.
    Op.ROUNDED: Function("rounded", "`x`, kept out of any multiply-add.", np.positive, (_same,)),
    Op.CHECKED: Function("checked", "The index `a`, checked to be below `b`.", lambda a, b: a),
}
# fmt: on

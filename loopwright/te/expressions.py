"""The functions on expressions that have no Python operator, such as `te.exp` and `te.all`."""

from __future__ import annotations

import os
from pathlib import Path

from loopwright import dtypes
from loopwright.dtypes import BOOL, INDEX, INT32
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import FALSE, Apply, Call, Expr, Op, Operand, Var
from loopwright.ir.verify import is_c_name
from loopwright.te.tensors import valid_name


def var(name: str = "n", dtype: object = "int32") -> Var:
    """Declares a symbolic size, which each call reads from its arrays, or a scalar argument."""
    element = dtypes.parse(dtype)
    return Var(INDEX if element is INT32 else element, valid_name(name))


def const(value: bool | int | float, dtype: object = None) -> Expr:
    """Converts a number to an expression. Without `dtype`, it is an int32 or a float32."""
    if isinstance(value, Expr) or not arith.is_operand(value):
        raise LoopwrightError(f"te.const takes a number, got {value!r}.")
    return arith.convert(value) if dtype is None else arith.const(value, dtypes.parse(dtype))


def if_then_else(cond: Operand, t: Operand, f: Operand) -> Expr:
    """Returns `t` where `cond` holds, else `f`. It evaluates only one, so it can guard a load."""
    return arith.select(cond, t, f)


def all(*conditions: Operand) -> Expr:
    """Whether every condition holds. Each is evaluated, whatever the others give."""
    return arith.all_of(arith.cast(arith.convert(condition), BOOL) for condition in conditions)


def any(*conditions: Operand) -> Expr:
    """Whether any condition holds. Each is evaluated, whatever the others give."""
    result = arith.convert(False)
    for condition in conditions:
        result |= arith.cast(arith.convert(condition), BOOL)
    return result


def reinterpret(dtype: object, x: Operand) -> Expr:
    """Reinterprets the bits of `x` as another type of the same width."""
    return arith.bitcast(arith.convert(x), dtypes.parse(dtype))


def call_extern(
    dtype: object, name: str, *args: Operand, library: str | os.PathLike[str] | None = None
) -> Expr:
    """Calls the C function `name`, which returns `dtype` and must have no side effects.

    It is looked for in the shared library at the path `library`, or else in this process. Its
    parameters must have the types of `args`.
    """
    if not isinstance(name, str) or not is_c_name(name):
        raise LoopwrightError(f"{name!r} cannot be the name of a C function.")
    operands = tuple(arith.cast(x, x.type.stored) for x in map(arith.convert, args))
    path = "" if library is None else str(Path(library).absolute())
    call = Call(dtypes.parse(dtype), name, path, operands)
    if halves := [x.dtype for x in (call, *operands) if x.type.is_half]:
        raise LoopwrightError(f"{name} cannot take or return {halves[0]}. Convert it to float32.")
    return call


def floordiv(a: Operand, b: Operand) -> Expr:
    """Returns `a // b`."""
    return arith.binary(Op.FLOORDIV, a, b)


def floormod(a: Operand, b: Operand) -> Expr:
    """Returns `a % b`."""
    return arith.binary(Op.MOD, a, b)


def truncdiv(a: Operand, b: Operand) -> Expr:
    """Returns the quotient rounded towards zero, as in C."""
    x, y = arith.unify(a, b)
    if x.type.is_float:
        return trunc(x / y)
    return arith.select(_roundings_differ(x, y), x // y + 1, x // y)


def fmod(a: Operand, b: Operand) -> Expr:
    """Returns the remainder with the sign of `a`, as in C."""
    x, y = arith.unify(a, b)
    if x.type.is_float:
        return Apply(Op.FMOD, (x, y))
    return arith.select(_roundings_differ(x, y), x % y - y, x % y)


def _roundings_differ(x: Expr, y: Expr) -> Expr:
    """Returns the condition that `x / y` rounds down and towards zero to different values."""
    return (((x < 0) & (y > 0)) | ((x > 0) & (y < 0))) & (x % y != 0)


def power(x: Operand, y: Operand) -> Expr:
    """Returns `x ** y`."""
    return arith.power(x, y)


def isnan(x: Operand) -> Expr:
    """Whether `x` is NaN."""
    value = arith.convert(x)
    return value != value if value.type.is_float else FALSE


def abs(x: Operand) -> Expr:
    """Returns the absolute value."""
    return arith.unary(Op.ABS, x)


def popcount(x: Operand) -> Expr:
    """Counts the bits of an integer that are set."""
    return arith.unary(Op.POPCOUNT, x)


def floor(x: Operand) -> Expr:
    """Rounds down."""
    return arith.unary(Op.FLOOR, x)


def ceil(x: Operand) -> Expr:
    """Rounds up."""
    return arith.unary(Op.CEIL, x)


def trunc(x: Operand) -> Expr:
    """Rounds towards zero."""
    return arith.unary(Op.TRUNC, x)


def round(x: Operand) -> Expr:
    """Rounds to the nearest whole number, and halves to the even one, as NumPy does."""
    return arith.unary(Op.ROUND, x)


def sqrt(x: Operand) -> Expr:
    """Returns the square root, correctly rounded."""
    return arith.unary(Op.SQRT, x)


def rsqrt(x: Operand) -> Expr:
    """Returns `1 / sqrt(x)`."""
    value = arith.convert(x)
    if value.type.is_half:  # so that it is rounded once
        return rsqrt(value.astype("float32")).astype(value.type)
    return 1 / sqrt(value)


def exp(x: Operand) -> Expr:
    """Returns e to the power `x`."""
    return arith.unary(Op.EXP, x)


def expm1(x: Operand) -> Expr:
    """Returns `exp(x) - 1`, accurately near zero."""
    return arith.unary(Op.EXPM1, x)


def log(x: Operand) -> Expr:
    """Returns the natural logarithm."""
    return arith.unary(Op.LOG, x)


def log1p(x: Operand) -> Expr:
    """Returns `log(1 + x)`, accurately near zero."""
    return arith.unary(Op.LOG1P, x)


def log2(x: Operand) -> Expr:
    """Returns the logarithm to base 2. It is exact for a power of 2."""
    return arith.unary(Op.LOG2, x)


def log10(x: Operand) -> Expr:
    """Returns the logarithm to base 10. It is exact for a power of 10."""
    return arith.unary(Op.LOG10, x)


def tanh(x: Operand) -> Expr:
    """Returns the hyperbolic tangent."""
    return arith.unary(Op.TANH, x)


def sigmoid(x: Operand) -> Expr:
    """Returns `1 / (1 + exp(-x))`, without intermediate overflow."""
    return arith.unary(Op.SIGMOID, x)


def erf(x: Operand) -> Expr:
    """Returns the error function of `x`."""
    return arith.unary(Op.ERF, x)


def sin(x: Operand) -> Expr:
    """Returns the sine of an angle in radians."""
    return arith.unary(Op.SIN, x)


def cos(x: Operand) -> Expr:
    """Returns the cosine of an angle in radians."""
    return arith.unary(Op.COS, x)

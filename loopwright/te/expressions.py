"""The functions on expressions that have no Python operator, such as `te.exp` and `te.all`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path

from loopwright import dtypes
from loopwright.dtypes import BOOL
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import FALSE, TRUE, Apply, Call, Expr, Op, Operand
from loopwright.ir.functions import FUNCTIONS
from loopwright.ir.verify import is_c_name

__all__ = [
    "abs",
    "acos",
    "all",
    "any",
    "asin",
    "atan",
    "atan2",
    "call_extern",
    "ceil",
    "clamp",
    "const",
    "copysign",
    "cos",
    "cosh",
    "div",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "hypot",
    "if_then_else",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "popcount",
    "power",
    "reinterpret",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
]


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


def div(a: Operand, b: Operand) -> Expr:
    """Divides as C does: `a / b` for floats, and `truncdiv(a, b)` for integers."""
    x, y = arith.unify(a, b)
    return x / y if x.type.is_float else truncdiv(x, y)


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


def isinf(x: Operand) -> Expr:
    """Whether `x` is an infinity of either sign."""
    value = arith.convert(x)
    return abs(value).equal(math.inf) if value.type.is_float else FALSE


def isfinite(x: Operand) -> Expr:
    """Whether `x` is neither an infinity nor NaN."""
    value = arith.convert(x)
    return abs(value) < math.inf if value.type.is_float else TRUE


def clamp(x: Operand, lo: Operand, hi: Operand) -> Expr:
    """Returns `min(max(x, lo), hi)`. So NaN stays NaN, and if `lo > hi` the result is `hi`."""
    return arith.minimum(arith.maximum(x, lo), hi)


def atan2(y: Operand, x: Operand) -> Expr:
    """The angle of the point `(x, y)`, from -pi to pi."""
    return arith.on_floats(Op.ATAN2, y, x)


def hypot(x: Operand, y: Operand) -> Expr:
    """Returns `sqrt(x * x + y * y)`, without overflow or underflow on the way."""
    return arith.on_floats(Op.HYPOT, x, y)


def copysign(x: Operand, y: Operand) -> Expr:
    """Returns `x` with the sign of `y`. -0.0 counts as negative."""
    return arith.on_floats(Op.COPYSIGN, x, y)


def rsqrt(x: Operand) -> Expr:
    """Returns `1 / sqrt(x)`."""
    value = arith.convert(x)
    if value.type.is_half:  # so that it is rounded once
        return rsqrt(value.astype("float32")).astype(value.type)
    return 1 / sqrt(value)


def _unary(op: Op) -> Callable[[Operand], Expr]:
    """Returns the function that applies `op`, with the docstring of its table row."""

    def function(x: Operand) -> Expr:
        return arith.unary(op, x)

    function.__name__ = function.__qualname__ = op.value
    function.__doc__ = FUNCTIONS[op].doc
    return function


abs = _unary(Op.ABS)
popcount = _unary(Op.POPCOUNT)
floor = _unary(Op.FLOOR)
ceil = _unary(Op.CEIL)
trunc = _unary(Op.TRUNC)
round = _unary(Op.ROUND)
sqrt = _unary(Op.SQRT)
"""The square root, correctly rounded."""
exp = _unary(Op.EXP)
exp2 = _unary(Op.EXP2)
expm1 = _unary(Op.EXPM1)
log = _unary(Op.LOG)
log1p = _unary(Op.LOG1P)
log2 = _unary(Op.LOG2)
log10 = _unary(Op.LOG10)
sinh = _unary(Op.SINH)
cosh = _unary(Op.COSH)
tanh = _unary(Op.TANH)
sigmoid = _unary(Op.SIGMOID)
"""`1 / (1 + exp(-x))`, without intermediate overflow."""
erf = _unary(Op.ERF)
sin = _unary(Op.SIN)
cos = _unary(Op.COS)
tan = _unary(Op.TAN)
asin = _unary(Op.ASIN)
acos = _unary(Op.ACOS)
atan = _unary(Op.ATAN)

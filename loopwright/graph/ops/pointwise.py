"""Primitives on each element. Operands broadcast as in NumPy, and promote as in `te`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from loopwright import dtypes, ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Array,
    Kind,
    Primitive,
    Type,
    Value,
    as_value,
    bind,
    broadcast_shapes,
    is_float,
    valid_dtype,
)
from loopwright.ir import Expr
from loopwright.ir.evaluate import converted, float_power

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)

# The kinds of dtype that a primitive takes, by NumPy's letters. V is bfloat16.
_FLOATS, _NUMBERS, _INTEGERS, _BITS, _ANY = "fV", "fViu", "iu", "iub", "fViub"


class Pointwise:
    """A function of each element. Any operand may be a Python number."""

    def __init__(
        self,
        name: str,
        evaluate: Callable[..., Any],
        define: Callable[..., Any],
        kinds: str,
        result: np.dtype[Any] | None = None,
    ) -> None:
        self.__name__, self._kinds, self._result = name, kinds, result
        self._arity: int = getattr(evaluate, "nin", None) or evaluate.__code__.co_argcount
        names = ("x", "ab")[self._arity - 1]
        self.__signature__ = Signature([Parameter(x, Parameter.POSITIONAL_ONLY) for x in names])
        self.primitive = Primitive(name, Kind.ELEMENTWISE, self._infer, evaluate, define)

    def __call__(self, *operands: Any) -> Value:
        if len(operands) != self._arity:
            raise LoopwrightError(f"{self} takes {self._arity} operands, got {len(operands)}.")
        return self._apply(*operands)

    def _apply(self, *operands: Any) -> Value:
        values = unified(operands, is_fractional=self._kinds == _FLOATS)
        if values[0].dtype.kind not in self._kinds:
            self._infer(*values)
        return bind(self.primitive, *values)

    def _infer(self, *operands: Value) -> Type:
        dtype = operands[0].dtype
        if dtype.kind not in self._kinds or any(x.dtype != dtype for x in operands):
            names = " and ".join(x.dtype.name for x in operands)
            raise LoopwrightError(f"{self} is not defined for {names}.")
        shape = broadcast_shapes(*(x.shape for x in operands))
        return Type(shape, dtype if self._result is None else self._result)

    def __repr__(self) -> str:
        return f"graph.{self.__name__}"


class Ordering(Pointwise):
    """A comparison, minimum or maximum. It goes by the true values of integers of any types.

    For example -1 is less than every uint8, although as a uint8 it is 255.
    """

    def _apply(self, *operands: Any) -> Value:
        a, b = (x if type(x) in (bool, int, float) else as_value(x) for x in operands)
        for side, (x, other) in enumerate(((a, b), (b, a))):
            if isinstance(other, int | float) or is_float(other.dtype):
                continue
            if type(x) is int and not dtypes.parse(other.dtype).holds(x):
                ranks = (0, 1 if x > 0 else -1)
                result = self.primitive.evaluate(*(ranks if side else ranks[::-1]))
                if self._result == _BOOL:
                    return np.broadcast_to(result, other.shape)
                if result == 0 and other.dtype != _BOOL:
                    return other
            elif not isinstance(x, int | float) and _loses_sign(x.dtype, other.dtype):
                first, second = unified((a, b))
                if self._result != _BOOL:
                    is_least = self.primitive.evaluate(0, 1) == 0
                    return where(less(a, b) if is_least else less(b, a), first, second)
                return self(where(x < 0, side, first), where(x < 0, 1 - side, second))
        return super()._apply(a, b)


@functools.cache
def _loses_sign(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    return dtypes.loses_sign(dtypes.parse(a), dtypes.parse(b))


def unified(operands: Sequence[Any], is_fractional: bool = False) -> list[Value]:
    """The operands as values of one dtype. A Python number takes that of the others if it can."""
    numbers = [x for x in operands if type(x) in (bool, int, float)]
    values = [x if type(x) in (bool, int, float) else as_value(x) for x in operands]
    found = {x.dtype for x in values if type(x) not in (bool, int, float)}
    dtype, *others = found or {_BOOL}
    if others:
        dtype = functools.reduce(dtypes.promote, map(dtypes.parse, found)).numpy
    if not is_float(dtype) and (is_fractional or float in map(type, numbers)):
        dtype = _FLOAT32
    elif dtype == _BOOL and int in map(type, numbers):
        dtype = np.dtype(np.int64)
    return [cast(x, dtype) for x in values]


def cast(x: Any, dtype: object) -> Value:
    """`x` as another dtype. A Python integer must fit."""
    target = valid_dtype(dtype)
    if type(x) in (bool, int, float):
        try:
            with np.errstate(over="ignore"):
                return np.asarray(float(x) if is_float(target) else x, target)
        except (OverflowError, ValueError):
            raise LoopwrightError(f"{x} does not fit in {target.name}.") from None
    value = as_value(x)
    return value if value.dtype == target else bind(CAST, value, dtype=target)


def bitcast(x: Any, dtype: object) -> Value:
    """The bits of `x` as another dtype of the same width."""
    value = as_value(x)
    return bind(BITCAST, value, dtype=_infer_bitcast(value, valid_dtype(dtype)).dtype)


def where(condition: Any, a: Any, b: Any) -> Value:
    """`a` where `condition` is nonzero, else `b`."""
    return bind(WHERE, cast(condition, _BOOL), *unified((a, b)))


def _infer_bitcast(x: Value, dtype: np.dtype[Any]) -> Type:
    if dtype.itemsize != x.dtype.itemsize or _BOOL in (dtype, x.dtype):
        raise LoopwrightError(f"the bits of {x.dtype.name} cannot be read as {dtype.name}.")
    return Type(x.shape, dtype)


def _infer_where(condition: Value, a: Value, b: Value) -> Type:
    if condition.dtype != _BOOL or a.dtype != b.dtype:
        raise LoopwrightError("where takes a bool, and two operands of one dtype.")
    return Type(broadcast_shapes(condition.shape, a.shape, b.shape), a.dtype)


CAST = Primitive(
    "cast",
    Kind.ELEMENTWISE,
    lambda x, dtype: Type(x.shape, dtype),
    lambda x, dtype: converted(x, dtypes.parse(dtype)),
    ops.cast,
)
BITCAST = Primitive(
    "bitcast",
    Kind.ELEMENTWISE,
    _infer_bitcast,
    lambda x, dtype: x.view(dtype),
    lambda x, dtype: ops.elementwise(functools.partial(te.reinterpret, dtype), x),
)
WHERE = Primitive("where", Kind.ELEMENTWISE, _infer_where, np.where, ops.where)


def _each(formula: Callable[..., Expr]) -> Callable[..., te.Tensor]:
    return functools.partial(ops.elementwise, formula)


def _widely(formula: Callable[..., Expr]) -> Callable[..., te.Tensor]:
    """For a formula of several steps, which halves take in float32."""

    def element(*xs: Expr) -> Expr:
        wide = (x.astype("float32") if x.type.is_half else x for x in xs)
        return formula(*wide).astype(xs[0].type)

    return _each(element)


def _power(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return float_power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


def _sigmoid(x: Array) -> Any:
    wide = x.astype(np.float32) if x.itemsize == 2 else x
    power = np.exp(-np.abs(wide))
    return (np.where(wide < 0, power, 1) / (1 + power)).astype(x.dtype, copy=False)


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64)).astype(x.dtype)


def _arctan2(y: Expr, x: Expr) -> Expr:
    return te.call_extern(y.type, "atan2f" if y.dtype == "float32" else "atan2", y, x)


add = Pointwise("add", np.add, ops.add, _NUMBERS)
"""`a + b`."""
subtract = Pointwise("subtract", np.subtract, ops.subtract, _NUMBERS)
"""`a - b`."""
multiply = Pointwise("multiply", np.multiply, ops.multiply, _NUMBERS)
"""`a * b`."""
divide = Pointwise("divide", np.divide, ops.divide, _FLOATS)
"""`a / b`. That of integers is a float32."""
floor_divide = Pointwise("floor_divide", np.floor_divide, ops.floor_divide, _NUMBERS)
"""`a // b`: the quotient, rounded down."""
mod = Pointwise("mod", np.mod, ops.mod, _NUMBERS)
"""`a % b`: the remainder, with the sign of `b`."""
fmod = Pointwise("fmod", np.fmod, _each(te.fmod), _NUMBERS)
"""The remainder with the sign of `a`, as in C."""
power = Pointwise("power", _power, ops.power, _NUMBERS)
"""`a ** b`. A negative power of an integer is rounded towards zero."""
maximum = Ordering("maximum", np.maximum, ops.maximum, _ANY)
"""The greater, or NaN if either is."""
minimum = Ordering("minimum", np.minimum, ops.minimum, _ANY)
"""The lesser, or NaN if either is."""
arctan2 = Pointwise("arctan2", np.arctan2, _widely(_arctan2), _FLOATS)
"""The angle of the point `(b, a)`, from -pi to pi."""

equal = Ordering("equal", np.equal, ops.equal, _ANY, _BOOL)
"""`a == b`."""
not_equal = Ordering("not_equal", np.not_equal, ops.not_equal, _ANY, _BOOL)
"""`a != b`."""
less = Ordering("less", np.less, ops.less, _ANY, _BOOL)
"""`a < b`."""
less_equal = Ordering("less_equal", np.less_equal, ops.less_equal, _ANY, _BOOL)
"""`a <= b`."""

bitwise_and = Pointwise("bitwise_and", np.bitwise_and, _each(operator.and_), _BITS)
"""`a & b`, of integers or bools."""
bitwise_or = Pointwise("bitwise_or", np.bitwise_or, _each(operator.or_), _BITS)
"""`a | b`, of integers or bools."""
bitwise_xor = Pointwise("bitwise_xor", np.bitwise_xor, _each(operator.xor), _BITS)
"""`a ^ b`, of integers or bools."""
invert = Pointwise("invert", np.invert, _each(operator.invert), _BITS)
"""`~x`, of integers or bools."""
left_shift = Pointwise("left_shift", np.left_shift, _each(operator.lshift), _INTEGERS)
"""`a << b`."""
right_shift = Pointwise("right_shift", np.right_shift, _each(operator.rshift), _INTEGERS)
"""`a >> b`."""

copy = Pointwise("copy", lambda x: x.copy(), _each(lambda x: x), _ANY)
"""`x`, in memory of its own."""
negative = Pointwise("negative", np.negative, ops.negative, _NUMBERS)
"""`-x`."""
abs = Pointwise("abs", np.abs, ops.abs, _NUMBERS)
"""The absolute value."""
floor = Pointwise("floor", np.floor, _each(te.floor), _FLOATS)
"""Rounds down."""
ceil = Pointwise("ceil", np.ceil, _each(te.ceil), _FLOATS)
"""Rounds up."""
round = Pointwise("round", np.rint, _each(te.round), _FLOATS)
"""Rounds to the nearest integer, and a tie to even."""
trunc = Pointwise("trunc", np.trunc, _each(te.trunc), _FLOATS)
"""Rounds towards zero."""
sqrt = Pointwise("sqrt", np.sqrt, ops.sqrt, _FLOATS)
"""The square root."""
exp = Pointwise("exp", np.exp, ops.exp, _FLOATS)
"""The exponential."""
expm1 = Pointwise("expm1", np.expm1, _each(te.expm1), _FLOATS)
"""`exp(x) - 1`, accurate near zero."""
log = Pointwise("log", np.log, ops.log, _FLOATS)
"""The natural logarithm."""
log1p = Pointwise("log1p", np.log1p, _each(te.log1p), _FLOATS)
"""`log(1 + x)`, accurate near zero."""
log2 = Pointwise("log2", np.log2, _each(te.log2), _FLOATS)
"""The logarithm to base 2. That of a power of 2 is exact."""
log10 = Pointwise("log10", np.log10, _each(te.log10), _FLOATS)
"""The logarithm to base 10. That of a power of 10 is exact."""
tanh = Pointwise("tanh", np.tanh, ops.tanh, _FLOATS)
"""The hyperbolic tangent."""
sigmoid = Pointwise("sigmoid", _sigmoid, ops.sigmoid, _FLOATS)
"""`1 / (1 + exp(-x))`."""
erf = Pointwise("erf", _erf, ops.erf, _FLOATS)
"""The error function."""
sin = Pointwise("sin", np.sin, ops.sin, _FLOATS)
"""The sine."""
cos = Pointwise("cos", np.cos, ops.cos, _FLOATS)
"""The cosine."""

"""Elementwise primitives. Operands broadcast as in NumPy, and promote as in `te`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from loopwright import dtypes, ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Kind,
    Operand,
    Primitive,
    Type,
    Value,
    as_value,
    bind,
    broadcast_shapes,
    is_float,
    valid_dtype,
)
from loopwright.ir.evaluate import converted
from loopwright.ir.expr import COMPARISONS, Op
from loopwright.ir.functions import FUNCTIONS, Function, Math
from loopwright.ir.sizes import Size, Undecided
from loopwright.ops.tensors.binding import on_tensors
from loopwright.ops.tensors.elementwise import function_of

__all__ = [
    "abs", "add", "arccos", "arcsin", "arctan", "arctan2", "bitcast", "bitwise_and", "bitwise_or",
    "bitwise_xor", "cast", "ceil", "copysign", "cos", "cosh", "divide", "equal", "erf", "exp",
    "exp2", "expm1", "floor", "floor_divide", "fmod", "hypot", "invert", "left_shift", "less",
    "less_equal", "log", "log1p", "log2", "log10", "maximum", "minimum", "mod", "multiply",
    "negative", "not_equal", "power", "right_shift", "round", "sigmoid", "sin", "sinh", "sqrt",
    "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)

# The kinds of dtype that a primitive takes, by NumPy's letters. V is bfloat16.
_FLOATS, _NUMBERS, _INTEGERS, _BITS, _ANY = "fV", "fViu", "iu", "iub", "fViub"

_WEAK = (bool, int, float, Size)

BY_NAME: dict[str, Pointwise] = {}


class Pointwise:
    """An elementwise primitive, as a function of values. Any operand may be a Python number."""

    def __init__(
        self,
        function: Function,
        define: Callable[..., te.Tensor],
        kinds: str,
        result: np.dtype[Any] | None = None,
    ) -> None:
        self.function, self.__name__, self.__doc__ = function, function.name, function.doc
        self._kinds, self._result = kinds, result
        self._arity = getattr(function.evaluate, "nin", 0) or function.evaluate.__code__.co_argcount
        names, only = ("x", "ab")[self._arity - 1], Parameter.POSITIONAL_ONLY
        parameters = [Parameter(name, only, annotation="Operand") for name in names]
        self.__signature__ = Signature(parameters, return_annotation="Value")
        self.primitive = Primitive(
            function.name, Kind.ELEMENTWISE, self._infer, function.evaluate, define
        )
        BY_NAME[function.name] = self

    def __call__(self, *operands: Operand) -> Value:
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

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"graph.{self.__name__}"


class Ordering(Pointwise):
    """A comparison, minimum or maximum, which compares integers of any types by their true values.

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
    """Casts the operands to one dtype. A number or a size takes the others' dtype if it can."""
    numbers = [int if type(x) is Size else type(x) for x in operands if type(x) in _WEAK]
    values = [x if type(x) in _WEAK else as_value(x) for x in operands]
    found = {x.dtype for x in values if type(x) not in _WEAK}
    dtype, *others = found or {_BOOL}
    if others:
        dtype = functools.reduce(dtypes.promote, map(dtypes.parse, found)).numpy
    if not is_float(dtype) and (is_fractional or float in numbers):
        dtype = _FLOAT32
    elif dtype == _BOOL and int in numbers:
        dtype = np.dtype(np.int64)
    return [cast(x, dtype) for x in values]


def working(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the dtype for intermediates, so that a half-precision result is rounded only once."""
    return _FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def cast(x: Operand, dtype: object) -> Value:
    """Converts `x` to another dtype. A Python integer must fit."""
    target = valid_dtype(dtype)
    if isinstance(x, int | float) and not isinstance(x, np.generic | Undecided):
        try:
            with np.errstate(over="ignore"):
                return np.asarray(float(x) if is_float(target) else x, target)
        except (OverflowError, ValueError):
            raise LoopwrightError(f"{x} does not fit in {target.name}.") from None
    value = as_value(x)
    return value if value.dtype == target else bind(CAST, value, dtype=target)


def bitcast(x: Operand, dtype: object) -> Value:
    """Reads the bits of `x` as another dtype of the same width."""
    value = as_value(x)
    return bind(BITCAST, value, dtype=_infer_bitcast(value, valid_dtype(dtype)).dtype)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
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


def _of(op: Op, kinds: str) -> Pointwise:
    """Makes the primitive for a row of the table `ir.functions`."""
    kind = Ordering if op in (*COMPARISONS, Op.MIN, Op.MAX) else Pointwise
    define = on_tensors(function_of(op), units_at_zero=True)
    return kind(FUNCTIONS[op], define, kinds, _BOOL if op in COMPARISONS else None)


add = _of(Op.ADD, _NUMBERS)
subtract = _of(Op.SUB, _NUMBERS)
multiply = _of(Op.MUL, _NUMBERS)
divide = _of(Op.DIV, _FLOATS)
floor_divide = _of(Op.FLOORDIV, _NUMBERS)
mod = _of(Op.MOD, _NUMBERS)
fmod = _of(Op.FMOD, _NUMBERS)
power = _of(Op.POWER, _NUMBERS)
negative = _of(Op.NEG, _NUMBERS)
abs = _of(Op.ABS, _NUMBERS)
copysign = _of(Op.COPYSIGN, _FLOATS)

maximum = _of(Op.MAX, _ANY)
minimum = _of(Op.MIN, _ANY)
equal = _of(Op.EQ, _ANY)
not_equal = _of(Op.NE, _ANY)
less = _of(Op.LT, _ANY)
less_equal = _of(Op.LE, _ANY)

bitwise_and = _of(Op.AND, _BITS)
bitwise_or = _of(Op.OR, _BITS)
bitwise_xor = _of(Op.XOR, _BITS)
invert = _of(Op.NOT, _BITS)
left_shift = _of(Op.SHL, _INTEGERS)
right_shift = _of(Op.SHR, _INTEGERS)

floor = _of(Op.FLOOR, _FLOATS)
ceil = _of(Op.CEIL, _FLOATS)
round = _of(Op.ROUND, _FLOATS)
trunc = _of(Op.TRUNC, _FLOATS)
sqrt = _of(Op.SQRT, _FLOATS)
exp = _of(Op.EXP, _FLOATS)
exp2 = _of(Op.EXP2, _FLOATS)
expm1 = _of(Op.EXPM1, _FLOATS)
log = _of(Op.LOG, _FLOATS)
log1p = _of(Op.LOG1P, _FLOATS)
log2 = _of(Op.LOG2, _FLOATS)
log10 = _of(Op.LOG10, _FLOATS)
sinh = _of(Op.SINH, _FLOATS)
cosh = _of(Op.COSH, _FLOATS)
tanh = _of(Op.TANH, _FLOATS)
sigmoid = _of(Op.SIGMOID, _FLOATS)
erf = _of(Op.ERF, _FLOATS)
sin = _of(Op.SIN, _FLOATS)
cos = _of(Op.COS, _FLOATS)
tan = _of(Op.TAN, _FLOATS)
arcsin = _of(Op.ASIN, _FLOATS)
arccos = _of(Op.ACOS, _FLOATS)
arctan = _of(Op.ATAN, _FLOATS)
arctan2 = _of(Op.ATAN2, _FLOATS)
hypot = _of(Op.HYPOT, _FLOATS)


# The others are not instructions of the loop IR, so they have no row in the table.


def _by_radicand(xp: Math, g: Any, y: Value, x: Value) -> Any:
    """At 0 the slope is written as sqrt(0), which is 0 too but makes a second derivative NaN."""
    is_zero = equal(x, 0)
    return g * where(is_zero, sqrt(x), divide(0.5, where(is_zero, 1, y)))


_ROOT = Function("root", "`sqrt` for a norm: its slope at 0 is 0.", np.sqrt, (_by_radicand,))
_COPY = Function("copy", "`x`, in memory of its own.", lambda x: x.copy(), (lambda xp, g, *_: g,))
_STOPPED = Function("stop_gradient", "`x`, as a constant.", lambda x: x, ())

root = Pointwise(_ROOT, ops.sqrt, _FLOATS)
stop_gradient = Pointwise(_STOPPED, functools.partial(ops.elementwise, lambda x: x), _FLOATS)
copy = Pointwise(_COPY, functools.partial(ops.elementwise, lambda x: x), _ANY)

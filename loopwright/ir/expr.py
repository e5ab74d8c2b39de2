"""Expressions, shared by every level of the IR.

Nodes are immutable and hash-consed: building the same expression twice gives the same object, so
`is` compares structure. Variables are the exception, and are equal only to themselves.

The first part of this module defines the nodes, whose constructors take operands as they are. The
second says what Python's operators build: they also convert numbers and promote types.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import lru_cache, reduce
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loopwright import dtypes
from loopwright.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64, DType
from loopwright.errors import LoopwrightError
from loopwright.ir.dag import postorder
from loopwright.ir.interning import interned
from loopwright.ir.printer import Precedence, Printer, Text

Operand: TypeAlias = "Expr | bool | int | float | np.number[Any] | np.bool_"


class Op(Enum):
    """The operations of `Apply`. Data follows NumPy: integers wrap, and floats obey IEEE 754."""

    ADD = "+"
    SUB = "-"
    MUL = "*"
    DIV = "/"  # floats only
    FLOORDIV = "//"  # rounds down; on integers, x // 0 is 0
    MOD = "%"  # takes the sign of the divisor; on integers, x % 0 is 0
    MIN = "min"  # NaN if either operand is
    MAX = "max"
    NEG = "neg"
    ABS = "abs"
    LT = "<"
    LE = "<="
    EQ = "=="
    NE = "!="
    AND = "&"  # bitwise, and so logical on bool; both operands are evaluated
    OR = "|"
    XOR = "^"
    NOT = "~"
    SHL = "<<"  # a count outside [0, bits) shifts every bit out
    SHR = ">>"
    POPCOUNT = "popcount"  # of the two's complement bits
    CHECKED = "checked"  # checked(i, n) is i, and fails the call unless 0 <= i < n
    # On floats only.
    ROUNDED = "rounded"  # the identity; it keeps a product from being fused into a multiply-add
    SQRT = "sqrt"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "round"  # halves go to the even neighbour
    FMOD = "fmod"  # takes the sign of the dividend
    COPYSIGN = "copysign"
    POWER = "power"
    EXP = "exp"
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    LOG2 = "log2"
    LOG10 = "log10"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    ATAN2 = "atan2"
    HYPOT = "hypot"

    __hash__ = object.__hash__  # Enum's own is slow, and every interned key holds an Op


ASSOCIATIVE = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR})
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
ROUNDINGS = frozenset({Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND})
TRANSCENDENTALS = frozenset(
    {Op.EXP, Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH, Op.TANH, Op.SIGMOID, Op.ERF}
    | {Op.LOG, Op.LOG1P, Op.LOG2, Op.LOG10}
    | {Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2, Op.HYPOT}
)  # no CPU has an instruction for these, and their results are not correctly rounded
_FLOAT_BINARY = frozenset({Op.DIV, Op.FMOD, Op.COPYSIGN, Op.POWER, Op.ATAN2, Op.HYPOT})
ON_FLOATS = ROUNDINGS | TRANSCENDENTALS | _FLOAT_BINARY | {Op.SQRT, Op.ROUNDED}
UNARY = (ON_FLOATS - _FLOAT_BINARY) | {Op.NEG, Op.ABS, Op.NOT, Op.POPCOUNT}
ON_INTEGERS = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR, Op.POPCOUNT, Op.CHECKED})

_INFIX = {
    **dict.fromkeys(COMPARISONS, Precedence.COMPARE),
    **dict.fromkeys((Op.ADD, Op.SUB), Precedence.SUM),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.FLOORDIV, Op.MOD), Precedence.TERM),
    **dict.fromkeys((Op.SHL, Op.SHR), Precedence.SHIFT),
    Op.OR: Precedence.BIT_OR,
    Op.XOR: Precedence.BIT_XOR,
    Op.AND: Precedence.BIT_AND,
}
_LOGICAL = {Op.OR: ("or", Precedence.OR), Op.AND: ("and", Precedence.AND)}

_serials = itertools.count()
_NO_VARIABLES: frozenset[Var] = frozenset()


def _method(op: Op) -> Callable[[Expr, Operand], Expr]:
    """Returns the method that builds `self op other`. It leaves `x * A` to the tensor `A`."""
    return lambda self, other: (
        NotImplemented if isinstance(other, Source) else binary(op, self, other)
    )


def _reflected(op: Op) -> Callable[[Expr, Operand], Expr]:
    """Returns the method that builds `other op self`."""
    return lambda self, other: binary(op, other, self)


class Expr:
    """A value. Evaluating one has no effect, except that `checked` can fail the call."""

    __slots__ = ("__weakref__", "form", "operands", "reads", "type", "variables")

    type: DType
    operands: tuple[Expr, ...]
    variables: frozenset[Var]  # the free ones; `sorted_variables` gives them in a fixed order
    reads: bool  # whether it loads, checks or calls; if so, it must stay under its guards
    form: object  # where `Linear.of` caches its answer; None until then

    def _derive(self, dtype: DType, operands: tuple[Expr, ...], *, reads: bool = False) -> None:
        """Sets the attributes that follow from a new node's operands."""
        variables = _NO_VARIABLES
        for operand in operands:
            reads = reads or operand.reads
            if not (own := operand.variables) <= variables:
                variables = own if variables <= own else variables | own
        _set(self, "type", dtype)
        _set(self, "operands", operands)
        _set(self, "variables", variables)
        _set(self, "reads", reads)
        _set(self, "form", None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles through the constructor, so that the node is shared as any other is."""
        return type(self), tuple(getattr(self, x.name) for x in fields(self) if x.init)  # type: ignore[arg-type]

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        """Returns the same kind of node over other operands."""
        return self

    @property
    def dtype(self) -> str:
        """The name of the value's type. An index reports "int32", which is what it is stored as."""
        return self.type.stored.name

    def astype(self, dtype: object) -> Expr:
        """Converts the value, as NumPy's `astype` does."""
        return cast(self, dtypes.parse(dtype))

    def equal(self, other: Operand) -> Expr:
        """Returns the condition `self == other`."""
        return binary(Op.EQ, self, other)

    __add__, __radd__ = _method(Op.ADD), _reflected(Op.ADD)
    __sub__, __rsub__ = _method(Op.SUB), _reflected(Op.SUB)
    __mul__, __rmul__ = _method(Op.MUL), _reflected(Op.MUL)
    __truediv__, __rtruediv__ = _method(Op.DIV), _reflected(Op.DIV)
    __floordiv__, __rfloordiv__ = _method(Op.FLOORDIV), _reflected(Op.FLOORDIV)
    __mod__, __rmod__ = _method(Op.MOD), _reflected(Op.MOD)
    __lshift__, __rlshift__ = _method(Op.SHL), _reflected(Op.SHL)
    __rshift__, __rrshift__ = _method(Op.SHR), _reflected(Op.SHR)
    __lt__, __gt__ = _method(Op.LT), _reflected(Op.LT)
    __le__, __ge__ = _method(Op.LE), _reflected(Op.LE)
    __and__ = __rand__ = _method(Op.AND)
    __or__ = __ror__ = _method(Op.OR)
    __xor__ = __rxor__ = _method(Op.XOR)

    def __pow__(self, other: Operand) -> Expr:
        return NotImplemented if isinstance(other, Source) else power(self, other)

    def __rpow__(self, other: int | float) -> Expr:
        return power(other, self)

    def __pos__(self) -> Expr:
        return self

    def __neg__(self) -> Expr:
        return unary(Op.NEG, self)

    def __abs__(self) -> Expr:
        return unary(Op.ABS, self)

    def __invert__(self) -> Expr:
        return unary(Op.NOT, self)

    def __eq__(self, other: Any) -> Expr:  # type: ignore[override]
        return binary(Op.EQ, self, other) if is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Expr:  # type: ignore[override]
        return binary(Op.NE, self, other) if is_operand(other) else NotImplemented

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that `np.float32(2) * x` comes here, and makes no object array

    def __bool__(self) -> bool:
        """`a == b` and `a != b` test identity, so that expressions can be found in lists."""
        match self:
            case Const(_, value):
                return bool(value)
            case Apply(Op.EQ | Op.NE as op, (a, b)):
                return (a is b) == (op is Op.EQ)
        raise LoopwrightError(
            f"`{self}` has no truth value until the kernel runs, so `if`, `and`, `or`, `not` and "
            "chains such as `0 < i < n` cannot use it.\n"
            "  Use te.all, te.any, ~, te.if_then_else, te.min or te.max."
        )

    def __repr__(self) -> str:
        return "; ".join(Printer().line("{}", self))

    def _print(self, printer: Printer) -> Text:
        raise NotImplementedError


_set = object.__setattr__


@interned
class Const(Expr):
    """A scalar constant. `type` can represent `value` exactly."""

    type: DType
    value: bool | int | float

    def __post_init__(self) -> None:
        self._derive(self.type, ())

    @staticmethod
    def _key(dtype: DType, value: bool | int | float) -> tuple[DType, str]:
        return dtype, repr(value)  # because 0.0 equals -0.0, and a NaN equals nothing

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        return int(operator.index(self.value))  # type: ignore[arg-type]

    def _digits(self) -> str:
        text = str(self.type.numpy.type(self.value) if self.type.is_float else self.value)
        return "-0.0" if text == "-0" else text  # a bfloat16 prints so, and would parse as 0

    def _print(self, printer: Printer) -> Text:
        if self.type not in (BOOL, INDEX, FLOAT32):  # the types of bare numbers, as in `te`
            return printer.call(str(self.type), self._digits())
        text = self._digits()
        return Text(text, Precedence.SIGN if text.startswith("-") else Precedence.ATOM)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Var(Expr):
    """A scalar variable, bound by a loop, a reduction or a call. Its name need not be unique."""

    type: DType
    name: str
    serial: int = field(init=False)  # orders variables by age

    def __post_init__(self) -> None:
        self._derive(self.type, ())
        _set(self, "variables", frozenset((self,)))
        _set(self, "serial", next(_serials))

    def _print(self, printer: Printer) -> Text:
        return Text(printer.name(self))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Axis(Var):
    """A variable that runs over [begin, begin + extent): a dimension of a stage, or a loop.

    `reduces` is true if its iterations may update the same element, so that they cannot run in
    parallel.
    """

    begin: Expr
    extent: Expr
    reduces: bool

    @property
    def var(self) -> Axis:
        return self

    @property
    def dom(self) -> SimpleNamespace:
        """The range, with TVM's attributes `min` and `extent`."""
        return SimpleNamespace(min=self.begin, extent=self.extent)


@interned
class Cast(Expr):
    """Converts `value`. Integers wrap; a float truncates and saturates, with NaN giving 0."""

    type: DType
    value: Expr

    def __post_init__(self) -> None:
        self._derive(self.type, (self.value,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Cast(self.type.vector(operands[0].type.lanes), operands[0])

    def _print(self, printer: Printer) -> Text:
        if isinstance(x := self.value, Const):  # `float32(1.0)` would parse as a constant
            return printer.call(self.type.name, f"{x.type}({x._digits()})")
        return printer.call(self.type.name, x)


@interned
class Bitcast(Expr):
    """Reads the bits of `value` as another type of the same width."""

    type: DType
    value: Expr

    def __post_init__(self) -> None:
        self._derive(self.type, (self.value,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Bitcast(self.type.vector(operands[0].type.lanes), operands[0])

    def _print(self, printer: Printer) -> Text:
        return printer.call("bitcast", self.type.name, self.value)


@interned
class Call(Expr):
    """Calls a C function without side effects, once for each lane.

    `library` is the path of the shared library that defines it, or "" if it is loaded already.
    """

    type: DType
    function: str
    library: str
    operands: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.type, self.operands, reads=True)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        lanes = operands[0].type.lanes if operands else 1
        return Call(self.type.vector(lanes), self.function, self.library, tuple(operands))

    def _print(self, printer: Printer) -> Text:
        library = [f"library={self.library!r}"] if self.library else []
        return printer.call("extern", self.type.name, repr(self.function), *self.operands, *library)


@interned
class Apply(Expr):
    """Applies `op`, lane by lane, to operands of one type."""

    op: Op
    operands: tuple[Expr, ...]

    def __post_init__(self) -> None:
        dtype = self.operands[0].type
        result = BOOL.vector(dtype.lanes) if self.op in COMPARISONS else dtype
        self._derive(result, self.operands, reads=self.op is Op.CHECKED)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Apply(self.op, tuple(operands))

    def _print(self, printer: Printer) -> Text:
        op, a = self.op, self.operands[0]
        if op in _INFIX:
            symbol, level = op.value, _INFIX[op]
            if a.type is BOOL:
                symbol, level = _LOGICAL.get(op, (symbol, level))
            left = printer.operand(a, level + (level is Precedence.COMPARE))
            return Text(f"{left} {symbol} {printer.operand(self.operands[1], level + 1)}", level)
        if op is Op.NOT and a.type is BOOL:
            return Text(f"not {printer.operand(a, Precedence.NOT)}", Precedence.NOT)
        if op is Op.NOT or (op is Op.NEG and not isinstance(a, Const)):
            sign = "-" if op is Op.NEG else "~"
            return Text(sign + printer.operand(a, Precedence.ATOM), Precedence.SIGN)
        return printer.call(op.value, *self.operands)


@interned
class Select(Expr):
    """`then` where `condition` holds, else `otherwise`.

    Each lane evaluates only the branch that it takes, so the condition can guard a load.
    """

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        self._derive(self.then.type, (self.condition, self.then, self.otherwise))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Select(*operands)

    def _print(self, printer: Printer) -> Text:
        test, then = (printer.operand(x, Precedence.OR) for x in (self.condition, self.then))
        return Text(f"{then} if {test} else {printer.operand(self.otherwise)}", Precedence.SELECT)


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """What a `Load` reads: a tensor, or the buffer that holds one. Elements are row-major."""

    name: str
    """The name in printed loops and in errors. It need not be unique."""
    type: DType
    extents: tuple[Expr, ...]


@interned
class Load(Expr):
    """Reads an element, or one for each lane. A single index addresses the flattened source."""

    source: Source
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        lanes = self.indices[0].type.lanes if self.indices else 1
        self._derive(self.source.type.vector(lanes), self.indices, reads=True)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Load(self.source, tuple(operands))

    def _print(self, printer: Printer) -> Text:
        return Text(printer.name(self.source) + printer.subscript(self.indices))


@dataclass(frozen=True, slots=True, eq=False)
class Combiner:
    """A reduction's function, with its identity. It must be associative and commutative.

    `results` combines two tuples of values, which the variables `left` and `right` stand for.
    """

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]

    @property
    def plain_ops(self) -> list[Op | None]:
        """For each result, ADD, MAX or MIN if it is just that operation, or else None."""
        return list(map(plain_op, self.results, self.left, self.right))

    @property
    def is_sum(self) -> bool:
        return self.plain_ops == [Op.ADD]

    @property
    def is_float_product(self) -> bool:
        """Whether it multiplies a float total by a new term: `x * y`, or `(1 + x) * (1 + y) - 1`.

        No automatic rule regroups one, as a part can overflow where the whole does not: 0 * 2 * 2…
        """
        left, right = set(self.left), set(self.right)
        return any(
            a.variables & left == {total}
            and not a.variables & right
            and b.variables & right
            and not b.variables & left
            for result, total in zip(self.results, self.left, strict=True)
            for x in postorder([result], lambda node: node.operands)
            if isinstance(x, Apply) and x.op is Op.MUL and x.type.is_float
            for a, b in itertools.permutations(x.operands)
        )


def plain_op(result: Expr, left: Expr, right: Expr) -> Op | None:
    """Returns ADD, MAX or MIN if `result` is just that operation on `left` and `right`."""
    if isinstance(result, Apply) and set(result.operands) == {left, right}:
        return result.op if result.op in (Op.ADD, Op.MAX, Op.MIN) else None
    return None


class AxisRange(NamedTuple):
    """An axis with the range [begin, begin + extent), which overrides the axis's own."""

    var: Axis
    begin: Expr
    extent: Expr


@interned
class Reduce(Expr):
    """Combines `values` over `axes`, in any order, and gives element `index` of the result.

    `begins` and `extents` repeat the axes' ranges as operands, so that rewrites can change them.
    """

    combiner: Combiner
    axes: tuple[Axis, ...]
    begins: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    values: tuple[Expr, ...]
    index: int

    def __post_init__(self) -> None:
        self._derive(self.values[self.index].type, (*self.begins, *self.extents, *self.values))
        own = (*self.combiner.results, *self.combiner.identity)
        free = self.variables.union(*(x.variables for x in own))
        bound = (*self.axes, *self.combiner.left, *self.combiner.right)
        _set(self, "variables", free.difference(bound))

    @staticmethod
    def over(combiner: Combiner, axes: Sequence[Axis], values: Sequence[Expr]) -> Reduce:
        """Returns element 0 of the reduction over the axes' own ranges."""
        begins, extents = tuple(x.begin for x in axes), tuple(x.extent for x in axes)
        return Reduce(combiner, tuple(axes), begins, extents, tuple(values), 0)

    @property
    def results(self) -> tuple[Reduce, ...]:
        """Every element of the same reduction."""
        return tuple(map(self.result, range(len(self.values))))

    @property
    def ranges(self) -> list[AxisRange]:
        return list(map(AxisRange, self.axes, self.begins, self.extents))

    def result(self, index: int) -> Reduce:
        """Returns element `index` of the same reduction."""
        return Reduce(self.combiner, self.axes, self.begins, self.extents, self.values, index)

    def with_operands(self, operands: Sequence[Expr]) -> Reduce:
        rank, flat = len(self.axes), tuple(operands)
        begins, extents, values = flat[:rank], flat[rank : 2 * rank], flat[2 * rank :]
        return Reduce(self.combiner, self.axes, begins, extents, values, self.index)

    def _print(self, printer: Printer) -> Text:
        text = printer.listed(self.values)
        for axis, begin, extent in self.ranges:
            ends = printer.listed([begin, begin + extent])
            text += f" for {printer.name(axis)} in range({ends})"
        return Text(f"{self.combiner.name}({text})" + f"[{self.index}]" * (len(self.values) > 1))


@interned
class Ramp(Expr):
    """The vector base, base + stride, base + 2 * stride and so on."""

    base: Expr
    stride: int
    lanes: int

    def __post_init__(self) -> None:
        self._derive(self.base.type.vector(self.lanes), (self.base,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Ramp(operands[0], self.stride, self.lanes)

    def _print(self, printer: Printer) -> Text:
        return printer.call("ramp", self.base, self.stride, self.lanes)


@interned
class Broadcast(Expr):
    """The vector with `value` in every lane."""

    value: Expr
    lanes: int

    def __post_init__(self) -> None:
        self._derive(self.value.type.vector(self.lanes), (self.value,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Broadcast(operands[0], self.lanes)

    def _print(self, printer: Printer) -> Text:
        return printer.call("broadcast", self.value, self.lanes)


@interned
class Shuffle(Expr):
    """Picks lanes from two vectors of one type: lane n is lane `picks[n]` of their concatenation.

    Every lane of both vectors is evaluated, even under a mask.
    """

    first: Expr
    second: Expr
    picks: tuple[int, ...]

    def __post_init__(self) -> None:
        self._derive(self.first.type.vector(len(self.picks)), (self.first, self.second))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Shuffle(operands[0], operands[1], self.picks)

    def _print(self, printer: Printer) -> Text:
        return printer.call("shuffle", self.first, self.second, *self.picks)


@lru_cache(4096, typed=True)
def index(value: int) -> Const:
    """Returns `value` as a constant of the index type."""
    return Const(INDEX, value)


def sorted_variables(expr: Expr) -> list[Var]:
    """Returns the free variables of `expr`, in the order in which they were created."""
    return sorted(expr.variables, key=lambda var: var.serial)


def size_variable(extent: Expr) -> Var | None:
    """Returns the size variable that `extent` is, ignoring a cast, or None for any other extent."""
    value = extent.value if isinstance(extent, Cast) else extent
    return value if isinstance(value, Var) and value.type.bits == INDEX.bits else None


def as_int(expr: Expr) -> int | None:
    """Returns the value of an integer constant, or None for anything else."""
    return expr.value if isinstance(expr, Const) and isinstance(expr.value, int) else None


def are_same(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    """Whether two sequences hold the same nodes. Unlike `==`, it builds no comparisons."""
    return len(a) == len(b) and all(map(operator.is_, a, b))


TRUE, FALSE = Const(BOOL, True), Const(BOOL, False)
ZERO, ONE = index(0), index(1)


# What Python's operators build. `arith` offers these functions too, with the other builders.

ON_INDICES: dict[Op, Callable[[Any, Any], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}
_ORDERINGS = COMPARISONS | {Op.MIN, Op.MAX}
_ON_BOOLS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}
_NOT_ON_BOOLS = frozenset({Op.SUB, Op.NEG, Op.FLOORDIV, Op.MOD, Op.SHL, Op.SHR, Op.POPCOUNT})
_MAX_FACTORS = 64  # an integer power up to this is written out as a product


def is_operand(value: object) -> bool:
    """Whether `value` is an expression or a number."""
    return isinstance(value, Expr | int | float | np.number | np.bool_) or _is_bfloat16(value)


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype.name == "bfloat16"


def const(value: bool | int | float, dtype: DType) -> Const:
    """Returns the constant of `dtype` nearest to `value`. It refuses an integer out of range."""
    if dtype is BOOL:
        return Const(BOOL, bool(value))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            is_huge = isinstance(value, int) and abs(value) >= 2**1023
            number = (math.inf if value > 0 else -math.inf) if is_huge else float(value)
            return Const(dtype, float(dtype.numpy.type(number)))
    low, high = dtype.limits
    if not low <= value <= high:
        raise LoopwrightError(f"{value} does not fit in {dtype}, which holds {low} to {high}.")
    return Const(dtype, int(value))


def as_scalar(value: Any) -> Any:
    """Returns the element of a tensor with no dimensions, and anything else as it is."""
    return Load(value, ()) if isinstance(value, Source) and not value.extents else value


def convert(value: object, like: DType | None = None) -> Expr:
    """Converts `value` to an expression. A number gets type `like`, but a float stays a float."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool | np.bool_):
        return Const(BOOL, bool(value))
    if isinstance(value, int | np.integer):
        return const(int(value), INDEX if like in (None, BOOL) else like)
    if isinstance(value, float | np.floating) or _is_bfloat16(value):
        return const(float(value), like if like and like.is_float else FLOAT32)  # type: ignore[arg-type]
    if isinstance(element := as_scalar(value), Expr):
        return element
    hint = getattr(value, "hint_as_operand", "")
    raise LoopwrightError(f"expected an expression or a number, got {value!r}.{hint}")


def cast(value: Expr, dtype: DType) -> Expr:
    """Converts `value` to `dtype`. A constant that fits is folded."""
    if value.type is dtype:
        return value
    if isinstance(value, Const):
        number = value.value
        if dtype is BOOL or (value.type.is_float and dtype.is_float):
            return const(number, dtype)
        low, high = (-(2**53), 2**53) if dtype.is_float else dtype.limits
        if low <= number <= high:
            return const(number, dtype)
    return Cast(dtype, value)


def unify(a: object, b: object) -> tuple[Expr, Expr]:
    """Converts two operands to their common type."""
    a, b = as_scalar(a), as_scalar(b)
    x = convert(a, b.type if isinstance(b, Expr) else None)
    y = convert(b, a.type if isinstance(a, Expr) else None)
    if x.type is y.type:
        return x, y
    common = dtypes.promote(x.type, y.type)
    # Users know axes as int32, so `i + te.const(1, "int32")` is as much an index as `i + 1`.
    if {x.type, y.type} == {INDEX, INT32} and isinstance(x if x.type is INT32 else y, Const):
        common = INDEX
    return cast(x, common), cast(y, common)


def binary(op: Op, left: Operand, right: Operand) -> Expr:
    """Applies `op` to two operands, in their common type. It folds only indices and conditions."""
    if isinstance(left, Expr) and left.type is INDEX and op in ON_INDICES:  # most calls, in passes
        other = index(right) if type(right) is int and abs(right) < 2**31 else right
        if isinstance(other, Expr) and other.type is INDEX:
            return _fold_indices(op, left, other)
    left, right = as_scalar(left), as_scalar(right)
    if op in COMPARISONS:
        left, right = _widen_index(left, right), _widen_index(right, left)
    if op in _ORDERINGS and (exact := _compare_by_value(op, left, right)) is not None:
        return exact
    a, b = unify(left, right)
    if a.type is BOOL:
        op = _ON_BOOLS.get(op, op)
    _require_type(op, a, b)
    if a.type is INDEX and op in (Op.SHL, Op.SHR):
        if (count := as_int(b)) is not None and 0 <= count < 62:
            return binary(Op.MUL if op is Op.SHL else Op.FLOORDIV, a, 1 << count)
        a, b = cast(a, INT32), cast(b, INT32)
    if a.type is INDEX:
        return _fold_indices(op, a, b)
    if a.type is BOOL and op in (Op.AND, Op.OR):
        neutral = TRUE if op is Op.AND else FALSE
        for x, y in ((a, b), (b, a)):
            if isinstance(x, Const) or x is y:
                return y if x is neutral else x
    return Apply(op, (a, b))


def _compare_by_value(op: Op, left: Operand, right: Operand) -> Expr | None:
    """Builds a comparison, minimum or maximum of integers that no common type holds.

    For example -1 is less than every uint8, although as a uint8 it is 255. Returns None for
    operands that need no such care.
    """
    for side, (x, other) in enumerate(((left, right), (right, left))):
        if not isinstance(other, Expr) or other.type.is_float:
            continue
        if isinstance(x, int | np.integer) and not other.type.holds(int(x)):
            result = ON_INDICES[op](*((0, int(x)) if side else (int(x), 0)))
            if op in COMPARISONS:
                return Const(BOOL, bool(result))
            return other if result == 0 and other.type is not BOOL else None
        if isinstance(x, Expr) and dtypes.loses_sign(x.type, other.type):
            a, b = unify(left, right)
            if op not in COMPARISONS:
                return select(binary(Op.LT, left, right), *((a, b) if op is Op.MIN else (b, a)))
            return binary(op, select(x < 0, side, a), select(x < 0, 1 - side, b))
    return None


def _widen_index(value: Operand, other: Operand) -> Operand:
    """Converts an index to int64 if it is compared with integer data, so that it cannot wrap."""
    if not (isinstance(value, Expr) and value.type is INDEX and isinstance(other, Expr)):
        return value
    is_size = other.type is INDEX or (other.type is INT32 and isinstance(other, Const))
    return value if is_size or other.type.is_float else cast(value, INT64)


def _fold_indices(op: Op, a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const) and isinstance(b, Const) and op in ON_INDICES:
        value = ON_INDICES[op](a.value, b.value)
        return Const(BOOL, bool(value)) if op in COMPARISONS else index(value)
    if (b is ZERO and op in (Op.ADD, Op.SUB)) or (b is ONE and op in (Op.MUL, Op.FLOORDIV)):
        return a
    if (a is ZERO and op is Op.ADD) or (a is ONE and op is Op.MUL):
        return b
    return Apply(op, (a, b))


def unary(op: Op, value: Operand) -> Expr:
    """Applies `op` to one operand. A function of floats converts an integer to float32 first."""
    a = convert(value)
    if op in ROUNDINGS and not a.type.is_float:
        return a
    if op in ON_FLOATS and not a.type.is_float:
        a = cast(a, FLOAT32)
    if op is Op.POPCOUNT:
        a = cast(a, a.type.stored)
    _require_type(op, a)
    if op is Op.NOT and a.type is BOOL:
        return _negate(a)
    if a.type is INDEX:
        return {Op.NEG: ZERO - a, Op.NOT: -1 - a, Op.ABS: binary(Op.MAX, a, ZERO - a)}[op]
    return a if op is Op.ABS and a.type.kind in ("uint", "bool") else Apply(op, (a,))


def power(base: Operand, exponent: Operand) -> Expr:
    """Returns `base ** exponent`. Integers wrap, and their negative powers round towards zero."""
    a, b = unify(base, exponent)
    if a.type.is_float:
        return a * a if isinstance(b, Const) and b.value == 2 else Apply(Op.POWER, (a, b))
    if (count := as_int(b)) is not None and 0 <= count <= _MAX_FACTORS:
        one: Expr = const(1, a.type)
        return reduce(operator.mul, [a] * count, one)
    a, b = (cast(x, INT32 if x.type is BOOL else x.type.stored) for x in (a, b))
    result: Expr = const(1, a.type)
    square = a
    for bit in range(b.type.bits):
        result, square = select((b >> bit) & 1, result * square, result), square * square
    return select((b < 0) & (abs(a) != 1), 0, result)


def _negate(condition: Expr) -> Expr:
    """Returns `not condition`, as the opposite comparison where there is one."""
    match condition:
        case Const(_, value):
            return Const(BOOL, not value)
        case Apply(Op.NOT, (inner,)):
            return inner
        case Apply(Op.EQ | Op.NE as op, operands):
            return Apply(Op.NE if op is Op.EQ else Op.EQ, operands)
        case Apply(Op.LT | Op.LE as op, (a, b)) if not a.type.is_float:  # NaN fails both < and >=
            return Apply(Op.LE if op is Op.LT else Op.LT, (b, a))
    return Apply(Op.NOT, (condition,))


def _require_type(op: Op, *operands: Expr) -> None:
    dtype = operands[0].type
    if op is Op.DIV and not dtype.is_float:
        problem = "divides two integers. Use // to round down, or .astype('float32') first."
    elif op in ON_INTEGERS and dtype.is_float:
        problem = f"needs integers, not {dtype}."
    elif op in _NOT_ON_BOOLS and dtype is BOOL:
        problem = "is not defined on bool. Use .astype('int32') first."
    else:
        return
    raise LoopwrightError(f"`{Apply(op, operands)}` {problem}")


def select(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    """Returns a `Select` in the common type of its branches. A constant condition is folded."""
    test = cast(convert(condition), BOOL)
    a, b = unify(then, otherwise)
    if isinstance(test, Const) or a is b:
        return a if test is TRUE else b
    return Select(test, a, b)

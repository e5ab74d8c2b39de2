"""Expressions, shared by every level of the IR.

Nodes are immutable and hash-consed: building the same expression twice gives the same object, so
`is` compares structure. Variables are the exception, and are equal only to themselves.

The constructors here take operands as they are. `arith`, and the Python operators, which call it,
also convert numbers and promote types.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from loopwright import dtypes
from loopwright.dtypes import BOOL, INDEX, DType
from loopwright.errors import LoopwrightError

if TYPE_CHECKING:
    from loopwright.ir.linear import Linear

Operand: TypeAlias = "Expr | bool | int | float | np.number[Any] | np.bool_"


class Op(Enum):
    """What `Apply` can do. Data follows NumPy: integers wrap, floats obey IEEE 754."""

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
    ROUNDED = "rounded"  # its operand, a product that no multiply-add may absorb
    SQRT = "sqrt"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "round"  # halves go to the even neighbour
    FMOD = "fmod"  # takes the sign of the dividend
    COPYSIGN = "copysign"
    POWER = "power"
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    LOG2 = "log2"
    LOG10 = "log10"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"

    __hash__ = object.__hash__  # Enum's own is slow, and every interned key holds an Op


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
ROUNDINGS = frozenset({Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND})
_LOGARITHMS = frozenset({Op.LOG, Op.LOG1P, Op.LOG2, Op.LOG10})
TRANSCENDENTALS = _LOGARITHMS | {Op.EXP, Op.EXPM1, Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS}
_FLOAT_UNARY = ROUNDINGS | TRANSCENDENTALS | {Op.SQRT, Op.ROUNDED}
UNARY = _FLOAT_UNARY | {Op.NEG, Op.ABS, Op.NOT, Op.POPCOUNT}
ON_FLOATS = _FLOAT_UNARY | {Op.DIV, Op.FMOD, Op.COPYSIGN, Op.POWER}
ON_INTEGERS = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR, Op.POPCOUNT, Op.CHECKED})

_table: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()
_serials = itertools.count()


class _HashConsed(type):
    def __call__(cls, *fields: Any) -> Any:
        if issubclass(cls, Var):
            return super().__call__(*fields)
        # As keys, 0.0 equals -0.0 and a NaN equals nothing. Their texts behave.
        key = (cls, fields[0], repr(fields[1])) if cls is Const else (cls, *fields)
        node = _table.get(key)
        if node is None:
            node = _table.setdefault(key, super().__call__(*fields))
        return node


class Expr(metaclass=_HashConsed):
    """A value. Evaluating one has no effect, except that `checked` can fail the call."""

    __slots__ = ("__weakref__", "form", "operands", "reads", "type", "variables")

    type: DType
    operands: tuple[Expr, ...]
    variables: frozenset[Var]  # the free ones; `sorted_variables` gives them in a fixed order
    reads: bool  # whether it loads, checks or calls, and so may only run where the program does
    form: Linear | None  # `Linear.of` caches its answer here

    def _derive(self, dtype: DType, operands: tuple[Expr, ...], *, reads: bool = False) -> None:
        variables: frozenset[Var] = frozenset()
        for operand in operands:
            reads = reads or operand.reads
            if not operand.variables <= variables:
                variables = variables | operand.variables if variables else operand.variables
        _set(self, "type", dtype)
        _set(self, "operands", operands)
        _set(self, "variables", variables)
        _set(self, "reads", reads)
        _set(self, "form", None)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        """The same kind of node over other operands."""
        return self

    @property
    def dtype(self) -> str:
        """The name of the type that this value has as data."""
        return self.type.stored.name

    def astype(self, dtype: object) -> Expr:
        """Converts the value, as NumPy's `astype` does."""
        return arith.cast(self, dtypes.parse(dtype))

    def equal(self, other: Operand) -> Expr:
        """`self == other`, as a condition."""
        return arith.binary(Op.EQ, self, other)

    def __add__(self, other: Operand) -> Expr:
        return arith.binary(Op.ADD, self, other)

    def __radd__(self, other: int | float) -> Expr:
        return arith.binary(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return arith.binary(Op.SUB, self, other)

    def __rsub__(self, other: int | float) -> Expr:
        return arith.binary(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return arith.binary(Op.MUL, self, other)

    def __rmul__(self, other: int | float) -> Expr:
        return arith.binary(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return arith.binary(Op.DIV, self, other)

    def __rtruediv__(self, other: int | float) -> Expr:
        return arith.binary(Op.DIV, other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return arith.binary(Op.FLOORDIV, self, other)

    def __rfloordiv__(self, other: int) -> Expr:
        return arith.binary(Op.FLOORDIV, other, self)

    def __mod__(self, other: Operand) -> Expr:
        return arith.binary(Op.MOD, self, other)

    def __rmod__(self, other: int) -> Expr:
        return arith.binary(Op.MOD, other, self)

    def __and__(self, other: Operand) -> Expr:
        return arith.binary(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return arith.binary(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return arith.binary(Op.XOR, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> Expr:
        return arith.binary(Op.SHL, self, other)

    def __rlshift__(self, other: int) -> Expr:
        return arith.binary(Op.SHL, other, self)

    def __rshift__(self, other: Operand) -> Expr:
        return arith.binary(Op.SHR, self, other)

    def __rrshift__(self, other: int) -> Expr:
        return arith.binary(Op.SHR, other, self)

    def __pow__(self, other: Operand) -> Expr:
        return arith.power(self, other)

    def __rpow__(self, other: int | float) -> Expr:
        return arith.power(other, self)

    def __pos__(self) -> Expr:
        return self

    def __neg__(self) -> Expr:
        return arith.unary(Op.NEG, self)

    def __abs__(self) -> Expr:
        return arith.unary(Op.ABS, self)

    def __invert__(self) -> Expr:
        return arith.unary(Op.NOT, self)

    def __lt__(self, other: Operand) -> Expr:
        return arith.binary(Op.LT, self, other)

    def __le__(self, other: Operand) -> Expr:
        return arith.binary(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return arith.binary(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return arith.binary(Op.LE, other, self)

    def __eq__(self, other: Any) -> Expr:  # type: ignore[override]
        return arith.binary(Op.EQ, self, other) if arith.is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Expr:  # type: ignore[override]
        return arith.binary(Op.NE, self, other) if arith.is_operand(other) else NotImplemented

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
        from loopwright.ir.printer import show

        return show(self)


_set = object.__setattr__


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Const(Expr):
    """A scalar that `type` holds exactly."""

    type: DType
    value: bool | int | float

    def __post_init__(self) -> None:
        self._derive(self.type, ())

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        return int(operator.index(self.value))  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Var(Expr):
    """A scalar bound by a loop, a reduction or a call. The name is only for people."""

    type: DType
    name: str
    serial: int = field(init=False)  # orders variables by age

    def __post_init__(self) -> None:
        self._derive(self.type, ())
        _set(self, "variables", frozenset((self,)))
        _set(self, "serial", next(_serials))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Axis(Var):
    """A variable that runs over [begin, begin + extent): a dimension of a stage, or a loop.

    It `reduces` if its iterations may touch the same element, so that they cannot run at once.
    """

    begin: Expr
    extent: Expr
    reduces: bool

    @property
    def var(self) -> Axis:
        return self

    @property
    def dom(self) -> SimpleNamespace:
        """The range, as `min` and `extent`."""
        return SimpleNamespace(min=self.begin, extent=self.extent)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Cast(Expr):
    """Converts `value`. Integers wrap; a float truncates and saturates, with NaN giving 0."""

    type: DType
    value: Expr

    def __post_init__(self) -> None:
        self._derive(self.type, (self.value,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Cast(self.type.vector(operands[0].type.lanes), operands[0])


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Bitcast(Expr):
    """Reads the bits of `value` as another type of the same width."""

    type: DType
    value: Expr

    def __post_init__(self) -> None:
        self._derive(self.type, (self.value,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Bitcast(self.type.vector(operands[0].type.lanes), operands[0])


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Call(Expr):
    """Calls a C function without side effects, once for each lane.

    `library` is the path of the shared library that has it, or "" for one that is loaded already.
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


@dataclass(frozen=True, slots=True, eq=False, repr=False)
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


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Select(Expr):
    """Each lane evaluates only the branch that it takes, so `condition` can guard a load."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        self._derive(self.then.type, (self.condition, self.then, self.otherwise))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Select(*operands)


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """Something with elements, in row-major order: a tensor, or the buffer that holds one."""

    name: str
    """What loops and errors call it. It need not be unique."""
    type: DType
    extents: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Load(Expr):
    """Reads an element, or one for each lane. A single index addresses the flattened source."""

    source: Source
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        lanes = self.indices[0].type.lanes if self.indices else 1
        self._derive(self.source.type.vector(lanes), self.indices, reads=True)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Load(self.source, tuple(operands))


@dataclass(frozen=True, slots=True, eq=False)
class Combiner:
    """An associative, commutative function of two tuples, `left` and `right`, and its identity."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.results, *self.identity)

    @property
    def plain_ops(self) -> list[Op | None]:
        """For each result, ADD, MAX or MIN if it is just that, and else None."""
        return list(map(plain_op, self.results, self.left, self.right))

    @property
    def is_sum(self) -> bool:
        return self.plain_ops == [Op.ADD]

    def __call__(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        from loopwright.ir.visit import substitute

        operands = dict(zip((*self.left, *self.right), (*left, *right), strict=True))
        return [substitute(result, operands) for result in self.results]


def plain_op(result: Expr, left: Expr, right: Expr) -> Op | None:
    """ADD, MAX or MIN, if a combiner's `result` is just that of its own two operands."""
    if isinstance(result, Apply) and set(result.operands) == {left, right}:
        return result.op if result.op in (Op.ADD, Op.MAX, Op.MIN) else None
    return None


class AxisRange(NamedTuple):
    """`var` runs over [begin, begin + extent), whatever range it was made with."""

    var: Axis
    begin: Expr
    extent: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Reduce(Expr):
    """Combines `values` over `axes`, in any order, and gives element `index` of the result.

    `begins` and `extents` restate the axes' ranges as operands, where rewrites can reach them.
    """

    combiner: Combiner
    axes: tuple[Axis, ...]
    begins: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    values: tuple[Expr, ...]
    index: int

    def __post_init__(self) -> None:
        self._derive(self.values[self.index].type, (*self.begins, *self.extents, *self.values))
        free = self.variables.union(*(x.variables for x in self.combiner.expressions))
        bound = (*self.axes, *self.combiner.left, *self.combiner.right)
        _set(self, "variables", free.difference(bound))

    @property
    def ranges(self) -> list[AxisRange]:
        return list(map(AxisRange, self.axes, self.begins, self.extents))

    def result(self, index: int) -> Reduce:
        """Another element of the same reduction."""
        return Reduce(self.combiner, self.axes, self.begins, self.extents, self.values, index)

    def with_operands(self, operands: Sequence[Expr]) -> Reduce:
        rank, flat = len(self.axes), tuple(operands)
        begins, extents, values = flat[:rank], flat[rank : 2 * rank], flat[2 * rank :]
        return Reduce(self.combiner, self.axes, begins, extents, values, self.index)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Ramp(Expr):
    """The vector base, base + stride, base + 2 * stride and so on."""

    base: Expr
    stride: int
    lanes: int

    def __post_init__(self) -> None:
        self._derive(self.base.type.vector(self.lanes), (self.base,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Ramp(operands[0], self.stride, self.lanes)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Broadcast(Expr):
    """The vector with `value` in every lane."""

    value: Expr
    lanes: int

    def __post_init__(self) -> None:
        self._derive(self.value.type.vector(self.lanes), (self.value,))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Broadcast(operands[0], self.lanes)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Shuffle(Expr):
    """Lane n is lane `picks[n]` of the two vectors, which are alike, laid end to end.

    Every lane of both is evaluated, whatever mask is around it.
    """

    first: Expr
    second: Expr
    picks: tuple[int, ...]

    def __post_init__(self) -> None:
        self._derive(self.first.type.vector(len(self.picks)), (self.first, self.second))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Shuffle(operands[0], operands[1], self.picks)


def index(value: int) -> Const:
    """`value` as a constant of the type of axes."""
    return Const(INDEX, value)


def sorted_variables(expr: Expr) -> list[Var]:
    """The free variables, oldest first."""
    return sorted(expr.variables, key=lambda var: var.serial)


def size_variable(extent: Expr) -> Var | None:
    """The variable that `extent` gives a value to, if it is just that variable."""
    value = extent.value if isinstance(extent, Cast) else extent
    return value if isinstance(value, Var) and value.type.bits == INDEX.bits else None


def as_int(expr: Expr) -> int | None:
    """The value of an integer constant, or None for anything else."""
    return expr.value if isinstance(expr, Const) and isinstance(expr.value, int) else None


TRUE, FALSE = Const(BOOL, True), Const(BOOL, False)
ZERO, ONE = index(0), index(1)

# `arith` builds these nodes, and their operators call it, so it can only be imported now.
from loopwright.ir import arith  # noqa: E402

"""Typed nodes that apply primitives, and `bind`, which applies a primitive to any kind of value.

A value is a NumPy array, which is known now, or a `Traced` one, which is not. A primitive of known
values is evaluated at once, so building a graph folds its constants and shapes.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.ir.broadcasting import broadcast
from loopwright.ir.limits import MAX_ELEMENTS, MAX_RANK
from loopwright.ir.sizes import (
    Condition,
    Size,
    Symbol,
    Undecided,
    at_least_zero,
    size_of,
    symbols_in,
)

Array: TypeAlias = np.ndarray[Any, Any]
Shape = tuple[Any, ...]  # each extent is an int or a `Size`

_USUAL = frozenset(map(np.dtype, ("float32", "float64", "int64", "bool")))
_serials = itertools.count()


class Type(NamedTuple):
    """The shape and dtype of a value."""

    shape: Shape
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


class Kind(Enum):
    """How a primitive reads its operands. Fusion looks at nothing else."""

    SOURCE = auto()  # an input or a constant
    ELEMENTWISE = auto()  # each element follows from the operands' at the same index
    VIEW = auto()  # each element is the operand's at an affine index, so readers inline it
    INDEX = auto()  # each element follows from its index and the sizes, so readers inline it
    INJECTIVE = auto()  # each element is an operand's, found by a test or a look-up
    REDUCTION = auto()
    CONTRACTION = auto()  # a sum of products
    OPAQUE = auto()  # a kernel of its own
    CONTROL = auto()  # a branch, a loop, or the reading of a size: code between the kernels
    HOST = auto()  # runs in Python, between native segments


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An operation that a node can apply. Its functions take `(*operands, **params)`."""

    name: str
    kind: Kind
    infer: Callable[..., Type]  # the type rule
    evaluate: Callable[..., Any]  # computes the result in NumPy
    define: Callable[..., Any] | None = None  # builds the result in `te`
    takes_sizes: bool = False  # whether its parameters may be symbolic
    requires: Callable[..., Iterable[Condition | bool]] | None = None  # of symbolic sizes

    def __post_init__(self) -> None:
        _primitives[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _primitive, (self.name,)

    def __repr__(self) -> str:
        return self.name


_primitives: dict[str, Primitive] = {}


def _primitive(name: str) -> Primitive:
    return _primitives[name]


PRIMITIVES: Mapping[str, Primitive] = _primitives
"""Each primitive that has been defined, by name."""


OPERATORS: dict[str, Callable[..., Any]] = {}
"""The functions behind Python's operators, by name. `graph.ops` defines them and fills this in."""


def _operator(name: str, is_swapped: bool = False) -> Callable[..., Value]:
    def apply(*operands: Any) -> Value:
        result: Value = OPERATORS[name](*operands[:: -1 if is_swapped else 1])
        return result

    return apply


class Traced:
    """A value that records what is done with it. Python's operators apply, apart from `==`."""

    __slots__ = ()
    __array_ufunc__: Any = None  # so that `array + value` comes here

    shape: Shape
    dtype: np.dtype[Any]
    level = 0  # among the operands of a primitive, the highest records it

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        raise NotImplementedError

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        params = ({"call": call, "result": n} for n in range(len(call.types)))
        return [self.record(primitive, operands, own) for own in params]

    def constant(self) -> Value:
        """Returns the value without the derivatives that it holds, or that it will be given."""
        return self

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __getitem__ = _operator("strided_slice")
    __iter__ = None

    def __bool__(self) -> bool:
        raise LoopwrightError("a node has no value until its graph runs. Choose with graph.where.")

    def __array__(self, *_: object, **__: object) -> Array:
        raise LoopwrightError("a node has no value until its graph runs, so NumPy cannot take it.")


Value: TypeAlias = Array | Traced
"""What the functions of `graph` return: a node if any operand is one, else a NumPy array."""
Operand: TypeAlias = Traced | Size | Condition | ArrayLike
"""What the functions of `graph` take: a node, an array, a number, a size or a list of numbers."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node(Traced):
    """A value in a graph: one primitive, applied to the nodes before it. It never changes.

    Python's operators and basic indexing give new nodes, apart from `==`, for which see `equal`.
    """

    primitive: Primitive
    operands: tuple[Node, ...]
    params: Mapping[str, Any]
    shape: Shape
    """The extent of each dimension: an int, or a `Size` if it is symbolic."""
    dtype: np.dtype[Any]
    """The type of the elements, as a NumPy dtype."""
    depth: int  # the longest way here from an input or a constant, not counting views
    symbols: tuple[Symbol, ...]  # those in its shape and its parameters
    serial: int  # orders nodes by age

    @staticmethod
    def of(primitive: Primitive, operands: Sequence[Node], params: Mapping[str, Any]) -> Node:
        shape, dtype = primitive.infer(*operands, **params)
        depth = max((x.depth for x in operands), default=0) + (primitive.kind is not Kind.VIEW)
        sized = (*shape, *params.values()) if primitive.takes_sizes else shape
        symbols = tuple(dict.fromkeys(symbols_in(sized)))
        parts = valid_shape(shape), dtype, depth, symbols, next(_serials)
        return Node(primitive, tuple(operands), params, *parts)

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Node:
        return Node.of(primitive, [as_node(x) for x in operands], params)

    @property
    def kind(self) -> Kind:
        return self.primitive.kind

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize

    @property
    def requirements(self) -> tuple[Condition, ...]:
        """What the symbolic sizes must satisfy for the node to have a value."""
        requires = self.primitive.requires
        found = [at_least_zero(n) for n in self.shape if type(n) is Size]
        found += requires(*self.operands, **self.params) if requires else ()
        return tuple(x for x in found if isinstance(x, Condition))

    def __repr__(self) -> str:
        return f"<Node {self.params.get('name', self.primitive)}: {type_of(self)}>"


def type_of(value: Any) -> Type:
    return Type(tuple(value.shape), value.dtype)


def bind(primitive: Primitive, *operands: Value, **params: Any) -> Value:
    """Applies a primitive: in NumPy if all operands are known, else through the highest tracer."""
    top: Traced | None = None
    for x in operands:
        if isinstance(x, Traced) and (top is None or x.level > top.level):
            top = x
    if top is not None:
        return top.record(primitive, operands, params)
    if primitive.takes_sizes and is_symbolic(tuple(params.values())):
        return Node.of(primitive, list(map(as_node, operands)), params)
    return evaluate(primitive, operands, params)


def is_symbolic(value: Any) -> bool:
    """Whether a size, or a tuple such as a shape, has any symbol in it."""
    return next(symbols_in(value), None) is not None


def evaluate(primitive: Primitive, operands: Sequence[Any], params: Mapping[str, Any]) -> Array:
    """Applies a primitive to NumPy arrays, with the errors that a node would give."""
    if (kind := primitive.kind) is Kind.INJECTIVE or kind is Kind.OPAQUE:  # NumPy checks the others
        valid_shape(primitive.infer(*operands, **params).shape)
    return (_evaluated if kind is Kind.VIEW else _quietly)(primitive, operands, params)


def _evaluated(primitive: Primitive, operands: Sequence[Any], params: Mapping[str, Any]) -> Array:
    try:
        return np.asarray(primitive.evaluate(*operands, **params))
    except (TypeError, ValueError, MemoryError) as error:
        shape = valid_shape(primitive.infer(*operands, **params).shape)
        if isinstance(error, MemoryError):
            raise LoopwrightError(f"no memory is left for a {primitive} of {shape}.") from None
        raise


_quietly = np.errstate(all="ignore")(_evaluated)


def bind_call(primitive: Primitive, call: Any, operands: Sequence[Value]) -> Sequence[Value]:
    """Like `bind`, for a `KERNEL`, `CONTROL` or `HOST` call. It returns all of the results."""
    if traced := [x for x in operands if isinstance(x, Traced)]:
        return max(traced, key=lambda x: x.level).record_call(primitive, call, operands)
    return call(*operands)  # type: ignore[no-any-return]


def _no_value(name: str, type: Type) -> Array:
    raise LoopwrightError(f"the input {name} has no value.")


INPUT = Primitive("input", Kind.SOURCE, lambda name, type: type, _no_value)
CONSTANT = Primitive("constant", Kind.SOURCE, lambda array: type_of(array), lambda array: array)


def _call(name: str, kind: Kind) -> Primitive:
    """Makes a primitive whose node is one result of a call. The call's nodes run as one step."""
    return Primitive(
        name,
        kind,
        lambda *operands, call, result: call.types[result],
        lambda *arrays, call, result: call(*arrays)[result],
        takes_sizes=True,
    )


KERNEL, HOST = _call("kernel", Kind.OPAQUE), _call("host", Kind.HOST)
CONTROL = _call("control", Kind.CONTROL)


def input(name: str, shape: Sequence[int | str | Size], dtype: object = "float32") -> Node:
    """Returns a node for an array that each run passes in, by `name` or by position.

    A string in `shape`, as in `("batch", 16)`, names a size that each run reads from its arrays.
    """
    if not isinstance(name, str):
        raise LoopwrightError(f"the name of an input must be a string, got {name!r}.")
    if isinstance(shape, list | tuple):
        shape = [size_of(Symbol(n)) if isinstance(n, str) and n else n for n in shape]
    return Node.of(INPUT, (), {"name": name, "type": Type(valid_shape(shape), valid_dtype(dtype))})


def constant(array: ArrayLike) -> Node:
    """Returns a node for a known value. An array that can still be written is copied."""
    known = as_value(array)
    if not isinstance(known, np.ndarray):
        raise LoopwrightError(f"a constant must be an array, got {array!r}.")
    if any(isinstance(x, np.ndarray) and x.flags.writeable for x in (known, known.base)):
        (own := compact(known).copy("K")).flags.writeable = False
        known = np.broadcast_to(own, known.shape)
    return Node.of(CONSTANT, (), {"array": known})


def compact(array: Array) -> Array:
    """Undoes broadcasting: cuts each axis whose stride is 0 down to one element."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def as_node(value: Any) -> Node:
    made = as_value(value) if type(value) is Size else value
    return made if isinstance(made, Node) else constant(made)


def as_value(value: Any) -> Value:
    """Converts an operand to a value. A Python float becomes a float32, and an int an int64."""
    if isinstance(value, Traced) or (type(value) is np.ndarray and value.dtype in _USUAL):
        return value
    if type(value) is Size:
        return OPERATORS["of_sizes"](value)  # type: ignore[no-any-return]
    if type(value) is Undecided:
        return OPERATORS[value.operator](*value.operands)  # type: ignore[no-any-return]
    if type(value) is Condition:
        slack = as_value(value.slack)
        return (slack >= 0) & (slack <= 0) if value.is_equality else slack >= 0
    try:
        array = np.asarray(value, np.float32 if type(value) is float else None)
    except (TypeError, ValueError) as error:
        raise LoopwrightError(f"expected a node or an array, got {value!r}.") from error
    return array.astype(valid_dtype(array.dtype), copy=False)


def valid_dtype(dtype: object) -> np.dtype[Any]:
    return _valid_dtype(dtype) if isinstance(dtype, np.dtype) else dtypes.parse(dtype).numpy


@cache
def _valid_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtypes.parse(dtype).numpy


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iub"


def integers(values: Any, what: str) -> Shape:
    """Returns a sequence of ints and sizes, or one of them, as a tuple. `what` is for the error."""
    if type(values) is tuple and set(map(type, values)) <= {int}:
        return values
    listed = values.tolist() if isinstance(values, np.ndarray) else values
    listed = listed if isinstance(listed, list | tuple | range) else (listed,)
    if not all(type(x) in (int, Size) or isinstance(x, numbers.Integral) for x in listed):
        raise LoopwrightError(f"{what} must be made of integers, got {values!r}.")
    return tuple(x if type(x) is Size else int(x) for x in listed)


def valid_shape(shape: Any) -> Shape:
    extents = integers(shape, "a shape")
    fixed = [n for n in extents if type(n) is int]
    if min(fixed, default=0) < 0:
        raise LoopwrightError(f"the shape {extents} has a negative extent.")
    if len(extents) > MAX_RANK or math.prod(filter(None, fixed)) > MAX_ELEMENTS:
        raise LoopwrightError(
            f"the shape {extents} is past the limit of {MAX_RANK} dimensions and 2**56 elements."
        )
    return extents


def as_list(value: Any) -> list[Any]:
    """Returns the items of a list or a tuple, or else `value` alone, as a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    if is_symbolic(shapes):
        return broadcast(*shapes)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise LoopwrightError(f"the shapes {listed} do not broadcast.") from None

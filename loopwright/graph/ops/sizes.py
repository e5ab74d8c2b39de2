"""Turns sizes into values, and values into sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError, SizeError
from loopwright.graph.ir.calls import SizedCall
from loopwright.graph.ir.node import (
    CONTROL,
    Array,
    Kind,
    Operand,
    Primitive,
    Shape,
    Type,
    Value,
    as_value,
    bind,
    integers,
    type_of,
    valid_shape,
)
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.views import reshape
from loopwright.ir import Expr, arith
from loopwright.ir.sizes import Condition, Dim, Symbol, size_of
from loopwright.ops.tensors.moves import piecewise

_INT64 = np.dtype(np.int64)


def arange(count: Dim) -> Value:
    """The int64 positions 0, 1, ..., count - 1."""
    (length,) = valid_shape(count)
    return bind(ARANGE, count=length)


def positions(shape: Shape) -> list[Value]:
    """Returns the positions along each axis, shaped to broadcast together, as `np.ix_` does."""
    units = [1] * len(shape)
    return [reshape(arange(n), [*units[:d], n, *units[d + 1 :]]) for d, n in enumerate(shape)]


def of_sizes(sizes: Dim | Sequence[Dim]) -> Value:
    """Returns a size as an int64 scalar, or a sequence of them as a vector."""
    vector = bind(SIZES, values=integers(sizes, "the sizes"))
    return vector if isinstance(sizes, list | tuple) else reshape(vector, ())


def as_size(x: Operand, name: str = "size") -> Dim:
    """Returns an integer scalar as an extent that shapes can have. A negative one fails the run.

    For a node, that is a new symbolic size, whose value comes from the data. Errors call it `name`.
    """
    if (value := as_value(x)).size != 1 or value.dtype.kind not in "iub":
        raise LoopwrightError(f"a size must be one integer, got {type_of(value)}.")
    symbol = Symbol.fresh(name)
    call = ReadSize(types=(Type((size_of(symbol), 0), _INT64),), defines=(symbol,))
    (carrier,) = call.bound(CONTROL, [reshape(cast(value, _INT64), ())])
    return carrier.shape[0]  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReadSize(SizedCall):
    """Finds a size in an int64 scalar. Its result is empty, of the shape (that size, 0)."""

    types: tuple[Type, ...]
    defines: tuple[Symbol, ...]

    def __call__(self, x: Array) -> Sequence[Array]:
        if x < 0:
            raise SizeError(f"{self.defines[0]} is a size, so it cannot be {x}.")
        return [np.empty((valid_shape(x)[0], 0), _INT64)]

    def __repr__(self) -> str:
        return "read_size"


def requiring(x: Value, conditions: Iterable[Condition]) -> Value:
    """Returns `x`, in a graph that fails any run whose sizes break one of the `conditions`."""
    return bind(CHECK, x, conditions=listed) if (listed := tuple(conditions)) else x


def _define_sizes(values: Sequence[Any]) -> te.Tensor:
    numbers = [arith.to_index(x, "a size").astype("int64") for x in values]
    element: Callable[[Expr], Expr] = lambda i: piecewise(i, range(len(values)), numbers)  # noqa: E731
    return te.compute((len(values),), element, name="sizes")


ARANGE = Primitive(
    "arange",
    Kind.INDEX,
    lambda count: Type((count,), _INT64),
    lambda count: np.arange(count, dtype=_INT64),
    lambda count: te.compute((count,), lambda i: i.astype("int64"), name="arange"),
    takes_sizes=True,
)
SIZES = Primitive(
    "sizes",
    Kind.INDEX,
    lambda values: Type((len(values),), _INT64),
    lambda values: np.array(values, _INT64),
    _define_sizes,
    takes_sizes=True,
)
CHECK = Primitive(
    "check",
    Kind.VIEW,
    lambda x, conditions: type_of(x),
    lambda x, conditions: x,
    takes_sizes=True,
    requires=lambda x, conditions: conditions,
)

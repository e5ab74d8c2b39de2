"""Lazy tensors, and the two ways to make one of others: element by element, and row by row."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from loopwright import te
from loopwright.dtypes import INDEX, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Axis, Expr, Tensor, arith
from loopwright.ir.expr import Operand, Var
from loopwright.ops.definitions.extents import broadcast, same
from loopwright.ops.definitions.namespace import Extent, Shape
from loopwright.te.reductions import Reducer

Index: TypeAlias = tuple[Extent, ...]


def _operator(function: Callable[..., Any], is_swapped: bool = False) -> Callable[..., Lazy]:
    return lambda *operands: elementwise(function, *operands[:: -1 if is_swapped else 1])


@dataclass(frozen=True, eq=False)
class Lazy:
    """A shape and a formula for each element. It is read as a tensor is, and stores nothing."""

    shape: Shape
    element: Callable[[Index], Operand]
    name: str = "a tensor"  # for error messages

    def __call__(self, *index: Extent) -> Expr:
        return arith.convert(self.element(index))

    @cached_property
    def type(self) -> DType:
        return self(*(Var(INDEX, "i") for _ in self.shape)).type

    @property
    def dtype(self) -> DType:
        return self.type.stored

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __lt__, __gt__ = _operator(operator.lt), _operator(operator.gt)
    __neg__ = _operator(operator.neg)


AnyTensor: TypeAlias = Tensor | Lazy


def store(x: AnyTensor, name: str) -> Tensor:
    """Returns a new stage that computes `x`."""
    stage: Tensor = te.compute(x.shape, lambda *index: x(*index), name=name)
    return stage


def elementwise(function: Callable[..., Operand], *operands: AnyTensor | Operand) -> Lazy:
    """Applies a function of expressions to each element of the operands, broadcast together.

    A number reaches `function` as it is, and so takes the type of whatever it meets.
    """
    if not callable(function):
        raise LoopwrightError(f"the first argument must be a function, got {function!r}.")
    tensors = [x for x in operands if isinstance(x, AnyTensor)]
    shape = broadcast(*(x.shape for x in tensors))

    def element(index: Index) -> Operand:
        return function(*(at(x, index, shape) if isinstance(x, AnyTensor) else x for x in operands))

    return Lazy(shape, element, tensors[0].name if tensors else "a number")


def at(x: AnyTensor, index: Index, shape: Shape) -> Expr:
    """Returns the element at `index` of `x` broadcast to `shape`."""
    own = zip(x.shape, shape[len(shape) - x.ndim :], index[len(index) - x.ndim :], strict=True)
    return x(*(i if same(size, wanted) else 0 for size, wanted, i in own))


def per_row(
    x: AnyTensor,
    axes: Sequence[int],
    keepdims: bool,
    value: Callable[[Index, Sequence[Axis]], Expr],
) -> Lazy:
    """Returns a value for each row of `x`: each set of elements that differ only along `axes`.

    `value` takes an index that runs along the row, and the reduce axes in that index.
    """
    along = reduce_axes([size for d, size in enumerate(x.shape) if d in axes])
    kept = [d for d in range(x.ndim) if keepdims or d not in axes]

    def element(row: Index) -> Expr:
        index = dict(zip(kept, row, strict=True)) | dict(zip(sorted(axes), along, strict=True))
        return value(tuple(index[d] for d in range(x.ndim)), along)

    return Lazy(tuple(1 if d in axes else x.shape[d] for d in kept), element)


def reduce_axes(shape: Sequence[Extent]) -> tuple[Axis, ...]:
    """Returns an axis to reduce over for each extent."""
    names = ["k"] if len(shape) == 1 else [f"k{d}" for d in range(len(shape))]
    return tuple(map(te.reduce_axis, [(0, size) for size in shape], names))


def over(reducer: Reducer, term: Expr, axes: Sequence[Axis]) -> Expr:
    """Reduces `term` over `axes`, of which there may be none."""
    return reducer(term, axis=axes) if axes else term

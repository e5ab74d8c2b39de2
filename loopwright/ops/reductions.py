"""Reductions over one axis, a tuple of them, or with `axis=None` all of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

from loopwright import dtypes, te
from loopwright.dtypes import BOOL, INT64, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Axis, Expr, Tensor, arith
from loopwright.ops._arguments import Axes, checked, described, one_axis, some_axes
from loopwright.ops._extents import Index, extent, ravel, same
from loopwright.ops._precision import floating, for_product, for_running_sum, limit, working
from loopwright.ops._stages import Rows, over, reader, running, squared
from loopwright.ops.shapes import flatten
from loopwright.te.reductions import Reducer

_Candidate = tuple[Expr, Expr]  # a position, and the value there

_product = te.comm_reducer(operator.mul, lambda dtype: 1, "prod")


@checked
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "sum") -> Tensor:
    """The sum. That of integers or bools has 64 bits."""
    return _reduce(te.sum, x, _rows(x, axis, keepdims), _total_type(x), name)


@checked
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "prod") -> Tensor:
    """The product. That of integers or bools has 64 bits.

    Floats are multiplied in float64, since a part of the product may leave their range.
    """
    dtype = _total_type(x)
    factor = reader(x, for_product(dtype))
    return _rows(x, axis, keepdims).reduce(_product, factor, name, lambda y: y.astype(dtype))


@checked
def min(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "min") -> Tensor:
    """The least element, or NaN if there is one."""
    return _choose(lambda i, axes: over(te.min, x(*i), axes), x, axis, keepdims, name)


@checked
def max(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "max") -> Tensor:
    """The greatest element, or NaN if there is one."""
    return _choose(lambda i, axes: over(te.max, x(*i), axes), x, axis, keepdims, name)


@checked
def any(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "any") -> Tensor:
    """Whether any element is nonzero."""
    return _reduce(te.max, x, _rows(x, axis, keepdims), BOOL, name)


@checked
def all(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "all") -> Tensor:
    """Whether every element is nonzero."""
    return _reduce(te.min, x, _rows(x, axis, keepdims), BOOL, name)


@checked
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "mean") -> Tensor:
    """The mean. That of integers is a float32."""
    rows, dtype = _rows(x, axis, keepdims), floating(x.type)
    term = reader(x, working(dtype))
    return rows.reduce(te.sum, term, name, lambda total: (total / rows.length).astype(dtype))


@checked
def var(
    x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0, name: str = "var"
) -> Tensor:
    """The sum of the squared differences from the mean, over their count less `ddof`."""
    rows, dtype = _rows(x, axis, keepdims), floating(x.type)
    difference = Rows(x.shape, rows.axes).centered(reader(x, working(dtype)), f"{name}.mean")
    count = arith.maximum(arith.convert(rows.length).astype(working(dtype)) - ddof, 0)
    return rows.reduce(te.sum, squared(difference), name, lambda t: (t / count).astype(dtype))


@checked
def argmax(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "argmax") -> Tensor:
    """The int64 position of the first NaN, or else of the first greatest element.

    Over several axes, positions count in row-major order.
    """
    return _choose(partial(_position, _argmax, x), x, axis, keepdims, name)


@checked
def argmin(x: Tensor, axis: Axes = None, keepdims: bool = False, *, name: str = "argmin") -> Tensor:
    """As `argmax`, for the least element."""
    return _choose(partial(_position, _argmin, x), x, axis, keepdims, name)


@checked
def cumsum(x: Tensor, axis: int | None = None, *, name: str = "cumsum") -> Tensor:
    """The running sum along `axis`, or along all of `x` flattened. Types are as for `sum`.

    A long one is added up in float64, so that it does not drift.
    """
    if axis is None:
        x, axis = flatten(x, name=f"{name}.flat"), 0
    along, dtype = one_axis(axis, x.ndim), _total_type(x)
    return running(operator.add, 0, x, along, for_running_sum(dtype, x.shape[along]), dtype, name)


def _rows(x: Tensor, axis: Axes, keepdims: bool) -> Rows:
    return Rows(x.shape, some_axes(axis, x.ndim), keepdims)


def _choose(
    best: Callable[[Index, Sequence[Axis]], Expr], x: Tensor, axis: Axes, keepdims: bool, name: str
) -> Tensor:
    """An empty row has nothing to choose. If its length is symbolic, it is the call that fails."""
    if same((rows := _rows(x, axis, keepdims)).length, 0):
        raise LoopwrightError(f"{described(x)} has no element to choose along axis={axis}.")

    def element(index: Index, axes: Sequence[Axis]) -> Expr:
        chosen, first = best(index, axes), rows.first(index)
        is_filled = te.all(*(size > 0 for size in rows.extents))
        return te.if_then_else(is_filled, chosen, x(*first).astype(chosen.type))  # out of range

    return rows.stage(element, name)


def _total_type(x: Tensor) -> DType:
    if x.type.is_float:
        return x.type
    return dtypes.parse("uint64") if x.type.kind == "uint" else INT64


def _reduce(reducer: Reducer, x: Tensor, rows: Rows, dtype: DType, name: str) -> Tensor:
    return rows.reduce(reducer, reader(x, working(dtype)), name, lambda total: total.astype(dtype))


def _position(reducer: Reducer, x: Tensor, index: Index, axes: Sequence[Axis]) -> Expr:
    position = arith.convert(ravel(axes, [extent(k.extent) for k in axes])).astype(INT64)
    return reducer((position, x(*index)), axis=axes)[0] if axes else position


def _better(beats: Callable[[Expr, Expr], Expr], x: _Candidate, y: _Candidate) -> _Candidate:
    """Ties go by position and not by operand, so that a schedule may combine in any order."""
    (i, a), (j, b) = x, y

    def wins(a: Expr, b: Expr) -> Expr:
        return beats(a, b) | (te.isnan(a) & ~te.isnan(b))

    is_first = wins(a, b) | (~wins(b, a) & (i < j))
    return te.if_then_else(is_first, i, j), te.if_then_else(is_first, a, b)


def _loser(upper: bool, position: str, value: str) -> _Candidate:
    return te.max_value(position), limit(dtypes.parse(value), upper)


_argmax = Reducer(partial(_better, operator.gt), partial(_loser, False), "argmax")
_argmin = Reducer(partial(_better, operator.lt), partial(_loser, True), "argmin")

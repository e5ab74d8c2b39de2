"""Primitives that reduce a tensor along one axis, a tuple of them, or with `axis=None` all."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

from loopwright import dtypes, te
from loopwright.dtypes import BOOL, FLOAT64, INT64, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Axis, Expr, arith
from loopwright.ops.definitions.arguments import Axes, described, some_axes
from loopwright.ops.definitions.extents import extent, product, replaced, same, surely
from loopwright.ops.definitions.namespace import Namespace
from loopwright.ops.definitions.precision import for_running_sum, working
from loopwright.ops.definitions.shapes import along_or_flat
from loopwright.ops.tensors.lazy import AnyTensor, Index, Lazy, over, per_row, store
from loopwright.ops.tensors.views import ravel
from loopwright.te.reductions import Reducer

_Candidate = tuple[Expr, Expr]  # a position, and the value there

_SHORT_ROW = 1024
_product = te.comm_reducer(operator.mul, lambda dtype: 1, "prod")


def reduce(
    reducer: Reducer, x: AnyTensor, axis: Axes, keepdims: bool, dtype: DType | None = None
) -> Lazy:
    """Reduces `x` to a result of type `dtype`, which by default is its own."""
    result = dtype or x.type
    # A partial product may leave a float's range although the whole product does not.
    wide = FLOAT64 if reducer is _product and result.is_float else working(result)

    def total(index: Index, along: Sequence[Axis]) -> Expr:
        return over(reducer, x(*index).astype(wide), along).astype(result)

    return per_row(x, some_axes(axis, x.ndim), keepdims, total)


def sum(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """The sum. Integers and bools give 64 bits."""
    return reduce(te.sum, x, axis, keepdims, _total_type(x))


def prod(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """The product. Integers and bools give 64 bits, and floats are multiplied in float64."""
    return reduce(_product, x, axis, keepdims, _total_type(x))


def any(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """Whether any element is nonzero."""
    return reduce(te.max, x, axis, keepdims, BOOL)


def all(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """Whether every element is nonzero."""
    return reduce(te.min, x, axis, keepdims, BOOL)


def min(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """The least element, or NaN if there is one."""
    return _choose(lambda i, along: over(te.min, x(*i), along), x, axis, keepdims)


def max(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """The greatest element, or NaN if there is one."""
    return _choose(lambda i, along: over(te.max, x(*i), along), x, axis, keepdims)


def argmax(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """The int64 position of the first NaN, or else of the first greatest element.

    Over several axes, positions count in row-major order.
    """
    return _choose(partial(_position, _argmax, x), x, axis, keepdims)


def argmin(x: AnyTensor, axis: Axes = None, keepdims: bool = False) -> Lazy:
    """Like `argmax`, for the least element."""
    return _choose(partial(_position, _argmin, x), x, axis, keepdims)


def center(x: AnyTensor, axes: Sequence[int]) -> Lazy:
    """Returns the mean along `axes`, accurate enough to subtract.

    Of a nearly constant row, a norm keeps only the error of the mean, and scales it up. So a long
    row is added up in float64. That would make the norm of a short row 30% slower, so there it sums
    differences from the first element, which errs by at most sqrt(length) units in the last place.
    """
    length = product(x.shape[d] for d in axes)

    def mean(index: Index, along: Sequence[Axis]) -> Expr:
        if not (surely(length > 0) and surely(length <= _SHORT_ROW)):
            return (over(te.sum, x(*index).astype(FLOAT64), along) / length).astype(x.type)
        pivot = x(*_first_of_row(index, axes))
        return pivot + over(te.sum, x(*index) - pivot, along) / length

    return per_row(x, axes, True, mean)


def cumsum(xp: Namespace, x: AnyTensor, axis: int | None = None) -> Lazy:
    """The running sum along `axis`, or along all of `x` flattened. Types are as for `sum`.

    A long one is added up in float64, so that it does not drift.
    """
    (x, along), dtype = along_or_flat(xp, x, axis), _total_type(x)
    totals = running(operator.add, 0, x, along, for_running_sum(dtype, x.shape[along]), xp.name)
    result: Lazy = xp.cast(totals, dtype)
    return result


def running(
    combine: Callable[[Expr, Expr], Expr],
    identity: int,
    x: AnyTensor,
    along: int,
    dtype: DType,
    name: str,
) -> Lazy:
    """Combines each element with all those before it along an axis, in order and in `dtype`."""
    # Row t holds the total of the first t terms, so that an empty axis needs no case of its own.
    others = replaced(x.shape, along)
    state = te.placeholder((x.shape[along] + 1, *others), dtype, f"{name}.state")

    def step(index: Index) -> Expr:
        last, rest = index[0] - 1, index[1:]
        return combine(state(last, *rest), x(*rest[:along], last, *rest[along:]).astype(dtype))

    first = store(Lazy((1, *others), lambda _: te.const(identity, dtype)), f"{name}.init")
    later = store(Lazy(state.shape, step), f"{name}.step")
    totals = te.scan(first, later, state, name=f"{name}.scan")
    return Lazy(x.shape, lambda i: totals(i[along] + 1, *replaced(i, along)))


def _choose(
    best: Callable[[Index, Sequence[Axis]], Expr], x: AnyTensor, axis: Axes, keepdims: bool
) -> Lazy:
    """Picks from each row. An empty row is an error: at the call, if its length is symbolic."""
    axes = some_axes(axis, x.ndim)
    if same(product(x.shape[d] for d in axes), 0):
        raise LoopwrightError(f"{described(x)} has no element to choose along axis={axis}.")

    def element(index: Index, along: Sequence[Axis]) -> Expr:
        chosen, is_filled = best(index, along), te.all(*(x.shape[d] > 0 for d in sorted(axes)))
        out_of_range = x(*_first_of_row(index, axes)).astype(chosen.type)
        return te.if_then_else(is_filled, chosen, out_of_range)

    return per_row(x, axes, keepdims, element)


def _first_of_row(index: Index, axes: Sequence[int]) -> Index:
    return tuple(0 if d in axes else i for d, i in enumerate(index))


def _total_type(x: AnyTensor) -> DType:
    if x.type.is_float:
        return x.type
    return dtypes.parse("uint64") if x.type.kind == "uint" else INT64


def _position(reducer: Reducer, x: AnyTensor, index: Index, axes: Sequence[Axis]) -> Expr:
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
    """Returns the identity of `_better`: a candidate that every real one beats."""
    return te.max_value(position), arith.limit(dtypes.parse(value), upper)


_argmax = Reducer(partial(_better, operator.gt), partial(_loser, False), "argmax")
_argmin = Reducer(partial(_better, operator.lt), partial(_loser, True), "argmin")

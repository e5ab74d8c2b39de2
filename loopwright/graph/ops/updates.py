"""The primitive that replaces a block of an array. It is in place if nothing reads the old one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Kind, Operand, Primitive, Type, Value, as_value, bind
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.sizes import as_size
from loopwright.graph.ops.views import Span, as_slices
from loopwright.ir.sizes import Condition, Size, at_least_zero


def dynamic_update_slice(x: Operand, update: Operand, starts: Sequence[Operand]) -> Value:
    """`x`, with `update` in the block that begins at `starts`. The block must lie inside `x`.

    A start is an int, a size, or an integer scalar that the graph computes.
    """
    value, new = as_value(x), as_value(update)
    if not isinstance(starts, list | tuple) or not len(starts) == value.ndim == new.ndim:
        raise LoopwrightError(
            f"an update of {value.shape} needs that rank and a start for each axis, "
            f"got {new.shape} and {starts!r}."
        )
    known = tuple(n if type(n) in (int, Size) else as_size(n, "start") for n in starts)
    return bind(UPDATE_SLICE, value, cast(new, value.dtype), starts=known)


def spans_of(update: Any, starts: Sequence[Any]) -> list[Span]:
    return list(map(Span, starts, update.shape))


def _inside(x: Value, update: Value, starts: Sequence[Any]) -> Iterator[Condition | bool]:
    for start, length, extent in zip(starts, update.shape, x.shape, strict=True):
        yield from map(at_least_zero, (start, extent - start - length))


def _infer(x: Value, update: Value, starts: Sequence[Any]) -> Type:
    if x.dtype != update.dtype or any(fits is False for fits in _inside(x, update, starts)):
        raise LoopwrightError(f"an update of {update.shape} at {starts} is outside {x.shape}.")
    return Type(x.shape, x.dtype)


def _evaluate(x: Array, update: Array, starts: Sequence[int]) -> Array:
    result = x.copy()
    result[as_slices(spans_of(update, starts))] = update
    return result


def _define(x: te.Tensor, update: te.Tensor, starts: Sequence[Any]) -> te.Tensor:
    def write(*index: Any) -> Any:
        return tuple(i + start for i, start in zip(index, starts, strict=True)), update(*index)

    return te.scatter(x, update.shape, write, name="update")


UPDATE_SLICE = Primitive(
    "update_slice", Kind.OPAQUE, _infer, _evaluate, _define, takes_sizes=True, requires=_inside
)

"""Checks and normalizes the arguments of operators: axes, ranks and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.namespace import Array

Axes = int | Sequence[int] | None


def require_rank(x: Array, least: int, layout: str, most: int | None = None) -> None:
    """Refuses `x` if its rank is out of range. `layout` names the dimensions, as "(out, in)"."""
    if x.ndim < least or (most is not None and x.ndim > most):
        raise LoopwrightError(f"{described(x)} must have the dimensions {layout}.")


def described(x: Array) -> str:
    """Describes `x` for an error message. Only tensors have names."""
    return f"{getattr(x, 'name', 'an array')} of shape {x.shape}"


def listed(value: object) -> tuple[Any, ...]:
    """Returns the items of a sequence, or else `value` alone, as a tuple."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def integer(value: object, what: str, least: int | None = None) -> int:
    """Returns `value` as an int. Anything else, even a bool, is an error that names `what`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise LoopwrightError(f"{what} must be an integer, got {value!r}.")
    if least is not None and value < least:
        raise LoopwrightError(f"{what} must be at least {least}, got {value}.")
    return int(value)


def one_axis(axis: int, rank: int) -> int:
    """Returns `axis` counted from the start. A negative one counts from the end."""
    if not -rank <= (position := integer(axis, "an axis")) < rank:
        raise LoopwrightError(f"axis {axis} is out of range for {rank} dimensions.")
    return position % rank


def some_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Returns `axes` counted from the start, in the order given. None means all of them."""
    positions = tuple(
        one_axis(axis, rank) for axis in listed(range(rank) if axes is None else axes)
    )
    if len(set(positions)) < len(positions):
        raise LoopwrightError(f"the axes {axes} name one dimension twice.")
    return positions


def per_dimension(value: object, rank: int, what: str) -> tuple[Any, ...]:
    """Returns one item for each of `rank` dimensions. A single item is repeated."""
    if len(items := listed(value)) not in (1, rank):
        raise LoopwrightError(
            f"{what} needs one value, or one for each of {rank} dimensions, got {value!r}."
        )
    return items if len(items) == rank else items * rank


def integers(value: object, rank: int, what: str, least: int | None) -> tuple[int, ...]:
    """Like `per_dimension`, for integers that are at least `least`."""
    return tuple(integer(item, what, least) for item in per_dimension(value, rank, what))

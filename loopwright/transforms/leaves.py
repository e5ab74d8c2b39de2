"""Converts between the leaves of users' pytrees and graph values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Traced, Value, as_value
from loopwright.numpy._core import arrays
from loopwright.numpy._core.access import value_of
from loopwright.numpy._core.arrays import BaseArray, Role, as_result, new_array, role_of
from loopwright.numpy._core.operands import check_subclass


def is_array(x: Any) -> bool:
    return issubclass(type(x), BaseArray | np.ndarray | np.generic)


def checked_value(x: Any, what: str) -> Value:
    if type(x) in arrays.NUMBERS:
        return np.asarray(x)
    if not isinstance(x, BaseArray | np.ndarray | np.generic):
        raise LoopwrightError(f"{what} must be an array or a number, got {x!r}.")
    return as_value(value_of(check_subclass(x)))


def checked_seed(value: Value, given: Any, what: str) -> Value:
    """Checks the user's tangent or cotangent of `value`, and casts it to match."""
    if (seed := checked_value(given, f"a {what}")).shape != value.shape:
        raise LoopwrightError(f"a {what} must have the shape {value.shape}, got {seed.shape}.")
    return G.cast(seed, value.dtype)


def untraced(leaf: Any) -> Any:
    """Returns a result without the tracers of the differentiation that has just ended."""
    return copy_of(leaf, value_of(leaf)) if isinstance(leaf, BaseArray) else leaf


def copy_of(leaf: Any, value: Any) -> Any:
    """Returns a copy of `value` as the kind of object that `leaf` is: array, scalar or number."""
    if not isinstance(value, Traced | np.ndarray):
        return value
    value = value if role_of(leaf) is Role.ARRAY else arrays.forced(value)
    if isinstance(value, Traced) or (role := role_of(leaf)) is Role.ARRAY:
        return new_array(fresh(value), role_of(leaf))
    return value.item() if role is Role.NUMBER and not isinstance(leaf, BaseArray) else value[()]


def fresh(value: Any) -> Any:
    return value if isinstance(value, Traced) else np.array(value)


def as_user_arrays(values: Sequence[Any], others: Sequence[Any] = ()) -> Iterator[Any]:
    """Wraps derivatives as writable arrays. Only read-only or aliased ones are copied."""
    seen = {id(x if getattr(x, "base", None) is None else x.base) for x in others}
    for value in values:
        if type(value) is np.ndarray:
            owner: Any = value if value.base is None else value.base
            is_own = value.flags.writeable and getattr(owner, "size", -1) == value.size
            value = value if is_own and id(owner) not in seen else value.copy()
            seen.add(id(owner))
        yield as_result(value)

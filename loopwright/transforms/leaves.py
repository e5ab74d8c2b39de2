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
from loopwright.numpy._core.parts import complex_of, is_complex, parts_of
from loopwright.numpy._core.pytrees import Builder, flatten, flatten_like


def is_array(x: Any) -> bool:
    return issubclass(type(x), BaseArray | np.ndarray | np.generic)


def flatten_reals(tree: Any) -> tuple[list[Any], Builder]:
    """Like `flatten`, but a complex leaf counts as two: its real and its imaginary part."""
    leaves, build = flatten(tree)
    if not any(kinds := list(map(is_complex, leaves))):
        return leaves, build

    def rebuild(rest: Iterator[Any]) -> Any:
        return build(complex_of(next(rest), next(rest)) if x else next(rest) for x in kinds)

    return [y for x in leaves for y in (parts_of(x) if is_complex(x) else [x])], rebuild


def reals_like(model: Any, tree: Any, what: str) -> list[Any]:
    """Returns the leaves of `tree` that match those that `flatten_reals` gives for `model`."""
    found: list[Any] = []
    for own, x in zip(flatten(model)[0], flatten_like(model, tree, what), strict=True):
        if is_complex(x) and not is_complex(own):
            raise LoopwrightError(f"{what} must not be complex where it stands for a real value.")
        found += parts_of(x) if is_complex(own) else [x]
    return found


def conjugated(tree: Any) -> Any:
    """Converts between JAX's cotangent of a complex value, and the cotangents of its parts."""
    leaves, build = flatten(tree)
    if not any(map(is_complex, leaves)):
        return tree
    return build(x.conjugate() if is_complex(x) else x for x in leaves)


def checked_value(x: Any, what: str) -> Value:
    if is_complex(x):
        raise LoopwrightError(f"{what} must be real, and it is complex.")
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

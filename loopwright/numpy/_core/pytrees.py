"""Pytrees: nested lists, tuples, dicts and dataclasses, whose leaves are arrays or other objects.

`flatten` and `tree_map` are for users' data. `map_nested` and `leaves_of` are faster, and are for
the arguments of NumPy calls: they enter only exact lists, tuples, dicts and slices.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.numpy._core.arrays import NUMBERS

Function = Callable[..., Any]
Builder = Callable[[Iterator[Any]], Any]
"""Rebuilds a pytree with the same structure, taking its leaves from an iterator."""

_MAX_DEPTH = 100


def flatten(tree: Any, sorts_keys: bool = False) -> tuple[list[Any], Builder]:
    """Returns the leaves and a `Builder`. With `sorts_keys`, a dict is read in key order."""
    leaves: list[Any] = []
    return leaves, _builder(tree, leaves, sorts_keys, 0)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, build = flatten(tree)
    return build(map(function, leaves))


def flatten_like(model: Any, tree: Any, what: str) -> list[Any]:
    """Returns the leaves of `tree` in the order of `model`'s. The structures must match."""
    if (own := children(model)) is None:
        return [tree]
    other = children(tree)
    if other is None or set(own) != set(other):
        raise LoopwrightError(f"{what} must be nested as {tree_map(lambda _: ..., model)}.")
    return [leaf for key in own for leaf in flatten_like(own[key], other[key], what)]


def children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if isinstance(tree, dict):
        return tree
    if dataclasses.is_dataclass(type(tree)):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _in_order(children: dict[Any, Any]) -> list[Any]:
    try:
        return sorted(children, key=lambda key: (type(key).__name__, key))
    except TypeError:  # keys with no order, such as objects
        return list(children)


def _builder(tree: Any, leaves: list[Any], sorts_keys: bool, depth: int) -> Builder:
    if (own := children(tree)) is None:
        leaves.append(tree)
        return next
    if depth > _MAX_DEPTH:
        raise LoopwrightError(f"a pytree holds itself, or is over {_MAX_DEPTH} levels deep.")
    keys = _in_order(own) if sorts_keys else own
    parts = {key: _builder(own[key], leaves, sorts_keys, depth + 1) for key in keys}
    kind = tree.__class__  # not `type(tree)`, so that a proxy of a list is rebuilt as a list
    if isinstance(tree, list | tuple):
        make, builders = getattr(kind, "_make", kind), list(parts.values())
        return lambda rest: make([build(rest) for build in builders])
    empty, put = copy.copy(tree), kind.__setitem__ if isinstance(tree, dict) else object.__setattr__
    for key in parts:
        put(empty, key, None)  # so that the builder does not keep the old leaves alive

    def rebuilt(rest: Iterator[Any]) -> Any:
        made = copy.copy(empty)
        for key, build in parts.items():
            put(made, key, build(rest))
        return made

    return rebuilt


def map_nested(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to everything inside nested lists, tuples, dicts and slices."""
    if type(tree) in (list, tuple):
        return type(tree)([map_nested(function, x) for x in tree])
    if type(tree) is dict:
        return {key: map_nested(function, x) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*map_nested(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def map_results(function: Function, results: Any) -> Any:
    """Like `map_nested`, but `results` may also be a named tuple, such as `svd` returns."""
    if hasattr(results, "_fields"):
        return type(results)(*map(function, results))
    return map_nested(function, results)


def leaves_of(tree: Any) -> list[Any]:
    """Returns what `map_nested` would visit, but skips long lists of numbers."""
    if type(tree) is dict:
        tree = list(tree.values())
    elif type(tree) is slice:
        tree = tree.start, tree.stop, tree.step
    elif type(tree) not in (list, tuple):
        return [tree]
    return [] if are_numbers(tree) else [leaf for x in tree for leaf in leaves_of(x)]


def are_numbers(items: Any) -> bool:
    """Whether `items` is a long list of Python numbers, which need not be visited one by one."""
    return len(items) > 8 and set(map(type, items)).issubset(NUMBERS)

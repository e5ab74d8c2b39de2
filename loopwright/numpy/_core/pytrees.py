"""Nests of lists, tuples, dicts and dataclasses, as a list of leaves and a way to rebuild them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from loopwright.errors import LoopwrightError

Builder = Callable[[Iterator[Any]], Any]
"""Makes a nest of the same structure, taking its leaves from an iterator."""

_DEEPEST = 100


def flatten(tree: Any, sorts_keys: bool = False) -> tuple[list[Any], Builder]:
    """If it `sorts_keys`, the leaves' order does not depend on how a dict was filled."""
    leaves: list[Any] = []
    return leaves, _builder(tree, leaves, sorts_keys, 0)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, build = flatten(tree)
    return build(map(function, leaves))


def like(model: Any, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of those of `model`, whose structure it must have."""
    if (own := _children(model)) is None:
        return [tree]
    other = _children(tree)
    if other is None or set(own) != set(other):
        raise LoopwrightError(f"{what} must be nested as {tree_map(lambda _: ..., model)}.")
    return [leaf for key in own for leaf in like(own[key], other[key], what)]


def _children(tree: Any) -> dict[Any, Any] | None:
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
    if (children := _children(tree)) is None:
        leaves.append(tree)
        return next
    if depth > _DEEPEST:
        raise LoopwrightError(f"a nest of arrays holds itself, or is over {_DEEPEST} levels deep.")
    keys = _in_order(children) if sorts_keys else children
    parts = {key: _builder(children[key], leaves, sorts_keys, depth + 1) for key in keys}
    kind = tree.__class__  # which a stand-in for a list gives as `list`
    if isinstance(tree, list | tuple):
        make, builders = getattr(kind, "_make", kind), list(parts.values())
        return lambda rest: make([build(rest) for build in builders])
    empty, put = copy.copy(tree), kind.__setitem__ if isinstance(tree, dict) else object.__setattr__
    for key in parts:
        put(empty, key, None)  # or it would keep the old leaves alive

    def rebuilt(rest: Iterator[Any]) -> Any:
        made = copy.copy(empty)
        for key, build in parts.items():
            put(made, key, build(rest))
        return made

    return rebuilt

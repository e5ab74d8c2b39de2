"""The places in which a program keeps its values, read and written alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import CellType
from typing import Any

MISSING: Any = type("Missing", (), {})()

Slot = tuple[Any, Any]
"""A place that can be written: a list, a dict or a closure's cell, and a key or an `Attribute`."""


class Attribute(str):
    """The key of an attribute that is in no dict that can be written, such as a class's."""


def identity(slot: Slot) -> Hashable:
    return id(slot[0]), slot[1]


def read(slot: Slot) -> Any:
    holder, key = slot
    try:
        if type(key) is Attribute:
            return vars(holder)[key] if isinstance(holder, type) else getattr(holder, key)
        return holder.cell_contents if type(holder) is CellType else holder[key]
    except (ValueError, LookupError, AttributeError):
        return MISSING


def write(slot: Slot, value: Any) -> None:
    holder, key = slot
    if type(holder) is CellType:
        holder.cell_contents = value
    elif type(holder) is functools.partial:
        holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    elif type(key) is Attribute:
        base: Any = type if isinstance(holder, type) else object  # it may be a frozen dataclass
        base.__delattr__(holder, key) if value is MISSING else base.__setattr__(holder, key, value)
    elif value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def through_tuples(function: Callable[[Any], Any], x: Any) -> Any:
    """`function` of each item, as the walk meets them. A tuple with no new item stays itself."""
    if not isinstance(x, tuple):
        return function(x)
    items = [through_tuples(function, item) for item in x]
    is_same = all(new is old for new, old in zip(items, x, strict=True))
    return x if is_same else getattr(type(x), "_make", type(x))(items)

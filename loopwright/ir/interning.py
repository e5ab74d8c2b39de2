"""Hash-consing: a constructor returns the existing node with the same fields, if there is one.

A metaclass could do this too, but it would make each `isinstance` and `match` on a node slower.
"""

from __future__ import annotations

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform
from weakref import ref

Node = TypeVar("Node")

# A `WeakValueDictionary` does the same, but its layers of Python take a tenth of a build's time.
_table: dict[object, ref[Any]] = {}


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def interned(cls: type[Node]) -> type[Node]:
    """Makes a frozen dataclass whose instances are the same object if they have the same fields.

    A class can define `_key`, to say when its fields count as the same.
    """
    cls = dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)
    initialize = cls.__init__
    key_of: Callable[..., Hashable] | None = getattr(cls, "_key", None)

    def new(cls: type[Node], *parts: Any) -> Any:
        key = cls, key_of(*parts) if key_of else parts
        if (known := _table.get(key)) is not None and (node := known()) is not None:
            return node
        initialize(node := object.__new__(cls), *parts)
        own = ref(node, lambda _, drop=_remove_dead_weakref, table=_table: drop(table, key))  # type: ignore[misc]
        while (first := _table.setdefault(key, own)()) is None:  # another thread may be first
            _remove_dead_weakref(_table, key)
        return first

    cls.__new__, cls.__init__ = new, object.__init__  # type: ignore[assignment, method-assign]
    return cls

"""`Storage`, the mutable box that an array shares with its views, and helpers for its memory."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Array, compact
from loopwright.numpy._core.tracing import Borrow, Deferred
from loopwright.numpy._core.views import Strides


class Storage:
    """Holds the current value of an array and all its views.

    While the value is a NumPy array, writes go straight into it. A traced value is immutable, so a
    write replaces it. Either way every view sees the write, as in NumPy.

    Under `jit` the value may be `Deferred`. Once computed, it becomes the storage's memory.
    """

    __slots__ = ("borrow", "is_shared", "on_read", "reader", "strides", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.borrow: Borrow | None = None  # set if a tape has a reference to the memory
        self.is_shared = False  # whether a plain NumPy array may write the memory unnoticed
        self.strides: Strides = None  # what NumPy's strides would be, if the value is traced
        self.on_read: Callable[[], None] | None = None  # `grad` uses it to check for aliasing
        self.reader: weakref.ref[Deferred] | None = None  # a recorded input that reads the memory


def has_aliases(storage: Storage) -> bool:
    """Whether anything other than `storage` can reach the memory of its value.

    This compares reference counts with those of a fresh array, which is known to have no alias.
    """
    if type(storage.value) is not np.ndarray:
        return False
    if storage.value.base is None:
        return _references(storage) != _references(SimpleNamespace(value=np.empty(0)))
    if type(storage.value.base) is not np.ndarray or not storage.value.base.flags.owndata:
        return True
    return _references(storage) != _references(SimpleNamespace(value=np.empty(1)[:]))


def _references(storage: Any) -> tuple[int, int]:
    is_view = storage.value.base is not None
    return sys.getrefcount(storage.value), sys.getrefcount(storage.value.base) if is_view else 0


def snapshot(value: Any) -> Any:
    """Returns a copy of a NumPy array. Other values are immutable, and are returned as they are."""
    return value.copy("K") if type(value) is np.ndarray else value


def private_copy(array: Array) -> Array:
    """Returns an array that nothing else can write. A broadcast is copied without expanding it."""
    if array.flags.writeable:
        return array.copy("K")
    return array if array.base is None else np.broadcast_to(compact(array).copy("K"), array.shape)

"""The fields of a Loopwright array and of its storage, and the functions that make one.

An array is a `Storage` plus a chain of views. `access.py` reads and writes it. A traced value has
no memory, so the storage keeps the strides that NumPy's array would have. They decide only whether
a reshape is a view or a copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Array, Traced, Value, compact
from loopwright.graph.ir.tracers import unwrap_closed
from loopwright.numpy._core.tracing import Borrow, Deferred, to_numpy
from loopwright.numpy._core.views import Strides, View, apply_views, strided_zeros, unless_row_major

NUMBERS = (bool, int, float)
Memory = np.ndarray  # for hot paths, where looking up `np.ndarray` would show


class Role(Enum):
    """Which Python type an array imitates. A traced scalar is a 0-d array underneath."""

    ARRAY = auto()
    SCALAR = auto()  # a NumPy scalar: immutable, so `+=` rebinds the name
    NUMBER = auto()  # a Python number: immutable, and it adopts the other operand's dtype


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


class BaseArray:
    """The fields of an `ndarray`. Subclasses add NumPy's methods and operators."""

    __slots__ = ("_dtype", "_role", "_shape", "_storage", "_view_cache", "_views")

    _public: type[Any]  # `ndarray`, which sets this once it is defined
    _storage: Storage
    _views: tuple[View, ...]
    _view_cache: tuple[Any, Any]  # (a value of the storage, `_views` applied to that value)
    _role: Role
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        if np.dtype(dtype) != self._dtype:
            raise AttributeError("the dtype of an array cannot change. Use view or astype.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape


def new_array(value: Any, role: Role = Role.ARRAY) -> Any:
    """Returns an array with a new storage that holds `value`."""
    array = object.__new__(BaseArray._public)
    array._storage, array._views, array._role = Storage(value), (), role
    array._shape, array._dtype = value.shape, value.dtype
    return array


def shared_array(array: Array) -> Any:
    """Returns an array over memory that a plain NumPy array may also write."""
    made = new_array(array)
    made._storage.is_shared = True
    return made


def tracer_like(x: Any, value: Value) -> Any:
    """Returns an array of the traced `value`, with the role and the strides of `x`."""
    array = new_array(value, role_of(x))
    array._storage.strides = strides_of(x)
    return array


def base_array(storage: Storage) -> Any:
    """Returns an array of the whole storage, with no views applied."""
    array = new_array(storage.value)
    array._storage = storage
    return array


def as_result(value: Any) -> Any:
    """Wraps a value for the user. As in NumPy, a 0-d result becomes a scalar."""
    if value.shape:
        return new_array(value)
    value = forced(value)
    return new_array(value, Role.SCALAR) if isinstance(value, Traced) else value[()]


def as_scalar(value: Any, role: Role) -> Any:
    """Converts a 0-d NumPy array to a Python number or a NumPy scalar, as `role` says."""
    return value.item() if role is Role.NUMBER else value[()]


def forced(value: Any) -> Any:
    """Computes a deferred value now, except in a dry run, which has no values."""
    return to_numpy(value) if isinstance(value, Deferred) and not value.recorder.is_dry else value


def snapshot(value: Any) -> Any:
    """Returns a copy of a NumPy array. Other values are immutable, and are returned as they are."""
    return value.copy("K") if type(value) is np.ndarray else value


def private_copy(array: Array) -> Array:
    """Returns an array that nothing else can write. A broadcast is copied without expanding it."""
    if array.flags.writeable:
        return array.copy("K")
    return array if array.base is None else np.broadcast_to(compact(array).copy("K"), array.shape)


def role_of(x: Any) -> Role:
    if isinstance(x, BaseArray):
        return x._role
    if type(x) in NUMBERS:
        return Role.NUMBER
    return Role.SCALAR if isinstance(x, np.generic) else Role.ARRAY


def layout_of(x: BaseArray) -> Array:
    """Returns a NumPy array with the strides and flags of `x`. Its elements may be zeros."""
    if type(root := unwrap_closed(x._storage.value)) is not np.ndarray:
        root = strided_zeros(root.shape, root.dtype, x._storage.strides)
    for view in x._views:
        root = apply_views((view,), root)
        root = root if type(root) is np.ndarray else strided_zeros(root.shape, root.dtype)
    return root


def strides_of(x: Any) -> Strides:
    if isinstance(x, BaseArray):
        if not (x._views or type(unwrap_closed(x._storage.value)) is np.ndarray):
            return x._storage.strides
        x = layout_of(x)
    return unless_row_major(x) if isinstance(x, np.ndarray) else None

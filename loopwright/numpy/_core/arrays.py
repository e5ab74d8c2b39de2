"""The array: NumPy's mutable semantics, over values that may be traced and so cannot change.

An array is a view of a *cell*, which holds a value. While that is a NumPy array, writes go straight
into it. Once a traced value is involved, a write gives the cell a new value. Either way, every view
of the cell sees it, as in NumPy.

A traced value has no memory, so its cell keeps the strides that NumPy's array would have. They
decide only whether a reshape is a view.

Under `jit`, a cell may hold a deferred value. Once that has been computed, it becomes the cell's
memory. Deferred values may also read that memory, so each write asks them to let go of it first.
"""

from __future__ import annotations

import gc
import weakref
from enum import Enum, auto
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Traced, Value, compact
from loopwright.graph.ir.tracers import Tracer, primal, unwrap_closed
from loopwright.numpy._core.devices import OnDevice, current_gpu, on_host
from loopwright.numpy._core.storage import Original, has_aliases
from loopwright.numpy._core.tracing import (
    Borrow,
    Deferred,
    computed,
    current_recorder,
    current_state,
)
from loopwright.numpy._core.views import (
    READ_ONLY,
    ReadOnly,
    Reshaped,
    Strides,
    View,
    apply_views,
    dummy,
    strided_copy,
    strided_zeros,
    unless_row_major,
    write_through,
)

NUMBERS = (bool, int, float)
Memory = np.ndarray


class Role(Enum):
    ARRAY = auto()
    SCALAR = auto()  # stands for a NumPy scalar, which `+=` replaces and does not change
    NUMBER = auto()  # stands for a Python number, which also takes the dtype of what it meets


class Storage:
    __slots__ = ("borrow", "is_shared", "original", "reader", "strides", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.borrow: Borrow | None = None
        self.is_shared = False  # whether its memory can be written without it, and so is never lent
        self.strides: Strides = None  # of a traced value
        self.original: Original | None = None  # of an argument that is differentiated by
        self.reader: weakref.ref[Deferred] | None = None  # the one whose value is its memory


class BaseArray:
    """The state of an `ndarray`, which adds NumPy's methods to it."""

    __slots__ = ("_dtype", "_role", "_shape", "_storage", "_view_cache", "_views")

    _public: type[Any]  # the class of new arrays
    _storage: Storage
    _views: tuple[View, ...]
    _view_cache: tuple[Any, Any]  # if it has views: a value of the cell, and what they make of it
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

    @shape.setter
    def shape(self, shape: Any) -> None:
        other = viewed(self, Reshaped(dummy(self._shape).reshape(shape).shape))
        if other._storage is not self._storage:
            raise AttributeError("this shape needs a copy of the elements. Use reshape.")
        self._views, self._view_cache, self._shape = other._views, other._view_cache, other._shape


def new_array(value: Any, role: Role = Role.ARRAY) -> Any:
    """An array of a cell of its own."""
    array = object.__new__(BaseArray._public)
    array._storage, array._views, array._role = Storage(value), (), role
    array._shape, array._dtype = value.shape, value.dtype
    return array


def shared_array(array: Array) -> Any:
    """An array of memory that something else has too."""
    made = new_array(array)
    made._storage.is_shared = True
    return made


def tracer_like(x: Any, value: Value) -> Any:
    """An array of a traced value, which acts as `x` does."""
    array = new_array(value, role_of(x))
    array._storage.strides = strides_of(x)
    return array


def base_array(storage: Storage) -> Any:
    """An array of all the elements of a cell."""
    array = new_array(storage.value)
    array._storage = storage
    return array


def as_result(value: Any) -> Any:
    """A result as users get it. As in NumPy, one without dimensions is a scalar."""
    if value.shape:
        return new_array(value)
    value = forced(value)
    return new_array(value, Role.SCALAR) if isinstance(value, Traced) else value[()]


def forced(value: Any) -> Any:
    """For a scalar, which Python code must get as NumPy's own. Only a dry run can do without."""
    return to_numpy(value) if isinstance(value, Deferred) and not value.recorder.is_dry else value


def peek(x: Any) -> Any:
    """What an array holds now. Anything else stays as it is."""
    if not isinstance(x, BaseArray):
        return x
    kind = type(root := (storage := x._storage).value)
    if kind is not Memory and not (kind is Tracer and root.mode.is_open):
        root = _root(storage)
    if storage.original is not None:
        storage.original.on_read()
    if not x._views:
        return root
    if x._view_cache[0] is root:
        return x._view_cache[1]
    value = apply_views(x._views, root)
    if _stays_current(value, root):
        x._view_cache = root, value
    return value


def _root(storage: Storage) -> Any:
    """The value of a cell, in the form that can be used here and now."""
    root = held = storage.value
    if type(root) is Tracer:
        if root.mode.is_open:
            return root
        root = unwrap_closed(root)
    if isinstance(root, Deferred):
        if root.value is None and root.recorder.is_deferring():
            return root
        memory = _as_memory(root, storage.strides)
        if storage.value is held:  # or else another thread has been quicker
            storage.value, storage.reader = (
                memory,
                weakref.ref(root) if memory is root.value else None,
            )
        root = storage.value
    if type(root) is OnDevice and current_gpu() is None:  # outside the block, it comes home
        storage.value = root = np.array(root)
    return root


def _as_memory(deferred: Deferred, strides: Strides) -> Any:
    """The value as memory for a cell. Several may hold it, and all but the first get a copy."""
    if type(value := deferred.computed()) is not np.ndarray:
        return value
    if strides is not None or deferred.is_owned:
        return strided_copy(value, strides)
    deferred.is_owned = True
    return value


def _detach_reader(storage: Storage) -> None:
    """Makes sure that no deferred value reads the memory of a cell any more."""
    if (reference := storage.reader) is None or (reader := reference()) is None:
        return
    recorder = reader.recorder
    if recorder is current_recorder():  # which may well be the last to need it
        del reader
        recorder.flush()
    if (reader := reference()) is not None:
        recorder.release(reader)
    storage.reader = None


def _stays_current(value: Any, root: Any) -> bool:
    """Whether a view of `root` will follow any writes to it."""
    if type(root) is not np.ndarray:
        return not isinstance(root, Deferred)  # whatever is kept has to be computed
    return type(value) is np.ndarray and np.may_share_memory(value, root)


def value_of(x: Any) -> Any:
    """As `peek`, for a value that a tape may keep: no later write will change it."""
    value = peek(x)
    if type(value) is not np.ndarray or (state := current_state()) is None or state.borrow is None:
        return value
    if not isinstance(x, BaseArray) or (storage := x._storage).is_shared:
        is_frozen = not value.flags.writeable and value.base is None
        return value if is_frozen else private_copy(value)
    if storage.borrow is None or storage.borrow.is_over:
        storage.borrow = state.borrow
    return value


def private_copy(array: Array) -> Array:
    if array.flags.writeable:
        return array.copy("K")
    return np.broadcast_to(compact(array).copy("K"), array.shape)


def share(x: BaseArray) -> None:
    """Comes before the memory of `x` is handed to what may write it at any time."""
    concrete(x)  # so that it has memory
    writable(x)  # it takes back a loan
    x._storage.is_shared = True


def role_of(x: Any) -> Role:
    if isinstance(x, BaseArray):
        return x._role
    if type(x) in NUMBERS:
        return Role.NUMBER
    return Role.SCALAR if isinstance(x, np.generic) else Role.ARRAY


def viewed(x: BaseArray, view: View) -> Any:
    """`view` of an array, sharing its elements if NumPy's would."""
    value = view(source := peek(x))
    if type(source) is np.ndarray and type(value) is not np.ndarray:
        value = view(value_of(x))
    if x._role is not Role.ARRAY:
        if type(view) is ReadOnly:
            return viewed(new_array(snapshot(source)), view)
        return new_array(snapshot(value)) if value.shape else x
    if type(view) is Reshaped and value.size and _is_copied(x, view, source, value):
        return new_array(value)
    array = object.__new__(BaseArray._public)
    array._storage, array._views, array._role = x._storage, (*x._views, view), Role.ARRAY
    root = unwrap_closed(x._storage.value)
    is_copy = type(root) is np.ndarray and type(value) is not np.ndarray
    array._view_cache = (None, None) if is_copy or isinstance(root, Deferred) else (root, value)
    array._shape, array._dtype = value.shape, x.dtype
    return array


def _is_copied(x: BaseArray, view: Reshaped, source: Any, value: Any) -> bool:
    if type(source) is np.ndarray:
        return not np.may_share_memory(value, source)
    if strides_of(x) is None:
        return False
    try:
        layout_of(x).reshape(view.shape, copy=False)
    except ValueError:
        return True
    return False


def layout_of(x: BaseArray) -> Array:
    """An array with the strides and flags of `x`."""
    if type(root := unwrap_closed(x._storage.value)) is not np.ndarray:
        root = strided_zeros(root.shape, root.dtype, x._storage.strides)
    for view in x._views:
        root = view(root)
        root = root if type(root) is np.ndarray else strided_zeros(root.shape, root.dtype)
    return root


def strides_of(x: Any) -> Strides:
    if isinstance(x, BaseArray):
        if not (x._views or type(unwrap_closed(x._storage.value)) is np.ndarray):
            return x._storage.strides
        x = layout_of(x)
    return unless_row_major(x) if isinstance(x, np.ndarray) else None


def assign(x: BaseArray, new: Value, within: tuple[View, ...] = ()) -> None:
    """Broadcasts `new`, of the dtype of `x`, into its elements or into those `within` it."""
    if has_memory := type(_root(storage := x._storage)) is np.ndarray:
        new = forced(new)
    if not (within or isinstance(new, Traced)) and (target := writable(x)) is not None:
        target[...] = new
        return
    if type(storage.value) is np.ndarray:
        if not storage.value.flags.writeable:
            raise ValueError(READ_ONLY)
        storage.strides = unless_row_major(storage.value)
    is_aliased = storage.is_shared and has_aliases(storage)
    if is_aliased and type(new) is Tracer and _has_live_aliases(storage):
        raise LoopwrightError(
            "this array shares its memory with a plain NumPy array, which would lose the "
            "derivative of what is written.\n  Write to a copy, made with np.array, or take "
            "lw.stop_gradient of the value."
        )
    old, views = unwrap_closed(storage.value), (*x._views, *within)
    if recorder := current_recorder():
        recorder.note_write(storage, views, new)
    value = write_through(views, snapshot(old) if views else old, new)
    if is_aliased and type(value) is not Tracer:
        storage.value[...] = to_numpy(value)
    else:
        storage.value, storage.reader = snapshot(forced(value) if has_memory else value), None


def _has_live_aliases(storage: Storage) -> bool:
    """`has_other_names`, less garbage and the views that the cell's own arrays keep. It is slow."""
    gc.collect()
    for x in gc.get_referrers(storage):
        if isinstance(x, BaseArray):
            x._view_cache = None, None
    return has_aliases(storage)


def writable(x: BaseArray) -> Array | None:
    """The memory of `x`, for NumPy to write into, or None if `x` is traced."""
    root: Array = _root(storage := x._storage)
    if type(root) is not np.ndarray:
        return None
    if storage.reader is not None:
        _detach_reader(storage)
    is_borrowed = storage.borrow is not None and not storage.borrow.is_over and root.flags.writeable
    if root is not storage.value or is_borrowed:
        storage.value, storage.borrow = (
            (root := root.copy("K")),
            None,
        )  # a tape may hold the old one
    if not x._views:
        return root
    target = peek(x)
    is_shared = type(target) is np.ndarray and (x._view_cache[0] is root or not target.size)
    return target if is_shared else None


def snapshot(value: Any) -> Any:
    """`value`, safe from later writes."""
    return value.copy("K") if type(value) is np.ndarray else value


def concrete(x: Any, purpose: str | None = None) -> Any:
    """The NumPy value of an array. Under `jit`, whatever is pending is computed for it.

    A `purpose` names what would lose the derivative, and makes that an error.
    """
    if not isinstance(x, BaseArray):
        return x
    value = peek(x)
    if purpose and type(value) is Tracer:
        raise LoopwrightError(
            f"{purpose} would lose the derivative of an array.\n"
            "  Use the functions of loopwright.numpy, or take lw.stop_gradient of it first."
        )
    return to_numpy(primal(value))


def exported(x: BaseArray, purpose: str) -> Any:
    """As `concrete`, for a receiver that shares the memory."""
    share(x)
    return concrete(x, purpose)


def to_numpy(value: Any) -> Any:
    """The NumPy value of a value that has no derivative."""
    return on_host(computed(value))

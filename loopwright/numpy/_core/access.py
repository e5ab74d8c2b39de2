"""Reads, writes and views of arrays: NumPy's mutable semantics on top of immutable traced values.

A tape or a `jit` recording may still need an array's old memory, so each write first copies that
memory or has the recording release it.
"""

from __future__ import annotations

import gc
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Traced, Value
from loopwright.graph.ir.tracers import Tracer, primal, unwrap_closed
from loopwright.numpy._core import arrays, patches, views
from loopwright.numpy._core.arrays import BaseArray, Memory, Role, Storage, new_array
from loopwright.numpy._core.devices import OnDevice
from loopwright.numpy._core.pairs import Pair, has_derivative
from loopwright.numpy._core.patches import Patched
from loopwright.numpy._core.tracing import (
    Deferred,
    current_recorder,
    current_state,
    is_staging,
    to_numpy,
)
from loopwright.numpy._core.views import ReadOnly, Reshaped, Sliced, Strides, View
from loopwright.runtime.devices import current_gpu


def peek(x: Any) -> Any:
    """Returns the current value of an array, without a copy. Other objects pass through."""
    if not isinstance(x, BaseArray):
        return x
    kind = type(root := (storage := x._storage).value)
    if kind is Patched and x._views and is_patched(x):
        if x._view_cache[0] is not root.version and root.is_small(x._views):
            x._view_cache = root.version, root.read(x._views)
        if x._view_cache[0] is root.version:
            if storage.on_read is not None:
                storage.on_read()
            return x._view_cache[1]
    if kind is not Memory and not (kind is Tracer and root.mode.is_open):
        root = _root(storage)
    if storage.on_read is not None:
        storage.on_read()
    if not x._views:
        return root
    if x._view_cache[0] is root:
        return x._view_cache[1]
    value = views.apply_views(x._views, root)
    if _stays_current(value, root):
        x._view_cache = root, value
    return value


def is_patched(x: BaseArray) -> bool:
    return type(root := x._storage.value) is Patched and root.base.mode.is_open


def value_of(x: Any) -> Any:
    """Like `peek`, but a tape may keep the result: under `grad`, no later write will change it.

    The tape borrows the array's memory, which is then copied on write. If a plain NumPy array
    shares that memory, it is copied now.
    """
    value = peek(x)
    if type(value) is not np.ndarray or (state := current_state()) is None or state.borrow is None:
        return value
    if not isinstance(x, BaseArray) or (storage := x._storage).is_shared:
        return arrays.private_copy(value)
    if storage.borrow is None or storage.borrow.is_over:
        storage.borrow = state.borrow
    return value


def concrete(x: Any, purpose: str | None = None) -> Any:
    """Returns the NumPy value of an array, computing it if it is pending.

    If `purpose` is given, such as "float()", an array with a derivative raises an error naming it.
    """
    if not isinstance(x, BaseArray):
        return x
    value = peek(x)
    if purpose and has_derivative(value):
        raise LoopwrightError(
            f"{purpose} would lose the derivative of an array.\n"
            "  Use the functions of loopwright.numpy, or take lw.stop_gradient of it first."
        )
    return to_numpy(primal(value))


def exported(x: BaseArray, purpose: str) -> Any:
    """Like `concrete`, for a receiver that will share the memory and may write it."""
    share(x)
    return concrete(x, purpose)


def share(x: BaseArray) -> None:
    """Marks the memory of `x` as shared, before it goes to code that may write it at any time."""
    concrete(x)  # computes a pending value, so that there is memory to share
    writable(x)  # copies memory that a tape has borrowed
    x._storage.is_shared = True


def viewed(x: BaseArray, view: View) -> Any:
    """Applies `view` to an array. The result shares its storage whenever NumPy's would."""
    if type(view) is Sliced and is_patched(x):  # reading all of `x` would apply the patches
        return _view_of(x, view, view(views.dummy(x.shape)).shape, x.dtype)
    value = views.apply_views((view,), source := peek(x))
    if type(source) is np.ndarray and type(value) is not np.ndarray:
        value = views.apply_views((view,), value_of(x))
    if x._role is not Role.ARRAY:
        if type(view) is ReadOnly:
            return viewed(new_array(arrays.snapshot(source)), view)
        return new_array(arrays.snapshot(value)) if value.shape else x
    if type(view) is Reshaped and value.size and _is_copied(x, view, source, value):
        return new_array(value)
    array, root = _view_of(x, view, value.shape, value.dtype), unwrap_closed(x._storage.value)
    is_copy = type(root) is np.ndarray and type(value) is not np.ndarray
    if not (is_copy or isinstance(root, Deferred)):
        array._view_cache = root, value
    return array


def _view_of(x: BaseArray, view: View, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    array = object.__new__(BaseArray._public)
    array._storage, array._views, array._role = x._storage, (*x._views, view), Role.ARRAY
    array._view_cache, array._shape, array._dtype = (None, None), shape, dtype
    return array


def assign(x: BaseArray, new: Value, within: tuple[View, ...] = ()) -> None:
    """Does `x[...] = new`, or writes only the part that `within` picks. The dtypes must match."""
    if _patch(x, (*x._views, *within), new):
        return
    if has_memory := type(_root(storage := x._storage)) is np.ndarray:
        new = arrays.forced(new)
    if not (within or isinstance(new, Traced)) and (target := writable(x)) is not None:
        target[...] = new
        return
    if type(storage.value) is np.ndarray:
        if not storage.value.flags.writeable:
            raise ValueError(views.READ_ONLY)
        storage.strides = views.unless_row_major(storage.value)
    is_aliased = storage.is_shared and _has_aliases(storage)
    if is_aliased and has_derivative(new) and _has_live_aliases(storage):
        raise LoopwrightError(
            "this array shares its memory with a plain NumPy array, which would lose the "
            "derivative of what is written.\n  Write to a copy, made with np.array, or take "
            "lw.stop_gradient of the value."
        )
    old, chain = unwrap_closed(storage.value), (*x._views, *within)
    if recorder := current_recorder():
        recorder.note_write(storage, chain, new)
    value = views.write_through(chain, arrays.snapshot(old) if chain else old, new)
    if is_aliased and not has_derivative(value):
        storage.value[...] = to_numpy(value)
    else:
        storage.value = arrays.snapshot(arrays.forced(value) if has_memory else value)
        storage.reader = None


def _patch(x: BaseArray, chain: tuple[View, ...], new: Value) -> bool:
    """Keeps a small write aside, if the array has a derivative. Returns whether it did."""
    root = x._storage.value
    if type(root) is Tracer and root.mode.is_open and root.size >= patches.SMALLEST:
        root = Patched(root)
    elif not is_patched(x):
        return False
    if current_recorder() or is_staging() or not root.is_small(chain):
        return False
    root.write(chain, arrays.snapshot(new))
    x._storage.value = root
    return True


def writable(x: BaseArray) -> Array | None:
    """Returns the memory of `x` for NumPy to write into, or None if `x` is traced."""
    if type((storage := x._storage).value) is Patched and is_patched(x):
        return None
    root: Array = _root(storage)
    if type(root) is not np.ndarray:
        return None
    if storage.reader is not None:
        _detach_reader(storage)
    is_borrowed = storage.borrow is not None and not storage.borrow.is_over and root.flags.writeable
    if root is not storage.value or is_borrowed:
        root = root.copy("K")  # copy on write, since a tape may still read the old memory
        storage.value, storage.borrow = root, None
    if not x._views:
        return root
    target = peek(x)
    is_shared = type(target) is np.ndarray and (x._view_cache[0] is root or not target.size)
    return target if is_shared else None


def _root(storage: Storage) -> Any:
    """Returns a storage's value, first resolving closed tracers, deferred and GPU values."""
    if type(storage.value) is Patched:
        whole = storage.value.read()
        storage.value = (
            views.strided_copy(whole, storage.strides) if type(whole) is Memory else whole
        )
    root = held = storage.value
    if type(root) is Tracer:
        if root.mode.is_open:
            return root
        root = unwrap_closed(root)
    if isinstance(root, Deferred):
        if root.value is None and root.recorder.is_deferring():
            return root
        memory = _as_memory(root, storage.strides)
        reader = weakref.ref(root) if memory is root.value else None
        if storage.value is held:  # otherwise another thread got here first
            storage.value, storage.reader = memory, reader
        root = storage.value
    if type(root) is Pair and type(root := root.settled()) is np.ndarray:
        storage.value = root = views.strided_copy(root, storage.strides)
    if type(root) is OnDevice and current_gpu() is None:  # the `lw.cuda` block has ended
        storage.value = root = np.array(root)
    return root


def _as_memory(deferred: Deferred, strides: Strides) -> Any:
    """Computes a deferred value, and returns an array that a storage may write into.

    The first storage to ask gets the array itself. Later ones, and any with `strides`, get a copy.
    """
    if type(value := deferred.computed()) is not np.ndarray:
        return value
    if strides is not None or deferred.is_owned:
        return views.strided_copy(value, strides)
    deferred.is_owned = True
    return value


def _detach_reader(storage: Storage) -> None:
    """Ensures that no deferred value still reads the memory, which is about to be written."""
    if (reference := storage.reader) is None or (reader := reference()) is None:
        return
    recorder = reader.recorder
    if recorder is current_recorder():  # flushing often frees the reader, which saves the copy
        del reader
        recorder.flush()
    if (reader := reference()) is not None:
        recorder.release(reader)
    storage.reader = None


def _stays_current(value: Any, root: Any) -> bool:
    """Whether `value`, a view of `root`, can be cached because it follows writes to `root`."""
    if type(root) is not np.ndarray:
        return not isinstance(root, Deferred)  # caching it would force `jit` to compute it
    return type(value) is np.ndarray and np.may_share_memory(value, root)


def _is_copied(x: BaseArray, view: Reshaped, source: Any, value: Any) -> bool:
    """Whether NumPy would have to copy `x` in order to reshape it."""
    if type(source) is np.ndarray:
        return not np.may_share_memory(value, source)
    if arrays.strides_of(x) is None:
        return False
    try:
        arrays.layout_of(x).reshape(view.shape, copy=False)
    except ValueError:
        return True
    return False


def _has_aliases(storage: Storage) -> bool:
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


def _has_live_aliases(storage: Storage) -> bool:
    """A slow, exact `_has_aliases`, which first drops garbage and the arrays' cached views."""
    gc.collect()
    for x in gc.get_referrers(storage):
        if isinstance(x, BaseArray):
            x._view_cache = None, None
    return _has_aliases(storage)

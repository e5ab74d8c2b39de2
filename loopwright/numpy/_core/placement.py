"""Where a known operand goes: to NumPy, to a GPU, or into the recording of a call under `jit`."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value, compact
from loopwright.numpy._core.arrays import BaseArray, Storage, peek, private_copy, value_of
from loopwright.numpy._core.devices import OnDevice, is_supported, on_gpu
from loopwright.numpy._core.tracing import Deferred, Recorder, current_recorder
from loopwright.numpy._core.views import View, apply_views


def placed(x: Any) -> Any:
    """The value of `x` as an operand. No later write to `x` will change what is made of it."""
    if (recorder := current_recorder()) is None or not recorder.is_recording():
        return on_gpu(value_of(x))
    if type(value := peek(x)) is OnDevice:
        return Deferred(recorder, value.shape, value.dtype, value)
    if type(value) is not np.ndarray or not value.ndim or not is_supported(value.dtype):
        return value_of(x)
    if (
        not isinstance(x, BaseArray)
        or x._storage.is_shared
        or type(x._storage.value) is not np.ndarray
    ):
        # We would not hear of a write to it.
        is_frozen = not value.flags.writeable and value.base is None
        return _input(recorder, value if is_frozen else private_copy(value))
    whole = _reader(recorder, x._storage)
    if not x._views:
        return whole
    # A row is an input of its own, so that a loop over rows records the same thing in each turn.
    if value.flags.c_contiguous or not whole.value.flags.c_contiguous:
        return _DeferredView(whole, x._views, value)
    return apply_views(x._views, whole)


def _input(recorder: Recorder, array: Any) -> Value:
    if (small := compact(array)).size < array.size:  # a broadcast could be huge in full
        return G.broadcast_to(_input(recorder, small), array.shape)
    made = Deferred(recorder, array.shape, array.dtype, array)
    made.is_owned = True
    return made


def _reader(recorder: Recorder, storage: Storage) -> Deferred:
    if (
        storage.reader is None
        or (found := storage.reader()) is None
        or found.value is not storage.value
    ):
        found = Deferred(recorder, storage.value.shape, storage.value.dtype, storage.value)
        found.is_owned, storage.reader = True, weakref.ref(found)
    return found


class _DeferredView(Deferred):
    """A view of a known value, which follows that value if it moves to other memory."""

    __slots__ = ("_views", "whole")

    def __init__(self, whole: Deferred, views: tuple[View, ...], like: Any) -> None:
        self.recorder, self.shape, self.dtype = whole.recorder, like.shape, like.dtype
        self.whole, self._views, self.is_owned = whole, views, True

    @property
    def value(self) -> Any:
        return apply_views(self._views, self.whole.value)

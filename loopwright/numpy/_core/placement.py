"""Decides where an operation runs: in NumPy, on a GPU, or in the recording of a jitted call."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.control.batching import Batched
from loopwright.graph.ir.node import Traced, Value, compact
from loopwright.graph.ir.tracers import Tracer
from loopwright.numpy._core.access import peek, value_of
from loopwright.numpy._core.arrays import BaseArray, Storage, private_copy
from loopwright.numpy._core.devices import OnDevice, is_for_gpu, is_supported, on_gpu
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.pytrees import are_numbers, leaves_of
from loopwright.numpy._core.tracing import Deferred, Recorder, current_recorder, to_numpy
from loopwright.numpy._core.views import View, apply_views

_MAX_COPY_BYTES = 1 << 20


def is_traced(tree: Any) -> bool:
    """Whether any array in `tree` holds a value that NumPy cannot take, such as a tracer."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return not are_numbers(tree) and any(map(is_traced, tree))
    if isinstance(tree, BaseArray):
        return isinstance(peek(tree), Traced)
    if kind is slice:
        return is_traced((tree.start, tree.stop, tree.step))
    return kind is dict and any(map(is_traced, tree.values()))


def runs_in_numpy(
    function: Any, args: Any, kwargs: dict[str, Any], must_run_now: bool = False
) -> bool:
    """Whether NumPy itself should make a call. One that `must_run_now` is never deferred."""
    if (recorder := current_recorder()) and (type(function) is np.ufunc or recorder.is_recording()):
        leaves = leaves_of((args, kwargs))
        if must_run_now or not all(map(_is_ordinary, leaves)) or any(map(is_costly, leaves)):
            compute_pending(leaves)
        elif is_traced(leaves):
            return False
        elif isinstance(function, np.ufunc):  # others gain little, and may return a view
            arrays = (x for x in leaves if isinstance(x, BaseArray | np.ndarray))
            size = max((math.prod(x.shape) for x in arrays), default=0)
            if size > 1 and recorder.should_record(function, size):
                return False
    return not (is_traced(args) or (kwargs and is_traced(kwargs)) or is_for_gpu(args))


def _is_ordinary(x: Any) -> bool:
    """Whether `x` means the same to a graph as to NumPy. A masked or sparse array does not."""
    if type(x) is np.ndarray or isinstance(x, BaseArray | np.generic):
        return is_supported(x.dtype)
    return x is None or x is ... or isinstance(x, int | float | str | type | np.dtype)


def is_costly(x: Any) -> bool:
    """Whether deferring a read of `x` needs a large copy, because others may write its memory."""
    if isinstance(x, BaseArray):
        x = peek(x) if x._storage.is_shared else None
    return type(x) is np.ndarray and x.nbytes > _MAX_COPY_BYTES


def can_compute(tree: Any) -> bool:
    """Whether `jit` is recording, and computing the arrays in `tree` would let NumPy take them."""
    if (recorder := current_recorder()) is None or recorder.is_dry:
        return False
    return not any(type(peek(x)) in (Tracer, Pair) for x in leaves_of(tree))


def compute_pending(tree: Any) -> bool:
    """Computes the pending arrays in `tree`, if `can_compute`. Returns whether there were any."""
    if not can_compute(tree):
        return False
    pending = [x for x in map(peek, leaves_of(tree)) if isinstance(x, Deferred)]
    return bool([x.computed() for x in pending])


def all_true(conditions: Value) -> bool:
    """Whether all `conditions` hold. A dry run assumes so, and each replay then checks it."""
    while isinstance(conditions, Batched):
        conditions = conditions.value
    recorder, whole = current_recorder(), G.min(conditions)
    return recorder.is_true(whole) if recorder else bool(to_numpy(whole))


def placed(x: Any) -> Any:
    """Returns the value of `x` as an operand: in NumPy, on the GPU or as an input of a recording.

    Later writes to `x` do not change what is computed from the operand.
    """
    if (recorder := current_recorder()) is None or not recorder.is_recording():
        return on_gpu(value_of(x))
    if type(value := peek(x)) is OnDevice:
        return Deferred(recorder, value)
    if type(value) is not np.ndarray or not value.ndim or not is_supported(value.dtype):
        return value_of(x)
    is_private = isinstance(x, BaseArray) and not x._storage.is_shared
    if not is_private or type(root := x._storage.value) is not np.ndarray or root.dtype.kind == "c":
        return _input(recorder, private_copy(value))  # a write to it would go unnoticed
    whole = _reader(recorder, x._storage)
    if not x._views:
        return whole
    # A row becomes a separate input, so that each iteration of a loop over rows records alike.
    if value.flags.c_contiguous or not whole.value.flags.c_contiguous:
        return _DeferredView(whole, x._views, value)
    return apply_views(x._views, whole)


def _input(recorder: Recorder, array: Any) -> Value:
    if (small := compact(array)).size < array.size:  # a broadcast can be huge when expanded
        return G.broadcast_to(_input(recorder, small), array.shape)
    return Deferred(recorder, array, is_owned=True)


def _reader(recorder: Recorder, storage: Storage) -> Deferred:
    """Returns the one input through which recordings read the memory of `storage`."""
    found = None if storage.reader is None else storage.reader()
    if found is None or found.value is not storage.value:
        found = Deferred(recorder, storage.value, is_owned=True)
        storage.reader = weakref.ref(found)
    return found


class _DeferredView(Deferred):
    """A view of the recorded input `whole`. It stays valid if `release` copies that input."""

    __slots__ = ("_views", "whole")

    def __init__(self, whole: Deferred, views: tuple[View, ...], like: Any) -> None:
        self.recorder, self.shape, self.dtype = whole.recorder, like.shape, like.dtype
        self.whole, self._views, self.is_owned = whole, views, True

    @property
    def value(self) -> Any:
        return apply_views(self._views, self.whole.value)

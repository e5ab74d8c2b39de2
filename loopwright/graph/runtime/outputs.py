"""Allocates a segment's outputs. Fresh pages can cost more than the kernel that fills them."""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np

from loopwright.graph.ir.node import Array, Type, is_symbolic
from loopwright.runtime.ndarray import aligned_empty

_LARGE = 1 << 17  # bytes, from where the C library may give memory back to the system
_HEADROOM = 1.125  # for an output that grows from run to run, as a decoder's cache does
_MOST_WASTE = 4  # a result that is kept would hold on to all of its memory


class Allocator:
    """Allocates one output. It reuses a large result's memory once the caller has dropped it."""

    def __init__(self, type: Type) -> None:
        self._dtype, self._headroom = type.dtype, _HEADROOM if is_symbolic(type.shape) else 1
        self._spare: deque[Array] = deque(maxlen=1)

    def __call__(self, shape: tuple[int, ...]) -> Array:
        nbytes = math.prod(shape) * self._dtype.itemsize
        if nbytes < _LARGE:
            return aligned_empty(shape, self._dtype, nbytes)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if not nbytes <= memory.size <= _MOST_WASTE * nbytes:
            room = int(nbytes * self._headroom)
            memory = aligned_empty((room,), np.uint8, room)
        lease = np.frombuffer(memory.data, np.uint8, nbytes)  # the base of the result and its views
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.view(self._dtype).reshape(shape)

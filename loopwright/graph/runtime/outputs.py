"""Allocates a segment's outputs. Fresh pages can cost more than the kernel that fills them."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

from loopwright.graph.ir.node import Array, Node
from loopwright.runtime.ndarray import aligned_empty

_LARGE = 1 << 17  # bytes, from where the C library may give memory back to the system


class Allocator:
    """Allocates one output. It reuses a large result's memory once the caller has dropped it."""

    def __init__(self, node: Node) -> None:
        self._layout = node.shape, node.dtype, node.nbytes
        self._spare: deque[Array] = deque(maxlen=1)

    def __call__(self) -> Array:
        shape, dtype, nbytes = self._layout
        if nbytes < _LARGE:
            return aligned_empty(shape, dtype, nbytes)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = aligned_empty((nbytes,), np.uint8, nbytes)
        lease = np.frombuffer(memory.data, np.uint8)  # the base of the result, and of all its views
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.view(dtype).reshape(shape)

"""Which weights can become constants, and whether they still hold what was read from them.

A tensor's version misses many writes: through `.data`, by fused optimizers, by batch norm. So the
bytes are compared with a copy. To spare most calls that, memory is marked as copy-on-write, with
nothing to share it with. PyTorch takes the mark off whenever it gives out a pointer to write with.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any

import torch

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

_address = methodcaller("const_data_ptr")  # `data_ptr` would take the mark off
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_marks = weakref.WeakKeyDictionary[torch.UntypedStorage, object]()


class Snapshot:
    """It keeps no weight alive. When one goes, and so frees its id, `on_loss` is called."""

    def __init__(self, weights: Sequence[torch.Tensor], on_loss: Callable[[Any], Any]) -> None:
        self._watchers = [weakref.ref(x, on_loss) for x in weights]
        self._copies = {n: _Copy(x) for n, x in enumerate(weights) if _can_freeze(x)}
        self.frozen = list(self._copies)

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """`weights` are the same objects as before."""
        return all(copy.is_of(weights[n]) for n, copy in self._copies.items())


class _Copy:
    def __init__(self, x: torch.Tensor) -> None:
        self._place, self._mark = _place(x), _mark(x)
        self._bytes = bytes((ctypes.c_char * _span(x)).from_address(_address(x)))

    def is_of(self, x: torch.Tensor) -> bool:
        if _place(x) != self._place:
            return False
        if (mark := _mark(x)) is not self._mark:
            if _memcmp(_address(x), self._bytes, len(self._bytes)):
                return False
            self._mark = mark
        return True


def _can_freeze(x: torch.Tensor) -> bool:
    return x.is_cpu and x.layout is torch.strided and not x.is_inference()


def _place(x: torch.Tensor) -> object:
    return x._version, _address(x), x.shape, x.stride(), x.dtype


def _span(x: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.numel() and (last + 1) * x.itemsize


def _mark(x: torch.Tensor) -> object:
    """The same object for as long as nothing can have written to the memory of `x`."""
    storage = x.untyped_storage()
    if _is_marked(x) and (known := _marks.get(storage)):
        return known
    # Others can write to memory that is shared with NumPy, with a file or with another process.
    if not storage.resizable() or storage.is_shared():
        _marks.pop(storage, None)
        return object()
    with suppress(RuntimeError):  # its allocator has no copy-on-write
        torch._lazy_clone(x.detach())
    _marks[storage] = new = object()
    return new

"""Passes memory between PyTorch tensors and the NumPy arrays that kernels take."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from loopwright.bridges.torch.layouts import Layout
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array
from loopwright.graph.ops.views import inverse

_LARGE = 1 << 17  # from this many bytes, `free` may return memory to the system


class ArrayViewer:
    """Views tensors of known layouts as arrays whose axes are in memory order.

    It uses raw addresses, so an array does not keep its tensor alive. `Tensor.numpy` is slower,
    lacks bfloat16, and would stop the caller from resizing the tensor.
    """

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts = [x.packed() for x in layouts]
        self._viewers = [_viewer(x) for x in self._layouts]
        # The last address of each, and its array: a weight is in the same place at every call.
        self._last: list[tuple[int, Array]] = [(-1, np.empty(0))] * len(layouts)

    def __call__(self, tensors: list[torch.Tensor]) -> list[Array]:
        """Returns an array that views each tensor. The caller must keep `tensors` alive meanwhile.

        A tensor with the wrong layout is first replaced in that list by a copy with the right one.
        """
        arrays = []
        for n, (x, layout) in enumerate(zip(tensors, self._layouts, strict=True)):
            address, array = self._last[n]
            # The address alone proves nothing: a tensor of another dtype may have been given it.
            is_alike = x.dtype is layout.torch_dtype and x.stride() == layout.strides
            if x.data_ptr() != address or not is_alike or x.is_neg():
                x = tensors[n] = _conforming(x, layout)
                array = self._viewers[n](x.data_ptr())
                self._last[n] = x.data_ptr(), array
            arrays.append(array)
        return arrays


def _allocated(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.torch_dtype, device="cpu")


def _conforming(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns `x` if its memory has this layout, and otherwise a copy that does."""
    if x.is_floating_point() and layout.torch_dtype == torch.float32 and x.itemsize == 2:
        x = x.float()  # a few of PyTorch's kernels give 16-bit floats, unlike their traces
    if (x.shape, x.dtype, x.is_cpu) != (layout.shape, layout.torch_dtype, True):
        raise LoopwrightError(
            f"PyTorch traced a {layout.torch_dtype} tensor of shape {layout.shape} on the CPU, and "
            f"passed {x.dtype} of shape {tuple(x.shape)} on {x.device}."
        )
    if not x.data_ptr():  # it is empty, or PyTorch knows that it is all zeros
        return _allocated(layout).zero_()
    is_alike = x.stride() == layout.strides or x.permute(layout.order).is_contiguous()
    return x if is_alike and not x.is_neg() else _allocated(layout).copy_(x)


def _viewer(layout: Layout) -> Callable[[int], Array]:
    """Returns a function from an address to the array there."""
    shape, dtype = layout.stored_shape, layout.dtype
    memory = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
    if 0 in shape:
        return lambda address: np.empty(shape, dtype)
    return lambda address: np.ndarray(shape, dtype, memory.from_address(address))  # type: ignore[arg-type]


def to_constant(x: torch.Tensor, layout: Layout) -> Array:
    """Returns a read-only copy of a tensor, as an array of the same shape."""
    kept = [x.detach()]
    (stored,) = ArrayViewer([layout])(kept)
    array = stored.copy()
    array.flags.writeable = False
    return array.transpose(inverse(layout.order))


def to_tensor(array: Array | None, layout: Layout) -> torch.Tensor:
    """Returns a copy of an array as a tensor, or zeros for None."""
    tensor = _allocated(dense := layout.packed())
    _viewer(dense)(tensor.data_ptr())[...] = 0 if array is None else array.transpose(dense.order)
    return tensor


class Allocator:
    """Allocates the tensors for one output. PyTorch owns their memory, so it can resize them.

    Fresh pages can cost more than the kernel that fills them, so a large storage that nothing
    refers to any more is used again. Two are kept: in `y = f(x)`, the last `y` outlives the call.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._dense = layout, layout.packed()
        self._bytes = math.prod(layout.shape) * layout.dtype.itemsize
        self._recent: deque[torch.UntypedStorage] = deque(maxlen=2)
        self._lock, self._viewer = threading.Lock(), _viewer(self._dense)
        # A stride of 0 cannot hold elements that differ, so an expanded result stays dense.
        self._has_gaps = not layout.is_dense and 0 not in layout.strides

    def __call__(self) -> tuple[torch.Tensor, Array]:
        """Returns a dense tensor, and the array through which a kernel fills it."""
        tensor = _allocated(self._dense) if self._bytes < _LARGE else self._recycled()
        return tensor, self._viewer(tensor.data_ptr())

    def finished(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the filled tensor with the strides that PyTorch expects."""
        return _allocated(self._layout).copy_(tensor) if self._has_gaps else tensor

    def _recycled(self) -> torch.Tensor:
        shape, strides, dtype = self._dense
        with self._lock:
            for n in range(len(self._recent)):
                if _users(self._recent, n) == _NO_USERS and self._is_as_made(self._recent[n]):
                    hollow = torch.empty(0, dtype=dtype, device="cpu")
                    return hollow.set_(self._recent[n], 0, shape, strides)
            tensor = _allocated(self._dense)
            self._recent.append(tensor.untyped_storage())
        return tensor

    def _is_as_made(self, storage: Any) -> bool:
        return storage.nbytes() == self._bytes and storage.resizable() and not storage.is_shared()


def _users(storages: Sequence[torch.UntypedStorage], n: int) -> tuple[int, int]:
    """Counts the references to a storage: those from tensors, and those from Python."""
    return torch._C._storage_Use_Count(storages[n]._cdata), sys.getrefcount(storages[n])


_NO_USERS = _users([torch.empty(1, device="cpu").untyped_storage()], 0)

"""Tensors as arrays and arrays as tensors, over the same memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from loopwright.bridges.torch.layouts import Layout
from loopwright.errors import LoopwrightError
from loopwright.graph.node import Array
from loopwright.graph.primitives.views import inverse


class Lender:
    """Shows tensors of known layouts as arrays whose axes are in the order of memory.

    It goes by address. `Tensor.numpy` is slower, lacks bfloat16, and would leave the caller's
    tensor unable to be resized. So an array does not keep its tensor alive.
    """

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts = [x.packed() for x in layouts]
        self._viewers = [_viewer(x) for x in self._layouts]
        # The last address of each, and its array: a weight is in the same place at every call.
        self._last: list[tuple[int, Array]] = [(-1, np.empty(0))] * len(layouts)

    def __call__(self, tensors: list[torch.Tensor]) -> list[Array]:
        """A tensor that needs a copy is replaced in `tensors`, which must outlive the arrays."""
        arrays = []
        for n, (x, layout) in enumerate(zip(tensors, self._layouts, strict=True)):
            address, array = self._last[n]
            if x.data_ptr() != address or x.stride() != layout.strides:
                x = tensors[n] = _conforming(x, layout)
                array = self._viewers[n](x.data_ptr())
                self._last[n] = x.data_ptr(), array
            arrays.append(array)
        return arrays


def _allocated(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.torch_dtype, device="cpu")


def _conforming(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    if (x.shape, x.dtype, x.is_cpu) != (layout.shape, layout.torch_dtype, True):
        raise LoopwrightError(
            f"PyTorch traced a {layout.torch_dtype} tensor of shape {layout.shape} on the CPU, and "
            f"passed {x.dtype} of shape {tuple(x.shape)} on {x.device}."
        )
    if not x.data_ptr():  # it is empty, or PyTorch knows that it is all zeros
        return _allocated(layout).zero_()
    is_alike = x.stride() == layout.strides or x.permute(layout.order).is_contiguous()
    return x if is_alike else _allocated(layout).copy_(x)


def _viewer(layout: Layout) -> Callable[[int], Array]:
    """A function from an address to the array there."""
    shape, dtype = layout.stored_shape, layout.dtype
    memory = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
    if 0 in shape:
        return lambda address: np.empty(shape, dtype)
    return lambda address: np.ndarray(shape, dtype, memory.from_address(address))  # type: ignore[arg-type]


def copied(x: torch.Tensor, layout: Layout) -> Array:
    """The elements of a tensor, in an array of its shape that nothing can change."""
    kept = [x.detach()]
    (stored,) = Lender([layout])(kept)
    array = stored.copy()
    array.flags.writeable = False
    return array.transpose(inverse(layout.order))


def adopter(layout: Layout) -> Callable[[Array], torch.Tensor]:
    """A function from a new array, its axes in the order of memory, to a tensor of `layout`."""
    shape, strides, dtype = layout.packed()
    carrier = np.dtype(np.int16) if dtype is torch.bfloat16 else layout.dtype
    steps = tuple(n * carrier.itemsize for n in strides)

    def adopt(array: Array) -> torch.Tensor:
        if carrier is layout.dtype:
            return torch.from_numpy(np.ndarray(shape, carrier, array, 0, steps))
        bits = torch.from_numpy(np.ndarray(shape, carrier, array.view(carrier), 0, steps))
        return bits.view(dtype)

    if 0 in shape:
        return lambda array: _allocated(layout)
    if layout.is_dense or 0 in layout.strides:  # elements that differ cannot share a place
        return adopt
    return lambda array: _allocated(layout).copy_(adopt(array))

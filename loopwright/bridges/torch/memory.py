"""Lays out PyTorch tensors as kernels take them, and views those on the CPU as NumPy arrays."""

from __future__ import annotations

import ctypes
import math
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from loopwright.bridges.torch.layouts import Layout
from loopwright.bridges.torch.symbols import evaluator
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Shape, is_symbolic
from loopwright.graph.ops.views import inverse
from loopwright.ir.sizes import Symbol

_LARGE = 1 << 17  # from this many bytes, `free` may return memory to the system
_MEMORY = ctypes.c_char * (sys.maxsize // 2)  # one type for all lengths, as making a type is slow


class Block(NamedTuple):
    """The dense memory in which a kernel reads or writes a tensor."""

    shape: Shape
    strides: Shape
    stored_shape: Shape
    nbytes: int
    gapped_strides: Shape  # those that PyTorch expects of a result, if they leave gaps
    torch_dtype: torch.dtype
    dtype: np.dtype[Any]
    order: Sequence[int]
    device: torch.device

    @staticmethod
    def of(layout: Layout) -> Block:
        dense, nbytes = layout.packed(), math.prod(layout.shape) * layout.dtype.itemsize
        # A stride of 0 cannot hold elements that differ, so an expanded result stays dense.
        gapped = () if layout.is_dense or 0 in layout.strides else layout.strides
        sizes = dense.shape, dense.strides, dense.stored_shape, nbytes, gapped
        return Block(*sizes, dense.torch_dtype, dense.dtype, dense.order, dense.device)

    def allocated(self) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.torch_dtype, device=self.device
        )

    def at(self, address: int) -> Array:
        """Returns the array at an address, with its axes in memory order."""
        if not self.nbytes:
            return np.empty(self.stored_shape, self.dtype)
        return np.ndarray(self.stored_shape, self.dtype, _MEMORY.from_address(address))  # type: ignore[arg-type]


_SIZED = Block._fields.index("torch_dtype")  # how many of the fields depend on the sizes


def blocks_at(
    layouts: Sequence[Layout], symbols: Sequence[Symbol]
) -> Callable[[tuple[int, ...]], Sequence[Block]]:
    """Returns a function from the values of `symbols` to a block for each layout."""
    distinct = sorted(dict.fromkeys(layouts), key=is_symbolic)
    fixed = [Block.of(x) for x in distinct if not is_symbolic(x)]
    varying, positions = (
        list(map(Block.of, distinct[len(fixed) :])),
        list(map(distinct.index, layouts)),
    )
    evaluate = evaluator(tuple(x[:_SIZED] for x in varying), symbols)
    rests = [x[_SIZED:] for x in varying]

    def blocks(sizes: tuple[int, ...]) -> Sequence[Block]:
        made = [*fixed, *map(Block._make, map(operator.add, evaluate(sizes), rests))]
        return list(map(made.__getitem__, positions))

    return blocks


class ArrayViewer:
    """Views `count` tensors as arrays whose axes are in memory order.

    It uses raw addresses, so an array does not keep its tensor alive. `Tensor.numpy` is slower,
    lacks bfloat16, and would stop the caller from resizing the tensor.
    """

    def __init__(self, count: int) -> None:
        # The last address of each, and its array: a weight is in the same place at every call.
        self._last: list[tuple[int, Block | None, Array]] = [(-1, None, np.empty(0))] * count

    def __call__(self, tensors: list[torch.Tensor], blocks: Sequence[Block]) -> list[Array]:
        """Returns an array that views each tensor. The caller must keep `tensors` alive meanwhile.

        A tensor with the wrong layout is first replaced in that list by a copy with the right one.
        """
        arrays = []
        for n, (x, block) in enumerate(zip(tensors, blocks, strict=True)):
            address, last, array = self._last[n]
            # The address alone proves nothing: a tensor of another dtype may have been given it.
            is_alike = x.dtype is block.torch_dtype and x.stride() == block.strides
            if x.data_ptr() != address or last is not block or not is_alike or x.is_neg():
                x = tensors[n] = conforming(x, block)
                array = block.at(address := x.data_ptr())
                self._last[n] = address, block, array
            arrays.append(array)
        return arrays


def conforming(x: torch.Tensor, block: Block) -> torch.Tensor:
    """Returns `x` if its memory has the layout of `block`, and otherwise a copy that does."""
    if x.dtype is not block.torch_dtype or x.shape != block.shape or x.device != block.device:
        x = _converted(x, block)
    if not x.data_ptr():  # it is empty, or PyTorch knows that it is all zeros
        return block.allocated().zero_()
    is_alike = x.stride() == block.strides or x.permute(tuple(block.order)).is_contiguous()
    return x if is_alike and not x.is_neg() else block.allocated().copy_(x)


def _converted(x: torch.Tensor, block: Block) -> torch.Tensor:
    if x.is_floating_point() and block.torch_dtype == torch.float32 and x.itemsize == 2:
        x = x.float()  # a few of PyTorch's kernels give 16-bit floats, unlike their traces
    if x.is_cpu and not x.ndim:  # a GPU's operators take it as a number. A copy would wait
        x = torch.full((), x.item(), dtype=x.dtype, device=block.device)
    if (x.shape, x.dtype, x.device) != (block.shape, block.torch_dtype, block.device):
        raise LoopwrightError(
            f"PyTorch traced a {block.torch_dtype} tensor of shape {block.shape} on "
            f"{block.device}, and passed {x.dtype} of shape {tuple(x.shape)} on {x.device}."
        )
    return x


def to_constant(x: torch.Tensor) -> Array:
    """Returns a read-only copy of a tensor, as an array of the same shape."""
    block = Block.of(Layout(tuple(x.shape), x.stride(), x.dtype))
    kept = conforming(x.detach().cpu(), block)
    array = block.at(kept.data_ptr()).copy()
    array.flags.writeable = False
    return array.transpose(inverse(block.order))


def to_tensor(array: Array | None, layout: Layout) -> torch.Tensor:
    """Returns a copy of an array as a tensor, or zeros for None."""
    tensor = (block := Block.of(layout)).allocated()
    block.at(tensor.data_ptr())[...] = 0 if array is None else array.transpose(block.order)
    return tensor


def finished(tensor: torch.Tensor, block: Block) -> torch.Tensor:
    """Returns a filled result with the strides that PyTorch expects."""
    if not block.gapped_strides:
        return tensor
    return block._replace(strides=block.gapped_strides).allocated().copy_(tensor)


class Allocator:
    """Allocates the tensors for one output. PyTorch owns their memory, so it can resize them.

    Fresh pages can cost more than the kernel that fills them, so a large storage that nothing
    refers to any more is used again. Two are kept: in `y = f(x)`, the last `y` outlives the call.
    """

    def __init__(self) -> None:
        self._recent: deque[torch.UntypedStorage] = deque(maxlen=2)
        self._lock = threading.Lock()

    def __call__(self, block: Block) -> tuple[torch.Tensor, Array]:
        """Returns a dense tensor, and the array through which a kernel fills it."""
        tensor = block.allocated() if block.nbytes < _LARGE else self._recycled(block)
        return tensor, block.at(tensor.data_ptr())

    def _recycled(self, block: Block) -> torch.Tensor:
        with self._lock:
            for n in range(len(self._recent)):
                if _users(self._recent, n) == _NO_USERS and _fits(self._recent[n], block):
                    hollow = torch.empty(0, dtype=block.torch_dtype, device="cpu")
                    return hollow.set_(self._recent[n], 0, block.shape, block.strides)
            tensor = block.allocated()
            self._recent.append(tensor.untyped_storage())
        return tensor


def _fits(storage: Any, block: Block) -> bool:
    """A larger storage will not do: `torch.save` would write what an earlier result left in it."""
    return storage.nbytes() == block.nbytes and storage.resizable() and not storage.is_shared()


def _users(storages: Sequence[torch.UntypedStorage], n: int) -> tuple[int, int]:
    """Counts the references to a storage: those from tensors, and those from Python."""
    return torch._C._storage_Use_Count(storages[n]._cdata), sys.getrefcount(storages[n])


_NO_USERS = _users([torch.empty(1, device="cpu").untyped_storage()], 0)

"""Manages memory, streams and events on a GPU, through PyCUDA.

The GPU's primary context is current only during each operation, so other libraries see no change.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from numpy.typing import NDArray

from loopwright import libcuda
from loopwright.errors import LoopwrightError


class Memory:
    """An allocation on a GPU. A copy to or from it first waits for all the work on that GPU."""

    def __init__(self, device: int, size: int) -> None:
        self._device = device
        with _current(device) as pycuda:
            self._allocation = pycuda.mem_alloc(max(size, 1))
        self.address = int(self._allocation)
        _when_dropped(self, device, self._allocation.free)

    def write(self, source: NDArray[Any]) -> None:
        with _current(self._device) as pycuda:
            pycuda.Context.synchronize()
            if source.size:
                pycuda.memcpy_htod(self._allocation, source.reshape(-1).view("u1"))
            pycuda.Context.synchronize()  # the copy may return before the data has arrived

    def read_into(self, target: NDArray[Any]) -> None:
        with _current(self._device) as pycuda:
            pycuda.Context.synchronize()
            if target.size:
                pycuda.memcpy_dtoh(target.reshape(-1).view("u1"), self._allocation)


class Stream:
    """A queue of work on a GPU, from `lw.cuda().create_stream()`. A call takes it as `stream=`."""

    def __init__(self, device: int) -> None:
        self._device = device
        with _current(device) as pycuda:
            self._holder = [pycuda.Stream()]
        self.handle = int(self._holder[0].handle)
        _when_dropped(self, device, self._holder.clear)

    def sync(self) -> None:
        """Waits for all the work queued on this stream."""
        with _current(self._device):
            self._holder[0].synchronize()


def seconds_of(device: int, work: Callable[[], None]) -> float:
    """Returns how long the GPU takes over what `work` queues on its default stream."""
    with _current(device) as pycuda:
        pycuda.Context.synchronize()
        start, end = pycuda.Event(), pycuda.Event()
        start.record()
        work()
        end.record()
        end.synchronize()
        milliseconds: float = end.time_since(start)
        del start, end  # while their context is current
    return milliseconds / 1e3


@contextmanager
def _current(device: int) -> Iterator[Any]:
    libcuda.require_device(device)
    pycuda = require_pycuda()
    try:
        _primary_context(device).push()
        try:
            yield pycuda
        finally:
            pycuda.Context.pop()
    except pycuda.Error as error:
        raise LoopwrightError(f"the CUDA driver failed on GPU {device}: {error}") from error


def _when_dropped(owner: object, device: int, free: Callable[[], None]) -> None:
    """Calls `free` when `owner` is collected, with the context current, as PyCUDA requires."""

    def finish() -> None:
        with suppress(LoopwrightError), _current(device):  # a failed context has freed it already
            free()

    weakref.finalize(owner, finish)


@cache
def _primary_context(device: int) -> Any:
    context = require_pycuda().Device(device).retain_primary_context()
    weakref.finalize(context, context.detach)  # at exit, after all that was made in it
    return context


def require_pycuda() -> Any:
    try:
        from pycuda import driver
    except ImportError as error:
        raise LoopwrightError(
            f"Loopwright's own arrays, streams and timers on a GPU need PyCUDA: {error}.\n"
            "  Run pip install 'loopwright[cuda]', or pass PyTorch's or CuPy's arrays."
        ) from error
    return driver

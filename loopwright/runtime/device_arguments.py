"""The slow path of a call on a GPU: it checks and copies the arguments, and picks the stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.runtime import ndarray, streams
from loopwright.runtime.arguments import Arguments, Array
from loopwright.runtime.device_views import DeviceView, device_view
from loopwright.runtime.devices import cuda
from loopwright.runtime.signature import Signature


class DeviceArguments(Arguments):
    """The arguments of a GPU call. CPU arrays are copied to the GPU, and outputs copied back."""

    def __init__(
        self, signature: Signature, extents_address: int, values: Sequence[Any], device: int = 0
    ) -> None:
        """Checks `values`. `device` is the GPU to use if none of the arrays is on a GPU."""
        self.device = device
        self._views: dict[int, DeviceView] = {}
        self._copies: dict[int, ndarray.NDArray] = {}
        super().__init__(signature, extents_address, values)

    @contextmanager
    def queue(self, stream: Any) -> Iterator[int]:
        """Yields the stream to launch on: `stream`, or else that of the arrays' library.

        In the second case, the launch is ordered with the streams of all the arrays, both ways. If
        an array's stream is unknown, this waits for the GPU before the launch and after it.
        """
        params = self._signature.params
        views = [self._views[n] for n in sorted(self._views, key=lambda n: not params[n].is_output)]
        known = dict.fromkeys(view.stream for view in views if view.stream is not None)
        default = next(filter(None, known), streams.DEFAULT)
        chosen = default if stream is None else streams.handle_of(stream)
        others = [other for other in known if other != chosen and stream is None]
        must_wait = any(view.stream is None for view in views)
        with streams.on_device(self.device):
            if must_wait:
                streams.wait_for_device(self.device)
            for other in others:
                streams.order(other, chosen)
            try:
                yield chosen
            finally:
                for other in others:
                    streams.order(chosen, other)
            if must_wait:
                streams.wait_for(chosen)

    def write_back(self) -> None:
        for position, copy in self._copies.items():
            if self._signature.params[position].is_output:
                self._given[position][...] = copy.numpy()

    def _view(self, position: int, value: Any) -> Array:
        """Returns a NumPy view. For an array on the GPU, it is a dummy of that shape and dtype."""
        if (view := device_view(value)) is None:
            return super()._view(position, value)
        if not view.is_contiguous:
            wanted = "a contiguous, aligned array, as from .contiguous() or ascontiguousarray"
            self._refuse(position, wanted, "a strided or unaligned one on the GPU")
        self._views[position] = view
        zero, strides = np.zeros(1, view.dtype), (0,) * len(view.shape)
        return np.lib.stride_tricks.as_strided(
            zero, view.shape, strides, writeable=view.is_writable
        )

    def _repeats_elements(self, position: int) -> bool:
        return position not in self._views and super()._repeats_elements(position)

    def _overlap(self, first: int, second: int) -> bool:
        a, b = self._views.get(first), self._views.get(second)
        if a is None or b is None:
            return super()._overlap(first, second)
        return max(a.address, b.address) < min(a.address + a.bytes, b.address + b.bytes)

    def _pass_arrays(self) -> None:
        devices = {streams.device_of(view.address) for view in self._views.values() if view.bytes}
        if len(devices) > 1:
            raise LoopwrightError(
                f"{self._signature.name}: the arrays must be on one GPU, not on {sorted(devices)}."
            )
        self.device = min(devices, default=self.device)
        for position, array in self._given.items():
            view = self._views.get(position)
            if view is None:
                copy = self._copies[position] = ndarray.empty(
                    array.shape, array.dtype, cuda(self.device)
                )
                view = device_view(copy.copyfrom(array))
            assert view
            self.slots[position] = view.address

"""The arguments of a call on a GPU, and the stream that it belongs on."""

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
    """An array on the GPU is passed as it is. One on the CPU is copied there, and back."""

    def __init__(
        self, signature: Signature, extents_address: int, values: Sequence[Any], device: int = 0
    ) -> None:
        """`device` is used if no array is on one."""
        self.device = device
        self._views: dict[int, DeviceView] = {}
        self._copies: dict[int, ndarray.NDArray] = {}
        super().__init__(signature, extents_address, values)

    @contextmanager
    def queue(self, stream: Any) -> Iterator[int]:
        """Gives the stream to launch on. With none given, it is that of the arrays' library.

        It then waits for the other arrays' streams, and they wait for it. An array whose stream is
        unknown is waited for here.
        """
        params = self._signature.params
        views = [self._views[n] for n in sorted(self._views, key=lambda n: not params[n].is_output)]
        known = dict.fromkeys(view.stream for view in views if view.stream is not None)
        chosen = (
            next(filter(None, known), streams.DEFAULT)
            if stream is None
            else streams.handle_of(stream)
        )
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
        """For an array on the GPU, one with no memory that has its shape and its dtype."""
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
        homes = {streams.device_of(view.address) for view in self._views.values() if view.bytes}
        if len(homes) > 1:
            raise LoopwrightError(
                f"{self._signature.name}: the arrays must be on one GPU, not on {sorted(homes)}."
            )
        self.device = min(homes, default=self.device)
        for position, array in self._given.items():
            view = self._views.get(position)
            if view is None:
                copy = self._copies[position] = ndarray.empty(
                    array.shape, array.dtype, cuda(self.device)
                )
                view = device_view(copy.copyfrom(array))
            assert view
            self.slots[position] = view.address

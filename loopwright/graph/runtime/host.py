"""A step of an executable that runs in Python, between two native segments."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.graph.ir.calls import SizedCall
from loopwright.graph.ir.node import Array, Node
from loopwright.graph.ops.calls import Draw
from loopwright.graph.runtime.profile import KernelInfo
from loopwright.graph.runtime.segments import Sizes


class HostStep:
    """Makes a call. `outputs` are the nodes of its results, and `regions` its compiled bodies."""

    def __init__(self, outputs: Sequence[Node], title: str, regions: Sequence[Any] = ()) -> None:
        first, call = outputs[0], outputs[0].params["call"]
        self.inputs, self.outputs, self._regions = first.operands, outputs, regions
        self._call: Any = call.restarted() if isinstance(call, Draw) else call
        self.kernels = [KernelInfo(f"on the host, {title}", "", False)]

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        """Returns the results. Any sizes that they give are added to `sizes`."""
        views, call = [x.view() for x in arrays], self._call
        for view in views:
            view.flags.writeable = False
        if isinstance(call, SizedCall) and call.symbols:
            call = call.with_sizes({x: sizes[x] for x in call.symbols})
        runners = [x.run_at for x in self._regions]
        results = call.run(views, runners) if runners else call(*views)
        if isinstance(call, SizedCall):
            sizes.update(call.found(results))  # type: ignore[attr-defined]
        own = (results[x.params["result"]] for x in self.outputs)
        return [x if x.flags.owndata and x.flags.writeable else x.copy() for x in own]

    def timed(self, arrays: Sequence[Array], sizes: Sizes) -> tuple[list[Array], Array]:
        """Runs and times the call. A collective is skipped, since other ranks may not join in."""
        if self._call.has_effects:
            return [np.zeros(x.shape, x.dtype) for x in self.outputs], np.array([[0.0, 1]])
        start = time.perf_counter()
        return self(arrays, sizes), np.array([[time.perf_counter() - start, 1]])

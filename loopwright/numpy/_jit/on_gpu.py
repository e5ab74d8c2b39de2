"""A path that was traced inside `with lw.cuda():`. Its arrays come from the GPU, and stay there."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.graph.derivatives.tracers import settled
from loopwright.graph.executable import Executable
from loopwright.numpy import _devices
from loopwright.numpy._arrays import BaseArray, Cell, value_of
from loopwright.numpy._devices import OnDevice
from loopwright.numpy._jit import paths
from loopwright.numpy._jit.frames import Frame
from loopwright.numpy._jit.paths import Effects, Path
from loopwright.numpy._jit.trace import Rewinder, Source


class GpuPath(Path):
    def run(self, frame: Frame, rewind: Rewinder | None) -> list[Any]:
        given = self._inputs(frame, rewind)
        return run(self.executable, list(map(_value, given)), len(self.guards))

    def writes_an_alias(self, frame: Frame) -> bool:
        return writes_an_alias(frame, self.effects, self.sources)


def run(executable: Executable, values: Sequence[Any], guards: int) -> list[Any]:
    """The guards come to the host, and so do scalars, which a call hands over as NumPy's."""
    device = _devices.current_gpu()
    assert device
    outputs = _devices.run(executable, values, device)
    return [x if x.ndim and n >= guards else np.array(x) for n, x in enumerate(outputs)]


def writes_an_alias(frame: Frame, effects: Effects, sources: Sequence[Source]) -> bool:
    """Arrays on a GPU share elements only if they are views of one cell."""
    if not effects.writes:
        return False
    captured = (x for x in sources if isinstance(x, Cell))
    readers = Counter(filter(None, map(_cell_on_gpu, (*frame.leaves, *captured))))
    written = (frame.leaves[x] if isinstance(x, int) else x for x, _ in effects.writes)
    if any(readers[cell] > 1 for cell in filter(None, map(_cell_on_gpu, written))):
        return True
    on_host = copy.copy(frame)
    on_host.leaves = [np.empty(0) if _cell_on_gpu(x) else x for x in frame.leaves]
    return paths.writes_an_alias(on_host, effects, [x for x in sources if not _cell_on_gpu(x)])


def _cell_on_gpu(x: Any) -> Cell | None:
    cell = x._cell if isinstance(x, BaseArray) else x
    return cell if type(cell) is Cell and type(settled(cell.value)) is OnDevice else None


def _value(x: Any) -> Any:
    if _cell_on_gpu(x) is None:
        return paths.plain(x)
    return settled(x.value) if type(x) is Cell else value_of(x)

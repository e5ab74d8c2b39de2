"""Makes the arrays that a compiled graph's kernels read: packed weights, and other constants."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from loopwright.driver.artifacts import KernelArtifact
from loopwright.graph.ir.node import Array
from loopwright.graph.ir.snapshots import evict, paged
from loopwright.runtime.ndarray import aligned_copy


class Weights:
    """Makes each array once, however many kernels, branches and segments of a graph read it."""

    def __init__(self) -> None:
        self._packed: dict[Hashable, Sequence[Array]] = {}
        self._copies: dict[Hashable, Array] = {}

    def packed(self, artifact: KernelArtifact, given: Sequence[Array]) -> Sequence[Array]:
        layouts, origins, prepare, operands = artifact.constants
        key = (*layouts, *origins, prepare and prepare.source, *operands, *map(_identity, given))
        if key not in self._packed:
            self._packed[key] = artifact.constants.values(given)
            for array in given:
                evict(array)
        return self._packed[key]

    def plain(self, array: Array) -> Array:
        """Returns an aligned copy. A table in a file stays there: a run may read little of it."""
        if (key := _identity(array)) not in self._copies:
            kept = paged(array)
            self._copies[key] = aligned_copy(array) if kept is None else kept
            evict(array)
        return self._copies[key]


def _identity(array: Array) -> Hashable:
    """Tells apart the arrays of a graph, which never change, and outlive this object."""
    return array.ctypes.data, array.shape, array.strides, array.dtype

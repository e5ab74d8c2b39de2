"""Small writes to an array that has a derivative, kept aside so that each costs what it writes.

A traced value is immutable, so a write in the usual way makes a new array. Filling one in a loop
would then be quadratic. A small read finds its elements among the patches, and any other read
applies them all at once.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Array, Traced, Value
from loopwright.graph.ir.tracers import Tracer
from loopwright.numpy._core.views import ReadOnly, Taken, View, apply_views, dummy, write_through

SMALLEST = 4096  # elements of an array. Below that, a copy is as quick as the bookkeeping
_SMALL_SHARE, _FEW = 16, 4


class Patched:
    def __init__(self, base: Tracer) -> None:
        self.base, self.shape, self.dtype = base, base.shape, base.dtype
        self.version = object()  # a new one after each write
        self._writes: list[tuple[tuple[View, ...], Value]] = []
        self._pieces: list[Value] = []  # the flat values of the writes that `_sources` knows of

    def is_small(self, views: tuple[View, ...]) -> bool:
        """Whether the views pick few elements, at places that are known."""
        indices = (x for view in views if type(view) is Taken for x in view.indices)
        if ReadOnly in map(type, views) or any(isinstance(x, Traced) for x in indices):
            return False
        return bool(0 < apply_views(views, dummy(self.shape)).size * _SMALL_SHARE <= self.base.size)

    def write(self, views: tuple[View, ...], new: Value) -> None:
        self._writes.append((views, new))
        self.version = object()

    def read(self, views: tuple[View, ...] = ()) -> Any:
        if not views and len(self._writes) <= _FEW:
            whole: Value = self.base
            for own, new in self._writes:
                whole = write_through(own, whole, new)
            return whole
        self._index()
        places = apply_views(views, self._places)
        owners, positions = self._sources[:, places.ravel()]
        (patched,) = np.nonzero(owners >= 0)
        if not patched.size:
            return apply_views(views, self.base)
        new = self._gathered(owners[patched], positions[patched])
        if patched.size < places.size or type(new) is not Tracer:  # a view must stay traced
            new = G.scatter(G.reshape(apply_views(views, self.base), -1), (patched,), new, 0)
        return G.reshape(new, places.shape)

    @cached_property
    def _places(self) -> Array:
        return np.arange(self.base.size).reshape(self.shape)

    @cached_property
    def _sources(self) -> Array:
        """For each element, the piece that has it or else -1, and its position there."""
        return np.full((2, self.base.size), -1)

    def _index(self) -> None:
        for views, new in self._writes[len(self._pieces) :]:
            places = apply_views(views, self._places)
            self._sources[0, places.ravel()] = len(self._pieces)
            self._sources[1, places.ravel()] = np.arange(places.size)
            self._pieces.append(G.reshape(G.broadcast_to(new, places.shape), -1))

    def _gathered(self, owners: Array, positions: Array) -> Value:
        used, which = np.unique(owners, return_inverse=True)
        pieces = [self._pieces[n] for n in used]
        picks = np.cumsum([0, *(x.size for x in pieces)])[which] + positions
        while len(pieces) > 1:  # in a tree, as the derivative of one wide join is quadratic
            pieces = [G.concatenate(pieces[n : n + 32], 0) for n in range(0, len(pieces), 32)]
        is_whole = picks.size == pieces[0].size and (picks == np.arange(picks.size)).all()
        return pieces[0] if is_whole else G.gather(pieces[0], (picks,), 0)

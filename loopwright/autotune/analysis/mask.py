"""Estimates how much of a reduction its masks leave, such as half for a triangle."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np

from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.expr import Axis, Expr, Reduce, as_int
from loopwright.ir.masks import unmasked
from loopwright.ir.reference import Reference

_SAMPLES = 2048
_MOST_AXES = 4  # in one mask, as each doubles the corners to try


class Mask:
    """The masks of a stage, evaluated at random points. It is false if there are none."""

    def __init__(
        self, reduce: Reduce | None, axes: Sequence[Axis], extents: Sequence[int], sizes: Sizes
    ) -> None:
        is_plain = reduce is not None and not any(x.reads for x in reduce.extents)
        masks = map(sizes.fixed, unmasked(reduce)[0] if reduce is not None and is_plain else ())
        self._masks = [
            x for x in masks if 0 < len(x.variables) <= _MOST_AXES and x.variables <= set(axes)
        ]
        self._axes, self._extents, self.density = axes, np.array(extents), cache(self._density)
        if self._masks:
            self._points = np.random.default_rng(0).integers(extents, size=(_SAMPLES, len(axes)))
            self._begins = np.array([as_int(axis.begin) or 0 for axis in axes])

    def __bool__(self) -> bool:
        return bool(self._masks)

    def _density(self, box: tuple[float, ...]) -> float:
        """Returns the share of the points whose tile, of the shape `box`, is not wholly hidden."""
        if not self:
            return 1
        counts = np.minimum(np.ceil(box), self._extents).astype(np.int64)
        first = self._points // counts * counts + self._begins
        ends = dict(zip(self._axes, zip(first.T, (first + counts - 1).T, strict=True), strict=True))
        is_seen = np.ones(_SAMPLES, bool)
        for mask in self._masks:
            used: list[Expr] = [axis for axis in self._axes if axis in mask.variables]
            corners = np.array(list(product(*(ends[axis] for axis in used))))  # type: ignore[index]
            values = dict(zip(used, corners.swapaxes(0, 1), strict=True))
            is_seen &= np.atleast_2d(Reference({}).evaluate([mask], values)[0]).any(axis=0)
        return float(is_seen.sum() + 1) / (_SAMPLES + 1)

"""Estimates how much of a reduction its masks leave, such as half for a triangle."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.expr import Axis, Reduce
from loopwright.ir.linear import slack
from loopwright.ir.masks import unmasked

_SAMPLES = 2048


class Mask:
    """The linear masks of a stage, evaluated at random points. It is false if there are none."""

    def __init__(
        self, reduce: Reduce | None, axes: Sequence[Axis], extents: Sequence[int], sizes: Sizes
    ) -> None:
        is_plain = reduce is not None and not any(x.reads for x in reduce.extents)
        masks = unmasked(reduce)[0] if reduce is not None and is_plain else []
        forms = filter(None, (slack(sizes.fixed(mask)) for mask in masks))
        linear = [x for x in forms if set(axes).issuperset(x.terms)]
        self._extents, self.density = np.array(extents), cache(self._density)
        self._weights = np.array([[x.terms.get(axis, 0) for axis in axes] for x in linear], float)
        if linear:
            self._points = np.random.default_rng(0).integers(extents, size=(_SAMPLES, len(axes)))
            self._constants = np.array([x.constant for x in linear], float)

    def __bool__(self) -> bool:
        return bool(len(self._weights))

    def _density(self, box: tuple[float, ...]) -> float:
        """Returns the share of the points whose tile, of the shape `box`, is not wholly hidden."""
        if not self:
            return 1
        counts = np.minimum(np.ceil(box), self._extents)
        corners = self._points // counts * counts
        reach = np.maximum(self._weights, 0) @ (counts - 1)
        is_seen = (corners @ self._weights.T + self._constants + reach >= 0).all(axis=1)
        return float(is_seen.sum() + 1) / (_SAMPLES + 1)

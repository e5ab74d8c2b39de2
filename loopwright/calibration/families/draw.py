"""Draws the random parts of a generated program."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright import ops, te

Tensor = Any  # a `te.Tensor`. Every extent here is an int, which its type cannot say

_ROUND = sorted({x << n for x in (2, 3, 7) for n in range(24)} | {1, 1000})


class Draw(random.Random):
    """Draws sizes and tensors. The `scale` shrinks the largest programs."""

    scale = 1.0

    def size(self, low: float, high: float) -> int:
        """Returns a size that is uniform in its logarithm, and more often round than not."""
        size = math.exp(self.uniform(math.log(low), math.log(high)))
        is_round = self.random() < 0.7
        return min(_ROUND, key=lambda x: abs(math.log(x / size))) if is_round else round(size)

    def sizes(self, volume: tuple[float, float], *ranges: tuple[int, int]) -> list[int]:
        """Returns sizes in their `ranges` whose product is within `volume`."""
        while True:
            sizes = [self.size(*x) for x in ranges]
            if volume[0] <= math.prod(sizes) <= max(volume[1] * self.scale, 8 * volume[0]):
                return sizes

    def chance(self, share: float) -> bool:
        return self.random() < share

    def operand(self, shape: Sequence[int], constant: float = 0, dtype: str = "float32") -> Tensor:
        """Returns an input, or with the chance `constant`, weights."""
        if not self.chance(constant):
            return te.placeholder(shape, dtype)
        return te.constant(np.random.default_rng(0).integers(-100, 100, shape).astype(dtype))

    def epilogue(self, X: Tensor, channel: int = -1) -> Tensor:
        """May add a bias, a residual and an activation."""
        if self.chance(0.6):
            bias = te.placeholder((X.shape[channel],))
            X = te.compute(X.shape, lambda *i, Y=X: Y[i] + bias[i[channel]])
        if self.chance(0.2):
            X = ops.add(X, te.placeholder(X.shape))
        activation = self.choice([None, None, ops.relu, ops.relu, ops.gelu, ops.silu])
        return activation(X) if activation else X

"""Weights of 8 bits whose products with any bytes can be summed in 16 bits, a few at a time.

Without VNNI, x86 multiplies bytes fastest into 16-bit lanes. Of every 4 neighbouring terms, it adds
the first two in one lane and the last two in the next. Since 255 * 128 fits, a lane cannot overflow
while its positive weights add up to at most 128, and so do its negative ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.ir.evaluate import Array
from loopwright.ir.tensor import Constant

LARGEST_SUM = 128
RUNS = (16, 8, 4)  # how many terms two lanes may take between them


@dataclass(frozen=True, eq=False, repr=False)
class SmallSums(Constant):
    """A constant of int8 in which no aligned `run` of terms along `dimension` overflows a lane."""

    dimension: int
    run: int

    def __post_init__(self) -> None:
        if not has_small_sums(self.array, self.dimension, self.run):
            raise LoopwrightError(f"the sums of {self.name} do not fit in 16 bits.")


def has_small_sums(weights: Array, dimension: int, run: int) -> bool:
    is_whole = weights.dtype == np.int8 and run in RUNS and weights.shape[dimension] % run == 0
    return is_whole and not overflowing(around(weights, dimension), run).any()


def around(weights: Array, dimension: int) -> Array:
    """Returns the weights with three axes, of which `dimension` is the middle one."""
    shape = weights.shape
    return weights.reshape(
        math.prod(shape[:dimension]), shape[dimension], math.prod(shape[dimension + 1 :])
    )


def overflowing(weights: Array, run: int) -> Array:
    """Tests each lane of weights from `around`. The middle axis becomes two: runs, and lanes."""
    before, depth, after = weights.shape

    def totals(signed: Array) -> Array:
        pairs = np.add(signed[:, ::2], signed[:, 1::2], dtype=np.int16)
        steps = pairs.reshape(before, depth // run, run // 4, 2, after)
        return sum((steps[:, :, n] for n in range(1, run // 4)), steps[:, :, 0])

    positive, negative = totals(np.maximum(weights, 0)), totals(np.minimum(weights, 0))
    return (positive > LARGEST_SUM) | (negative < -LARGEST_SUM)

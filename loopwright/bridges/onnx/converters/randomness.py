"""Converters for random operators. NumPy draws the numbers, between native segments.

Each run draws new ones. A `seed` fixes the sequence that a new executable goes through.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, wide
from loopwright.bridges.onnx.converters.operands import Ints, graph_type, number
from loopwright.bridges.onnx.converters.registry import DrawFunction, converts
from loopwright.graph.ir.node import Type, is_float, valid_shape


@dataclass(frozen=True)
class ResultType:
    """The attributes that say what to draw. An operator with "Like" in its name has no `shape`."""

    shape: Ints = None
    dtype: int = 0

    def of(self, like: Tensor) -> Type:
        dtype = graph_type(self.dtype or like.dtype)
        require(is_float(dtype), f"it draws floats, not {dtype}.")
        return Type(valid_shape(self.shape if like is None else like.shape), dtype)


@converts("RandomNormal", "RandomNormalLike")
def normal(
    like: Tensor = None, *, mean: float, scale: float, draw: DrawFunction, result: ResultType
) -> Tensor:
    shape, dtype = result.of(like)
    return G.cast(mean + scale * draw("standard_normal", shape), dtype)


@converts("RandomUniform", "RandomUniformLike")
def uniform(
    like: Tensor = None, *, low: float, high: float, draw: DrawFunction, result: ResultType
) -> Tensor:
    shape, dtype = result.of(like)
    numbers = G.cast(low + (high - low) * draw("random", shape), dtype)
    first, end = np.array([low, high], dtype)
    return G.where(G.equal(numbers, end), np.nextafter(end, first), numbers)  # by rounding


@converts("Bernoulli")
def bernoulli(odds: Tensor, *, draw: DrawFunction, dtype: int = 0) -> Tensor:
    return G.cast(G.less(draw("random", odds.shape), odds), graph_type(dtype or odds.dtype))


@converts("Dropout", since=7)
def dropout(
    x: Tensor, ratio: Tensor = None, training: Tensor = None, *, version: int, draw: DrawFunction
) -> Tensor:
    is_training = training is not None and number(training)
    if not (share := is_training and (0.5 if ratio is None else float(number(ratio)))):
        return x, G.full(x.shape, 1, bool if version >= 10 else x.dtype)
    require(0 < share < 1, f"its ratio must be at least 0 and less than 1, got {share}.")
    is_kept = G.greater_equal(draw("random", x.shape), share)
    return G.cast(G.multiply(G.multiply(wide(x), is_kept), 1 / (1 - share)), x.dtype), is_kept

"""Random numbers. NumPy draws them, between stretches.

With a `seed`, each run draws the same numbers, as in ONNX's reference. Without, it draws new ones.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from loopwright.bridges.onnx.operators.table import Tensor, converts, graph_type, require
from loopwright.graph.node import is_float, valid_shape

_draws = partial(converts, obstacle="draws random numbers in Python")


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _as_floats(numbers: Tensor, dtype: Tensor) -> Tensor:
    require(is_float(found := graph_type(dtype)), f"it draws floats, and not {found}.")
    return np.asarray(numbers, found)


@_draws("RandomNormal")
def normal(
    *, shape: Tensor, dtype: Tensor, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return _as_floats(mean + scale * _generator(seed).standard_normal(valid_shape(shape)), dtype)


@_draws("RandomUniform")
def uniform(
    *, shape: Tensor, dtype: Tensor, low: float, high: float, seed: float | None = None
) -> Tensor:
    return _as_floats(low + (high - low) * _generator(seed).random(valid_shape(shape)), dtype)


@_draws("RandomNormalLike")
def normal_like(
    x: Tensor, *, mean: float, scale: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    return normal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@_draws("RandomUniformLike")
def uniform_like(
    x: Tensor, *, low: float, high: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    return uniform(shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@_draws("Bernoulli")
def bernoulli(odds: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return np.asarray(_generator(seed).random(odds.shape) < odds, graph_type(dtype or odds.dtype))

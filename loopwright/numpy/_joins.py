"""Functions that join, repeat and pad arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from loopwright import graph as G
from loopwright.numpy._dispatch import as_array, implements, operand, promoted


def _common(arrays: Any, dtype: Any) -> list[Any]:
    return (
        promoted(*map(as_array, arrays)) if dtype is None else [operand(x, dtype) for x in arrays]
    )


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = _common(arrays, dtype)
    if axis is None:
        return G.concatenate([G.reshape(x, x.size) for x in parts])
    return G.concatenate(parts, normalize_axis_index(axis, parts[0].ndim))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    parts = _common(arrays, dtype)
    return G.stack(parts, normalize_axis_index(axis, parts[0].ndim + 1))

"""Sums of products."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.numpy._dispatch import as_array, implements, promoted


@implements(np.dot, arrays=2)
def dot(a: Any, b: Any) -> Any:
    x, y = promoted(as_array(a), as_array(b))
    return G.matmul(x, y) if x.ndim and y.ndim else G.multiply(x, y)


@implements(np.where, arrays=3)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    return G.where(promoted(condition)[0], *promoted(x, y))

"""NumPy's interface, for programs that `lw.grad` differentiates and `lw.jit` compiles."""

from typing import Any

import numpy as _numpy

from loopwright.numpy import _creation, _joins, _products, _reductions, _shapes, random
from loopwright.numpy._dispatch import fallbacks, ours
from loopwright.numpy._ndarray import ndarray


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(_numpy, name)
    return ours(found) if callable(found) and not isinstance(found, type) else found

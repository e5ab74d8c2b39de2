"""The types that operators compute in, and those that they return."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np

from loopwright import dtypes
from loopwright.dtypes import FLOAT32, FLOAT64, DType
from loopwright.ops.definitions.extents import surely
from loopwright.ops.definitions.namespace import Array, Extent, Namespace, Scalar, Value

_P = ParamSpec("_P")
_SHORT_RUN = 64

element_type = functools.cache(dtypes.parse)  # eager code asks on every call


def floating(dtype: DType) -> DType:
    """Returns the type for a result that need not be whole."""
    return dtype if dtype.is_float else FLOAT32


def working(dtype: DType) -> DType:
    """Returns the type for intermediates, so that a half-precision result is rounded only once."""
    return FLOAT32 if dtype.is_half else dtype


def for_running_sum(dtype: DType, length: Extent) -> DType:
    """Returns the type for the total of a `cumsum`. In float32, a long one would drift."""
    return working(dtype) if surely(length <= _SHORT_RUN) or not dtype.is_float else FLOAT64


def limit(dtype: object, upper: bool) -> bool | int | float:
    """Returns the greatest or the least value of a type. For a float, it is an infinity."""
    parsed = element_type(dtype)
    ends = (-math.inf, math.inf) if parsed.is_float else parsed.limits
    return upper if parsed.kind == "bool" else ends[upper]


def rounded_once(
    formula: Callable[Concatenate[Namespace, Value, _P], Value],
) -> Callable[Concatenate[Namespace, Array | Scalar, _P], Value]:
    """Gives `formula` its first operand as a float32 or wider, and rounds only the final result."""

    @functools.wraps(formula)
    def apply(xp: Namespace, x: Array | Scalar, /, *args: _P.args, **kwargs: _P.kwargs) -> Value:
        (value,) = xp.promote([x], is_fractional=True)
        wide = xp.cast(value, working(element_type(value.dtype)))
        with np.errstate(all="ignore"):  # a graph computes known values at once, in NumPy
            return xp.cast(formula(xp, wide, *args, **kwargs), value.dtype)

    return apply

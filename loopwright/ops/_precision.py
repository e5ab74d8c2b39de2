"""The types that operators compute in, and those that they return."""

from __future__ import annotations

import functools

from loopwright import dtypes
from loopwright.dtypes import FLOAT32, FLOAT64, DType
from loopwright.ir import Expr, Tensor, arith
from loopwright.ops._extents import Extent, surely

_SHORT_RUN = 64


def common(*tensors: Tensor | None) -> DType:
    """The type that those of `tensors` which are given promote to."""
    return functools.reduce(dtypes.promote, (x.type for x in tensors if x is not None))


def floating(dtype: DType) -> DType:
    """The type of a result that need not be whole."""
    return dtype if dtype.is_float else FLOAT32


def working(dtype: DType) -> DType:
    """The type of the intermediates, so that a half-precision result is rounded only once."""
    return FLOAT32 if dtype.is_half else dtype


def for_running_sum(dtype: DType, length: Extent) -> DType:
    """The type of the running total. In float32, a long one drifts."""
    return working(dtype) if surely(length <= _SHORT_RUN) or not dtype.is_float else FLOAT64


def for_product(dtype: DType) -> DType:
    return FLOAT64 if dtype.is_float else dtype


def limit(dtype: DType, upper: bool) -> Expr:
    """The greatest or the least value of a type. For a float, it is an infinity."""
    return arith.limit(dtype, upper)

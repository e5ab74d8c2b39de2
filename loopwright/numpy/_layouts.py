"""The strides of traced results, where NumPy documents them. All others count as row-major."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.numpy._arrays import BaseArray, layout_of
from loopwright.numpy._operands import operand
from loopwright.numpy._views import ReadOnly, Transposed, stand_in, unless_row_major


def elementwise(result: Any, operands: Sequence[Any]) -> Any:
    """A new array, with the layout that NumPy gives a function of each element of `operands`."""
    if len(result.shape) > 1 and any(map(_may_be_permuted, operands)):
        arrays = (x for x in operands if not np.isscalar(x))
        whole = stand_in(result.shape)  # a mask may have widened the result
        layouts = [*map(_layout, arrays), whole]
        types: Any = [*(x.dtype for x in layouts), result.dtype]
        walk = np.nditer([*layouts, None], ["zerosize_ok"], op_dtypes=types)
        result._cell.strides = unless_row_major(walk.operands[-1])
    return result


def in_order(copy: Any, source: Any, order: Any) -> Any:
    """A new array, with the layout that NumPy gives a copy of `source` in that `order`."""
    if order == "F":
        copy._cell.strides = unless_row_major(np.empty(copy.shape, copy.dtype, "F"))
    elif order != "C" and _may_be_permuted(source):
        model = layout_of(source) if isinstance(source, BaseArray) else source
        layout = np.empty_like(model, copy.dtype, order or "K", shape=copy.shape)
        copy._cell.strides = unless_row_major(layout)
    return copy


def _layout(x: Any) -> Any:
    if isinstance(x, BaseArray):
        return layout_of(x)
    return x if isinstance(x, np.ndarray) else np.empty(operand(x).shape, bool)


def _may_be_permuted(x: Any) -> bool:
    """A quick test for whether the axes may lie in memory in another order."""
    if not isinstance(x, BaseArray):
        return type(x) is np.ndarray and not x.flags.c_contiguous
    if x._views and any(type(view) in (Transposed, ReadOnly) for view in x._views):
        return True
    root = x._cell.value
    return not root.flags.c_contiguous if type(root) is np.ndarray else x._cell.strides is not None

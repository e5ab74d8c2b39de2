"""Gives traced results the strides that NumPy would, which decide whether a reshape is a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Traced
from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import BaseArray, layout_of, new_array
from loopwright.numpy._core.operands import operand
from loopwright.numpy._core.pytrees import Function, leaves_of, map_nested
from loopwright.numpy._core.views import ReadOnly, Transposed, dummy, unless_row_major


def elementwise_layout(result: Any, operands: Sequence[Any]) -> Any:
    """Gives `result` the layout of an elementwise NumPy function of `operands`, and returns it."""
    if len(result.shape) > 1 and any(map(_may_be_permuted, operands)):
        arrays = (x for x in operands if not np.isscalar(x))
        whole = dummy(result.shape)  # a mask may have widened the result
        layouts = [*map(_layout, arrays), whole]
        types: Any = [*(x.dtype for x in layouts), result.dtype]
        walk = np.nditer([*layouts, None], ["zerosize_ok"], op_dtypes=types)
        result._storage.strides = unless_row_major(walk.operands[-1])
    return result


def copy_layout(copy: Any, source: Any, order: Any) -> Any:
    """Gives `copy` the layout of NumPy's copy of `source` in that `order`, and returns it."""
    if order == "F":
        copy._storage.strides = unless_row_major(np.empty(copy.shape, copy.dtype, "F"))
    elif order != "C" and _may_be_permuted(source):
        model = layout_of(source) if isinstance(source, BaseArray) else source
        layout = np.empty_like(model, copy.dtype, order or "K", shape=copy.shape)
        copy._storage.strides = unless_row_major(layout)
    return copy


def layout_from_numpy(
    function: Function, results: Any, arguments: tuple[Any, Any], always: bool
) -> Any:
    """Gives `results` the layouts that NumPy's `function` would, and returns them.

    It calls `function` on `arguments`, a pair (args, kwargs), with zeros for the traced arrays. If
    they are all row-major the results are assumed to be too, unless `always` is set.
    """
    parts = results if isinstance(results, list | tuple) else [results]
    if not any(map(_has_an_order, parts)):
        return results
    given = leaves_of(arguments)
    if not (always or any(map(_may_be_permuted, given))):
        return results
    storages = {x._storage for x in given if isinstance(x, BaseArray)}
    if any(getattr(x, "_storage", None) in storages for x in parts):  # it worked in place
        return results
    args, kwargs = map_nested(_zeros_for, arguments)
    try:
        with np.errstate(all="ignore"):
            models = function(*args, **kwargs)
    except (ArithmeticError, IndexError, TypeError, ValueError):  # such as weights that are zeros
        return results
    for x, model in zip(parts, models if parts is results else [models], strict=True):
        if _has_an_order(x):
            x._storage, x._views = new_array(peek(x))._storage, ()
            x._storage.strides = unless_row_major(np.empty_like(model, x.dtype, shape=x.shape))
    return results


def on_small_slices(product: Function) -> Function:
    """Wraps `product` to run on two elements per axis, which gives the same layout cheaply."""

    def model(*args: Any, **kwargs: Any) -> Any:
        corners = (x[(slice(2),) * x.ndim] if type(x) is np.ndarray else x for x in args)
        return product(*corners, **kwargs)

    return model


def _has_an_order(x: Any) -> bool:
    return isinstance(x, BaseArray) and len(x.shape) > 1 and isinstance(peek(x), Traced)


def _zeros_for(x: Any) -> Any:
    if not isinstance(x, BaseArray):
        return x
    return layout_of(x) if x.shape else layout_of(x)[()]


def _layout(x: Any) -> Any:
    if isinstance(x, BaseArray):
        return layout_of(x)
    return x if isinstance(x, np.ndarray) else np.empty(operand(x).shape, bool)


def _may_be_permuted(x: Any) -> bool:
    """Whether `x` might not be row-major. The test is quick, and may give false positives."""
    if not isinstance(x, BaseArray):
        return type(x) is np.ndarray and not x.flags.c_contiguous
    if x._views and any(type(view) in (Transposed, ReadOnly) for view in x._views):
        return True
    if type(root := x._storage.value) is np.ndarray:
        return not root.flags.c_contiguous
    return x._storage.strides is not None

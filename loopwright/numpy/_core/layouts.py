"""The strides that NumPy would give a traced result. They decide whether a reshape is a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Traced
from loopwright.numpy._core.arrays import BaseArray, layout_of, new_array, peek
from loopwright.numpy._core.operands import Function, map_nested, operand
from loopwright.numpy._core.views import ReadOnly, Transposed, dummy, unless_row_major


def elementwise_layout(result: Any, operands: Sequence[Any]) -> Any:
    """A new array, with the layout that NumPy gives a function of each element of `operands`."""
    if len(result.shape) > 1 and any(map(_may_be_permuted, operands)):
        arrays = (x for x in operands if not np.isscalar(x))
        whole = dummy(result.shape)  # a mask may have widened the result
        layouts = [*map(_layout, arrays), whole]
        types: Any = [*(x.dtype for x in layouts), result.dtype]
        walk = np.nditer([*layouts, None], ["zerosize_ok"], op_dtypes=types)
        result._storage.strides = unless_row_major(walk.operands[-1])
    return result


def copy_layout(copy: Any, source: Any, order: Any) -> Any:
    """A new array, with the layout that NumPy gives a copy of `source` in that `order`."""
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
    """`results`, each with the order of axes that NumPy's `function` gives it.

    That is row-major if all the `arguments` (positional, named) are, unless it must `always` be
    asked. It is found by calling the function, with zeros for what is traced.
    """
    parts = results if isinstance(results, list | tuple) else [results]
    if not any(map(_has_an_order, parts)):
        return results
    given: list[Any] = []
    map_nested(given.append, arguments)
    if not (always or any(map(_may_be_permuted, given))):
        return results
    storages = {x._storage for x in given if isinstance(x, BaseArray)}
    if any(getattr(x, "_storage", None) in storages for x in parts):  # it worked in place
        return results
    args, kwargs = map_nested(_zeros_for, arguments)
    try:
        with np.errstate(all="ignore"):
            models = function(*args, **kwargs)
    except (ArithmeticError, IndexError, TypeError, ValueError):  # as for weights of zero
        return results
    for x, model in zip(parts, models if parts is results else [models], strict=True):
        if _has_an_order(x):
            x._storage, x._views = new_array(peek(x))._storage, ()
            x._storage.strides = unless_row_major(np.empty_like(model, x.dtype, shape=x.shape))
    return results


def on_small_slices(product: Function) -> Function:
    """A model of it for `as_by`. Two elements along each axis give the same layout, at no cost."""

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
    """A quick test for whether the axes may lie in memory in another order."""
    if not isinstance(x, BaseArray):
        return type(x) is np.ndarray and not x.flags.c_contiguous
    if x._views and any(type(view) in (Transposed, ReadOnly) for view in x._views):
        return True
    root = x._storage.value
    return (
        not root.flags.c_contiguous if type(root) is np.ndarray else x._storage.strides is not None
    )

"""Overrides of NumPy functions, which call NumPy on known values and primitives on traced ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Traced
from loopwright.numpy._core.access import assign
from loopwright.numpy._core.arrays import BaseArray, as_result
from loopwright.numpy._core.fallbacks import (
    call_numpy,
    fall_back,
    falling_back,
    is_writer,
    name_of,
    named_after,
)
from loopwright.numpy._core.layouts import layout_from_numpy, on_small_slices
from loopwright.numpy._core.operands import UnsupportedError, is_subclass, operand, static
from loopwright.numpy._core.placement import can_compute, runs_in_numpy
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.storage import snapshot
from loopwright.numpy._core.tracing import updated_state

ArrayLike = Any
"""Marks a parameter that may be traced. `implements` looks for this annotation."""

OVERRIDES: dict[Any, Function] = {}
"""Maps each NumPy function, ufunc or (ufunc, method name) to its override."""

# These skip `layout_from_numpy`. Their layout already matches NumPy's, and asking would be slow or
# would call the user's function again.
_SAME_LAYOUT = {np.dot, np.inner, np.outer, np.tensordot, np.linalg.multi_dot, np.linalg.tensordot}
_SAME_LAYOUT |= {np.linalg.solve, np.linalg.inv, np.linalg.cholesky, np.linalg.eigh, np.linalg.svd}
_SAME_LAYOUT |= {np.apply_along_axis}
# The results of these may not be row-major, even if the operands are.
_REORDERING = {np.einsum, np.cross, np.linalg.cross, np.delete, np.linspace}


def implements(
    original: Any, *, arrays: int = 1, is_view: bool = False, key: Any = None, name: str = ""
) -> Callable[[Function], Function]:
    """Returns a decorator that registers an override, given its implementation for traced arrays.

    The implementation gets its first `arrays` parameters, and any annotated `ArrayLike`, as they
    were passed. It gets all others as concrete values. It returns values or arrays, alone or in a
    tuple or a list. Arguments that do not fit its signature make the call fall back to NumPy, and
    `out=` is handled here.

    Set `is_view` if the result must share an argument's storage. The implementation then runs on
    known values too.
    """
    name = name or name_of(original)

    def decorate(traced: Function) -> Function:
        parameters = inspect.signature(traced).parameters.values()
        kept = [x.name for x in parameters][:arrays]
        kept += [x.name for x in parameters if x.annotation == "ArrayLike"]
        places = [x.name in kept for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        names = {"out", *(x.name for x in parameters if x.kind is not x.VAR_POSITIONAL)}
        takes_more = any(x.kind is x.VAR_POSITIONAL for x in parameters)
        writes, model = (
            is_writer(name),
            on_small_slices(original) if original is np.einsum else original,
        )

        @named_after(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            is_shared = is_view and not (args and is_subclass(args[0]))
            must_run_now = (
                writes or original is np.apply_along_axis or kwargs.get("out") is not None
            )
            if not is_shared and runs_in_numpy(original, args, kwargs, must_run_now):
                return call_numpy(original, args, kwargs, writes)
            return trace_call(by_primitives, function, original, name, args, kwargs, must_run_now)

        def by_primitives(args: Any, kwargs: dict[str, Any]) -> Any:
            if len(args) > len(places) and not takes_more:
                args, kwargs = _by_name(original, len(places), args, kwargs)
            if (len(args) > len(places) and not takes_more) or not kwargs.keys() <= names:
                raise UnsupportedError
            own = [x if k else static(x, name) for x, k in zip(args, places, strict=False)]
            options = {
                key: x if key in kept else static(x, name)
                for key, x in kwargs.items()
                if key != "out"
            }
            result = _results(traced(*own, *args[len(places) :], **options))
            if (out := kwargs.get("out")) is not None:
                return write_out(result, out)
            if is_view or original in _SAME_LAYOUT:
                return result
            return layout_from_numpy(model, result, (args, kwargs), original in _REORDERING)

        OVERRIDES[key or original] = function
        return function

    return decorate


def trace_call(
    by_primitives: Function,
    override: Function,
    original: Function,
    name: str | None,
    args: Any,
    kwargs: dict[str, Any],
    must_run_now: bool = False,
) -> Any:
    """Calls `by_primitives(args, kwargs)`, and hands the call to NumPy if that fails.

    Under `jit`, any failure repeats the call on computed values, to get NumPy's own result or
    error. Under `grad`, only unsupported arguments fall back.
    """
    try:
        return by_primitives(args, kwargs)
    except UnsupportedError:
        if must_run_now or not can_compute((args, kwargs)):
            return fall_back(original, args, kwargs, name)
    except Exception:
        if must_run_now or not can_compute((args, kwargs)):
            raise
    with updated_state(recorder=None):
        return override(*args, **kwargs)


def _by_name(original: Any, count: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Turns the positional arguments after the first `count` into keywords, by NumPy's names."""
    try:
        parameters = list(inspect.signature(original).parameters.values())[count : len(args)]
    except ValueError:
        return args, kwargs
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args) - count or not kwargs.keys().isdisjoint(names):
        return args, kwargs
    return args[:count], {**dict(zip(names, args[count:], strict=True)), **kwargs}


def override_of(original: Any) -> Function:
    """Returns the override of a NumPy function, or else a function that falls back to it."""
    return OVERRIDES.get(original) or falling_back(original)


def write_out(result: Any, out: Any) -> Any:
    """Assigns `result` to the `out=` argument and returns that. Without one, returns `result`."""
    if out is None:
        return result
    (target,) = out if isinstance(out, tuple) else (out,)
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot cast a result from {result.dtype} to {target.dtype} in place.")
    if np.broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit in {target.shape}.")
    if isinstance(target, BaseArray):
        assign(target, operand(result, target.dtype))
    else:
        target[...] = result
    return target


def _results(result: Any) -> Any:
    if isinstance(result, BaseArray):
        return result
    if isinstance(result, Traced | np.ndarray):
        return as_result(snapshot(result))
    if hasattr(result, "_fields"):
        return type(result)(*map(_results, result))
    return type(result)(map(_results, result)) if type(result) in (list, tuple) else result

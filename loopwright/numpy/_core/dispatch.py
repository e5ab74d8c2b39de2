"""Overrides of NumPy functions, which call NumPy on known values and primitives on traced ones."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Traced
from loopwright.numpy._core.access import assign
from loopwright.numpy._core.arrays import BaseArray, as_result, snapshot
from loopwright.numpy._core.fallbacks import call_numpy, fall_back, is_writer, name_of, named_after
from loopwright.numpy._core.layouts import layout_from_numpy, on_small_slices
from loopwright.numpy._core.operands import UnsupportedError, as_array, is_subclass, operand, static
from loopwright.numpy._core.parts import has_complex
from loopwright.numpy._core.placement import can_compute, runs_in_numpy
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.tracing import updated_state

ArrayLike = Any
"""Marks a parameter that may be traced, and that `implements` passes on unchanged."""

AsArray = Any
"""Marks a parameter that `implements` converts to a Loopwright array."""

_CONVERSIONS: dict[str, Function] = {"AsArray": as_array, "Value": operand}

OVERRIDES: dict[Any, Function] = {}
"""Maps each NumPy function, ufunc or method of a ufunc to its override."""

# These skip `layout_from_numpy`. Their layout already matches NumPy's, and asking would be slow or
# would call the user's function again.
_SAME_LAYOUT = {np.dot, np.inner, np.outer, np.tensordot, np.linalg.multi_dot, np.linalg.tensordot}
_SAME_LAYOUT |= {np.linalg.solve, np.linalg.inv, np.linalg.cholesky, np.linalg.eigh, np.linalg.svd}
_SAME_LAYOUT |= {np.apply_along_axis}
# The results of these may not be row-major, even if the operands are.
_REORDERING = {np.einsum, np.cross, np.linalg.cross, np.delete, np.linspace}


def implements(
    original: Any, *given: Any, arrays: int = 1, is_view: bool = False
) -> Callable[[Function], Function]:
    """Returns a decorator that registers an override, given its implementation for traced arrays.

    The implementation first gets `given`, so that stacked decorators can serve a family such as
    `sum` and `prod`. Then it gets the call's arguments. Those annotated `Value` or `AsArray` are
    converted. Those annotated `ArrayLike`, and the first `arrays`, come as they were passed. All
    others are concrete. Arguments that do not fit make the call fall back to NumPy, and `out=` is
    handled here. It returns values or arrays, alone or in a tuple or a list.

    Set `is_view` if the result must share an argument's storage. The implementation then runs on
    known values too.
    """

    def register(implementation: Function) -> Function:
        OVERRIDES[original] = _override(original, partial(implementation, *given), arrays, is_view)
        return implementation

    return register


def _override(original: Any, traced: Function, arrays: int, is_view: bool) -> Function:
    parameters, name = inspect.signature(traced).parameters.values(), name_of(original)
    writes = is_writer(name)
    model = on_small_slices(original) if original is np.einsum else original
    takes_more = any(x.kind is x.VAR_POSITIONAL for x in parameters)
    by_name: dict[str, Function] = {}  # what converts each argument
    for n, x in enumerate(parameters):
        is_kept = n < arrays or x.annotation == "ArrayLike"
        default = (lambda x: x) if is_kept else partial(static, purpose=name)
        if x.kind is not x.VAR_POSITIONAL:
            by_name[x.name] = _CONVERSIONS.get(x.annotation, default)
    by_place = [by_name[x.name] for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    names = {"out", *by_name}

    @named_after(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        is_shared = is_view and not (args and is_subclass(args[0]))
        must_run_now = writes or original is np.apply_along_axis or kwargs.get("out") is not None
        if not is_shared and runs_in_numpy(original, args, kwargs, must_run_now):
            return call_numpy(original, args, kwargs, writes)
        return trace_call(by_primitives, original, args, kwargs, must_run_now)

    def by_primitives(args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_view and has_complex((args, kwargs)):  # a formula for reals may be wrong for them
            raise UnsupportedError
        if len(args) > len(by_place) and not takes_more:
            args, kwargs = _as_keywords(original, len(by_place), args, kwargs)
        if not kwargs.keys() <= names:
            raise UnsupportedError
        options = {key: by_name[key](x) for key, x in kwargs.items() if key != "out"}
        own = map(operator.call, by_place, args)
        result = _results(traced(*own, *args[len(by_place) :], **options))
        if (out := kwargs.get("out")) is not None:
            return write_out(result, out)
        if is_view or original in _SAME_LAYOUT:
            return result
        return layout_from_numpy(model, result, (args, kwargs), original in _REORDERING)

    return function


def trace_call(
    by_primitives: Function, original: Function, args: Any, kwargs: Any, must_run_now: bool = False
) -> Any:
    """Calls `by_primitives(args, kwargs)`, and hands the call to NumPy if that fails.

    Under `jit`, any failure repeats the call on computed values, to get NumPy's own result or
    error. Under `grad`, only unsupported arguments fall back.
    """
    try:
        return by_primitives(args, kwargs)
    except UnsupportedError:
        if must_run_now or not can_compute((args, kwargs)):
            return fall_back(original, args, kwargs)
    except Exception:
        if must_run_now or not can_compute((args, kwargs)):
            raise
    with updated_state(recorder=None):
        return OVERRIDES[original](*args, **kwargs)


def _as_keywords(original: Any, count: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Turns the positional arguments after the first `count` into keywords, by NumPy's names."""
    try:
        parameters = list(inspect.signature(original).parameters.values())[count : len(args)]
    except ValueError:
        raise UnsupportedError from None
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args) - count or not kwargs.keys().isdisjoint(names):
        raise UnsupportedError
    return args[:count], {**dict(zip(names, args[count:], strict=True)), **kwargs}


def override_of(original: Any) -> Function:
    """Returns the override of a NumPy function, or else a function that falls back to it."""
    if found := OVERRIDES.get(original):
        return found
    return named_after(original)(lambda *args, **kwargs: fall_back(original, args, kwargs))


class _Overrides:
    """Gives the overrides of a NumPy module by name: `lnp.sum` is `override_of(np.sum)`."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = (_Overrides if name == "linalg" else override_of)(getattr(self._module, name))
        return vars(self).setdefault(name, found)


lnp = _Overrides(np)


def write_out(result: Any, out: Any) -> Any:
    """Assigns `result` to the `out=` argument and returns that. Without one, returns `result`."""
    if out is None:
        return result
    (target,) = out if isinstance(out, tuple) else (out,)
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot cast a result from {result.dtype} to {target.dtype} in place.")
    if np.broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit in {target.shape}.")
    if isinstance(target, BaseArray) and target.dtype.kind != "c":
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

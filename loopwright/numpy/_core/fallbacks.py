"""Calls into NumPy itself: for known values, and for functions that have no override."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import as_list, is_float
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.access import assign, peek, share, value_of, writable
from loopwright.numpy._core.arrays import BaseArray, Role, as_scalar, new_array, shared_array
from loopwright.numpy._core.operands import UnsupportedError
from loopwright.numpy._core.pairs import has_derivative, is_followed
from loopwright.numpy._core.placement import compute_pending, is_traced
from loopwright.numpy._core.pytrees import Function, are_numbers, leaves_of, map_nested, map_results
from loopwright.numpy._core.tracing import current_recorder, to_numpy

_WRITERS = {
    f"numpy.{name}"
    for name in ("copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")
}

COMPLEX_RULES: dict[Any, Function] = {}
"""What to try before falling back, for the functions that may take or give complex arrays."""

_counts: Counter[str] = Counter()
_lock = threading.Lock()


def fallbacks(clear: bool = False) -> dict[str, int]:
    """Returns how many calls fell back to NumPy, by function name. `clear` resets the counts.

    Such a call gives NumPy's result, but has no derivative, and runs in Python under `lw.jit`.
    """
    with _lock:
        counts = dict(_counts)
        if clear:
            _counts.clear()
    return counts


def call_numpy(function: Function, args: Any, kwargs: dict[str, Any], writes: bool = False) -> Any:
    """Calls a NumPy function on known arrays, unwrapping its arguments and wrapping its results.

    The function may write to `out=`, and to its first argument if `writes` is set.
    """
    given: dict[int, Any] = {}

    def plain(x: Any, is_written: bool = False) -> Any:
        if not isinstance(x, BaseArray):
            return x
        array: Any = writable(x) if is_written else peek(x)
        if x._role is not Role.ARRAY:
            return as_scalar(array, x._role)
        given[id(array)] = x
        return array

    target = functools.partial(plain, is_written=True)
    own = [
        x
        if type(x) is list and are_numbers(x)
        else map_nested(target if writes and not n else plain, x)
        for n, x in enumerate(args)
    ]
    options = {key: map_nested(target if key == "out" else plain, x) for key, x in kwargs.items()}

    outs = set(map(id, as_list(kwargs["out"]))) if "out" in kwargs else ()

    def result(x: Any) -> Any:
        if type(x) is not np.ndarray or id(x) in outs:  # `plain += x` must stay plain
            return x
        if id(x) in given:
            return given[id(x)]
        if x.base is None:
            return shared_array(x) if id(x) in map(id, (*own, *options.values())) else new_array(x)
        for array in given.values():
            if np.may_share_memory(x, peek(array)):
                share(array)
                if not np.may_share_memory(x, peek(array)):
                    moved.append(array)
        return shared_array(x)

    moved: list[Any] = []  # arrays that `share` copied, so that the result views stale memory
    results = map_results(result, function(*own, **options))
    return call_numpy(function, args, kwargs, writes) if moved else results


def fall_back(function: Function, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
    """Runs a function that has no override. Raises an error if that would lose a derivative.

    If an argument is traced, NumPy gets copies, and the ones that it changes are assigned back.
    """
    rule = COMPLEX_RULES.get(function)
    if rule and any(is_followed(peek(x)) for x in leaves_of((args, kwargs))):
        with suppress(UnsupportedError):
            return rule(*args, **kwargs)
    name = name or name_of(function)
    if recorder := current_recorder():
        recorder.note_fallback(name)
        compute_pending((args, kwargs))
    with _lock:
        _counts[name] += 1
    if not is_traced((args, kwargs)):
        return call_numpy(function, args, kwargs, is_writer(name))
    arrays = {id(x): x for x in leaves_of((args, kwargs)) if _is_operand(x)}
    values = {key: value_of(x) for key, x in arrays.items()}
    copies = {key: np.array(to_numpy(primal(x))) for key, x in values.items()}
    before = {key: x.tobytes() for key, x in copies.items()}

    def plain(x: Any) -> Any:
        if id(x) in copies:
            return copies[id(x)].item() if x._role is Role.NUMBER else copies[id(x)]
        return value_of(x) if isinstance(x, BaseArray) else x

    result = function(*map_nested(plain, args), **map_nested(plain, kwargs))
    changed = {key: x for key, x in copies.items() if x.tobytes() != before[key]}
    outputs = [*changed.values(), *(map(plain, args[:1]) if is_writer(name) else ())]
    map_nested(outputs.append, tuple(result) if isinstance(result, tuple) else result)
    if any(map(has_derivative, values.values())) and not all(map(_has_no_derivative, outputs)):
        raise LoopwrightError(
            f"{name} falls back to NumPy here, and has no derivative.\n  Use lw.stop_gradient on "
            "its arguments, or give it a rule with lw.custom_derivative."
        )
    for key, x in changed.items():
        assign(arrays[key], x)
    return call_numpy(lambda: result, (), {})


def _is_operand(x: Any) -> bool:
    """Whether `fall_back` copies `x`. A known array counts, since the call may write into it."""
    return is_traced(x) or (isinstance(x, BaseArray) and x.dtype.char in "?bhilqBHILQefdFD")


def _has_no_derivative(result: Any) -> bool:
    dtype = np.asarray(result).dtype if result is not None else np.dtype(bool)
    return dtype.kind in "SU" or not is_float(dtype)


def name_of(function: Any) -> str:
    """Returns a name such as "numpy.sum", "numpy.add.at" or "numpy.ndarray.view"."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or "numpy"
    prefix = name_of(owner) if owner is np.ndarray or isinstance(owner, np.ufunc) else module
    return f"{prefix}.{getattr(function, '__name__', function)}"


def is_writer(name: str) -> bool:
    """Whether the NumPy function with this name writes its first argument."""
    return name in _WRITERS or name.endswith(".at")


def named_after(original: Any) -> Callable[[Function], Function]:
    """Returns a decorator that copies the name and docstring of a NumPy function.

    `__module__` is set to the mirroring module here, so that `pickle` finds the function.
    """

    def decorate(function: Function) -> Function:
        functools.update_wrapper(function, original, updated=())
        function.__module__ = f"loopwright.{getattr(original, '__module__', None) or 'numpy'}"
        return function

    return decorate

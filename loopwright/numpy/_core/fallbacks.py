"""Calls of NumPy itself: on known values, and for what has no version of ours."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import as_list, is_float
from loopwright.graph.ir.tracers import Tracer, primal
from loopwright.numpy._core.arrays import (
    BaseArray,
    Role,
    assign,
    new_array,
    peek,
    role_of,
    share,
    shared_array,
    to_numpy,
    value_of,
    writable,
)
from loopwright.numpy._core.operands import (
    Function,
    are_numbers,
    compute_pending,
    is_traced,
    map_nested,
)
from loopwright.numpy._core.tracing import current_recorder

_WRITERS = {
    f"numpy.{name}"
    for name in ("copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")
}

_counts: Counter[str] = Counter()
_lock = threading.Lock()


def fallbacks(clear: bool = False) -> dict[str, int]:
    """How often each function that has no version of ours was called, by its name in NumPy.

    Such a call gives NumPy's result, but has no derivative, and runs in Python under `lw.jit`. With
    `clear`, the counts start afresh.
    """
    with _lock:
        counts = dict(_counts)
        if clear:
            _counts.clear()
    return counts


def falling_back(original: Any, name: str | None = None) -> Function:
    @named_after(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return fall_back(original, args, kwargs, name)

    return function


def call_numpy(function: Function, args: Any, kwargs: dict[str, Any], writes: bool = False) -> Any:
    """Calls NumPy on known values. Unless it `writes` its first argument, it writes only `out`."""
    given: dict[int, Any] = {}

    def plain(x: Any, is_written: bool = False) -> Any:
        if not isinstance(x, BaseArray):
            return x
        array: Any = writable(x) if is_written else peek(x)
        if x._role is not Role.ARRAY:
            return array.item() if x._role is Role.NUMBER else array[()]
        given[id(array)] = x
        return array

    def target(x: Any) -> Any:
        return plain(x, is_written=True)

    own = [
        x
        if type(x) is list and are_numbers(x)
        else map_nested(target if writes and not n else plain, x)
        for n, x in enumerate(args)
    ]
    options = {key: map_nested(target if key == "out" else plain, x) for key, x in kwargs.items()}

    outs = set(map(id, as_list(kwargs["out"]))) if "out" in kwargs else ()

    def result(x: Any) -> Any:
        if type(x) is not np.ndarray or id(x) in outs:  # so `plain += ours` stays plain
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

    moved: list[Any] = []  # arrays that left their memory to a tape, so a view must be made anew
    found = function(*own, **options)
    is_named = hasattr(found, "_fields")
    results = type(found)(*map(result, found)) if is_named else map_nested(result, found)
    return call_numpy(function, args, kwargs, writes) if moved else results


def fall_back(
    function: Function, args: Any, kwargs: dict[str, Any], name: str | None = None
) -> Any:
    """Runs a function that has no version of ours. It may not lose a derivative."""
    name = name or name_of(function)
    if recorder := current_recorder():
        recorder.note_fallback(name)
        compute_pending((args, kwargs))
    with _lock:
        _counts[name] += 1
    if not is_traced((args, kwargs)):
        return call_numpy(function, args, kwargs, is_writer(name))
    arrays: list[Any] = []
    map_nested(lambda x: arrays.append(x) if _is_operand(x) else None, (args, kwargs))
    values, places = [value_of(x) for x in arrays], {id(x): n for n, x in enumerate(arrays)}
    roles = list(map(role_of, arrays))
    template = map_nested(lambda x: _Place(places[id(x)]) if id(x) in places else x, (args, kwargs))

    def call(*given: Any) -> Any:
        def filled(x: Any) -> Any:
            if isinstance(x, _Place):
                return given[x].item() if roles[x] is Role.NUMBER else given[x]
            return value_of(x) if isinstance(x, BaseArray) else x

        own, options = map_nested(filled, template)
        return function(*own, **options)

    examples = [np.array(to_numpy(primal(x))) for x in values]
    before, result = [x.tobytes() for x in examples], call(*examples)
    changed = [n for n, x in enumerate(examples) if x.tobytes() != before[n]]
    outputs: list[Any] = [examples[n] for n in changed]
    map_nested(outputs.append, tuple(result) if isinstance(result, tuple) else result)
    if any(type(x) is Tracer for x in values) and not all(map(_has_no_derivative, outputs)):
        raise LoopwrightError(
            f"{name} falls back to NumPy here, and has no derivative.\n  Use lw.stop_gradient on "
            "its arguments, or give it a rule with lw.custom_derivative."
        )
    for n in changed:
        assign(arrays[n], examples[n])
    return call_numpy(lambda: result, (), {})


def _is_operand(x: Any) -> bool:
    """A known array counts too, as the call may write into it what is traced."""
    return is_traced(x) or (isinstance(x, BaseArray) and x.dtype.char in "?bhilqBHILQefd")


class _Place(int):
    """The position of an array among those that a call takes."""


def _has_no_derivative(result: Any) -> bool:
    dtype = np.asarray(result).dtype if result is not None else np.dtype(bool)
    return dtype.kind in "SU" or not is_float(dtype)


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{getattr(function, '__name__', function)}"


def is_writer(name: str) -> bool:
    """Whether the function of that name writes its first argument."""
    return name in _WRITERS or name.endswith(".at")


def named_after(original: Any) -> Callable[[Function], Function]:
    """Gives a function the name and the documentation of NumPy's, in our module, for `pickle`."""

    def decorate(function: Function) -> Function:
        functools.update_wrapper(function, original, updated=())
        function.__module__ = f"loopwright.{getattr(original, '__module__', None) or 'numpy'}"
        return function

    return decorate

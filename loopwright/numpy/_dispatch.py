"""How a NumPy function runs: by NumPy itself on known values, and by primitives on traced ones."""

from __future__ import annotations

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.derivatives.tracers import Tracer, primal
from loopwright.graph.node import Traced, Value, as_value, is_float
from loopwright.numpy._arrays import (
    NUMBERS,
    BaseArray,
    Role,
    assign,
    concrete,
    new_array,
    peek,
    role_of,
    share,
    sharing,
    snapshot,
    value_of,
    wrapped,
    writable,
)
from loopwright.numpy._devices import is_for_gpu, placed
from loopwright.numpy._scopes import current

Function = Callable[..., Any]

FUNCTIONS: dict[Any, Function] = {}
"""Ours, for each of NumPy's functions and ufuncs that has one."""

_fallbacks: Counter[str] = Counter()
_lock = threading.Lock()


class UnsupportedError(Exception):
    """A traced implementation cannot take these arguments, so the call falls back to NumPy."""


def fallbacks(clear: bool = False) -> dict[str, int]:
    """How often each function has fallen back to NumPy. With `clear`, the count starts afresh."""
    with _lock:
        counts = dict(_fallbacks)
        if clear:
            _fallbacks.clear()
    return counts


def implements(
    original: Any, *, arrays: int = 1, is_view: bool = False, key: Any = None, name: str = ""
) -> Callable[[Function], Function]:
    """Makes our version of a NumPy function, from what it does when an argument is traced.

    That gets its first `arrays` parameters as they were given, and every other one as a known
    value, unless it is annotated `Like`. It returns values or arrays, alone or in a tuple or a
    list. Arguments that do not fit its signature make the call fall back, and `out=` is handled
    here. If the result `is_view` of an argument, it must share the cell, so known values go the
    same way as traced ones.
    """

    name = name or name_of(original)

    def decorate(traced: Function) -> Function:
        parameters = inspect.signature(traced).parameters.values()
        kept = {x.name for n, x in enumerate(parameters) if n < arrays or "Like" in x.annotation}
        places = [x.name in kept for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        names = {"out", *(x.name for x in parameters if x.kind is not x.VAR_POSITIONAL)}
        takes_more = any(x.kind is x.VAR_POSITIONAL for x in parameters)
        writes = name in _WRITERS or name.endswith(".at")

        @named_after(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            is_shared = is_view and not (args and _is_subclass(args[0]))
            if not (
                is_shared or is_traced(args) or (kwargs and is_traced(kwargs)) or is_for_gpu(args)
            ):
                return by_numpy(original, args, kwargs, writes)
            if len(args) > len(places) and not takes_more:
                args, kwargs = _by_name(original, len(places), args, kwargs)
            try:
                if (len(args) > len(places) and not takes_more) or not kwargs.keys() <= names:
                    raise UnsupportedError
                own = [x if k else static(x, name) for x, k in zip(args, places, strict=False)]
                options = {
                    key: x if key in kept else static(x, name)
                    for key, x in kwargs.items()
                    if key != "out"
                }
                result = traced(*own, *args[len(places) :], **options)
            except UnsupportedError:
                return fall_back(original, args, kwargs, name)
            return written(_results(result), kwargs.get("out"))

        FUNCTIONS[key or original] = function
        return function

    return decorate


def _is_subclass(x: Any) -> bool:
    """Such as a masked array, which would lose its mask as one of ours."""
    return isinstance(x, np.ndarray) and type(x) is not np.ndarray


def _by_name(original: Any, count: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with those after the first `count` named as NumPy names them, if it does."""
    try:
        parameters = list(inspect.signature(original).parameters.values())[count : len(args)]
    except ValueError:
        return args, kwargs
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args) - count or not kwargs.keys().isdisjoint(names):
        return args, kwargs
    return args[:count], {**dict(zip(names, args[count:], strict=True)), **kwargs}


def named_after(original: Any) -> Callable[[Function], Function]:
    """Gives a function the name and the documentation of NumPy's, in our module, for `pickle`."""

    def decorate(function: Function) -> Function:
        functools.update_wrapper(function, original, updated=())
        function.__module__ = f"loopwright.{getattr(original, '__module__', None) or 'numpy'}"
        return function

    return decorate


def ours(original: Any) -> Function:
    """Our version of a NumPy function, or else one that falls back to it."""
    return FUNCTIONS.get(original) or falling_back(original)


def falling_back(original: Any, name: str | None = None) -> Function:
    @named_after(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return fall_back(original, args, kwargs, name)

    return function


Like = Any
"""The annotation of a parameter that may be traced."""


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to what is in any lists, tuples, dicts and slices."""
    if type(tree) in (list, tuple):
        return type(tree)([mapped(function, x) for x in tree])
    if type(tree) is dict:
        return {key: mapped(function, x) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def is_traced(tree: Any) -> bool:
    """Whether any array in it has a value that NumPy cannot take."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return not _are_numbers(tree) and any(map(is_traced, tree))
    if kind is np.ndarray or isinstance(tree, BaseArray):
        return isinstance(peek(tree), Traced)
    if kind is slice:
        return is_traced((tree.start, tree.stop, tree.step))
    return kind is dict and any(map(is_traced, tree.values()))


def _are_numbers(items: Any) -> bool:
    """A quick test that spares a long list of data a call for each element."""
    return len(items) > 8 and set(map(type, items)).issubset(NUMBERS)


def static(tree: Any, purpose: str) -> Any:
    """An argument that must be known, such as a shape or an axis."""

    if tree is None or type(tree) in NUMBERS:
        return tree

    def known(x: Any) -> Any:
        if type(x) is np.ndarray and is_traced(x):
            x = new_array(peek(x))
        if not isinstance(x, BaseArray):
            return x
        value = concrete(x, purpose)
        return value.item() if x._role is Role.NUMBER else value[()]

    return mapped(known, tree)


def operand(x: Any, dtype: Any = None) -> Value:
    """Anything that NumPy takes for an array, as a value of its own dtype, or else of `dtype`."""
    if isinstance(x, BaseArray) and isinstance(value := peek(x), Traced):
        if dtype is None or dtype is value.dtype:
            return value
    elif type(x) in (list, tuple) and is_traced(x):
        parts = [operand(item) for item in x]
        common = np.result_type(*(part.dtype for part in parts))
        value = G.stack([G.cast(part, common) for part in parts])
    elif type(x) in NUMBERS and dtype is not None:
        return np.asarray(x, dtype)
    elif not isinstance(value := value_of(without_subclass(x)), Traced):
        value = placed(np.asarray(value))
    try:
        return as_value(value) if dtype is None else G.cast(value, np.dtype(dtype))
    except LoopwrightError:  # such as complex numbers or strings
        raise UnsupportedError from None


def without_subclass(x: Any) -> Any:
    """`x`, unless it would mean something else as a plain array."""
    if isinstance(x, np.matrix):
        raise LoopwrightError(
            "a numpy.matrix would lose its own rules for `*` and for shapes here.\n"
            "  Take np.asarray of it, and multiply matrices with `@`."
        )
    if _is_subclass(x) and np.ma.is_masked(x):
        raise LoopwrightError(
            "a masked array would lose its mask here.\n  Use np.where with its mask, or its "
            "method filled."
        )
    return x


def as_array(x: Any) -> Any:
    """Anything that NumPy takes for an array, as one of ours. A Python number gets its dtype."""
    if isinstance(x, BaseArray):
        return new_array(peek(x), Role.SCALAR) if x._role is Role.NUMBER else x
    if is_traced(x):
        return new_array(operand(x))
    if isinstance(x, np.matrix) and current() is not None:
        without_subclass(x)
    is_own = (value := value_of(x)) is not x or type(x) in (list, tuple, *NUMBERS)
    return (new_array if is_own else sharing)(np.asarray(value))


def weak_type(x: Any) -> Any:
    """The dtype of `x`, or else `int` or `float` for a Python number, which gives way to others."""
    if isinstance(x, BaseArray):
        is_weak = x._role is Role.NUMBER and x.dtype.kind != "b"
        return (float if x.dtype.kind == "f" else int) if is_weak else x.dtype
    if type(x) in (int, float):
        return type(x)
    return x.dtype if isinstance(x, np.ndarray | np.generic) else operand(x).dtype


def promoted(*arrays: Any) -> list[Value]:
    """The operands as values of one dtype, by NumPy's rules."""
    dtype, *others = types = list(map(weak_type, arrays))
    if isinstance(dtype, type) or any(other is not dtype for other in others):
        dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in types))
    return [operand(x, dtype) for x in arrays]


def by_numpy(function: Function, args: Any, kwargs: dict[str, Any], writes: bool = False) -> Any:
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
        if type(x) is list and _are_numbers(x)
        else mapped(target if writes and not n else plain, x)
        for n, x in enumerate(args)
    ]
    options = {key: mapped(target if key == "out" else plain, x) for key, x in kwargs.items()}

    def result(x: Any) -> Any:
        if type(x) is not np.ndarray:
            return type(x)(*map(result, x)) if hasattr(x, "_fields") else x
        if id(x) in given:
            return given[id(x)]
        if x.base is None:
            return sharing(x) if id(x) in map(id, (*own, *options.values())) else new_array(x)
        if current() is not None:
            return new_array(x.copy("K"))
        for array in given.values():
            if np.may_share_memory(x, peek(array)):
                share(array)
        return sharing(x)

    return mapped(result, function(*own, **options))


def fall_back(
    function: Function, args: Any, kwargs: dict[str, Any], name: str | None = None
) -> Any:
    """Runs a function that has no version of ours. It may not lose a derivative."""
    name = name or name_of(function)
    with _lock:
        _fallbacks[name] += 1
    if not is_traced((args, kwargs)):
        return by_numpy(function, args, kwargs, writes=name in _WRITERS or name.endswith(".at"))
    arrays: list[Any] = []
    mapped(lambda x: arrays.append(x) if _is_operand(x) else None, (args, kwargs))
    values, places = [value_of(x) for x in arrays], {id(x): n for n, x in enumerate(arrays)}
    roles = list(map(role_of, arrays))
    template = mapped(lambda x: _Place(places[id(x)]) if id(x) in places else x, (args, kwargs))

    def call(*known: Any) -> Any:
        def filled(x: Any) -> Any:
            if isinstance(x, _Place):
                return known[x].item() if roles[x] is Role.NUMBER else known[x]
            return value_of(x) if isinstance(x, BaseArray) else x

        own, options = mapped(filled, template)
        return function(*own, **options)

    call.__name__, scope = name, current()
    trace = scope.trace if scope else None
    examples = [np.array(trace.value(primal(x)) if trace else primal(x)) for x in values]
    before, result = [x.tobytes() for x in examples], call(*examples)
    changed = [n for n, x in enumerate(examples) if x.tobytes() != before[n]]
    outputs: list[Any] = [examples[n] for n in changed]
    mapped(outputs.append, tuple(result) if isinstance(result, tuple) else result)
    if any(type(x) is Tracer for x in values) and not all(map(_has_no_derivative, outputs)):
        raise LoopwrightError(
            f"{name} falls back to NumPy here, and has no derivative.\n  Use lw.stop_gradient on "
            "its arguments, or give it a rule with lw.custom_derivative."
        )
    is_regular = not (changed or name.removeprefix("numpy.").startswith(_SIZED_BY_VALUES))
    if trace is not None and is_regular and (steps := trace.hosted(call, values, result)):
        return steps[0]
    if trace is not None:
        trace.give_up(f"{name} falls back to NumPy, and cannot be a step of a compiled function")
    for n in changed:
        assign(arrays[n], examples[n])
    return by_numpy(lambda: result, (), {})


def _is_operand(x: Any) -> bool:
    """A known array counts too, as the call may write into it what is traced."""
    return is_traced(x) or (isinstance(x, BaseArray) and x.dtype.char in "?bhilqBHILQefd")


class _Place(int):
    """The position of an array among those that a call takes."""


_WRITERS = {
    f"numpy.{name}"
    for name in ("copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")
}


# The shapes or dtypes of their results depend on values, so no compiled step can hold them.
_SIZED_BY_VALUES = (
    *("unique", "union1d", "intersect1d", "setdiff1d", "setxor1d", "trim_zeros", "roots"),
    *("linalg.eig", "histogram_bin_edges", "real_if_close", "polydiv", "polyfit"),
)


def _has_no_derivative(result: Any) -> bool:
    dtype = np.asarray(result).dtype if result is not None else np.dtype(bool)
    return dtype.kind in "SU" or not is_float(dtype)


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{getattr(function, '__name__', function)}"


def written(result: Any, out: Any) -> Any:
    """`result`, or else `out` once it has been assigned that."""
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
        return wrapped(snapshot(result))
    if hasattr(result, "_fields"):
        return type(result)(*map(_results, result))
    return type(result)(map(_results, result)) if type(result) in (list, tuple) else result

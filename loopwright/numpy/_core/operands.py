"""Arguments as NumPy takes them, turned into values, arrays or known numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Traced, Value, as_value, is_float
from loopwright.graph.ir.tracers import Tracer
from loopwright.graph.ops.reductions import working
from loopwright.numpy._core.arrays import (
    NUMBERS,
    BaseArray,
    Role,
    concrete,
    new_array,
    peek,
    shared_array,
    to_numpy,
)
from loopwright.numpy._core.devices import OnDevice, is_for_gpu, is_supported, on_gpu
from loopwright.numpy._core.placement import placed
from loopwright.numpy._core.tracing import Deferred, current_recorder, current_state, updated_state

Function = Callable[..., Any]

_LARGEST_COPY = 1 << 20  # bytes


class UnsupportedError(Exception):
    """A traced implementation cannot take these arguments, so the call falls back to NumPy."""


def map_nested(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to what is in any lists, tuples, dicts and slices."""
    if type(tree) in (list, tuple):
        return type(tree)([map_nested(function, x) for x in tree])
    if type(tree) is dict:
        return {key: map_nested(function, x) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*map_nested(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def is_traced(tree: Any) -> bool:
    """Whether any array in it has a value that NumPy cannot take."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return not are_numbers(tree) and any(map(is_traced, tree))
    if isinstance(tree, BaseArray):
        return isinstance(peek(tree), Traced)
    if kind is slice:
        return is_traced((tree.start, tree.stop, tree.step))
    return kind is dict and any(map(is_traced, tree.values()))


def runs_in_numpy(
    function: Any, args: Any, kwargs: dict[str, Any], must_run_now: bool = False
) -> bool:
    """Whether NumPy itself makes a call. One that `is_urgent`, as a write is, is not put off."""
    if (recorder := current_recorder()) and (type(function) is np.ufunc or recorder.is_recording()):
        leaves = leaves_of((args, kwargs))
        if must_run_now or not all(map(_is_ordinary, leaves)) or any(map(is_costly, leaves)):
            compute_pending(leaves)
        elif is_traced(leaves):
            return False
        elif isinstance(function, np.ufunc):  # any other has little to gain, and may give a view
            arrays = (x for x in leaves if isinstance(x, BaseArray | np.ndarray))
            size = max((math.prod(x.shape) for x in arrays), default=0)
            if size > 1 and recorder.should_record(function, size):
                return False
    return not (is_traced(args) or (kwargs and is_traced(kwargs)) or is_for_gpu(args))


def leaves_of(tree: Any) -> list[Any]:
    """What `mapped` would visit, less any long lists of numbers."""
    if type(tree) is dict:
        tree = list(tree.values())
    elif type(tree) is slice:
        tree = tree.start, tree.stop, tree.step
    elif type(tree) not in (list, tuple):
        return [tree]
    return [] if are_numbers(tree) else [leaf for x in tree for leaf in leaves_of(x)]


def _is_ordinary(x: Any) -> bool:
    """Whether it means the same to a graph as to NumPy. A masked or a sparse array does not."""
    if type(x) is np.ndarray or isinstance(x, BaseArray | np.generic):
        return is_supported(x.dtype)
    return x is None or x is ... or isinstance(x, int | float | str | type | np.dtype)


def is_costly(x: Any) -> bool:
    """Whether putting off a read of it would take a large copy, as others may write its memory."""
    if isinstance(x, BaseArray):
        x = peek(x) if x._storage.is_shared else None
    return type(x) is np.ndarray and x.nbytes > _LARGEST_COPY


def can_compute(tree: Any) -> bool:
    """Whether a call is being recorded, and nothing else keeps NumPy from the arrays in `tree`."""
    if (recorder := current_recorder()) is None or recorder.is_dry:
        return False
    return not any(type(peek(x)) is Tracer for x in leaves_of(tree))


def compute_pending(tree: Any) -> bool:
    """Computes the pending arrays in `tree`, if that lets NumPy take them. Says whether it did."""
    if not can_compute(tree):
        return False
    pending = [x for x in map(peek, leaves_of(tree)) if isinstance(x, Deferred)]
    return bool([x.computed() for x in pending])


def all_true(conditions: Value) -> bool:
    """Whether all are true. A function that is replayed runs in Python again if they are not."""
    recorder, whole = current_recorder(), G.min(conditions)
    return recorder.is_true(whole) if recorder else bool(to_numpy(whole))


def eagerly(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a call as if there were no `jit`."""
    with updated_state(recorder=None):
        return function(*args, **kwargs)


def are_numbers(items: Any) -> bool:
    """A quick test that spares a long list of data a call for each element."""
    return len(items) > 8 and set(map(type, items)).issubset(NUMBERS)


def static(tree: Any, purpose: str) -> Any:
    """An argument that must be known, such as a shape or an axis."""
    if tree is None or type(tree) in NUMBERS:
        return tree

    def plain(x: Any) -> Any:
        if not isinstance(x, BaseArray):
            return x
        value = concrete(x, purpose)
        return value.item() if x._role is Role.NUMBER else value[()]

    return map_nested(plain, tree)


def operand(x: Any, dtype: Any = None) -> Value:
    """Anything that NumPy takes for an array, as a value of its own dtype, or else of `dtype`."""
    if isinstance(x, BaseArray) and isinstance(value := peek(x), Traced):
        value = placed(x) if type(value) is OnDevice else value
        if dtype is None or dtype is value.dtype:
            return value
    elif type(x) in (list, tuple) and is_traced(x):
        parts = [operand(item) for item in x]
        common = np.result_type(*(part.dtype for part in parts))
        value = G.stack([G.cast(part, common) for part in parts])
    elif type(x) in NUMBERS and dtype is not None:
        return np.asarray(x, dtype)
    elif isinstance(x, BaseArray | np.ndarray):
        value = placed(np.asarray(without_subclass(x)) if is_subclass(x) else x)
    else:
        value = x if isinstance(x, Traced) else on_gpu(np.asarray(x))
    try:
        return as_value(value) if dtype is None else _converted(as_value(value), np.dtype(dtype))
    except LoopwrightError:  # such as complex numbers or strings
        raise UnsupportedError from None


def _converted(value: Value, dtype: np.dtype[Any]) -> Value:
    """A kernel's cast saturates. NumPy's takes what the CPU gives, and a narrow integer wraps."""
    if not is_float(value.dtype) or dtype.kind not in "iu":
        return G.cast(value, dtype)
    whole: Any = np.dtype(np.int32 if dtype.itemsize < 4 or dtype == np.int32 else np.int64)
    with np.errstate(invalid="ignore"):
        for_nan, for_large = np.array([np.nan, np.inf]).astype(whole)
    real = G.cast(value, working(value.dtype))
    fits = G.less(real, float(np.iinfo(whole).max + 1))
    signed = G.where(fits, G.cast(real, whole), G.where(G.isnan(real), for_nan, for_large))
    if dtype == np.uint64:
        return G.where(G.greater_equal(real, 0), G.cast(real, dtype), G.cast(signed, dtype))
    return G.cast(signed, dtype)


def without_subclass(x: Any) -> Any:
    """`x`, unless it would mean something else as a plain array."""
    if isinstance(x, np.matrix):
        raise LoopwrightError(
            "a numpy.matrix would lose its rules for `*` and for shapes here.\n  Take np.asarray "
            "of it, and multiply with `@`."
        )
    if is_subclass(x) and np.ma.is_masked(x):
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
    if isinstance(x, np.matrix) and (state := current_state()) is not None and state.modes:
        without_subclass(x)
    return (new_array if type(x) in (list, tuple, *NUMBERS) else shared_array)(np.asarray(x))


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


def is_subclass(x: Any) -> bool:
    """Such as a masked array, which would lose its mask as one of ours."""
    return isinstance(x, np.ndarray) and type(x) is not np.ndarray

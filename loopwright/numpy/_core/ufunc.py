"""A universal function: NumPy's dtype rules around a formula on values, and its methods."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Primitive, bind
from loopwright.numpy._core.arrays import (
    NUMBERS,
    BaseArray,
    Memory,
    Role,
    as_result,
    new_array,
    peek,
    role_of,
    snapshot,
    writable,
)
from loopwright.numpy._core.devices import OnDevice, current_gpu, is_for_gpu
from loopwright.numpy._core.dispatch import OVERRIDES, write_out
from loopwright.numpy._core.fallbacks import call_numpy, fall_back, falling_back
from loopwright.numpy._core.layouts import elementwise_layout, layout_from_numpy, on_small_slices
from loopwright.numpy._core.operands import (
    UnsupportedError,
    can_compute,
    eagerly,
    is_costly,
    is_traced,
    operand,
    runs_in_numpy,
    weak_type,
)
from loopwright.numpy._core.placement import placed
from loopwright.numpy._core.tracing import Deferred, current_state

_NUMBER = Role.NUMBER  # as looking it up is slow
_FLOATS = frozenset(map(np.dtype, ("float32", "float64")))
_OPTIONS = frozenset(("out", "dtype", "where"))
_COMPARISONS = frozenset(
    (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
)


class Ufunc:
    """`traced` gets values of the dtypes that NumPy's own loop would. Without it, calls fall back.

    A `primitive` must be the same function on floats, and is a short cut for them.
    """

    def __init__(
        self,
        original: np.ufunc,
        traced: Callable[..., Any] | None = None,
        primitive: Primitive | None = None,
    ) -> None:
        self._original, self._traced, self._arity = original, traced, original.nin
        self.__name__, self.__doc__ = original.__name__, original.__doc__
        primitive = primitive or getattr(traced, "primitive", None)
        takes_floats = {c * original.nin for c in "fd"} <= {x.split("-")[0] for x in original.types}
        on_floats = partial(bind, primitive) if primitive else traced
        self._on_floats = on_floats if takes_floats else None
        self._is_usual = traced is not None and original.nout == 1
        OVERRIDES[original] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._fast_path(args)) is not None:
            return result
        original, arity = self._original, self._arity
        if len(args) > arity:
            args, kwargs = args[:arity], {**kwargs, "out": args[arity:]}
        if self._traced is None:
            return fall_back(original, args, kwargs)
        if len(args) < arity or runs_in_numpy(original, args, kwargs, "out" in kwargs):
            return call_numpy(original, args, kwargs)
        return self._by_primitives(self._traced, args, kwargs)

    def _by_primitives(self, traced: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._general_path(traced, args, kwargs)
        except UnsupportedError:
            if not can_compute((args, kwargs)):
                return fall_back(self._original, args, kwargs)
        except Exception:
            if not can_compute((args, kwargs)):
                raise
        return eagerly(self, args, kwargs)  # for NumPy's own result, or its own error

    def _fast_path(self, args: tuple[Any, ...]) -> Any:
        """The result for our arrays and Python numbers, if they are all known or share a float.

        Nearly every operation of a training step comes through here, so it spares what calls it
        can.
        """
        if len(args) != self._arity or not self._is_usual:
            return None
        values, dtype, size = [], None, 0  # the size is -1 if any is traced
        is_uniform = is_row_major = True
        for x in args:
            if (kind := type(x)) is float or kind is int:
                values.append(x)
                continue
            if not isinstance(x, BaseArray) or x._role is _NUMBER:
                return None
            values.append(value := peek(x))
            if type(value) is not Memory:
                size = -1
            elif 0 <= size < value.size:
                size = value.size
            if dtype is not x._dtype:
                is_uniform, dtype = is_uniform and dtype is None, x._dtype
            if x._views or x._storage.strides:
                is_row_major = False
        if size >= 0 and not _starts_recording(self._original, size):
            if current_gpu() is not None:
                return None
            result = self._original(*values)
            return new_array(result) if type(result) is Memory else result
        if self._on_floats is None or not is_uniform or dtype not in _FLOATS:
            return None
        try:
            for n, value in enumerate(values):
                if (kind := type(value)) is Memory or kind is OnDevice:
                    if args[n]._storage.is_shared and is_costly(args[n]):
                        return None
                    is_row_major = is_row_major and (kind is OnDevice or value.flags.c_contiguous)
                    values[n] = placed(args[n])
                elif kind is float or kind is int:
                    values[n] = np.asarray(value, dtype)
            result = self._on_floats(*values)
        except (LoopwrightError, OverflowError):
            return None  # the general way knows whose error to raise
        if is_row_major and result.shape:
            return new_array(result)
        return self._laid_out(as_result(result), args)

    def _laid_out(self, result: Any, args: Any) -> Any:
        if not self._original.signature:
            return elementwise_layout(result, args)
        if len(result.shape) < (4 if self._original is np.matmul else 2):
            return result  # only the order of two or more batch axes can follow the operands
        return layout_from_numpy(on_small_slices(self._original), result, (args, {}), False)

    def _general_path(self, traced: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        original, out, where = self._original, kwargs.get("out"), kwargs.get("where", True)
        if not kwargs.keys() <= _OPTIONS or (original.nout > 1 and kwargs):
            raise UnsupportedError
        types = _loop(original, kwargs.get("dtype"), *map(weak_type, args))
        if original in _COMPARISONS and all(kind.kind in "iu" for kind in types[:2]):
            # An integer of any size can be compared with any other.
            values: list[Any] = [x if type(x) is int else operand(x) for x in args]
        else:
            values = list(map(operand, args, types))
        if where is not True:
            mask = operand(where)
            if types[-1].kind != "b":  # so that the elements left out have a finite derivative
                values = [G.where(mask, x, G.cast(1, x.dtype)) for x in values]
        if original.nout > 1:
            return tuple(self._laid_out(as_result(x), args) for x in traced(*values))
        result = G.cast(traced(*values), types[-1])
        if where is not True:
            old = result if out is None else operand(out[0] if type(out) is tuple else out)
            result = G.where(mask, result, old)
        return write_out(self._laid_out(as_result(snapshot(result)), args), out)

    def operator(self, *args: Any) -> Any:
        """As a Python operator, which makes a Python number of Python numbers."""
        if (result := self._fast_path(args)) is not None:
            return result
        result = self(*args)
        if all(role_of(x) is Role.NUMBER for x in args):
            for x in result if type(result) is tuple else (result,):
                if isinstance(x, BaseArray):
                    x._role = Role.NUMBER
        return result

    def in_place(self, target: Any, other: Any) -> Any:
        """As `+=` and the like, on an array."""
        is_plain = type(other) in NUMBERS or (isinstance(other, BaseArray) and other.shape)
        is_known = is_plain and not (is_traced(other) or is_for_gpu((target,)))
        if is_known and (memory := writable(target)) is not None:
            self._original(memory, peek(other), out=memory)
            return target
        is_pending = not target._views and isinstance(peek(target), Deferred)
        if is_pending and self._traced and (is_plain or isinstance(other, BaseArray)):
            return self._by_primitives(self._traced, (target, other), {"out": target})
        return self(target, other, out=target)

    def __getattr__(self, name: str) -> Any:
        """A method such as `reduce` is in FUNCTIONS under (ufunc, its name), or falls back."""
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(found := getattr(self._original, name)) or name == "resolve_dtypes":
            return found
        title = f"numpy.{self.__name__}.{name}"
        return OVERRIDES.get((self._original, name)) or falling_back(found, title)

    def __reduce__(self) -> tuple[Any, ...]:
        return ufunc_for, (self._original,)

    def __repr__(self) -> str:
        return repr(self._original)


def _starts_recording(function: np.ufunc, size: int) -> bool:
    if size < 2 or (state := current_state()) is None or state.recorder is None:
        return False
    return bool(state.recorder.should_record(function, size))


def ufunc_for(original: np.ufunc) -> Any:
    return OVERRIDES.get(original) or Ufunc(original)


@cache
def _loop(ufunc: np.ufunc, dtype: Any, *types: Any) -> tuple[np.dtype[Any], ...]:
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    if ufunc.nin == 1 or all(isinstance(kind, type) for kind in types):
        types = tuple(map(np.dtype, types))  # there is no other operand to give way to
    return ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature)

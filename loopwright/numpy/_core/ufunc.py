"""`Ufunc`, the override of a NumPy ufunc: NumPy's dtype rules around a formula on graph values."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Primitive, bind
from loopwright.numpy._core import arrays
from loopwright.numpy._core.access import peek, writable
from loopwright.numpy._core.arrays import BaseArray, Memory, Role, as_result, new_array
from loopwright.numpy._core.devices import OnDevice, is_for_gpu
from loopwright.numpy._core.dispatch import OVERRIDES, override_of, trace_call, write_out
from loopwright.numpy._core.fallbacks import call_numpy, fall_back
from loopwright.numpy._core.layouts import elementwise_layout, layout_from_numpy, on_small_slices
from loopwright.numpy._core.operands import UnsupportedError, operand, weak_type
from loopwright.numpy._core.parts import has_complex
from loopwright.numpy._core.placement import is_costly, is_traced, placed, runs_in_numpy
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.tracing import Deferred, current_state
from loopwright.runtime.devices import current_gpu

_NUMBER = Role.NUMBER  # looking up a member of an enum is slow
_FLOATS = frozenset(map(np.dtype, ("float32", "float64")))
_OPTIONS = frozenset(("out", "dtype", "where"))
_COMPARISONS = frozenset(
    (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
)


class Ufunc:
    """Overrides the ufunc `original`, and registers itself in `OVERRIDES`.

    `traced` is the formula. Its operands have the dtypes that NumPy's inner loop would use. Without
    it, every call falls back. `primitive` is a shortcut that must equal `traced` on floats.
    """

    def __init__(
        self, original: np.ufunc, traced: Function | None = None, primitive: Primitive | None = None
    ) -> None:
        self._original, self._traced, self._arity = original, traced, original.nin
        self.__name__, self.__doc__ = original.__name__, original.__doc__
        primitive = primitive or getattr(traced, "primitive", None)
        takes_floats = {c * original.nin for c in "fd"} <= {x.split("-")[0] for x in original.types}
        on_floats = partial(bind, primitive) if primitive else traced
        self._on_floats = on_floats if takes_floats else None
        self._has_fast_path = traced is not None and original.nout == 1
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
        return trace_call(self._general_path, original, args, kwargs)

    def _fast_path(self, args: tuple[Any, ...]) -> Any:
        """Returns the result if the operands are all known, or share a float dtype. Else None.

        It takes only Loopwright arrays and Python numbers. Nearly every operation of a training
        step comes through here, so it makes as few Python calls as it can.
        """
        if len(args) != self._arity or not self._has_fast_path:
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
            return None  # the general path raises NumPy's own error
        if is_row_major and result.shape:
            return new_array(result)
        return self._with_layout(as_result(result), args)

    def _with_layout(self, result: Any, args: Any) -> Any:
        if not self._original.signature:
            return elementwise_layout(result, args)
        if len(result.shape) < (4 if self._original is np.matmul else 2):
            return result  # only the order of two or more batch axes can follow the operands
        return layout_from_numpy(on_small_slices(self._original), result, (args, {}), False)

    def _general_path(self, args: Any, kwargs: dict[str, Any]) -> Any:
        original, out, where = self._original, kwargs.get("out"), kwargs.get("where", True)
        if self._traced is None or not kwargs.keys() <= _OPTIONS or (original.nout > 1 and kwargs):
            raise UnsupportedError
        if has_complex((args, out)):
            raise UnsupportedError
        types = _loop_dtypes(original, kwargs.get("dtype"), *map(weak_type, args))
        if original in _COMPARISONS and all(kind.kind in "iu" for kind in types[:2]):
            # An integer of any size can be compared with any other.
            values: list[Any] = [x if type(x) is int else operand(x) for x in args]
        else:
            values = list(map(operand, args, types))
        if where is not True:
            mask = operand(where)
            if types[-1].kind != "b":  # ones keep the derivative of masked elements finite
                values = [G.where(mask, x, G.cast(1, x.dtype)) for x in values]
        if original.nout > 1:
            return tuple(self._with_layout(as_result(x), args) for x in self._traced(*values))
        result = G.cast(self._traced(*values), types[-1])
        if where is not True:
            old = result if out is None else operand(out[0] if type(out) is tuple else out)
            result = G.where(mask, result, old)
        return write_out(self._with_layout(as_result(arrays.snapshot(result)), args), out)

    def operator(self, *args: Any) -> Any:
        """Applies the ufunc as a Python operator, so that Python numbers give a Python number."""
        if (result := self._fast_path(args)) is not None:
            return result
        result = self(*args)
        if all(arrays.role_of(x) is Role.NUMBER for x in args):
            for x in result if type(result) is tuple else (result,):
                if isinstance(x, BaseArray):
                    x._role = Role.NUMBER
        return result

    def in_place(self, target: Any, other: Any) -> Any:
        """Applies the ufunc as an augmented assignment, such as `target += other`."""
        is_plain = type(other) in arrays.NUMBERS or (isinstance(other, BaseArray) and other.shape)
        is_known = is_plain and not (is_traced(other) or is_for_gpu((target,)))
        if is_known and (memory := writable(target)) is not None:
            self._original(memory, peek(other), out=memory)
            return target
        is_pending = not target._views and isinstance(peek(target), Deferred)
        if is_pending and self._traced and (is_plain or isinstance(other, BaseArray)):
            return trace_call(self._general_path, self._original, (target, other), {"out": target})
        return self(target, other, out=target)

    def __getattr__(self, name: str) -> Any:
        """Returns the override of a method such as `reduce`, or else one that falls back."""
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._original, name)
        return override_of(found) if callable(found) and name != "resolve_dtypes" else found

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
def _loop_dtypes(ufunc: np.ufunc, dtype: Any, *types: Any) -> tuple[np.dtype[Any], ...]:
    """Returns the operand and result dtypes of the inner loop that NumPy would choose."""
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    if ufunc.nin == 1 or all(isinstance(kind, type) for kind in types):
        types = tuple(map(np.dtype, types))  # no operand has a dtype for them to adopt
    return ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature)

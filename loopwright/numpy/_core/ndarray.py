"""`ndarray`: Python's operators, and the protocols that other libraries take arrays by."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence, ValuesView
from importlib import import_module
from typing import Any

import numpy as np

from loopwright.numpy._core import formulas  # noqa: F401 (it fills FUNCTIONS)
from loopwright.numpy._core.arrays import BaseArray, Role, concrete, exported, new_array, peek
from loopwright.numpy._core.devices import current_gpu
from loopwright.numpy._core.dispatch import OVERRIDES, override_of
from loopwright.numpy._core.fallbacks import call_numpy, fall_back
from loopwright.numpy._core.indexing import get_item, set_item
from loopwright.numpy._core.methods import Methods
from loopwright.numpy._core.operands import compute_pending, is_subclass, is_traced, map_nested
from loopwright.numpy._core.tracing import current_state
from loopwright.numpy._core.ufunc import ufunc_for

Operator = Callable[..., Any]

_REPEATED = (list, tuple, str)
_AS_THEY_ARE = (list, tuple, str, bytes, bytearray, memoryview, range)


def _is_foreign_array(x: Any) -> bool:
    """Whether it is another library's array, such as a sparse one, to which NumPy may give way."""
    is_array = hasattr(x, "__array_priority__") or hasattr(x, "__array_ufunc__")
    return is_array and not isinstance(x, np.generic)


def _operators(original: np.ufunc, python: Operator) -> tuple[Operator, Operator, Operator]:
    """The plain, the reflected and the in-place one."""
    ufunc = ufunc_for(original)
    apply = ufunc.operator

    def plain(self: ndarray, other: Any) -> Any:
        if type(other) in _USUAL:
            return apply(self, other)
        if _is_foreign_array(other):
            if getattr(other, "__array_ufunc__", True) is None:
                return NotImplemented
            if compute_pending(self) or not is_traced(self):
                return call_numpy(python, (self, other), {})
        if type(other) in _REPEATED and self._role is Role.NUMBER:
            return NotImplemented  # as in `n * [0]`, which repeats the list
        return apply(self, other)

    def reflected(self: ndarray, other: Any) -> Any:
        if type(other) in _USUAL:
            return apply(other, self)
        if type(other) in _REPEATED and self._role is Role.NUMBER:
            return NotImplemented
        if is_subclass(other) and (compute_pending(self) or not is_traced(self)):
            return call_numpy(python, (other, self), {})
        return apply(other, self)

    def in_place(self: ndarray, other: Any) -> Any:
        return ufunc.in_place(self, other) if self._role is Role.ARRAY else plain(self, other)

    return plain, reflected, in_place


def _unary(original: np.ufunc) -> Operator:
    apply = ufunc_for(original).operator
    return lambda self: apply(self)


def _equality(original: np.ufunc, compare: Operator) -> Operator:
    """Unlike the ufunc, it takes anything at all, such as None or a string."""
    plain = _operators(original, compare)[0]

    def method(self: ndarray, other: Any) -> Any:
        if other is None or isinstance(other, str | bytes) or self.dtype.kind in "SUV":
            own = np.zeros(self.shape, self.dtype) if is_traced(self) else peek(self)
            result = compare(own, peek(other))
            return new_array(result) if type(result) is np.ndarray else result
        return plain(self, other)

    return method


def _listed(x: Any) -> Any:
    """NumPy finds our arrays in any collection, such as a deque. We look in lists and tuples."""
    is_other = isinstance(x, Sequence | ValuesView) and type(x) not in _AS_THEY_ARE
    return list(x) if is_other and any(isinstance(item, BaseArray) for item in x) else x


def _plain(x: Any) -> Any:
    return np.asarray(x) if type(x) is ndarray and x._role is Role.ARRAY else x


class _AnyArray(type):
    def __instancecheck__(cls, x: object) -> bool:
        """Arrays that come from other libraries pass `isinstance(x, np.ndarray)`, as they did."""
        return super().__instancecheck__(x) or (cls is ndarray and isinstance(x, np.ndarray))


class ndarray(Methods, metaclass=_AnyArray):
    """An array that acts as NumPy's does, and that `lw.grad` and `lw.jit` can follow.

    It has the operators, methods and attributes of `numpy.ndarray`, but is no subclass of it. Make
    one with `np.array`, `np.zeros` and the like. `np.asarray(plain)` and `numpy.asarray(ours)`
    convert without a copy, and `isinstance(x, np.ndarray)` holds for both kinds.
    """

    __slots__ = ()
    __array_priority__ = 1.0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return call_numpy(np.ndarray, args, kwargs)

    def __class_getitem__(cls, parameters: Any) -> Any:
        return cls

    __add__, __radd__, __iadd__ = _operators(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _operators(np.multiply, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(np.remainder, operator.mod)
    _power, __rpow__, __ipow__ = _operators(np.power, operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul, operator.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor, operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift, operator.rshift)
    __divmod__, __rdivmod__ = _operators(np.divmod, divmod)[:2]
    __eq__, __ne__ = _equality(np.equal, operator.eq), _equality(np.not_equal, operator.ne)
    __lt__, __le__ = _operators(np.less, operator.lt)[0], _operators(np.less_equal, operator.le)[0]
    __gt__, __ge__ = (
        _operators(np.greater, operator.gt)[0],
        _operators(np.greater_equal, operator.ge)[0],
    )
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __getitem__, __setitem__ = get_item, set_item

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(rate, float)` still holds for a number that is traced."""
        if self._role is Role.ARRAY:
            return ndarray
        return type(self.dtype.type().item()) if self._role is Role.NUMBER else self.dtype.type

    def __pow__(self, other: Any) -> Any:
        is_square = type(other) is int and other == 2 and self._role is Role.ARRAY
        return OVERRIDES[np.square](self) if is_square else self._power(other)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(override_of(np.any)(self == item))

    def __bool__(self) -> bool:
        is_test = self.dtype.kind != "b" and self.size == 1 and is_traced(self)
        return bool(concrete(self != 0 if is_test else self))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in ("iub" if self._role is Role.NUMBER else "iu"):
            raise TypeError(f"an array of {self.dtype} and shape {self.shape} is not an index.")
        return int(concrete(self))

    def __int__(self) -> int:
        return int(concrete(override_of(np.trunc)(self) if self._is_traced_float() else self))

    def __float__(self) -> float:
        return float(concrete(self, "float()"))

    def __complex__(self) -> complex:
        return complex(concrete(self, "complex()"))

    def __round__(self, digits: int | None = None) -> Any:
        result = self.round(digits or 0)
        if self._role is Role.NUMBER and isinstance(result, BaseArray):
            result._role = Role.NUMBER
        return int(result) if digits is None and not self.shape else result

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:
        return int(override_of(np.floor)(self))

    def __ceil__(self) -> int:
        return int(override_of(np.ceil)(self))

    def __hash__(self) -> int:
        if self._role is Role.ARRAY:
            raise TypeError("unhashable type: 'ndarray'")
        return hash(concrete(self).item())

    def __reduce__(self) -> tuple[Any, ...]:
        return new_array, (concrete(self, "pickling"), self._role)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        convert = concrete if copy or (dtype is not None and dtype != self.dtype) else exported
        return np.array(convert(self, "converting to NumPy"), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return exported(self, "exporting by DLPack").__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # NumPy checks the version
        return import_module("loopwright.numpy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if ufunc in OVERRIDES:
            return getattr(OVERRIDES[ufunc], method)(*args, **kwargs)
        name = ufunc.__name__ + f".{method}" * (method != "__call__")
        prefix = "numpy." * (getattr(np, ufunc.__name__, None) is ufunc)
        return fall_back(getattr(ufunc, method), args, kwargs, prefix + name)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's own functions give its own arrays if they can, for a library to pass to C."""
        result = override_of(function)(
            *map(_listed, args), **{k: _listed(x) for k, x in kwargs.items()}
        )
        state = current_state()
        is_followed = state and (state.modes or (state.recorder and state.recorder.is_dry))
        if is_followed or current_gpu() or result is kwargs.get("out"):
            return result
        if hasattr(result, "_fields"):
            return type(result)(*map(_plain, result))
        return map_nested(_plain, result)

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def _shown(self) -> Any:
        value = concrete(self)
        if self._role is Role.ARRAY:
            return value
        return value.item() if self._role is Role.NUMBER else value[()]

    def _is_traced_float(self) -> bool:
        return self.dtype.kind == "f" and is_traced(self)


BaseArray._public = ndarray
_USUAL = frozenset((ndarray, np.ndarray, int, float))

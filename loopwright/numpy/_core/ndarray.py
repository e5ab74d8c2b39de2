"""`ndarray`: Python's operators, and the protocols through which other libraries take arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence, ValuesView
from importlib import import_module
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Traced, type_of
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core import formulas  # noqa: F401 (it fills OVERRIDES)
from loopwright.numpy._core.access import concrete, exported, peek
from loopwright.numpy._core.arrays import BaseArray, Role, as_scalar, new_array
from loopwright.numpy._core.dispatch import OVERRIDES, lnp, override_of
from loopwright.numpy._core.fallbacks import call_numpy, fall_back
from loopwright.numpy._core.indexing import get_item, set_item
from loopwright.numpy._core.methods import Methods
from loopwright.numpy._core.operands import is_subclass
from loopwright.numpy._core.placement import compute_pending, is_traced
from loopwright.numpy._core.pytrees import Function, map_results
from loopwright.numpy._core.tracing import is_tracing
from loopwright.numpy._core.ufunc import ufunc_for
from loopwright.runtime.devices import current_gpu

_REPEATED = (list, tuple, str)
_NOT_SEARCHED = (list, tuple, str, bytes, bytearray, memoryview, range)


def _is_foreign_array(x: Any) -> bool:
    """Whether `x` is another library's array, such as a sparse one, that NumPy may defer to."""
    is_array = hasattr(x, "__array_priority__") or hasattr(x, "__array_ufunc__")
    return is_array and not isinstance(x, np.generic)


def _operators(original: np.ufunc, python: Function) -> tuple[Function, Function, Function]:
    """Returns the plain, reflected and in-place methods of an operator, such as `+`."""
    ufunc = ufunc_for(original)
    apply = ufunc.operator

    def plain(self: ndarray, other: Any) -> Any:
        if type(other) in _COMMON_OPERANDS:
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
        if type(other) in _COMMON_OPERANDS:
            return apply(other, self)
        if type(other) in _REPEATED and self._role is Role.NUMBER:
            return NotImplemented
        if is_subclass(other) and (compute_pending(self) or not is_traced(self)):
            return call_numpy(python, (other, self), {})
        return apply(other, self)

    def in_place(self: ndarray, other: Any) -> Any:
        return ufunc.in_place(self, other) if self._role is Role.ARRAY else plain(self, other)

    return plain, reflected, in_place


def _unary(original: np.ufunc) -> Function:
    apply = ufunc_for(original).operator
    return lambda self: apply(self)


def _equality(original: np.ufunc, compare: Function) -> Function:
    """Returns `__eq__` or `__ne__`. Unlike the ufunc, it takes anything, even None."""
    plain = _operators(original, compare)[0]

    def method(self: ndarray, other: Any) -> Any:
        if other is None or isinstance(other, str | bytes) or self.dtype.kind in "SUV":
            own = np.zeros(self.shape, self.dtype) if is_traced(self) else peek(self)
            result = compare(own, peek(other))
            return new_array(result) if type(result) is np.ndarray else result
        return plain(self, other)

    return method


def _listed(x: Any) -> Any:
    """Turns a collection of arrays, such as a deque, into a list, which dispatch can search."""
    is_other = isinstance(x, Sequence | ValuesView) and type(x) not in _NOT_SEARCHED
    return list(x) if is_other and any(isinstance(item, BaseArray) for item in x) else x


def _plain(x: Any) -> Any:
    return x.__array__() if type(x) is ndarray and x._role is Role.ARRAY else x


class _AnyArray(type):
    def __instancecheck__(cls, x: object) -> bool:
        """Makes `isinstance(x, np.ndarray)` true for plain NumPy arrays too."""
        return super().__instancecheck__(x) or (cls is ndarray and isinstance(x, np.ndarray))


class ndarray(Methods, metaclass=_AnyArray):
    """An array that behaves like NumPy's, and that `lw.grad` and `lw.jit` can trace.

    It has the operators, methods and attributes of `numpy.ndarray`, but is not a subclass of it.
    Make one with `np.array`, `np.zeros` and the like. `np.asarray` and `numpy.asarray` convert
    between the two kinds without a copy, and `isinstance(x, np.ndarray)` holds for both.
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
    __gt__ = _operators(np.greater, operator.gt)[0]
    __ge__ = _operators(np.greater_equal, operator.ge)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __getitem__, __setitem__ = get_item, set_item

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Reports the imitated type, so that `isinstance(rate, float)` holds for a traced float."""
        if self._role is Role.ARRAY:
            return ndarray
        return type(self.dtype.type().item()) if self._role is Role.NUMBER else self.dtype.type

    def __pow__(self, other: Any) -> Any:
        is_square = type(other) is int and other == 2 and self._role is Role.ARRAY
        return lnp.square(self) if is_square else self._power(other)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(lnp.any(self == item))

    def __bool__(self) -> bool:
        is_test = self.dtype.kind != "b" and self.size == 1 and is_traced(self)
        return bool(concrete(self != 0 if is_test else self))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in ("iub" if self._role is Role.NUMBER else "iu"):
            raise TypeError(f"an array of {self.dtype} and shape {self.shape} is not an index.")
        return int(concrete(self))

    def __int__(self) -> int:
        has_derivative = self.dtype.kind == "f" and is_traced(self)
        return int(concrete(lnp.trunc(self) if has_derivative else self))

    def __float__(self) -> float:
        return float(concrete(self, "float()"))

    def __complex__(self) -> complex:
        return complex(concrete(self, "complex()"))

    def __round__(self, digits: int | None = None) -> Any:
        result = self.round(digits or 0)
        if self._role is Role.NUMBER and isinstance(result, BaseArray):
            result._role = Role.NUMBER
        return int(result) if digits is None and not self.shape else result

    __trunc__ = __int__

    def __floor__(self) -> int:
        return int(lnp.floor(self))

    def __ceil__(self) -> int:
        return int(lnp.ceil(self))

    def __hash__(self) -> int:
        if self._role is Role.ARRAY:
            raise TypeError("unhashable type: 'ndarray'")
        return hash(concrete(self).item())

    def __reduce__(self) -> tuple[Any, ...]:
        return new_array, (concrete(self, "pickling"), self._role)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        convert = concrete if copy or (dtype is not None and dtype != self.dtype) else exported
        return np.array(convert(self, "converting to NumPy"), dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Is for Pillow, which copies an array with `tobytes` if the interface gives strides."""
        memory = self._exposed()
        return {**memory.__array_interface__, "strides": memory.strides, "__ref": memory}

    @property
    def __array_struct__(self) -> Any:
        """NumPy prefers this to `__array_interface__`, and it keeps the memory alive."""
        return self._exposed().__array_struct__

    def _exposed(self) -> Any:
        if is_traced(self) or self.dtype.kind not in "biuf":
            raise AttributeError(
                "a traced array, or one that is not of real numbers, has no interface."
            )
        return exported(self, "converting to NumPy")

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
        """Runs the override of a plain NumPy function. It prefers plain results, for C callers."""
        result = override_of(function)(
            *map(_listed, args), **{k: _listed(x) for k, x in kwargs.items()}
        )
        if is_tracing() or current_gpu() or result is kwargs.get("out"):
            return result
        return map_results(_plain, result)

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def _shown(self) -> Any:
        if isinstance(value := primal(peek(self)), Traced) and value.level > 0:
            return f"<traced {type_of(value)}>"
        return concrete(self) if self._role is Role.ARRAY else as_scalar(concrete(self), self._role)


BaseArray._public = ndarray
_COMMON_OPERANDS = frozenset((ndarray, np.ndarray, int, float))

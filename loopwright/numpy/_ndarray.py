"""`ndarray`: Python's operators and protocols, and NumPy's methods."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from loopwright.graph.derivatives.tracers import primal
from loopwright.graph.node import Node
from loopwright.numpy import _ufuncs as u
from loopwright.numpy._arrays import BaseArray, Role, concrete, value_of, viewed
from loopwright.numpy._dispatch import FUNCTIONS, fall_back, ours
from loopwright.numpy._indexing import get_item, set_item
from loopwright.numpy._views import Transposed
from loopwright.numpy._scopes import current


def _operators(ufunc: u.Ufunc) -> tuple[Callable[..., Any], ...]:
    """The plain, the reflected and the in-place one."""

    def plain(self: ndarray, *others: Any) -> Any:
        if others and getattr(others[0], "__array_ufunc__", True) is None:
            return NotImplemented
        return ufunc.operator(self, *others)

    def in_place(self: ndarray, other: Any) -> Any:
        return ufunc(self, other, out=self) if self._role is Role.ARRAY else plain(self, other)

    return plain, lambda self, other: ufunc.operator(other, self), in_place


class ndarray(BaseArray):
    """An array that acts as NumPy's does, and that `lw.grad` and `lw.jit` can follow."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators(u.add)
    __sub__, __rsub__, __isub__ = _operators(u.subtract)
    __mul__, __rmul__, __imul__ = _operators(u.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(u.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(u.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(u.remainder)
    __pow__, __rpow__, __ipow__ = _operators(u.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(u.matmul)
    __and__, __rand__, __iand__ = _operators(u.bitwise_and)
    __or__, __ror__, __ior__ = _operators(u.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(u.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(u.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(u.right_shift)
    __eq__, __ne__ = _operators(u.equal)[0], _operators(u.not_equal)[0]
    __lt__, __le__ = _operators(u.less)[0], _operators(u.less_equal)[0]
    __gt__, __ge__ = _operators(u.greater)[0], _operators(u.greater_equal)[0]
    __neg__, __pos__ = _operators(u.negative)[0], _operators(u.positive)[0]
    __abs__, __invert__ = _operators(u.absolute)[0], _operators(u.invert)[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return viewed(self, Transposed(tuple(range(len(self.shape) - 1, -1, -1))))

    __getitem__, __setitem__ = get_item, set_item

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return lambda *args, **kwargs: ours(getattr(np, name))(self, *args, **kwargs)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return ours(np.reshape)(self, shape[0] if len(shape) == 1 else shape, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance(rate, float)` still holds for a number that is traced."""
        if self._role is Role.ARRAY:
            return ndarray
        return type(self.dtype.type().item()) if self._role is Role.NUMBER else self.dtype.type  # type: ignore[no-any-return]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(concrete(self if self.dtype.kind == "b" or self.size != 1 else self != 0))

    def __index__(self) -> int:
        return operator.index(concrete(self))

    def __int__(self) -> int:
        return int(concrete(self))

    def __float__(self) -> float:
        return float(concrete(self, "float()"))

    def __hash__(self) -> int:
        if self._role is Role.ARRAY:
            raise TypeError("unhashable type: 'ndarray'")
        return hash(concrete(self).item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(concrete(self, "converting to NumPy"), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if (ours := FUNCTIONS.get(ufunc)) is not None:
            return getattr(ours, method)(*args, **kwargs)
        name = f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        return fall_back(getattr(ufunc, method), args, kwargs, name)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (ours := FUNCTIONS.get(function)) is not None:
            return ours(*args, **kwargs)
        return fall_back(function, args, kwargs)

    def _shown(self) -> Any:
        """The value for a person to read. No trace depends on that."""
        value, scope = primal(value_of(self)), current()
        value = scope.trace.value(value) if scope and scope.trace else value
        return value if self._role is Role.ARRAY or isinstance(value, Node) else value[()]

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)


BaseArray._public = ndarray

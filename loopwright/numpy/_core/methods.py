"""The attributes and methods of `numpy.ndarray`, for Loopwright arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loopwright.numpy._core.access import concrete, exported, peek, viewed, writable
from loopwright.numpy._core.arrays import BaseArray, Role, base_array, layout_of, new_array
from loopwright.numpy._core.dispatch import lnp, override_of
from loopwright.numpy._core.fallbacks import call_numpy, fall_back
from loopwright.numpy._core.layouts import copy_layout
from loopwright.numpy._core.placement import compute_pending, is_traced
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.tracing import Deferred
from loopwright.numpy._core.views import Part, Reshaped, Transposed, dummy


def _as_function(original: Any) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return override_of(original)(self, *args, **kwargs)

    return method


def _in_place(original: Any) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        compute_pending((self, args))
        if (target := writable(self)) is not None:
            getattr(target, original.__name__)(*args, **kwargs)
        else:
            self[...] = override_of(original)(self, *args, **kwargs)

    return method


def _on_numpy_value(name: str) -> Function:
    """Returns a method such as `tolist`, whose result is not an array and so has no derivative."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(concrete(self, f".{name}()"), name)(*args, **kwargs)

    return method


def _component(original: Any) -> property:
    get = _as_function(original)

    def put(self: Any, new: Any) -> None:
        is_part = self.dtype.kind == "c" and self._role is Role.ARRAY
        (viewed(self, Part(original.__name__)) if is_part else get(self))[...] = new

    return property(get, put)


def _with_memory(x: Any) -> Any:
    """Returns `x`, after computing it if it is pending, so that its memory can be inspected."""
    if isinstance(value := peek(x), Deferred):
        value.computed()
        peek(x)
    return x


class Methods(BaseArray):
    __slots__ = ()

    all, any = _as_function(np.all), _as_function(np.any)
    argmax, argmin = _as_function(np.argmax), _as_function(np.argmin)
    argsort, argpartition = _as_function(np.argsort), _as_function(np.argpartition)
    max, min = _as_function(np.max), _as_function(np.min)
    sum, prod = _as_function(np.sum), _as_function(np.prod)
    cumsum, cumprod = _as_function(np.cumsum), _as_function(np.cumprod)
    mean, var, std = _as_function(np.mean), _as_function(np.var), _as_function(np.std)
    dot, trace, diagonal = _as_function(np.dot), _as_function(np.trace), _as_function(np.diagonal)
    take, put, choose = _as_function(np.take), _as_function(np.put), _as_function(np.choose)
    ravel, squeeze = _as_function(np.ravel), _as_function(np.squeeze)
    swapaxes, repeat = _as_function(np.swapaxes), _as_function(np.repeat)
    nonzero, searchsorted = _as_function(np.nonzero), _as_function(np.searchsorted)
    round = _as_function(np.round)
    sort, partition = _in_place(np.sort), _in_place(np.partition)
    item, tolist, tobytes = map(_on_numpy_value, ("item", "tolist", "tobytes"))
    tofile, dump, dumps = map(_on_numpy_value, ("tofile", "dump", "dumps"))
    byteswap, getfield = override_of(np.ndarray.byteswap), override_of(np.ndarray.getfield)

    real, imag = _component(np.real), _component(np.imag)
    mT = property(_as_function(np.matrix_transpose))
    device = "cpu"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        other = viewed(self, Reshaped(dummy(self._shape).reshape(shape).shape))
        if other._storage is not self._storage:
            raise AttributeError("this shape needs a copy of the elements. Use reshape.")
        self._views, self._view_cache, self._shape = other._views, other._view_cache, other._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flags(self) -> Any:
        return layout_of(_with_memory(self)).flags

    @property
    def strides(self) -> tuple[int, ...]:
        return layout_of(_with_memory(self)).strides

    @property
    def base(self) -> Any:
        return base_array(self._storage) if _with_memory(self)._views else None

    @property
    def data(self) -> Any:
        return exported(self, ".data").data

    @property
    def ctypes(self) -> Any:
        return exported(self, ".ctypes").ctypes

    @property
    def T(self) -> Any:
        return viewed(self, Transposed(tuple(range(len(self.shape) - 1, -1, -1))))

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, new: Any) -> None:
        Flat(self)[:] = new

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return lnp.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return lnp.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def copy(self, order: Any = "C") -> Any:
        value = peek(self)
        if type(value) is np.ndarray:
            return new_array(value.copy(order), self._role)
        return copy_layout(new_array(value, self._role), self, order)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        value = peek(self)
        is_known = type(value) is np.ndarray
        return new_array(value.__deepcopy__(memo), self._role) if is_known else self.copy("K")

    def astype(self, dtype: Any, *args: Any, copy: bool = True, **kwargs: Any) -> Any:
        if not is_traced(self):
            return call_numpy(np.ndarray.astype, (self, dtype, *args), {**kwargs, "copy": copy})
        np.empty(0, self.dtype).astype(dtype, *args, **kwargs)  # NumPy checks `casting`
        if (order := args[0] if args else kwargs.get("order", "K")) != "K":
            return lnp.array(self, dtype, copy=copy or None, order=order)
        return lnp.astype(self, dtype, copy=copy)

    def view(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return fall_back(np.ndarray.view, (self, *args), kwargs)
        return self[...]

    def fill(self: Any, value: Any) -> None:
        self[...] = value

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return lnp.clip(self, min, max, out=out)

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return lnp.compress(condition, self, axis)

    def conjugate(self) -> Any:
        return lnp.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        layout_of(_with_memory(self)).setflags(*args, **kwargs)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        np.empty(0).to_device(device, stream=stream)
        return self

    def is_integer(self) -> bool:
        if self._role is Role.ARRAY:
            raise TypeError("is_integer() is for scalars.")
        return bool(lnp.equal(lnp.remainder(self, 1), 0))


class Flat:
    """The type of `x.flat`, which reads and writes the elements in row-major order."""

    def __init__(self, array: Any) -> None:
        self.base = array

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Any:
        return iter(self.base.reshape(-1))

    def __getitem__(self, key: Any) -> Any:
        found = self.base.reshape(-1)[key]
        return found.copy() if found.shape else found

    def __setitem__(self, key: Any, new: Any) -> None:
        compute_pending((self.base, key, new))
        if not is_traced((key, new)) and (target := writable(self.base)) is not None:
            target.flat[peek(key)] = peek(new)
            return
        line = self.base.flatten()
        line[key] = lnp.resize(new, line[key].shape)
        self.base[...] = line.reshape(self.base.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.base.reshape(-1, copy=copy), dtype, copy=None if copy else copy)

    def copy(self) -> Any:
        return self.base.flatten()

"""NumPy's universal functions, with its dtype rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.node import Traced, bind
from loopwright.graph.primitives.pointwise import Pointwise
from loopwright.numpy._arrays import BaseArray, Role, new_array, role_of, value_of, wrapped
from loopwright.numpy._dispatch import (
    FUNCTIONS,
    UnsupportedError,
    by_numpy,
    fall_back,
    is_traced,
    operand,
    weak_type,
    written,
)
from loopwright.numpy._scopes import current


class Ufunc:
    """`traced` gets values of the dtypes that NumPy's own loop would."""

    def __init__(self, original: np.ufunc, traced: Callable[..., Any]) -> None:
        self._original, self._traced = original, traced
        self.__name__, self.__doc__ = original.__name__, original.__doc__
        self._primitive = traced.primitive if isinstance(traced, Pointwise) else None
        FUNCTIONS[original] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self._original
        if len(args) == original.nin + 1:
            args, kwargs = args[:-1], {**kwargs, "out": args[-1]}
        if not kwargs and current() is None and original.nout == 1:
            values = [value_of(x) for x in args]
            if not any(isinstance(x, Traced) for x in values):
                result = original(*values)
                return new_array(result) if type(result) is np.ndarray else result
        if not (any(map(is_traced, args)) or (kwargs and is_traced(kwargs))):
            return by_numpy(original, args, kwargs)
        try:
            if len(args) != original.nin or (kwargs and not kwargs.keys() <= {"out", "dtype"}):
                raise UnsupportedError
            result = wrapped(self.apply(args, kwargs.get("dtype")))
        except UnsupportedError:
            return fall_back(original, args, kwargs)
        return written(result, kwargs.get("out")) if kwargs else result

    def apply(self, args: Any, dtype: Any = None) -> Any:
        """The value of the result."""
        *types, result = _loop(self._original, dtype, *map(weak_type, args))
        values = list(map(operand, args, types))
        if self._primitive is not None and types[0].kind == "f" and types[-1] is types[0]:
            return bind(self._primitive, *values)
        return G.cast(self._traced(*values), result)

    def operator(self, *args: Any) -> Any:
        """As a Python operator, which makes a Python number of Python numbers."""
        result = self(*args)
        if isinstance(result, BaseArray) and not result.shape:
            is_number = all(role_of(x) is Role.NUMBER for x in args)
            result._role = Role.NUMBER if is_number else result._role
        return result

    def __getattr__(self, name: str) -> Any:
        """A method such as `reduce` is in FUNCTIONS under (ufunc, its name), or falls back."""
        found = getattr(self._original, name)
        if not callable(found) or name.startswith("_"):
            return found
        title = f"numpy.{self.__name__}.{name}"
        return FUNCTIONS.get(
            (self._original, name), lambda *args, **kwargs: fall_back(found, args, kwargs, title)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FUNCTIONS.get, (self._original,)

    def __repr__(self) -> str:
        return repr(self._original)


@cache
def _loop(ufunc: np.ufunc, dtype: Any, *types: Any) -> tuple[np.dtype[Any], ...]:
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    return ufunc.resolve_dtypes((*types, None), signature=signature)


def _on_bools(logical: Any, arithmetic: Pointwise) -> Callable[..., Any]:
    return lambda a, b: (logical if a.dtype.kind == "b" else arithmetic)(a, b)


add = Ufunc(np.add, _on_bools(G.bitwise_or, G.add))
multiply = Ufunc(np.multiply, _on_bools(G.bitwise_and, G.multiply))
add._primitive, multiply._primitive = G.add.primitive, G.multiply.primitive
subtract = Ufunc(np.subtract, G.subtract)
divide = Ufunc(np.divide, G.divide)
floor_divide = Ufunc(np.floor_divide, G.floor_divide)
remainder = Ufunc(np.remainder, G.mod)
power = Ufunc(np.power, G.power)
matmul = Ufunc(np.matmul, G.matmul)
negative = Ufunc(np.negative, G.negative)
positive = Ufunc(np.positive, lambda x: x)
absolute = Ufunc(np.absolute, lambda x: x if x.dtype.kind == "b" else G.abs(x))
maximum = Ufunc(np.maximum, G.maximum)
minimum = Ufunc(np.minimum, G.minimum)
equal = Ufunc(np.equal, G.equal)
not_equal = Ufunc(np.not_equal, G.not_equal)
less = Ufunc(np.less, G.less)
less_equal = Ufunc(np.less_equal, G.less_equal)
greater = Ufunc(np.greater, G.greater)
greater_equal = Ufunc(np.greater_equal, G.greater_equal)
bitwise_and = Ufunc(np.bitwise_and, G.bitwise_and)
bitwise_or = Ufunc(np.bitwise_or, G.bitwise_or)
bitwise_xor = Ufunc(np.bitwise_xor, G.bitwise_xor)
invert = Ufunc(np.invert, G.invert)
left_shift = Ufunc(np.left_shift, G.left_shift)
right_shift = Ufunc(np.right_shift, G.right_shift)
sqrt = Ufunc(np.sqrt, G.sqrt)
exp = Ufunc(np.exp, G.exp)
log = Ufunc(np.log, G.log)
tanh = Ufunc(np.tanh, G.tanh)
sin = Ufunc(np.sin, G.sin)
cos = Ufunc(np.cos, G.cos)

"""Classifies what a dry run reads, and gives the fingerprint that a guard compares for each kind.

A guard compares the object's type first, so a fingerprint need not include that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import BaseArray
from loopwright.numpy._core.devices import OnDevice, is_supported
from loopwright.transforms.jit.replayed.allow_list import VALUES, is_listed

Fingerprint = Callable[[Any], Hashable]
"""Returns all that a dry run can have learnt from an object without making another guarded read."""


def is_value(x: Any) -> bool:
    """Whether `x` is guarded by value. A NumPy integer is, since it may be used as an extent."""
    kind = type(x)
    if issubclass(kind, np.dtype):
        return x.fields is None
    return kind in VALUES or (issubclass(kind, np.integer | np.bool) and kind is x.dtype.type)


def is_key(x: Any) -> bool:
    return type(x) in (str, int) or (type(x) is tuple and all(map(is_key, x)))


def is_input(x: Any) -> bool:
    """Whether `x` becomes an input of the graph, as arrays and NumPy floats do."""
    if issubclass(type(x), BaseArray):
        return type(peek(x)) in (np.ndarray, OnDevice) and is_supported(x.dtype)
    return is_scalar(x) or (type(x) is np.ndarray and is_supported(x.dtype))


def is_scalar(x: Any) -> bool:
    return issubclass(type(x), np.generic) and type(x) is x.dtype.type and is_supported(x.dtype)


def of_value(x: Any) -> Fingerprint:
    """Returns the fingerprint function for `x`. Floats go by text, to handle -0.0 and NaN."""
    return float.hex if type(x) is float else repr if type(x) in (complex, range) else _itself


def of_array(x: Any) -> tuple[Any, ...]:
    value = x if type(x) is np.ndarray else peek(x)
    role = x._role if value is not x else None
    if type(value) is not np.ndarray:
        return type(value), role, value.shape, value.dtype
    return role, value.shape, value.dtype, value.strides, value.flags.writeable


def of_keys(x: dict[Any, Any]) -> Hashable:
    return *x, *map(type, x)


def of_function(x: Any) -> Hashable:
    return x.__code__, x.__name__, x.__defaults__ is None, x.__kwdefaults__ is None


def of_class(x: type) -> Hashable:
    return x.__name__, *vars(x)


def of_unknown(x: Any) -> Hashable:
    """Returns the fingerprint of an opaque object: whether it is on the allow list.

    The function cannot use such an object, but could compare it with an allowed one by `is`.
    """
    return is_listed(x)


def nothing(x: Any) -> None:
    return None


def _itself(x: Any) -> Any:
    return x

"""`math` for a trace. Python's own needs the value of a number, which would make that a guard."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from loopwright.graph.node import Node
from loopwright.numpy._arrays import NUMBERS, BaseArray, Role, new_array, peek
from loopwright.numpy._dispatch import ours
from loopwright.numpy._operands import operand

_NAMES = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh")


def _is_traced(x: Any) -> bool:
    return isinstance(x, BaseArray) and not x.shape and type(peek(x)) is Node


def _traceable(original: Callable[..., float], ufunc: np.ufunc) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        are_numbers = all(type(x) in NUMBERS or _is_traced(x) for x in args)
        if len(args) != ufunc.nin or not are_numbers or not any(map(_is_traced, args)):
            return original(*args)
        result = ours(ufunc)(*(new_array(operand(x, np.float64)) for x in args))
        return new_array(peek(result), Role.NUMBER)

    return function


_UFUNCS = {**{name: getattr(np, name) for name in _NAMES}, "pow": np.power}
_OURS = {name: _traceable(getattr(math, name), ufunc) for name, ufunc in _UFUNCS.items()}
_MODULE = ModuleType("math")
vars(_MODULE).update(vars(math) | _OURS)


def traceable(x: Any) -> Any:
    """Ours for the module `math` or for one of its functions, and anything else as it is."""
    if type(x) is BuiltinFunctionType and x.__self__ is math:
        return _OURS.get(x.__name__, x)
    return _MODULE if x is math else x

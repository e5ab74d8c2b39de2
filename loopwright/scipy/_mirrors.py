"""Fills a module with SciPy's names, and sends the calls on known arrays to SciPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from loopwright.numpy._core.fallbacks import call_numpy, fall_back
from loopwright.numpy._core.parts import has_complex
from loopwright.numpy._core.placement import is_traced
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.ufunc import ufunc_for


def instead_of(original: Function) -> Callable[[Function], Function]:
    """Returns a decorator for the traced form of `original`. Other arguments fall back to that."""

    def decorate(traced: Function) -> Function:
        signature = inspect.signature(traced)

        @functools.wraps(traced)
        def function(*args: Any, **kwargs: Any) -> Any:
            if not is_traced((args, kwargs)):
                return call_numpy(original, args, kwargs)
            if has_complex((args, kwargs)):
                return fall_back(original, args, kwargs)
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                return fall_back(original, args, kwargs)
            return traced(*args, **kwargs)

        return function

    return decorate


def counterpart(found: Any) -> Any:
    if isinstance(found, np.ufunc):
        return ufunc_for(found)
    return (
        (lambda *args, **kwargs: fall_back(found, args, kwargs))
        if inspect.isroutine(found)
        else found
    )


def mirroring(module: ModuleType) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` for the other public names of `module`."""

    def look_up(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module 'loopwright.{module.__name__}' has no attribute {name!r}")
        return counterpart(getattr(module, name))

    return look_up

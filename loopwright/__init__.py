"""Loopwright: a tensor expression and scheduling compiler.

Names load on first use, so a program that only calls an exported library imports no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from loopwright.errors import LoopwrightError, ScheduleError

if TYPE_CHECKING:
    from loopwright import autotune, runtime, target, te
    from loopwright.autotune import compile
    from loopwright.driver import build, lower
    from loopwright.runtime import cpu

__version__ = "0.1.0"

__all__ = [
    "LoopwrightError",
    "ScheduleError",
    "autotune",
    "build",
    "compile",
    "cpu",
    "lower",
    "runtime",
    "target",
    "te",
]

_HOMES = {"build": "driver", "compile": "autotune", "cpu": "runtime", "lower": "driver"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'loopwright' has no attribute {name!r}")
    module = import_module(f"loopwright.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return __all__

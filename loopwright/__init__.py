"""Loopwright: a tensor expression and scheduling compiler.

Names load on first use, so a program that only calls an exported library imports no compiler.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from loopwright.errors import LoopwrightError, ScheduleError

if TYPE_CHECKING:
    from loopwright import autotune, graph, ir, nd, numpy, ops, passes, runtime, target, te
    from loopwright.autotune import compile
    from loopwright.bridges.onnx import from_onnx
    from loopwright.driver import build, check, explain, lower
    from loopwright.runtime import cpu, cuda, device
    from loopwright.transforms.derivatives import (
        custom_derivative,
        grad,
        grad_and_loss,
        jvp,
        stop_gradient,
        vjp,
    )
    from loopwright.transforms.jit import EagerWarning, jit

__version__ = "0.1.0"

__all__ = [
    "EagerWarning",
    "LoopwrightError",
    "ScheduleError",
    "autotune",
    "build",
    "check",
    "compile",
    "cpu",
    "cuda",
    "custom_derivative",
    "device",
    "explain",
    "from_onnx",
    "grad",
    "grad_and_loss",
    "graph",
    "ir",
    "jit",
    "jvp",
    "lower",
    "nd",
    "numpy",
    "ops",
    "passes",
    "runtime",
    "stop_gradient",
    "target",
    "te",
    "vjp",
]

_HOMES = {
    "compile": "autotune",
    "from_onnx": "bridges.onnx",
    **dict.fromkeys(("build", "check", "explain", "lower"), "driver"),
    **dict.fromkeys(("cpu", "cuda", "device"), "runtime"),
    **dict.fromkeys(
        ("custom_derivative", "grad", "grad_and_loss", "jvp", "stop_gradient", "vjp"),
        "transforms.derivatives",
    ),
    **dict.fromkeys(("EagerWarning", "jit"), "transforms.jit"),
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        return _classic_names(__name__)(name)
    module = import_module(f"loopwright.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return __all__


def _classic_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for the names that only `loopwright.classic` knows."""
    return lambda name: import_module("loopwright.classic").look_up(module, name)


class _ClassicModules:
    """Lets `import loopwright.testing` and the like find their modules in `loopwright.classic`."""

    @staticmethod
    def find_spec(name: str, *_: object) -> Any:
        is_ours = name.startswith("loopwright.")
        return import_module("loopwright.classic").find_spec(name) if is_ours else None


sys.meta_path.append(_ClassicModules)

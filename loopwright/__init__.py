"""Loopwright: a tensor expression and scheduling compiler.

Names load on first use, so a program that only calls an exported library imports no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from loopwright.errors import LoopwrightError, ScheduleError
from loopwright.not_offered import raise_missing
from loopwright.version import __version__ as __version__

if TYPE_CHECKING:
    from loopwright import autotune, graph, ir, nd, numpy, ops, passes, runtime, target, te
    from loopwright import contrib as contrib
    from loopwright import testing as testing
    from loopwright import tir as tir
    from loopwright.autotune import compile
    from loopwright.bridges.onnx import from_onnx
    from loopwright.driver import build, check, explain, lower
    from loopwright.runtime import cpu, cuda, device
    from loopwright.transforms.batching import vmap
    from loopwright.transforms.control import checkpoint, cond, fori_loop, scan, while_loop
    from loopwright.transforms.custom import custom_derivative
    from loopwright.transforms.grad import (
        grad,
        grad_and_loss,
        jvp,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from loopwright.transforms.jacobians import hessian, jacfwd, jacobian, jacrev
    from loopwright.transforms.jit import EagerWarning, jit

    gpu = cuda

TVMError = LoopwrightError

__all__ = [
    "EagerWarning",
    "LoopwrightError",
    "ScheduleError",
    "autotune",
    "build",
    "check",
    "checkpoint",
    "compile",
    "cond",
    "cpu",
    "cuda",
    "custom_derivative",
    "device",
    "explain",
    "fori_loop",
    "from_onnx",
    "grad",
    "grad_and_loss",
    "graph",
    "hessian",
    "ir",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "lower",
    "nd",
    "numpy",
    "ops",
    "passes",
    "runtime",
    "scan",
    "stop_gradient",
    "target",
    "te",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

# The module that defines each function and class. The other names are modules themselves.
_DEFINED_IN = {
    "compile": "autotune",
    "from_onnx": "bridges.onnx",
    **dict.fromkeys(("build", "check", "explain", "lower"), "driver"),
    **dict.fromkeys(("cpu", "cuda", "device"), "runtime"),
    **dict.fromkeys(
        ("grad", "grad_and_loss", "jvp", "stop_gradient", "value_and_grad", "vjp"),
        "transforms.grad",
    ),
    "custom_derivative": "transforms.custom",
    "vmap": "transforms.batching",
    **dict.fromkeys(("hessian", "jacfwd", "jacobian", "jacrev"), "transforms.jacobians"),
    **dict.fromkeys(
        ("checkpoint", "cond", "fori_loop", "scan", "while_loop"), "transforms.control"
    ),
    **dict.fromkeys(("EagerWarning", "jit"), "transforms.jit"),
}
_TVM_MODULES = ("contrib", "testing", "tir")


def _load(name: str) -> object:
    """Imports the public `name`, on its first use."""
    if name == "gpu":  # TVM's older spelling
        return _load("cuda")
    if name not in __all__ and name not in _TVM_MODULES:
        raise_missing(__name__, name)
    module = import_module(f"loopwright.{_DEFINED_IN.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _DEFINED_IN else module
    return value


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__

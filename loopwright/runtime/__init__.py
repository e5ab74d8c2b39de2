"""Calls and times compiled kernels. It needs NumPy, and no compiler."""

from typing import TYPE_CHECKING, Any

from loopwright.runtime.devices import Device, cpu, cuda, device
from loopwright.runtime.gpu import Stream
from loopwright.runtime.module import Module, load_module
from loopwright.runtime.ndarray import NDArray
from loopwright.runtime.timing import Timing

if TYPE_CHECKING:
    from loopwright.ir.expr import Expr

__all__ = [
    "Device",
    "Module",
    "NDArray",
    "Stream",
    "Timing",
    "cpu",
    "cuda",
    "device",
    "load_module",
]


# TVM keeps these two builders of expressions in its runtime. They load the compiler when called.
def const(value: float, dtype: object = None) -> "Expr":
    """Returns a constant expression, as `te.const` does."""
    from loopwright.te import expressions

    return expressions.const(value, dtype)


def convert(value: object) -> Any:
    """Converts a number, or each number of a list, to an expression. Returns the rest as it is."""
    from loopwright.ir import arith

    if isinstance(value, list | tuple):
        return list(map(convert, value))
    return arith.convert(value) if arith.is_operand(value) else value

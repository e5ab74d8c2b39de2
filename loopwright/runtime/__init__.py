"""Calls and times compiled kernels. It needs NumPy, and no compiler."""

from loopwright.runtime.device import Device, cpu
from loopwright.runtime.module import Module, load_module
from loopwright.runtime.timing import Timing

__all__ = ["Device", "Module", "Timing", "cpu", "load_module"]

"""Calls and times compiled kernels. It needs NumPy, and no compiler."""

from loopwright import _classic_names
from loopwright.runtime.devices import Device, cpu, cuda, device
from loopwright.runtime.gpu import Stream
from loopwright.runtime.module import Module, load_module
from loopwright.runtime.ndarray import NDArray
from loopwright.runtime.timing import Timing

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

__getattr__ = _classic_names(__name__)

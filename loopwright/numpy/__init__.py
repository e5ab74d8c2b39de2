"""A drop-in replacement for NumPy, whose programs `lw.grad` differentiates and `lw.jit` compiles.

Every name of NumPy is here. A function with no implementation in Loopwright falls back to NumPy,
and `fallbacks` counts those calls.
"""

import sys as _sys
import types as _types

import numpy as _numpy

from loopwright.numpy import fft, lib, linalg, mpi, random
from loopwright.numpy._core.fallbacks import fallbacks
from loopwright.numpy._core.ndarray import ndarray
from loopwright.numpy._core.wrapping import wrap
from loopwright.numpy._namespace import mirroring as _mirroring
from loopwright.numpy._submodules import Aliases as _Aliases

__all__ = ["fallbacks", "fft", "lib", "linalg", "mpi", "ndarray", "random", "wrap"]
__all__ += sorted(
    name
    for name in {*_numpy.__all__} & {*vars(_numpy)} - {*__all__}
    if not (name.startswith("_") or isinstance(vars(_numpy)[name], _types.ModuleType))
)
__getattr__ = _mirroring(_numpy, globals())
_sys.meta_path.insert(0, _Aliases())

"""Mirrors `numpy.fft`. The transforms run in NumPy, also under `lw.jit`."""

import numpy.fft as _original

from loopwright.numpy._namespace import mirroring as _mirroring

__all__ = list(_original.__all__)
__getattr__ = _mirroring(_original, globals())

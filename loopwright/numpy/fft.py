"""Mirrors `numpy.fft`. Every function falls back to NumPy, and so has no derivative."""

import numpy.fft as _original

from loopwright.numpy._namespace import mirroring as _mirroring

__all__ = list(_original.__all__)
__getattr__ = _mirroring(_original, globals())

"""Mirrors `numpy.lib`."""

import numpy.lib as _original

from loopwright.numpy._namespace import mirroring as _mirroring
from loopwright.numpy.lib import stride_tricks as stride_tricks

__all__ = list(_original.__all__)
__getattr__ = _mirroring(_original, globals())

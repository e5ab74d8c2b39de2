"""Mirrors `numpy.lib.stride_tricks`."""

import numpy.lib.stride_tricks as _original

from loopwright.numpy._namespace import mirroring as _mirroring

__all__ = ["as_strided", "sliding_window_view"]  # noqa: F822
__getattr__ = _mirroring(_original, globals())

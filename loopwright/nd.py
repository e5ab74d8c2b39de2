"""Arrays on a device."""

from loopwright.runtime.ndarray import NDArray, array, empty

__all__ = ["NDArray", "array", "empty"]

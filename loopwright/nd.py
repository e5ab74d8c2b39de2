"""Arrays on a CPU or a GPU, as in TVM's `tvm.nd`."""

from loopwright.runtime.ndarray import NDArray, array, empty

__all__ = ["NDArray", "array", "empty"]

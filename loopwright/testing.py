"""TVM's `tvm.testing`: a check for the results of a kernel."""

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["assert_allclose"]


def assert_allclose(
    actual: ArrayLike, desired: ArrayLike, rtol: float = 1e-7, atol: float = 1e-7
) -> None:
    """Asserts that two arrays have the same shape and close values. `atol` is not 0 by default."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired))
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), rtol, atol)

"""What the families of kernels share."""

import numba
import numpy as np

_OPTIONS = {"fastmath": True, "error_model": "numpy", "cache": True}
parallel, serial = numba.njit(parallel=True, **_OPTIONS), numba.njit(**_OPTIONS)
STRIPS = 4 * numba.get_num_threads()
f32 = np.float32


def bound(kernel, *inputs, out):
    def call():
        kernel(*inputs, out)
        return out

    return call


@serial
def near(i, n):
    return min(max(np.int64(i), 0), n - 1)


@serial
def rows_of(number, rows):
    return range(number * rows // STRIPS, (number + 1) * rows // STRIPS)


@serial
def repeat_ends(row, margin, channels):
    """Fills `margin` elements at each end of `row` from the nearest pixel."""
    for x in range(margin):
        row[x] = row[margin + x % channels]
        row[len(row) - margin + x] = row[len(row) - margin - channels + x % channels]

"""The pipelines in SciPy, and in NumPy where SciPy leaves an operation to it.

BLAS wants columns contiguous, so it gets the transposed problem, which needs no copy.
"""

import numpy as np
from scipy import ndimage, signal, sparse
from scipy.linalg import blas
from scipy.sparse import csgraph

from benchmarks.pipelines.filters import ALPHA, RADIUS
from benchmarks.pipelines.images import BINOMIAL, BOX, LEVELS, LUMA
from benchmarks.pipelines.selection import K


def _along(x, taps, axis):
    return ndimage.correlate1d(x, taps, axis, np.float32, "nearest")


def unsharp(a):
    out = np.empty_like(a)

    def call():
        gray = np.tensordot(np.float32(LUMA), a, 1)
        return np.multiply(2 - _along(_along(gray, BOX, 0), BOX, 1) / gray, a, out)

    return call


def pyramid(a):
    taps = np.divide(BINOMIAL, 16)

    def call():
        level = a
        return [
            level := _along(_along(level, taps, 1)[:, ::2], taps, 0)[::2] for _ in range(LEVELS)
        ]

    return call


def histogram(a):
    return lambda: np.bincount(a.ravel(), None, 256)


def median(a):
    out = np.empty_like(a)
    return lambda: ndimage.median_filter(a, 3, output=out, mode="nearest")


def dilate(a):
    out = np.empty_like(a)
    return lambda: ndimage.maximum_filter(a, 2 * RADIUS + 1, output=out, mode="nearest")


def recursive_blur(a):
    forward, back = np.float32([ALPHA]), np.float32([1, ALPHA - 1])

    def call():
        x = a
        for axis in (0, 0, 1, 1):
            start = (1 - ALPHA) * (x[:, :1] if axis else x[:1])
            x = np.flip(signal.lfilter(forward, back, x, axis, start)[0], axis)
        return x

    return call


def integral(a):
    out = np.empty(a.shape, np.int32)
    return lambda: np.cumsum(np.cumsum(a, 1, np.int32, out), 0, np.int32, out)


def floyd_warshall(a):
    return lambda: csgraph.floyd_warshall(a)


def lower_half(a):
    out = np.zeros((len(a), len(a)), a.dtype)
    return lambda: blas.ssyrk(1, a.T, c=out.T, trans=1, overwrite_c=True).T


def solve(lower, b):
    return lambda: blas.strsm(1, lower.T, b.T, side=1).T


def triangular_product(lower, b):
    out = np.empty_like(b)

    def call():
        np.copyto(out, b)  # BLAS works in place
        return blas.strmm(1, lower.T, out.T, side=1, overwrite_b=True).T

    return call


def csr_vector(starts, columns, values, x):
    matrix = sparse.csr_array((values, columns, starts), (len(starts) - 1, len(x)))
    return lambda: matrix @ x


csr_matrix = csr_vector


def segment_sums(starts, x):
    return csr_matrix(starts, np.arange(len(x), dtype=np.int32), np.ones(len(x), x.dtype), x)


def top_k(x):
    def call():
        indices = np.argpartition(x, -K, 1)[:, -K:]
        values = np.take_along_axis(x, indices, 1)
        order = np.argsort(-values, 1)
        return [np.take_along_axis(each, order, 1) for each in (values, indices)]

    return call


def running_sum(x):
    out = np.empty_like(x)
    return lambda: np.cumsum(x, out=out)


def product(a, b):
    out = np.empty((len(a), b.shape[1]), a.dtype)
    return lambda: np.matmul(a, b, out)

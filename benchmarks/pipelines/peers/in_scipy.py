"""The pipelines in SciPy, and in NumPy where SciPy leaves an operation to it.

BLAS wants columns contiguous, so it gets the transposed problem, which needs no copy.
"""

import numpy as np
from scipy import ndimage, sparse
from scipy.linalg import blas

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


def lower_half(a):
    out = np.zeros((len(a), len(a)), a.dtype)
    return lambda: blas.ssyrk(1, a.T, c=out.T, trans=1, overwrite_c=True).T


def solve(lower, b):
    return lambda: blas.strsm(1, lower.T, b.T, side=1).T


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

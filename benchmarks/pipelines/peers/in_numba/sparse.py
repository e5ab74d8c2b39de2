"""The sums over ranges that are read from data."""

import numpy as np
from numba import prange

from benchmarks.pipelines.peers.in_numba.shared import (
    bound,
    f32,
    parallel,
)


@parallel
def _csr_vector(starts, columns, values, x, out):
    for i in prange(len(out)):
        total = f32(0)
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        out[i] = total


@parallel
def _csr_matrix(starts, columns, values, x, out):
    for i in prange(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = 0
        for k in range(starts[i], starts[i + 1]):
            value, column = values[k], columns[k]
            for j in range(out.shape[1]):
                out[i, j] += value * x[column, j]


@parallel
def _segment_sums(starts, x, out):
    for i in prange(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = 0
        for k in range(starts[i], starts[i + 1]):
            for j in range(out.shape[1]):
                out[i, j] += x[k, j]


def _over_rows(kernel, starts, *rest):
    """Indices are passed as unsigned, which spares Numba's test for negative ones."""
    inputs = [x.view(np.uint32) if x.dtype == np.int32 else x for x in (starts, *rest)]
    return bound(kernel, *inputs, out=np.empty((len(starts) - 1, *rest[-1].shape[1:]), f32))


def csr_vector(*arrays):
    return _over_rows(_csr_vector, *arrays)


def csr_matrix(*arrays):
    return _over_rows(_csr_matrix, *arrays)


def segment_sums(*arrays):
    return _over_rows(_segment_sums, *arrays)

"""The shortest paths."""

import numpy as np
from numba import prange

from benchmarks.pipelines.peers.in_numba.shared import (
    bound,
    parallel,
    serial,
)

_PIVOTS = 16  # rows at a time, which stay in the cache. They divide the number of nodes.


@serial
def _close(d, first):
    """Takes a block of rows through their own nodes."""
    for k in range(first, first + _PIVOTS):
        for i in range(first, first + _PIVOTS):
            if i != k:
                row, pivot, to = d[i], d[k], d[i, k]
                for j in range(len(row)):
                    row[j] = min(row[j], to + pivot[j])


@serial
def _relax(row, d, first):
    """The pivots are closed, so their order does not matter, and four share a pass."""
    for k in range(first, first + _PIVOTS, 4):
        p, q, r, s = d[k], d[k + 1], d[k + 2], d[k + 3]
        a, b, c, e = row[k], row[k + 1], row[k + 2], row[k + 3]
        for j in range(len(row)):
            row[j] = min(row[j], min(a + p[j], b + q[j]), min(c + r[j], e + s[j]))


@parallel
def _floyd_warshall(a, out):
    n = len(a)
    for i in prange(n):
        for j in range(n):
            out[i, j] = a[i, j]
    for first in range(0, n, _PIVOTS):
        _close(out, first)
        for i in prange(n):
            if i < first or i >= first + _PIVOTS:
                _relax(out[i], out, first)


def floyd_warshall(a):
    return bound(_floyd_warshall, a, out=np.empty_like(a))

"""Shortest paths between all the nodes of a graph. Only the last step is kept."""

import numpy as np

from benchmarks.pipelines.row import Row
from loopwright import te

NODES = 512


def floyd_warshall(A):
    n = A.shape[0]
    D = te.placeholder((n + 1, n, n), name="D")

    def step(t, i, j):
        k = t - 1
        return te.min(D[k, i, j], D[k, i, k] + D[k, k, j])

    All = te.scan(te.compute((1, n, n), lambda _, i, j: A[i, j]), te.compute(D.shape, step), D)
    return te.compute(A.shape, lambda i, j: All[n, i, j])


def _floyd_warshall(a):
    a = np.float64(a)
    for k in range(len(a)):
        a = np.minimum(a, a[:, k, None] + a[k])
    return a


def _lengths(rng):
    lengths = np.float32(rng.uniform(1, 1000, (NODES, NODES)))
    np.fill_diagonal(lengths, 0)
    return [lengths]


ROWS = [Row(f"Floyd-Warshall, {NODES} nodes", floyd_warshall, _lengths, _floyd_warshall)]

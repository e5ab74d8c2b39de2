"""Kernels that walk a long row in order."""

import numpy as np

from benchmarks.pipelines.row import Row, normal
from loopwright import ops, te

K = 16


def top_k(X):
    return ops.top_k(X, K)


def _top_k(x):
    indices = np.argsort(-np.float64(x), 1)[:, :K]
    return np.take_along_axis(np.float64(x), indices, 1), indices


def running_sum(X):
    Total = te.placeholder(X.shape, name="Total")
    Next = te.compute(X.shape, lambda t: Total[t - 1] + X[t])
    return te.scan(te.compute((1,), lambda _: X[0]), Next, Total)


ROWS = [
    Row(f"top-k, {K} of 64x100,000", top_k, normal((64, 100_000)), _top_k),
    Row(
        "running sum of 4,000,000",
        running_sum,
        normal((4_000_000,)),
        lambda x: np.cumsum(x, dtype=np.float64),
    ),
]

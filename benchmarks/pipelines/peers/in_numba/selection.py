"""The kernels that walk a long row."""

import numpy as np
from numba import prange

from benchmarks.pipelines.peers.in_numba.shared import (
    STRIPS,
    bound,
    f32,
    parallel,
    rows_of,
)
from benchmarks.pipelines.selection import K


@parallel
def _top_k(x, out):
    values, indices = out
    for i in prange(len(x)):
        row, best, places, least = x[i], values[i], indices[i], f32(0)
        for j in range(len(row)):
            if j < K or row[j] > least:
                at = min(j, K - 1)
                while at and best[at - 1] < row[j]:
                    best[at], places[at] = best[at - 1], places[at - 1]
                    at -= 1
                best[at], places[at] = row[j], j
                least = best[min(j, K - 1)]


def top_k(x):
    return bound(_top_k, x, out=(np.empty((len(x), K), f32), np.empty((len(x), K), np.int64)))


@parallel
def _running_sum(x, out):
    totals = np.empty(STRIPS, f32)
    for strip in prange(STRIPS):
        rows = rows_of(strip, len(x))
        part, total = x[rows.start : rows.stop], f32(0)
        for t in range(len(part)):
            total += part[t]
        totals[strip] = total
    for strip in prange(STRIPS):
        rows, total = rows_of(strip, len(x)), f32(0)
        part, result = x[rows.start : rows.stop], out[rows.start : rows.stop]
        for earlier in range(strip):
            total += totals[earlier]
        for t in range(len(part)):
            total += part[t]
            result[t] = total


def running_sum(x):
    return bound(_running_sum, x, out=np.empty_like(x))

"""The stencils in time."""

import numpy as np
from numba import prange

from benchmarks.pipelines.peers.in_numba.shared import (
    STRIPS,
    f32,
    near,
    parallel,
    rows_of,
    serial,
)
from benchmarks.pipelines.stencils import DIFFUSION, E_RATE, H_RATE, STEPS


@serial
def _jacobi_row(above, row, below, out):
    last = len(row) - 1
    for x in range(last - 1):
        out[x + 1] = f32(0.2) * (above[x + 1] + below[x + 1] + row[x] + row[x + 1] + row[x + 2])
    for x, inner in ((0, 1), (last, last - 1)):
        out[x] = f32(0.2) * (above[x] + below[x] + f32(2) * row[x] + row[inner])


@parallel
def _jacobi(a, out):
    h = len(a)
    for y in prange(h):
        _jacobi_row(a[near(y - 1, h)], a[y], a[near(y + 1, h)], out[y])


@parallel
def _heat(a, out):
    d, h, w = a.shape
    rate, kept = f32(DIFFUSION), f32(1 - 6 * DIFFUSION)
    for z in prange(d):
        front, plane, back, result = a[near(z - 1, d)], a[z], a[near(z + 1, d)], out[z]
        for y in range(h):
            up, down = near(y - 1, h), near(y + 1, h)
            for x in range(w - 2):
                around = front[y, x + 1] + back[y, x + 1] + plane[up, x + 1] + plane[down, x + 1]
                around += plane[y, x] + plane[y, x + 2]
                result[y, x + 1] = kept * plane[y, x + 1] + rate * around
            for x, inner in ((0, 1), (w - 1, w - 2)):
                around = front[y, x] + back[y, x] + plane[up, x] + plane[down, x]
                result[y, x] = kept * plane[y, x] + rate * (around + plane[y, x] + plane[y, inner])


def _stepped(kernel, a):
    planes = np.empty_like(a), np.empty_like(a)

    def call():
        source = a
        for step in range(STEPS):
            kernel(source, source := planes[step % 2])
        return source

    return call


def jacobi(a):
    return _stepped(_jacobi, a)


def heat(a):
    return _stepped(_heat, a)


@serial
def _next_ey(above, row, ey):
    for x in range(len(ey)):
        ey[x] -= f32(E_RATE) * (row[x] - above[x])


@parallel
def _fdtd_step(ex, ey, hz, source):
    """One sweep in place. Ey runs a row ahead, so the first row of each strip is done before."""
    h, w = hz.shape
    for x in range(w):
        ey[0, x] = source
    for strip in range(1, STRIPS):
        top = rows_of(strip, h).start
        _next_ey(hz[top - 1], hz[top], ey[top])
    for strip in prange(STRIPS):
        rows = rows_of(strip, h)
        for y in rows:
            across, row = ex[y], hz[y]
            if y + 1 < rows.stop:
                _next_ey(row, hz[y + 1], ey[y + 1])
            for x in range(w - 1):
                across[x + 1] -= f32(E_RATE) * (row[x + 1] - row[x])
            if y + 1 < h:
                own, below = ey[y], ey[y + 1]
                for x in range(w - 1):
                    row[x] -= f32(H_RATE) * (across[x + 1] - across[x] + below[x] - own[x])


def fdtd(ex, ey, hz, source):
    fields = [np.empty_like(hz) for _ in range(3)]

    def call():
        for field, first in zip(fields, (ex, ey, hz), strict=True):
            np.copyto(field, first)
        for value in source:
            _fdtd_step(*fields, value)
        return fields

    return call

"""The pipelines as parallel loops in Numba.

Inner loops run from 0 over rows, with the edges handled apart, since LLVM vectorizes neither a
clamped index nor one that Numba must test for being negative.
"""

import numba
import numpy as np
from numba import prange

from benchmarks.pipelines.images import BOX, HARRIS_K, LEVELS, LUMA, RESIZED
from benchmarks.pipelines.selection import K
from benchmarks.pipelines.stencils import DIFFUSION, STEPS

_OPTIONS = {"fastmath": True, "error_model": "numpy", "cache": True}
_parallel, _serial = numba.njit(parallel=True, **_OPTIONS), numba.njit(**_OPTIONS)
_STRIPS = 4 * numba.get_num_threads()
f32 = np.float32


def _call(kernel, *inputs, out):
    def call():
        kernel(*inputs, out)
        return out

    return call


@_serial
def _near(i, n):
    return min(max(np.int64(i), 0), n - 1)


@_serial
def _strip(number, rows):
    return range(number * rows // _STRIPS, (number + 1) * rows // _STRIPS)


@_serial
def _repeat_ends(row, margin, channels):
    """Fills `margin` elements at each end of `row` from the nearest pixel."""
    for x in range(margin):
        row[x] = row[margin + x % channels]
        row[len(row) - margin + x] = row[len(row) - margin - channels + x % channels]


@_parallel
def _unsharp(a, gray, out):
    _, h, w = a.shape
    for y in prange(h):
        for x in range(w):
            gray[y, x] = (
                f32(LUMA[0]) * a[0, y, x] + f32(LUMA[1]) * a[1, y, x] + f32(LUMA[2]) * a[2, y, x]
            )
    for strip in prange(_STRIPS):
        down, ratio = np.empty(w + 6, f32), np.empty(w, f32)
        for y in _strip(strip, h):
            for x in range(w):
                total = f32(0)
                for d in range(7):
                    total += gray[_near(y + d - 3, h), x]
                down[x + 3] = total * f32(BOX[0])
            _repeat_ends(down, 3, 1)
            for x in range(w):
                total = f32(0)
                for d in range(7):
                    total += down[x + d]
                ratio[x] = f32(2) - total * f32(BOX[0]) / gray[y, x]
            for c in range(3):
                source, result = a[c, y], out[c, y]
                for x in range(w):
                    result[x] = ratio[x] * source[x]


def unsharp(a):
    return _call(_unsharp, a, np.empty_like(a[0]), out=np.empty_like(a))


@_serial
def _five_rows(a, y):
    h = len(a)
    return a[_near(y - 2, h)], a[_near(y - 1, h)], a[y], a[_near(y + 1, h)], a[_near(y + 2, h)]


@_parallel
def _gaussian(a, out):
    h, n = a.shape
    for strip in prange(_STRIPS):
        t = np.empty(n + 12, np.uint16)
        for y in _strip(strip, h):
            (p, q, r, s, u), result = _five_rows(a, y), out[y]
            for x in range(n):
                t[x + 6] = p[x] + u[x] + 4 * (q[x] + s[x]) + 6 * r[x]
            _repeat_ends(t, 6, 3)
            for x in range(n):
                total = t[x] + t[x + 12] + 4 * (t[x + 3] + t[x + 9]) + 6 * t[x + 6]
                result[x] = np.uint16(total + 128) >> 8


def gaussian(a):
    rows = a.reshape(len(a), -1)
    call = _call(_gaussian, rows, out=np.empty_like(rows))
    return lambda: call().reshape(a.shape)


@_serial
def _gradients(a, y, smooth, change, ix, iy):
    h, w = a.shape
    above, row, below = a[_near(y - 1, h)], a[y], a[_near(y + 1, h)]
    for x in range(w):
        smooth[x + 1] = above[x] + f32(2) * row[x] + below[x]
        change[x + 1] = below[x] - above[x]
    _repeat_ends(smooth, 1, 1)
    _repeat_ends(change, 1, 1)
    for x in range(w):
        ix[x] = (smooth[x + 2] - smooth[x]) * f32(1 / 12)
        iy[x] = (change[x] + f32(2) * change[x + 1] + change[x + 2]) * f32(1 / 12)


@_serial
def _column_products(p, q, out):
    for x in range(p.shape[1]):
        out[x + 1] = p[0, x] * q[0, x] + p[1, x] * q[1, x] + p[2, x] * q[2, x]
    _repeat_ends(out, 1, 1)


@_parallel
def _harris(a, out):
    h, w = a.shape
    for strip in prange(_STRIPS):
        ix, iy, lines = np.empty((3, w), f32), np.empty((3, w), f32), np.empty((3, w + 2), f32)
        p, q, r, rows = lines[0], lines[1], lines[2], _strip(strip, h)
        for y in range(rows.start - 2, rows.stop):
            _gradients(a, _near(y + 1, h), p, q, ix[y % 3], iy[y % 3])
            if y >= rows.start:
                _column_products(ix, ix, p)
                _column_products(iy, iy, q)
                _column_products(ix, iy, r)
                result = out[y]
                for x in range(w):
                    xx, yy = p[x] + p[x + 1] + p[x + 2], q[x] + q[x + 1] + q[x + 2]
                    xy = r[x] + r[x + 1] + r[x + 2]
                    result[x] = xx * yy - xy * xy - f32(HARRIS_K) * (xx + yy) * (xx + yy)


def harris(a):
    return _call(_harris, a, out=np.empty_like(a))


@_parallel
def _halve(a, out):
    w = a.shape[1]
    for strip in prange(_STRIPS):
        t = np.empty(w + 4, f32)
        for y in _strip(strip, len(out)):
            (p, q, r, s, u), result = _five_rows(a, 2 * y), out[y]
            for x in range(w):
                t[x + 2] = p[x] + u[x] + f32(4) * (q[x] + s[x]) + f32(6) * r[x]
            _repeat_ends(t, 2, 1)
            for x in range(len(result)):
                ends, sides = t[2 * x] + t[2 * x + 4], t[2 * x + 1] + t[2 * x + 3]
                result[x] = (ends + f32(4) * sides + f32(6) * t[2 * x + 2]) * f32(1 / 256)


def pyramid(a):
    levels = [np.empty([-(-n // 2 ** (k + 1)) for n in a.shape], f32) for k in range(LEVELS)]

    def call():
        for source, level in zip([a, *levels], levels, strict=False):
            _halve(source, level)
        return levels

    return call


@_serial
def _sources(n, resized):
    position = (np.arange(resized) + 0.5) * (n / resized) - 0.5
    low = np.floor(position)
    first, second = np.maximum(low, 0), np.minimum(low + 1, n - 1)
    return first.astype(np.uint32), second.astype(np.uint32), (position - low).astype(f32)


@_parallel
def _resize(a, out):
    channels, h, w = a.shape
    y0, y1, fy = _sources(h, out.shape[1])
    x0, x1, fx = _sources(w, out.shape[2])
    for strip in prange(_STRIPS):
        t = np.empty(w, f32)
        for c in range(channels):
            for y in _strip(strip, out.shape[1]):
                top, bottom, share, result = a[c, y0[y]], a[c, y1[y]], fy[y], out[c, y]
                for x in range(w):
                    t[x] = top[x] + share * (bottom[x] - top[x])
                for x in range(len(result)):
                    result[x] = t[x0[x]] + fx[x] * (t[x1[x]] - t[x0[x]])


def resize(a):
    return _call(_resize, a, out=np.empty((len(a), *RESIZED), f32))


@_parallel
def _histogram(a):
    parts = np.empty((_STRIPS, 256), np.int32)
    for strip in prange(_STRIPS):
        counts = np.zeros(256, np.int32)
        for y in _strip(strip, len(a)):
            for value in a[y]:
                counts[value] += 1
        parts[strip] = counts
    return parts


def histogram(a):
    return lambda: _histogram(a).sum(0)


@_serial
def _jacobi_row(above, row, below, out):
    last = len(row) - 1
    for x in range(last - 1):
        out[x + 1] = f32(0.2) * (above[x + 1] + below[x + 1] + row[x] + row[x + 1] + row[x + 2])
    for x, inner in ((0, 1), (last, last - 1)):
        out[x] = f32(0.2) * (above[x] + below[x] + f32(2) * row[x] + row[inner])


@_parallel
def _jacobi(a, out):
    h = len(a)
    for y in prange(h):
        _jacobi_row(a[_near(y - 1, h)], a[y], a[_near(y + 1, h)], out[y])


@_parallel
def _heat(a, out):
    d, h, w = a.shape
    rate, kept = f32(DIFFUSION), f32(1 - 6 * DIFFUSION)
    for z in prange(d):
        front, plane, back, result = a[_near(z - 1, d)], a[z], a[_near(z + 1, d)], out[z]
        for y in range(h):
            up, down = _near(y - 1, h), _near(y + 1, h)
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


@_parallel
def _csr_vector(starts, columns, values, x, out):
    for i in prange(len(out)):
        total = f32(0)
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        out[i] = total


@_parallel
def _csr_matrix(starts, columns, values, x, out):
    for i in prange(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = 0
        for k in range(starts[i], starts[i + 1]):
            value, column = values[k], columns[k]
            for j in range(out.shape[1]):
                out[i, j] += value * x[column, j]


@_parallel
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
    return _call(kernel, *inputs, out=np.empty((len(starts) - 1, *rest[-1].shape[1:]), f32))


def csr_vector(*arrays):
    return _over_rows(_csr_vector, *arrays)


def csr_matrix(*arrays):
    return _over_rows(_csr_matrix, *arrays)


def segment_sums(*arrays):
    return _over_rows(_segment_sums, *arrays)


@_parallel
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
    return _call(_top_k, x, out=(np.empty((len(x), K), f32), np.empty((len(x), K), np.int64)))


@_parallel
def _running_sum(x, out):
    totals = np.empty(_STRIPS, f32)
    for strip in prange(_STRIPS):
        rows = _strip(strip, len(x))
        part, total = x[rows.start : rows.stop], f32(0)
        for t in range(len(part)):
            total += part[t]
        totals[strip] = total
    for strip in prange(_STRIPS):
        rows, total = _strip(strip, len(x)), f32(0)
        part, result = x[rows.start : rows.stop], out[rows.start : rows.stop]
        for earlier in range(strip):
            total += totals[earlier]
        for t in range(len(part)):
            total += part[t]
            result[t] = total


def running_sum(x):
    return _call(_running_sum, x, out=np.empty_like(x))

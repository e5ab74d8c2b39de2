"""The image pipelines."""

import numpy as np
from numba import prange

from benchmarks.pipelines.images import BOX, HARRIS_K, LEVELS, LUMA, RESIZED
from benchmarks.pipelines.peers.in_numba.shared import (
    STRIPS,
    bound,
    f32,
    near,
    parallel,
    repeat_ends,
    rows_of,
    serial,
)


@parallel
def _unsharp(a, gray, out):
    _, h, w = a.shape
    for y in prange(h):
        for x in range(w):
            gray[y, x] = (
                f32(LUMA[0]) * a[0, y, x] + f32(LUMA[1]) * a[1, y, x] + f32(LUMA[2]) * a[2, y, x]
            )
    for strip in prange(STRIPS):
        down, ratio = np.empty(w + 6, f32), np.empty(w, f32)
        for y in rows_of(strip, h):
            for x in range(w):
                total = f32(0)
                for d in range(7):
                    total += gray[near(y + d - 3, h), x]
                down[x + 3] = total * f32(BOX[0])
            repeat_ends(down, 3, 1)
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
    return bound(_unsharp, a, np.empty_like(a[0]), out=np.empty_like(a))


@serial
def _five_rows(a, y):
    h = len(a)
    return a[near(y - 2, h)], a[near(y - 1, h)], a[y], a[near(y + 1, h)], a[near(y + 2, h)]


@parallel
def _gaussian(a, out):
    h, n = a.shape
    for strip in prange(STRIPS):
        t = np.empty(n + 12, np.uint16)
        for y in rows_of(strip, h):
            (p, q, r, s, u), result = _five_rows(a, y), out[y]
            for x in range(n):
                t[x + 6] = p[x] + u[x] + 4 * (q[x] + s[x]) + 6 * r[x]
            repeat_ends(t, 6, 3)
            for x in range(n):
                total = t[x] + t[x + 12] + 4 * (t[x + 3] + t[x + 9]) + 6 * t[x + 6]
                result[x] = np.uint16(total + 128) >> 8


def gaussian(a):
    rows = a.reshape(len(a), -1)
    call = bound(_gaussian, rows, out=np.empty_like(rows))
    return lambda: call().reshape(a.shape)


@serial
def _gradients(a, y, smooth, change, ix, iy):
    h, w = a.shape
    above, row, below = a[near(y - 1, h)], a[y], a[near(y + 1, h)]
    for x in range(w):
        smooth[x + 1] = above[x] + f32(2) * row[x] + below[x]
        change[x + 1] = below[x] - above[x]
    repeat_ends(smooth, 1, 1)
    repeat_ends(change, 1, 1)
    for x in range(w):
        ix[x] = (smooth[x + 2] - smooth[x]) * f32(1 / 12)
        iy[x] = (change[x] + f32(2) * change[x + 1] + change[x + 2]) * f32(1 / 12)


@serial
def _column_products(p, q, out):
    for x in range(p.shape[1]):
        out[x + 1] = p[0, x] * q[0, x] + p[1, x] * q[1, x] + p[2, x] * q[2, x]
    repeat_ends(out, 1, 1)


@parallel
def _harris(a, out):
    h, w = a.shape
    for strip in prange(STRIPS):
        ix, iy, lines = np.empty((3, w), f32), np.empty((3, w), f32), np.empty((3, w + 2), f32)
        p, q, r, rows = lines[0], lines[1], lines[2], rows_of(strip, h)
        for y in range(rows.start - 2, rows.stop):
            _gradients(a, near(y + 1, h), p, q, ix[y % 3], iy[y % 3])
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
    return bound(_harris, a, out=np.empty_like(a))


@parallel
def _halve(a, out):
    w = a.shape[1]
    for strip in prange(STRIPS):
        t = np.empty(w + 4, f32)
        for y in rows_of(strip, len(out)):
            (p, q, r, s, u), result = _five_rows(a, 2 * y), out[y]
            for x in range(w):
                t[x + 2] = p[x] + u[x] + f32(4) * (q[x] + s[x]) + f32(6) * r[x]
            repeat_ends(t, 2, 1)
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


@serial
def _sources(n, resized):
    position = (np.arange(resized) + 0.5) * (n / resized) - 0.5
    low = np.floor(position)
    first, second = np.maximum(low, 0), np.minimum(low + 1, n - 1)
    return first.astype(np.uint32), second.astype(np.uint32), (position - low).astype(f32)


@parallel
def _resize(a, out):
    channels, h, w = a.shape
    y0, y1, fy = _sources(h, out.shape[1])
    x0, x1, fx = _sources(w, out.shape[2])
    for strip in prange(STRIPS):
        t = np.empty(w, f32)
        for c in range(channels):
            for y in rows_of(strip, out.shape[1]):
                top, bottom, share, result = a[c, y0[y]], a[c, y1[y]], fy[y], out[c, y]
                for x in range(w):
                    t[x] = top[x] + share * (bottom[x] - top[x])
                for x in range(len(result)):
                    result[x] = t[x0[x]] + fx[x] * (t[x1[x]] - t[x0[x]])


def resize(a):
    return bound(_resize, a, out=np.empty((len(a), *RESIZED), f32))


@parallel
def _histogram(a):
    parts = np.empty((STRIPS, 256), np.int32)
    for strip in prange(STRIPS):
        counts = np.zeros(256, np.int32)
        for y in rows_of(strip, len(a)):
            for value in a[y]:
                counts[value] += 1
        parts[strip] = counts
    return parts


def histogram(a):
    return lambda: _histogram(a).sum(0)

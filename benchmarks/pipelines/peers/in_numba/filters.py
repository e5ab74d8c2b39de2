"""The image filters."""

import numpy as np
from numba import get_num_threads, prange

from benchmarks.pipelines.filters import ALPHA, RADIUS
from benchmarks.pipelines.peers.in_numba.images import histogram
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
def _look_up(a, table, out):
    for y in prange(len(a)):
        row, result = a[y], out[y]
        for x in range(len(row)):
            result[x] = table[row[x]]


@serial
def _levels(counts):
    below = np.cumsum(counts)
    darkest = below[np.argmax(below > 0)]
    return (255 * np.maximum(below - darkest, 0) / (below[-1] - darkest) + 0.5).astype(np.uint8)


def equalize(a):
    counts, out = histogram(a), np.empty_like(a)

    def call():
        _look_up(a, _levels(counts()), out)
        return out

    return call


@serial
def _middle(a, b, c):
    return max(min(a, b), min(max(a, b), c))


@parallel
def _median(a, out):
    """Each column of three is sorted once, for the three windows that hold it."""
    h, w = a.shape
    for strip in prange(STRIPS):
        lines = np.empty((3, w + 2), np.uint8)
        low, middle, high = lines[0], lines[1], lines[2]
        for y in rows_of(strip, h):
            above, row, below, result = a[near(y - 1, h)], a[y], a[near(y + 1, h)], out[y]
            for x in range(w):
                p, q, r = above[x], row[x], below[x]
                low[x + 1] = min(p, q, r)
                middle[x + 1] = _middle(p, q, r)
                high[x + 1] = max(p, q, r)
            for line in (low, middle, high):
                repeat_ends(line, 1, 1)
            for x in range(w):
                result[x] = _middle(
                    max(low[x], low[x + 1], low[x + 2]),
                    _middle(middle[x], middle[x + 1], middle[x + 2]),
                    min(high[x], high[x + 1], high[x + 2]),
                )


def median(a):
    return bound(_median, a, out=np.empty_like(a))


@parallel
def _dilate(a, out):
    h, w = a.shape
    for strip in prange(STRIPS):
        down = np.empty(w + 2 * RADIUS, np.uint8)
        for y in rows_of(strip, h):
            result = out[y]
            for x in range(w):
                top = np.uint8(0)
                for d in range(2 * RADIUS + 1):
                    top = max(top, a[np.uint64(near(y + d - RADIUS, h)), x])
                down[x + RADIUS] = top
            repeat_ends(down, RADIUS, 1)
            for x in range(w):
                top = np.uint8(0)
                for d in range(2 * RADIUS + 1):
                    top = max(top, down[x + d])
                result[x] = top


def dilate(a):
    return bound(_dilate, a, out=np.empty_like(a))


@serial
def _add(p, q):
    """Numba's operators widen to 64 bits, which halves the lanes. NumPy's functions do not."""
    return np.add(np.uint32(p), np.uint32(q))


@serial
def _mean(total, shift):
    return np.uint16(np.right_shift(_add(total, 1 << shift >> 1), np.uint32(shift)))


@serial
def _demosaic_row(row, pairs, odd, out):
    """`row` is padded by a pixel, and so is `pairs`, the sum of the rows above and below it."""
    for x in range(len(row) - 2):
        beside, own = _add(row[x], row[x + 2]), row[x + 1]
        across, down = _mean(beside, 1), _mean(pairs[x + 1], 1)
        sides = _mean(_add(beside, pairs[x + 1]), 2)
        corners = _mean(_add(pairs[x], pairs[x + 2]), 2)
        green = np.uint16(x & 1) != np.uint16(odd)
        of_row, other = (across, down) if green else (own, corners)
        out[3 * x] = other if odd else of_row
        out[3 * x + 1] = own if green else sides
        out[3 * x + 2] = of_row if odd else other


@parallel
def _demosaic(a, out):
    h, w = a.shape
    for strip in prange(STRIPS):
        padded, pairs = np.empty(w + 2, np.uint16), np.empty(w + 2, np.uint32)
        for y in rows_of(strip, h):
            above, row, below = a[near(y - 1, h)], a[y], a[near(y + 1, h)]
            for x in range(w):
                padded[x + 1], pairs[x + 1] = row[x], above[x] + below[x]
            repeat_ends(padded, 1, 1)
            repeat_ends(pairs, 1, 1)
            _demosaic_row(padded, pairs, y % 2 == 1, out[y])


def demosaic(a):
    call = bound(_demosaic, a, out=np.empty((len(a), 3 * a.shape[1]), a.dtype))
    return lambda: call().reshape(*a.shape, 3)


@serial
def _sweep_across(a, out, y, backwards):
    """Blurs four rows at once, which hides the wait for each step, and leaves them over ALPHA."""
    last, kept = a.shape[1] - 1, f32(1 - ALPHA)
    first, gain = last if backwards else 0, f32(1 / ALPHA)
    p, q = gain * a[y, first], gain * a[y + 1, first]
    r, s = gain * a[y + 2, first], gain * a[y + 3, first]
    for t in range(last + 1):
        x = np.uint64(last - t if backwards else t)
        p, q = kept * p + a[y, x], kept * q + a[y + 1, x]
        r, s = kept * r + a[y + 2, x], kept * s + a[y + 3, x]
        out[y, x], out[y + 1, x], out[y + 2, x], out[y + 3, x] = p, q, r, s


@serial
def _blend(before, row, share):
    for x in range(len(row)):
        row[x] = f32(1 - ALPHA) * before[x] + share * row[x]


@parallel
def _recursive_blur(a, threads, out):
    """The two directions commute, so the rows go first, and the columns make up their scale."""
    h, w = a.shape
    for block in prange(h // 4):
        _sweep_across(a, out, 4 * np.int64(block), False)
        _sweep_across(out, out, 4 * np.int64(block), True)
    for part in prange(threads):
        left, right = np.int64(part) * w // threads, (np.int64(part) + 1) * w // threads
        for x in range(left, right):
            out[0, x] *= f32(ALPHA**2)
        for y in range(1, h):
            _blend(out[y - 1, left:right], out[y, left:right], f32(ALPHA**3))
        for y in range(h - 2, -1, -1):
            _blend(out[y + 1, left:right], out[y, left:right], f32(ALPHA))


def recursive_blur(a):
    return bound(_recursive_blur, a, get_num_threads(), out=np.empty_like(a))


@serial
def _add_row(row, totals):
    for x in range(len(row)):
        totals[x] += row[x]


@parallel
def _integral(a, out):
    """Each strip starts from the sums of the columns of the strips above it."""
    h, w = a.shape
    parts = np.empty((STRIPS, w), np.int32)
    for strip in prange(STRIPS):
        parts[strip] = 0
        for y in rows_of(strip, h):
            _add_row(a[y], parts[strip])
    for strip in prange(STRIPS):
        columns = np.zeros(w, np.int32)
        for earlier in range(strip):
            _add_row(parts[earlier], columns)
        for y in rows_of(strip, h):
            _add_row(a[y], columns)
            total, result = 0, out[y]
            for x in range(w):
                total += columns[x]
                result[x] = total


def integral(a):
    return bound(_integral, a, out=np.empty(a.shape, np.int32))

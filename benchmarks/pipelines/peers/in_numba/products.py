"""The triangular product, and attention. Their sizes are multiples of the blocks."""

import numpy as np
from numba import prange

from benchmarks.pipelines.attention import SCALE
from benchmarks.pipelines.peers.in_numba.shared import (
    bound,
    f32,
    parallel,
    serial,
)

_QUERIES, _KEYS = 256, 32  # in a block of scores
_HIDDEN = f32(-1e30)  # fast math allows no infinity


@serial
def _four(a, i):
    return a[i], a[i + 1], a[i + 2], a[i + 3]


@serial
def _dot(p, q):
    return p[0] * q[0] + p[1] * q[1] + p[2] * q[2] + p[3] * q[3]


@serial
def _add_product(a, b, out):
    """Adds `a @ b` to `out`, four rows of `b` into four of `out` at a time."""
    for i in range(0, len(out), 4):
        for k in range(0, len(b), 4):
            p, q, r, s = _four(a[i], k), _four(a[i + 1], k), _four(a[i + 2], k), _four(a[i + 3], k)
            (b0, b1, b2, b3), (c0, c1, c2, c3) = _four(b, k), _four(out, i)
            for j in range(len(b0)):
                column = b0[j], b1[j], b2[j], b3[j]
                c0[j] += _dot(p, column)
                c1[j] += _dot(q, column)
                c2[j] += _dot(r, column)
                c3[j] += _dot(s, column)


@serial
def _from_both_ends(turn, n):
    """Short and long blocks of a triangle alternate, so that the threads get equal work."""
    turn = np.int64(turn)
    return n - 1 - turn // 2 if turn % 2 else turn // 2


@parallel
def _triangular_product(lower, b, out):
    blocks = len(b) // 4
    for turn in prange(blocks):
        i = 4 * _from_both_ends(turn, blocks)
        out[i : i + 4] = 0
        _add_product(lower[i : i + 4], b[: i + 4], out[i : i + 4])


def triangular_product(lower, b):
    return bound(_triangular_product, lower, b, out=np.empty_like(b))


@serial
def _exp(x):
    """For x <= 0, as the 32nd power of a series, since a call of exp would not vectorize."""
    t = max(x, f32(-30)) * f32(1 / 32)
    tail = f32(1 / 6) + t * (f32(1 / 24) + t * (f32(1 / 120) + t * f32(1 / 720)))
    y = f32(1) + t * (f32(1) + t * (f32(1 / 2) + t * tail))
    for _ in range(5):
        y *= y
    return y if x > f32(-30) else f32(0)


@serial
def _alibi_block(q, k, v, slope, start, out):
    """A running softmax. Queries lie along the rows of each buffer, and so along the vectors."""
    queries = np.ascontiguousarray(q[start : start + _QUERIES].T) * f32(SCALE)
    depth, n = queries.shape
    sums, scores = np.zeros_like(queries), np.empty((_KEYS, n), f32)
    top, total = np.full(n, _HIDDEN, f32), np.zeros(n, f32)
    shrink, places = np.empty(n, f32), np.arange(start, start + n).astype(f32)
    for first in range(0, start + n, _KEYS):
        for j in range(_KEYS):
            for i in range(n):
                ahead = f32(first + j) - places[i]
                scores[j, i] = slope * ahead if ahead <= 0 else _HIDDEN
        _add_product(k[first : first + _KEYS], queries, scores)
        for i in range(n):
            shrink[i] = top[i]
        for j in range(_KEYS):
            for i in range(n):
                top[i] = max(top[i], scores[j, i])
        for i in range(n):
            shrink[i] = _exp(shrink[i] - top[i])
            total[i] *= shrink[i]
        for e in range(depth):
            for i in range(n):
                sums[e, i] *= shrink[i]
        for j in range(_KEYS):
            for i in range(n):
                weight = _exp(scores[j, i] - top[i])
                scores[j, i] = weight
                total[i] += weight
        _add_product(v[first : first + _KEYS].T, scores, sums)
    out[start : start + n] = (sums / total).T


@parallel
def _alibi(q, k, v, slopes, out):
    blocks = q.shape[1] // _QUERIES
    for turn in prange(blocks):
        for h in range(len(q)):
            start = _QUERIES * _from_both_ends(turn, blocks)
            _alibi_block(q[h], k[h], v[h], slopes[h], start, out[h])


def alibi(q, k, v, slopes):
    return bound(_alibi, q, k, v, slopes, out=np.empty_like(q))

"""Attention over 4,096 tokens, with the masks and biases that fused library kernels may lack."""

import numpy as np

from benchmarks.pipelines.row import Row, normal
from loopwright import te

HEADS, TOKENS, DEPTH = 4, 4096, 64
SCALE = DEPTH**-0.5
WINDOW = 256  # each token sees itself and those just before it
CAP = 30.0


def _attention(Q, K, V, modify):
    heads, n, depth = Q.shape
    d, k = te.reduce_axis((0, depth), name="d"), te.reduce_axis((0, n), name="k")
    square = heads, n, n
    Dot = te.compute(square, lambda h, i, j: te.sum(Q[h, i, d] * K[h, j, d], axis=d), name="Dot")
    Score = te.compute(square, lambda h, i, j: modify(Dot[h, i, j] * SCALE, h, i, j), name="Score")
    Top = te.compute((heads, n), lambda h, i: te.max(Score[h, i, k], axis=k), name="Top")
    Exp = te.compute(square, lambda h, i, j: te.exp(Score[h, i, j] - Top[h, i]), name="Exp")
    Total = te.compute((heads, n), lambda h, i: te.sum(Exp[h, i, k], axis=k), name="Total")
    Share = te.compute(square, lambda h, i, j: Exp[h, i, j] / Total[h, i], name="Share")
    return te.compute(Q.shape, lambda h, i, e: te.sum(Share[h, i, k] * V[h, k, e], axis=k))


def causal(Q, K, V):
    return _attention(Q, K, V, lambda x, h, i, j: te.if_then_else(j <= i, x, -np.inf))


def sliding_window(Q, K, V):
    return _attention(
        Q, K, V, lambda x, h, i, j: te.if_then_else(te.all(j <= i, j > i - WINDOW), x, -np.inf)
    )


def soft_cap(Q, K, V, Bias):
    return _attention(Q, K, V, lambda x, h, i, j: CAP * te.tanh((x + Bias[i, j]) / CAP))


def alibi(Q, K, V, Slopes):
    def modify(x, h, i, j):
        return x + Slopes[h] * (j - i) + te.if_then_else(j <= i, 0.0, -np.inf)

    return _attention(Q, K, V, modify)


def _expected(q, k, v, modify):
    def head(h, q, k, v):
        scores = modify(q @ k.T * SCALE, h)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights @ v / weights.sum(1, keepdims=True)

    return np.stack(list(map(head, range(len(q)), *map(np.float64, (q, k, v)))))


def _banded(width):
    def expected(q, k, v):
        seen = np.tri(TOKENS, dtype=bool) & ~np.tri(TOKENS, k=-width, dtype=bool)
        return _expected(q, k, v, lambda x, h: np.where(seen, x, -np.inf))

    return expected


def _soft_cap(q, k, v, bias):
    return _expected(q, k, v, lambda x, h: CAP * np.tanh((x + bias) / CAP))


def _alibi(q, k, v, slopes):
    ahead = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
    return _expected(q, k, v, lambda x, h: np.where(ahead <= 0, x + slopes[h] * ahead, -np.inf))


def _with_slopes(rng):
    return [*normal(*_QKV)(rng), np.float32(2 ** (-8 * np.arange(1, HEADS + 1) / HEADS))]


_QKV, _NAME = [(HEADS, TOKENS, DEPTH)] * 3, f"attention {HEADS}x{TOKENS}x{DEPTH}"
ROWS = [
    Row(f"{_NAME}, causal", causal, normal(*_QKV), _banded(TOKENS)),
    Row(f"{_NAME}, window of {WINDOW}", sliding_window, normal(*_QKV), _banded(WINDOW)),
    Row(f"{_NAME}, bias and soft cap", soft_cap, normal(*_QKV, (TOKENS, TOKENS)), _soft_cap),
]
MORE_ROWS = [Row(f"{_NAME}, ALiBi and additive mask", alibi, _with_slopes, _alibi)]

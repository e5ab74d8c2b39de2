"""Matrix products, and the programs that reuse their operands as products do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add
from typing import Any

from loopwright import ops, te
from loopwright.calibration.families.draw import Draw, Tensor


def _product(draw: Draw, batch: Sequence[int], m: int, k: int, n: int, constant: float) -> Tensor:
    left, right = draw.choice(["mk"] * 4 + ["km"]), draw.choice(["kn", "kn", "nk"])
    sizes, shared = {"m": m, "k": k, "n": n}, "b" * len(batch)
    A = draw.operand([*batch, *map(sizes.__getitem__, left)])
    B = draw.operand([*batch, *map(sizes.__getitem__, right)], constant)
    return ops.einsum(f"{shared}{left},{shared}{right}->{shared}mn", A, B)


def matmul(draw: Draw) -> Tensor:
    m, k, n = draw.sizes((2e5, 1.5e9), (24, 3000), (24, 3000), (24, 3000))
    return _product(draw, (), m, k, n, 0)


def dense(draw: Draw) -> Tensor:
    m, k, n = draw.sizes((1e7, 5e8), (32, 4000), (64, 3500), (64, 3500))
    return draw.epilogue(_product(draw, (), m, k, n, 1))


def batched(draw: Draw) -> Tensor:
    batch, m, k, n = draw.sizes((1e6, 4e8), (2, 512), (8, 512), (8, 512), (8, 512))
    return _product(draw, (batch,), m, k, n, 0)


def skinny(draw: Draw) -> Tensor:
    k, n = draw.sizes((1e5, 1.7e7), (128, 8000), (128, 8000))
    few = draw.choice([1, 1, 1, 2, 3, 4, 7, 8, 12, 16])
    m, k, n = draw.choice([(few, k, n)] * 3 + [(n, k, few), (k, few + 3, n)])
    return _product(draw, (), m, k, n, 0.4)


def quantized(draw: Draw) -> Tensor:
    m, k, n = draw.sizes((4e6, 6e8), (1, 3000), (64, 2000), (64, 2000))
    A, W = te.placeholder((m, k), "uint8"), draw.operand((k, n), 0.9, "int8")
    r = te.reduce_axis((0, k))
    Sum = te.compute(
        (m, n), lambda i, j: te.sum(A[i, r].astype("int32") * W[r, j].astype("int32"), axis=r)
    )
    return draw.epilogue(ops.cast(Sum, "float32")) if draw.chance(0.6) else Sum


def distance(draw: Draw) -> Tensor:
    m, n, depth = draw.sizes((1e6, 2e8), (32, 2000), (32, 2000), (8, 700))
    P, Q, k = te.placeholder((m, depth)), te.placeholder((n, depth)), te.reduce_axis((0, depth))
    term: Any = draw.choice([lambda a, b: abs(a - b), lambda a, b: (a - b) * (a - b), add])
    reducer = te.min if term is add else te.sum
    return te.compute((m, n), lambda i, j: reducer(term(P[i, k], Q[j, k]), axis=k))


def attention(draw: Draw) -> Tensor:
    while True:
        heads, length, depth = draw.size(2, 32), draw.size(32, 1000), draw.choice([32, 64, 64, 128])
        if 2e6 < heads * length**2 * depth < max(2e8 * draw.scale, 2e7):
            break
    Q, K, V = (te.placeholder((heads, length, depth)) for _ in range(3))
    return ops.attention(Q, K, V, causal=draw.chance(0.15))


def contraction(draw: Draw) -> Tensor:
    """Two tensors with up to two axes in each role, in any order."""
    left, right, summed = (x[: draw.choice([1, 2, 2])] for x in ("ab", "cd", "kl"))
    batch = "z" * draw.chance(0.2)
    axes = batch + left + right + summed
    roles = (batch + left + summed, batch + right + summed, batch + left + right)
    while True:
        sizes = dict(zip(axes, draw.sizes((1e6, 2e8), *[(4, 200)] * len(axes)), strict=True))
        if all(math.prod(sizes[x] for x in own) < 4e6 for own in roles):
            break
    first, second, result = ("".join(draw.sample(x, len(x))) for x in roles)
    A, B = (te.placeholder([sizes[x] for x in own]) for own in (first, second))
    return ops.einsum(f"{first},{second}->{result}", A, B)


def similarity(draw: Draw) -> Tensor:
    """Compares all pairs of rows, over a depth that may be short, and transforms each result."""
    m, n, depth = draw.sizes((1e6, 2e8), (32, 2000), (32, 2000), (3, 400))
    P, Q, k = te.placeholder((m, depth)), te.placeholder((n, depth)), te.reduce_axis((0, depth))
    term: Any = draw.choice([lambda a, b: a * b, lambda a, b: (a - b) * (a - b)])
    Sum: Tensor = te.compute((m, n), lambda i, j: te.sum(term(P[i, k], Q[j, k]), axis=k))
    if draw.chance(0.4):
        Sum = ops.divide(Sum, ops.sum(ops.abs(Q), 1))
    transform: Any = draw.choice([ops.exp, ops.tanh, ops.abs, ops.sigmoid])
    return transform(ops.multiply(Sum, -1 / depth))


def two_layers(draw: Draw) -> Tensor:
    """Two dense layers, one after the other or side by side."""
    m, k, n = draw.sizes((4e6, 2e8), (4, 2000), (32, 2000), (32, 2000))
    X = te.placeholder((m, k))
    activation: Any = draw.choice([ops.relu, ops.gelu, ops.silu])
    Hidden = activation(ops.dense(X, draw.operand((n, k), 0.8)))
    if draw.chance(0.5):
        return ops.dense(Hidden, draw.operand((k, n), 0.8))
    return ops.multiply(Hidden, ops.dense(X, draw.operand((n, k), 0.8)))


def short(draw: Draw) -> Tensor:
    """A few tiles of rows times a matrix that overflows the level 2 cache, or the reverse."""
    k, n = draw.sizes((5e5, 9e6), (256, 8000), (256, 8000))
    m, k, n = draw.choice([(draw.size(12, 96), k, n)] * 4 + [(n, k, draw.size(12, 96))])
    return _product(draw, (), m, k, n, 0.2)

"""Generates varied programs, on which the cost models are fitted and trained.

A family's name and a seed give the same program in every release, since stored measurements refer
to them. So add a family rather than change one.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from loopwright import ops, te
from loopwright.ir.program import Program
from loopwright.ir.tensor import Placeholder, operations

Tensor = Any  # a `te.Tensor`. Every extent here is an int, which its type cannot say

_ROUND = sorted({x << n for x in (2, 3, 7) for n in range(24)} | {1, 1000})
_ELEMENTS = 3e4, 6e6  # of an input, at least and at most


class _Draw(random.Random):
    """Draws sizes and tensors. The `scale` shrinks the largest programs."""

    scale = 1.0

    def size(self, low: float, high: float) -> int:
        """Returns a size that is uniform in its logarithm, and more often round than not."""
        size = math.exp(self.uniform(math.log(low), math.log(high)))
        is_round = self.random() < 0.7
        return min(_ROUND, key=lambda x: abs(math.log(x / size))) if is_round else round(size)

    def sizes(self, volume: tuple[float, float], *ranges: tuple[int, int]) -> list[int]:
        """Returns sizes in their `ranges` whose product is within `volume`."""
        while True:
            sizes = [self.size(*x) for x in ranges]
            if volume[0] <= math.prod(sizes) <= max(volume[1] * self.scale, 8 * volume[0]):
                return sizes

    def chance(self, share: float) -> bool:
        return self.random() < share

    def operand(self, shape: Sequence[int], constant: float = 0, dtype: str = "float32") -> Tensor:
        """Returns an input, or with the chance `constant`, weights."""
        if not self.chance(constant):
            return te.placeholder(shape, dtype)
        return te.constant(np.random.default_rng(0).integers(-100, 100, shape).astype(dtype))

    def epilogue(self, X: Tensor, channel: int = -1) -> Tensor:
        """May add a bias, a residual and an activation."""
        if self.chance(0.6):
            bias = te.placeholder((X.shape[channel],))
            X = te.compute(X.shape, lambda *i, Y=X: Y[i] + bias[i[channel]])
        if self.chance(0.2):
            X = ops.add(X, te.placeholder(X.shape))
        activation = self.choice([None, None, ops.relu, ops.relu, ops.gelu, ops.silu])
        return activation(X) if activation else X


def _product(draw: _Draw, batch: Sequence[int], m: int, k: int, n: int, constant: float) -> Tensor:
    left, right = draw.choice(["mk"] * 4 + ["km"]), draw.choice(["kn", "kn", "nk"])
    sizes, shared = {"m": m, "k": k, "n": n}, "b" * len(batch)
    A = draw.operand([*batch, *map(sizes.__getitem__, left)])
    B = draw.operand([*batch, *map(sizes.__getitem__, right)], constant)
    return ops.einsum(f"{shared}{left},{shared}{right}->{shared}mn", A, B)


def _matmul(draw: _Draw) -> Tensor:
    m, k, n = draw.sizes((2e5, 1.5e9), (24, 3000), (24, 3000), (24, 3000))
    return _product(draw, (), m, k, n, 0)


def _dense(draw: _Draw) -> Tensor:
    m, k, n = draw.sizes((1e7, 5e8), (32, 4000), (64, 3500), (64, 3500))
    return draw.epilogue(_product(draw, (), m, k, n, 1))


def _batched(draw: _Draw) -> Tensor:
    batch, m, k, n = draw.sizes((1e6, 4e8), (2, 512), (8, 512), (8, 512), (8, 512))
    return _product(draw, (batch,), m, k, n, 0)


def _skinny(draw: _Draw) -> Tensor:
    k, n = draw.sizes((1e5, 1.7e7), (128, 8000), (128, 8000))
    few = draw.choice([1, 1, 1, 2, 3, 4, 7, 8, 12, 16])
    m, k, n = draw.choice([(few, k, n)] * 3 + [(n, k, few), (k, few + 3, n)])
    return _product(draw, (), m, k, n, 0.4)


def _convolution_sizes(draw: _Draw) -> tuple[int, int, int, int, int, int]:
    """Returns a batch, channels, filters, a side, a window and a stride."""
    window, stride = draw.choice([1, 3, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2])
    channels = (3, 4) if window == 7 or draw.chance(0.07) else (12, 1000)
    while True:
        batch, side = draw.choice([1, 1, 1, 2, 8]), draw.size(7, 230)
        inputs, filters = draw.size(*channels), draw.size(16, 1000)
        work = batch * inputs * filters * (side * window / stride) ** 2
        if 1e7 < work < max(3e8 * draw.scale, 4e7) and inputs * filters * window**2 < 3e6:
            return batch, inputs, filters, side, window, stride


def _conv(draw: _Draw) -> Tensor:
    batch, inputs, filters, side, window, stride = _convolution_sizes(draw)
    X, W = draw.operand((batch, inputs, side, side)), (filters, inputs, window, window)
    return draw.epilogue(ops.conv(X, draw.operand(W, 0.8), None, stride, window // 2), 1)


def _windows(X: Tensor, window: int, stride: int) -> tuple[Tensor, tuple[Any, ...], Any, Any]:
    """Pads an image that has its channels last. Returns it, the output's shape, and the taps."""
    batch, side, _, _ = X.shape
    padded = ops.pad(X, [(0, 0), *[(window // 2, window // 2)] * 2, (0, 0)]) if window > 1 else X
    shape = (batch, *[(int(side) - 1) // stride + 1] * 2)
    return padded, shape, te.reduce_axis((0, window)), te.reduce_axis((0, window))


def _conv_channels_last(draw: _Draw) -> Tensor:
    batch, inputs, filters, side, window, s = _convolution_sizes(draw)
    X, shape, u, v = _windows(draw.operand((batch, side, side, inputs)), window, s)
    W, c = draw.operand((window, window, inputs, filters), 0.9), te.reduce_axis((0, inputs))
    Y = te.compute(
        (*shape, filters),
        lambda n, y, x, f: te.sum(X[n, y * s + u, x * s + v, c] * W[u, v, c, f], axis=[u, v, c]),
    )
    return draw.epilogue(Y)


def _depthwise(draw: _Draw) -> Tensor:
    window, s = draw.choice([3, 3, 3, 5, 7]), draw.choice([1, 1, 2])
    while True:
        channels, side = draw.size(16, 1200), draw.size(7, 160)
        if 4e4 < channels * side**2 < 1.5e6:
            break
    if draw.chance(0.5):
        X, W = draw.operand((1, channels, side, side)), (channels, 1, window, window)
        Y = ops.conv(X, draw.operand(W, 1), None, s, window // 2, groups=channels)
        return draw.epilogue(Y, 1)
    X, shape, u, v = _windows(draw.operand((1, side, side, channels)), window, s)
    K = draw.operand((window, window, channels), 1)
    Y = te.compute(
        (*shape, channels),
        lambda n, y, x, c: te.sum(X[n, y * s + u, x * s + v, c] * K[u, v, c], axis=[u, v]),
    )
    return draw.epilogue(Y)


def _conv_gradient(draw: _Draw) -> Tensor:
    batch, inputs, filters, side, window, stride = _convolution_sizes(draw)
    X = te.placeholder((batch, inputs, side, side))
    W = te.placeholder((filters, inputs, window, window))
    Y = ops.conv(X, W, None, stride, window // 2)
    return te.gradient(Y, [draw.choice([X, W])], te.placeholder(Y.shape))[0]


def _quantized(draw: _Draw) -> Tensor:
    m, k, n = draw.sizes((4e6, 6e8), (1, 3000), (64, 2000), (64, 2000))
    A, W = te.placeholder((m, k), "uint8"), draw.operand((k, n), 0.9, "int8")
    r = te.reduce_axis((0, k))
    Sum = te.compute(
        (m, n), lambda i, j: te.sum(A[i, r].astype("int32") * W[r, j].astype("int32"), axis=r)
    )
    return draw.epilogue(ops.cast(Sum, "float32")) if draw.chance(0.6) else Sum


def _distance(draw: _Draw) -> Tensor:
    m, n, depth = draw.sizes((1e6, 2e8), (32, 2000), (32, 2000), (8, 700))
    P, Q, k = te.placeholder((m, depth)), te.placeholder((n, depth)), te.reduce_axis((0, depth))
    term: Any = draw.choice([lambda a, b: abs(a - b), lambda a, b: (a - b) * (a - b), add])
    reducer = te.min if term is add else te.sum
    return te.compute((m, n), lambda i, j: reducer(term(P[i, k], Q[j, k]), axis=k))


def _pooling(draw: _Draw) -> Tensor:
    channels, height, width = draw.sizes((5e4, 2e6), (8, 512), (12, 230), (12, 230))
    window, s = draw.choice([(2, 2), (3, 2), (3, 1)])
    if draw.chance(0.5):
        pool: Any = draw.choice([ops.max_pool, ops.avg_pool])
        return pool(te.placeholder((1, channels, height, width)), window, s, window // 3)
    X, shape, u, v = _windows(te.placeholder((1, height, height, channels)), window, s)
    return te.compute(
        (*shape, channels), lambda n, y, x, c: te.max(X[n, y * s + u, x * s + v, c], axis=[u, v])
    )


def _array(draw: _Draw) -> Tensor:
    ranges = draw.choice([[(16, 8000)] * 2, [(4, 400)] * 3, [(2, 64), *[(4, 200)] * 3]])
    return te.placeholder(draw.sizes(_ELEMENTS, *ranges))


def _reduction(draw: _Draw) -> Tensor:
    X = _array(draw)
    axes = sorted(draw.sample(range(X.ndim), draw.randint(1, X.ndim)))
    reducer: Any = draw.choice([ops.sum, ops.sum, ops.mean, ops.max, ops.var])
    return reducer(X, axes)


def _norm(draw: _Draw) -> Tensor:
    X = te.placeholder(draw.sizes((3e4, 3e6), (16, 20000), (32, 5000)))
    scale, shift = (te.placeholder(X.shape[-1:]) for _ in range(2))
    kinds: list[Callable[[], Tensor]] = [
        lambda: ops.softmax(X),
        lambda: ops.softmax(ops.add(ops.multiply(X, 0.3), shift)),
        lambda: ops.log_softmax(X, draw.choice([0, 1, 1])),
        lambda: ops.layer_norm(X, scale, shift),
        lambda: ops.layer_norm(ops.add(X, te.placeholder(X.shape)), scale, shift),
        lambda: ops.rms_norm(X, scale),
    ]
    return draw.choice(kinds)()


def _attention(draw: _Draw) -> Tensor:
    while True:
        heads, length, depth = draw.size(2, 32), draw.size(32, 1000), draw.choice([32, 64, 64, 128])
        if 2e6 < heads * length**2 * depth < max(2e8 * draw.scale, 2e7):
            break
    Q, K, V = (te.placeholder((heads, length, depth)) for _ in range(3))
    return ops.attention(Q, K, V, causal=draw.chance(0.15))


def _elementwise(draw: _Draw) -> Tensor:
    X = _array(draw)
    for _ in range(draw.randint(1, 3)):
        other = te.placeholder([n if draw.chance(0.7) else 1 for n in X.shape])
        X = draw.choice([ops.add, ops.multiply, ops.maximum])(X, other)
        X = draw.choice([ops.tanh, ops.exp, ops.gelu, ops.sigmoid])(X) if draw.chance(0.3) else X
    return X


def _permutation(draw: _Draw) -> Tensor:
    X = _array(draw)
    while (order := draw.sample(range(X.ndim), X.ndim)) == sorted(order):
        pass
    Y = ops.transpose(X, order)
    return ops.add(Y, te.placeholder(Y.shape)) if draw.chance(0.25) else Y


def _stencil(draw: _Draw) -> Tensor:
    height, width = draw.sizes((1e5, 5e6), (200, 3000), (200, 3000))
    X, is_clamped = te.placeholder((height, width)), draw.chance(0.5)

    def filtered(X: Tensor, taps: Sequence[tuple[int, int]]) -> Tensor:
        rows, columns = map(int, X.shape)
        down, across = (max(side) for side in zip(*taps, strict=True))

        def at(y: Any, x: Any) -> Any:
            if not is_clamped:
                return X[y, x]
            y, x = te.max(y - down // 2, 0), te.max(x - across // 2, 0)
            return X[te.min(y, rows - 1), te.min(x, columns - 1)]

        shape = (rows, columns) if is_clamped else (rows - down, columns - across)
        return te.compute(
            shape, lambda y, x: reduce(add, (at(y + a, x + b) for a, b in taps)) * 0.2
        )

    for _ in range(draw.choice([1, 1, 2])):
        line = range(draw.choice([3, 3, 5, 7]))
        if draw.chance(0.6):
            X = filtered(filtered(X, [(0, n) for n in line]), [(n, 0) for n in line])
        else:
            X = filtered(X, [(a, b) for a in range(3) for b in range(3)])
    return X


FAMILIES: dict[str, Callable[[_Draw], Tensor]] = {
    "matmul": _matmul,
    "dense": _dense,
    "batched": _batched,
    "skinny": _skinny,
    "conv": _conv,
    "conv, channels last": _conv_channels_last,
    "depthwise": _depthwise,
    "conv gradient": _conv_gradient,
    "quantized": _quantized,
    "distance": _distance,
    "pooling": _pooling,
    "reduction": _reduction,
    "norm": _norm,
    "attention": _attention,
    "elementwise": _elementwise,
    "permutation": _permutation,
    "stencil": _stencil,
}


def generated(family: str, seed: int, scale: float = 1.0) -> Program:
    """Returns a program of a family. A `scale` below 1 leaves out the largest ones."""
    draw = _Draw(f"{family} {seed}")
    draw.scale = scale
    output = FAMILIES[family](draw)
    inputs = (op.output(0) for op in operations([output.op]) if isinstance(op, Placeholder))
    return Program([*inputs, output])

"""Programs that slide a window: convolutions, pooling and stencils."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from loopwright import ops, te
from loopwright.calibration.families.draw import Draw, Tensor


def _convolution_sizes(draw: Draw) -> tuple[int, int, int, int, int, int]:
    """Returns a batch, channels, filters, a side, a window and a stride."""
    window, stride = draw.choice([1, 3, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2])
    channels = (3, 4) if window == 7 or draw.chance(0.07) else (12, 1000)
    while True:
        batch, side = draw.choice([1, 1, 1, 2, 8]), draw.size(7, 230)
        inputs, filters = draw.size(*channels), draw.size(16, 1000)
        work = batch * inputs * filters * (side * window / stride) ** 2
        if 1e7 < work < max(3e8 * draw.scale, 4e7) and inputs * filters * window**2 < 3e6:
            return batch, inputs, filters, side, window, stride


def conv(draw: Draw) -> Tensor:
    batch, inputs, filters, side, window, stride = _convolution_sizes(draw)
    X, W = draw.operand((batch, inputs, side, side)), (filters, inputs, window, window)
    return draw.epilogue(ops.conv(X, draw.operand(W, 0.8), None, stride, window // 2), 1)


def _windows(X: Tensor, window: int, stride: int) -> tuple[Tensor, tuple[Any, ...], Any, Any]:
    """Pads an image that has its channels last. Returns it, the output's shape, and the taps."""
    batch, side, _, _ = X.shape
    padded = ops.pad(X, [(0, 0), *[(window // 2, window // 2)] * 2, (0, 0)]) if window > 1 else X
    shape = (batch, *[(int(side) - 1) // stride + 1] * 2)
    return padded, shape, te.reduce_axis((0, window)), te.reduce_axis((0, window))


def conv_channels_last(draw: Draw) -> Tensor:
    batch, inputs, filters, side, window, s = _convolution_sizes(draw)
    X, shape, u, v = _windows(draw.operand((batch, side, side, inputs)), window, s)
    W, c = draw.operand((window, window, inputs, filters), 0.9), te.reduce_axis((0, inputs))
    Y = te.compute(
        (*shape, filters),
        lambda n, y, x, f: te.sum(X[n, y * s + u, x * s + v, c] * W[u, v, c, f], axis=[u, v, c]),
    )
    return draw.epilogue(Y)


def depthwise(draw: Draw) -> Tensor:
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


def conv_gradient(draw: Draw) -> Tensor:
    batch, inputs, filters, side, window, stride = _convolution_sizes(draw)
    X = te.placeholder((batch, inputs, side, side))
    W = te.placeholder((filters, inputs, window, window))
    Y = ops.conv(X, W, None, stride, window // 2)
    return te.gradient(Y, [draw.choice([X, W])], te.placeholder(Y.shape))[0]


def pooling(draw: Draw) -> Tensor:
    channels, height, width = draw.sizes((5e4, 2e6), (8, 512), (12, 230), (12, 230))
    window, s = draw.choice([(2, 2), (3, 2), (3, 1)])
    if draw.chance(0.5):
        pool: Any = draw.choice([ops.max_pool, ops.avg_pool])
        return pool(te.placeholder((1, channels, height, width)), window, s, window // 3)
    X, shape, u, v = _windows(te.placeholder((1, height, height, channels)), window, s)
    return te.compute(
        (*shape, channels), lambda n, y, x, c: te.max(X[n, y * s + u, x * s + v, c], axis=[u, v])
    )


def stencil(draw: Draw) -> Tensor:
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


def other_conv(draw: Draw) -> Tensor:
    """A convolution of one to three dimensions, which may be grouped, dilated or transposed."""
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 1, 2, 8])
    sides, windows = [((100, 8000), (3, 5, 7, 11)), ((8, 120), (3, 5)), ((5, 40), (3,))][rank - 1]
    window = [draw.choice(windows)] * rank
    taps = groups * math.prod(window)
    volume = 4e6 / taps, 2e8 / taps
    inputs, filters, *image = draw.sizes(volume, (4, 256), (4, 256), *[sides] * rank)
    X = te.placeholder((1, groups * inputs, *image))
    if groups == 1 and rank < 3 and draw.chance(0.4):
        W = draw.operand((inputs, filters, *[4] * rank), 0.8)
        return draw.epilogue(ops.conv_transpose(X, W, None, 2, 1), 1)
    W, dilation = draw.operand((groups * filters, inputs, *window), 0.8), draw.choice([1, 1, 2])
    return draw.epilogue(ops.conv(X, W, None, 1, window[0] // 2 * dilation, dilation, groups), 1)


def correlation(draw: Draw) -> Tensor:
    """Compares one array with shifted copies of another, over channels or along rows."""
    sizes = draw.sizes((5e5, 4e7), (2, 64), (3, 128), (4, 200), (32, 1000))
    shifts, channels, height, width = sizes
    k, kind = te.reduce_axis((0, channels)), draw.randrange(3)
    if kind == 0:  # a bank of filters
        X, Taps = te.placeholder((height, width + channels)), te.placeholder((shifts, channels))
        return te.compute(
            (shifts, height, width), lambda f, y, x: te.sum(X[y, x + k] * Taps[f, k], axis=k)
        )
    term: Any = draw.choice([lambda a, b: a * b, lambda a, b: abs(a - b)])
    if kind == 1:
        A, B = (te.placeholder((channels, height, width + n)) for n in (0, shifts))
        return te.compute(
            (shifts, height, width), lambda d, y, x: te.sum(term(A[k, y, x], B[k, y, x + d]), k)
        )
    A, B = (te.placeholder((height, width + n, channels)) for n in (0, shifts))
    return te.compute(
        (height, width, shifts), lambda y, x, d: te.sum(term(A[y, x, k], B[y, x + d, k]), k)
    )

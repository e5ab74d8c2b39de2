"""Programs that use each element a few times at most, so that memory limits them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loopwright import ops, te
from loopwright.calibration.families.draw import Draw, Tensor

_ELEMENTS = 3e4, 6e6  # of an input, at least and at most


def _array(draw: Draw) -> Tensor:
    ranges = draw.choice([[(16, 8000)] * 2, [(4, 400)] * 3, [(2, 64), *[(4, 200)] * 3]])
    return te.placeholder(draw.sizes(_ELEMENTS, *ranges))


def reduction(draw: Draw) -> Tensor:
    X = _array(draw)
    axes = sorted(draw.sample(range(X.ndim), draw.randint(1, X.ndim)))
    reducer: Any = draw.choice([ops.sum, ops.sum, ops.mean, ops.max, ops.var])
    return reducer(X, axes)


def norm(draw: Draw) -> Tensor:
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


def elementwise(draw: Draw) -> Tensor:
    X = _array(draw)
    for _ in range(draw.randint(1, 3)):
        other = te.placeholder([n if draw.chance(0.7) else 1 for n in X.shape])
        X = draw.choice([ops.add, ops.multiply, ops.maximum])(X, other)
        X = draw.choice([ops.tanh, ops.exp, ops.gelu, ops.sigmoid])(X) if draw.chance(0.3) else X
    return X


def permutation(draw: Draw) -> Tensor:
    X = _array(draw)
    while (order := draw.sample(range(X.ndim), X.ndim)) == sorted(order):
        pass
    Y = ops.transpose(X, order)
    return ops.add(Y, te.placeholder(Y.shape)) if draw.chance(0.25) else Y


def image_norm(draw: Draw) -> Tensor:
    """Normalizes or summarizes an image over groups of channels, planes or pixels."""
    ranges = (1, 8), (2, 32), (2, 16), (7, 130), (7, 130)
    batch, groups, channels, *image = draw.sizes((3e4, 3e6), *ranges)
    X = te.placeholder((batch, groups * channels, *image))
    kinds: list[Callable[[], Tensor]] = [
        lambda: draw.epilogue(ops.group_norm(X, groups), 1),
        lambda: draw.epilogue(ops.instance_norm(X), 1),
        lambda: ops.softmax(X, 1),
        lambda: ops.log(ops.sum(ops.exp(X), draw.choice([(1,), (3,), (2, 3)]))),
        lambda: ops.multiply(X, ops.sigmoid(ops.mean(X, (2, 3), True))),
    ]
    return draw.choice(kinds)()


def rearrangement(draw: Draw) -> Tensor:
    """Moves the elements of an image, with no arithmetic."""
    channels, height, width = draw.sizes((1e4, 8e5), (2, 256), (8, 500), (8, 500))
    n, kind = draw.choice([2, 2, 3]), draw.randrange(5)
    if kind < 2:  # between depth and space
        shapes = [(channels, n, n, height, width), (channels, height, n, width, n)]
        order = [(0, 3, 1, 4, 2), (0, 2, 4, 1, 3)][kind]
        flat = [(channels, height * n, width * n), (channels * n * n, height, width)][kind]
        return ops.reshape(ops.transpose(te.placeholder(shapes[kind]), order), flat)
    X = te.placeholder((channels, height, width))
    if kind == 2:
        return ops.repeat(ops.repeat(X, n, 1), n, 2)
    if kind == 3:
        return ops.concatenate([X, te.placeholder(X.shape)], draw.randrange(3))
    return ops.pad(X, [(0, 0), (n, n), (n, n)])


def transpose(draw: Draw) -> Tensor:
    """Transposes a matrix or a few. Their time depends much on pitches that are powers of two."""
    batch = draw.choice([[], [], [(2, 64)]])
    X = te.placeholder(draw.sizes((1e5, 9e6), *batch, (32, 8000), (32, 8000)))
    Y = ops.transpose(X, [*range(len(batch)), X.ndim - 1, X.ndim - 2])
    return ops.add(Y, te.placeholder(Y.shape)) if draw.chance(0.15) else Y

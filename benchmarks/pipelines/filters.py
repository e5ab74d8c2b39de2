"""Image filters that rank, look up or recur, or that treat pixels by their place. Edges repeat."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.pipelines.images import H, W, histogram
from benchmarks.pipelines.row import Row, byte_image, filtered, float_image, near
from loopwright import te

RADIUS = 3  # of the dilation
ALPHA = 0.25  # the share of each new pixel in the recursive blur


def equalize(A):
    """The darkest value in the image becomes 0, and the brightest 255."""
    pixels, Counts = A.shape[0] * A.shape[1], histogram(A)
    S, k = te.placeholder((256,), "int32", name="S"), te.reduce_axis((0, 256), name="k")
    Next = te.compute((256,), lambda v: S[v - 1] + Counts[v])
    Below = te.scan(te.compute((1,), lambda _: Counts[0]), Next, S)
    Darkest = te.compute(
        (1,), lambda _: te.min(te.if_then_else(Below[k] > 0, Below[k], pixels), axis=k)
    )

    def level(v):
        share = te.max(Below[v] - Darkest[0], 0).astype("float32") / (pixels - Darkest[0])
        return (255 * share + 0.5).astype("uint8")

    Table = te.compute((256,), level)
    return te.compute(A.shape, lambda y, x: Table[A[y, x].astype("int32")])


def _equalize(a):
    below = np.bincount(a.ravel()).cumsum()
    darkest = below[a.min()]
    return 255 * (below[a] - darkest) / (a.size - darkest)


def median(A):
    h, w = A.shape

    def ordered(a, b, c):
        low, high = te.min(a, b), te.max(a, b)
        return te.min(low, c), te.max(low, te.min(high, c)), te.max(high, c)

    def pixel(y, x):
        around = -1, 0, 1
        columns = ([A[near(y + dy, h), near(x + dx, w)] for dy in around] for dx in around)
        lows, middles, highs = zip(*(ordered(*column) for column in columns), strict=True)
        return ordered(ordered(*lows)[2], ordered(*middles)[1], ordered(*highs)[0])[1]

    return te.compute(A.shape, pixel)


def _windows(a, radius):
    return sliding_window_view(np.pad(a, radius, "edge"), (2 * radius + 1,) * 2)


def _median(a):
    return np.int64(np.median(_windows(a, 1), (2, 3)))


def dilate(A):
    h, w = A.shape
    dy, dx = (te.reduce_axis((-RADIUS, RADIUS + 1), name=name) for name in ("dy", "dx"))
    Down = te.compute(A.shape, lambda y, x: te.max(A[near(y + dy, h), x], axis=dy))
    return te.compute(A.shape, lambda y, x: te.max(Down[y, near(x + dx, w)], axis=dx))


def _dilate(a):
    return np.int64(_windows(a, RADIUS).max((2, 3)))


def demosaic(A):
    """Even rows of the mosaic alternate red and green, and odd rows green and blue."""
    h, w = A.shape

    def pixel(y, x, c):
        def mean(*offsets):
            total = sum(A[near(y + dy, h), near(x + dx, w)].astype("int32") for dy, dx in offsets)
            return ((total + len(offsets) // 2) // len(offsets)).astype("uint16")

        def by_place(at_red, beside_red, beside_blue, at_blue):
            even = te.if_then_else(x % 2 == 0, at_red, beside_red)
            odd = te.if_then_else(x % 2 == 0, beside_blue, at_blue)
            return te.if_then_else(y % 2 == 0, even, odd)

        own, across, down = A[y, x], mean((0, -1), (0, 1)), mean((-1, 0), (1, 0))
        sides = mean((0, -1), (0, 1), (-1, 0), (1, 0))
        corners = mean((-1, -1), (-1, 1), (1, -1), (1, 1))
        red, blue = by_place(own, across, down, corners), by_place(corners, down, across, own)
        green = by_place(sides, own, own, sides)
        return te.if_then_else(c == 0, red, te.if_then_else(c == 1, green, blue))

    return te.compute((h, w, 3), pixel)


def _demosaic(a):
    across, down = (filtered(a, (0.5, 0, 0.5), axis) for axis in (1, 0))
    sides, corners = (across + down) / 2, filtered(across, (0.5, 0, 0.5), 0)
    y, x = np.indices(a.shape)
    planes = (a, across, down, corners), (sides, a, a, sides), (corners, down, across, a)
    return np.int64(np.stack([np.choose(y % 2 * 2 + x % 2, each) for each in planes], 2) + 0.5)


def _mosaic(rng):
    return [rng.integers(0, 2**16, (H, W), np.uint16)]


def _swept(shape, dtype, at, step):
    """A scan over the lines `at(t, i)`. Line 0 is kept, and `step(before, new)` gives the rest."""
    S = te.placeholder(shape, dtype, name="S")
    First = te.compute((1, shape[1]), lambda _, i: at(0, i))
    return te.scan(First, te.compute(shape, lambda t, i: step(S[t - 1, i], at(t, i))), S)


def recursive_blur(A):
    h, w = A.shape

    def blurred(shape, at):
        return _swept(shape, "float32", at, lambda before, new: (1 - ALPHA) * before + ALPHA * new)

    Down = blurred((h, w), lambda t, x: A[t, x])
    Up = blurred((h, w), lambda t, x: Down[h - 1 - t, x])
    Right = blurred((w, h), lambda t, y: Up[h - 1 - y, t])
    Left = blurred((w, h), lambda t, y: Right[w - 1 - t, y])
    return te.compute(A.shape, lambda y, x: Left[w - 1 - x, y])


def _recursive_blur(a):
    a = np.float64(a)
    for lines in (a, a[::-1], a.T, a.T[::-1]):
        for t in range(1, len(lines)):
            lines[t] = (1 - ALPHA) * lines[t - 1] + ALPHA * lines[t]
    return a


def integral(A):
    h, w = A.shape

    def summed(shape, at):
        return _swept(shape, "int32", at, lambda before, new: before + new)

    Down = summed((h, w), lambda t, x: A[t, x].astype("int32"))
    Across = summed((w, h), lambda t, y: Down[y, t])
    return te.compute(A.shape, lambda y, x: Across[x, y])


_BYTES, _SIDE = byte_image(H, W), 2 * RADIUS + 1
ROWS = [
    Row("histogram equalisation of bytes", equalize, _BYTES, _equalize),
    Row("median 3x3, bytes", median, _BYTES, _median),
    Row(f"dilation {_SIDE}x{_SIDE}, bytes", dilate, _BYTES, _dilate),
    Row("bilinear demosaic, uint16 to RGB", demosaic, _mosaic, _demosaic),
    Row("recursive blur, four ways", recursive_blur, float_image(H, W), _recursive_blur),
    Row("integral image of bytes", integral, _BYTES, lambda a: np.int64(a).cumsum(0).cumsum(1)),
]

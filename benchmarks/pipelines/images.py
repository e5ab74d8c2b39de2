"""Image pipelines at 1080x1920, with repeated edges."""

import numpy as np

from benchmarks.pipelines.row import Row, byte_image, filtered, float_image, near
from loopwright import te

H, W = 1080, 1920
LUMA = 0.299, 0.587, 0.114
BOX = (0.14,) * 7
BINOMIAL = 1, 4, 6, 4, 1
HARRIS_K = 0.04
LEVELS = 4
RESIZED = 720, 1280


def unsharp(A):
    _, h, w = A.shape
    Gray = te.compute((h, w), lambda y, x: sum(LUMA[c] * A[c, y, x] for c in range(3)))
    Down = te.compute(
        (h, w), lambda y, x: sum(Gray[near(y + d - 3, h), x] * t for d, t in enumerate(BOX))
    )
    Blur = te.compute(
        (h, w), lambda y, x: sum(Down[y, near(x + d - 3, w)] * t for d, t in enumerate(BOX))
    )
    Ratio = te.compute((h, w), lambda y, x: (2 * Gray[y, x] - Blur[y, x]) / Gray[y, x])
    return te.compute(A.shape, lambda c, y, x: Ratio[y, x] * A[c, y, x])


def _unsharp(a):
    gray = np.tensordot(LUMA, a, 1)
    return (2 * gray - filtered(filtered(gray, BOX, 0), BOX, 1)) / gray * a


def gaussian(A):
    h, w, _ = A.shape
    Down = te.compute(
        A.shape,
        lambda y, x, c: sum(
            A[near(y + d - 2, h), x, c].astype("uint16") * t for d, t in enumerate(BINOMIAL)
        ),
    )
    Across = te.compute(
        A.shape,
        lambda y, x, c: sum(Down[y, near(x + d - 2, w), c] * t for d, t in enumerate(BINOMIAL)),
    )
    return te.compute(A.shape, lambda y, x, c: ((Across[y, x, c] + 128) >> 8).astype("uint8"))


def _binomial(a):
    return filtered(filtered(a, BINOMIAL, 0), BINOMIAL, 1) / 256


def harris(A):
    h, w = A.shape

    def at(T, y, x):
        return T[near(y, h), near(x, w)]

    def box(T):
        around = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
        return te.compute((h, w), lambda y, x: sum(at(T, y + dy, x + dx) for dy, dx in around))

    def product(P, Q):
        return te.compute((h, w), lambda y, x: P[y, x] * Q[y, x])

    sobel = (-1, 1 / 12), (0, 2 / 12), (1, 1 / 12)
    Ix = te.compute(
        (h, w),
        lambda y, x: sum((at(A, y + d, x + 1) - at(A, y + d, x - 1)) * t for d, t in sobel),
    )
    Iy = te.compute(
        (h, w),
        lambda y, x: sum((at(A, y + 1, x + d) - at(A, y - 1, x + d)) * t for d, t in sobel),
    )
    Sxx, Syy, Sxy = box(product(Ix, Ix)), box(product(Iy, Iy)), box(product(Ix, Iy))
    Det = te.compute((h, w), lambda y, x: Sxx[y, x] * Syy[y, x] - Sxy[y, x] * Sxy[y, x])
    Trace = te.compute((h, w), lambda y, x: Sxx[y, x] + Syy[y, x])
    return te.compute((h, w), lambda y, x: Det[y, x] - HARRIS_K * Trace[y, x] * Trace[y, x])


def _harris(a):
    ix, iy = (filtered(filtered(a, (-1, 0, 1), d), (1, 2, 1), 1 - d) / 12 for d in (1, 0))
    xx, yy, xy = (
        filtered(filtered(x, (1, 1, 1), 0), (1, 1, 1), 1) for x in (ix * ix, iy * iy, ix * iy)
    )
    return xx * yy - xy * xy - HARRIS_K * (xx + yy) ** 2


def pyramid(A):
    def halved(T):
        h, w = T.shape
        taps = [(d - 2, t / 16) for d, t in enumerate(BINOMIAL)]
        Down = te.compute(
            ((h + 1) // 2, w), lambda y, x: sum(T[near(2 * y + d, h), x] * t for d, t in taps)
        )
        return te.compute(
            ((h + 1) // 2, (w + 1) // 2),
            lambda y, x: sum(Down[y, near(2 * x + d, w)] * t for d, t in taps),
        )

    return [A := halved(A) for _ in range(LEVELS)]


def _pyramid(a):
    return [a := _binomial(a)[::2, ::2] for _ in range(LEVELS)]


def resize(A):
    channels, h, w = A.shape

    def source(i, n, resized):
        position = (i.astype("float32") + 0.5) * (n / resized) - 0.5
        low = te.floor(position).astype("int32")
        return near(low, n), near(low + 1, n), position - te.floor(position)

    def pixel(c, y, x):
        (y0, y1, fy), (x0, x1, fx) = source(y, h, RESIZED[0]), source(x, w, RESIZED[1])
        top = A[c, y0, x0] * (1 - fx) + A[c, y0, x1] * fx
        bottom = A[c, y1, x0] * (1 - fx) + A[c, y1, x1] * fx
        return top * (1 - fy) + bottom * fy

    return te.compute((channels, *RESIZED), pixel)


def _resize(a):
    def along(line, resized):
        at = (np.arange(resized) + 0.5) * len(line) / resized - 0.5
        return np.interp(at, np.arange(len(line)), line)

    return np.apply_along_axis(along, 1, np.apply_along_axis(along, 2, a, RESIZED[1]), RESIZED[0])


def histogram(A):
    Zeros = te.compute((256,), lambda _: 0)
    return te.scatter(Zeros, A.shape, lambda y, x: (A[y, x].astype("int32"), 1), te.sum)


ROWS = [
    Row("unsharp mask, 3 planes", unsharp, float_image(3, H, W), _unsharp),
    Row("Gaussian 5x5, RGB bytes", gaussian, byte_image(H, W, 3), _binomial),
    Row("Harris corners", harris, float_image(H, W), _harris),
    Row(f"pyramid of {LEVELS} levels", pyramid, float_image(H, W), _pyramid),
    Row("bilinear resize to 720x1280, 3 planes", resize, float_image(3, H, W), _resize),
    Row(
        "histogram of bytes",
        histogram,
        byte_image(H, W),
        lambda a: np.bincount(a.ravel(), None, 256),
    ),
]

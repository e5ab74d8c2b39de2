"""The pipelines in OpenCV."""

import cv2
import numpy as np

from benchmarks.pipelines.filters import RADIUS
from benchmarks.pipelines.images import BOX, HARRIS_K, LEVELS, LUMA, RESIZED
from benchmarks.pipelines.stencils import STEPS

_EDGES = {"borderType": cv2.BORDER_REPLICATE}


def unsharp(a):
    out, (gray, blur), taps = np.empty_like(a), np.empty_like(a[:2]), np.float32(BOX)

    def call():
        cv2.addWeighted(a[0], LUMA[0], a[1], LUMA[1], 0, gray)
        cv2.scaleAdd(a[2], LUMA[2], gray, gray)
        cv2.sepFilter2D(gray, -1, taps, taps, blur, **_EDGES)
        cv2.divide(cv2.addWeighted(gray, 2, blur, -1, 0, blur), gray, blur)
        for plane, result in zip(a, out, strict=True):
            cv2.multiply(plane, blur, result)
        return out

    return call


def gaussian(a):
    out = np.empty_like(a)
    return lambda: cv2.GaussianBlur(a, (5, 5), 0, out, **_EDGES)


def harris(a):
    out = np.empty_like(a)
    return lambda: cv2.cornerHarris(a, 3, 3, HARRIS_K, out, **_EDGES)


def pyramid(a):
    levels = [None] * LEVELS  # the first call allocates them

    def call():
        source = a
        for n in range(LEVELS):
            source = levels[n] = cv2.pyrDown(source, levels[n], **_EDGES)
        return levels

    return call


def resize(a):
    out = np.empty((len(a), *RESIZED), a.dtype)

    def call():
        for plane, result in zip(a, out, strict=True):
            cv2.resize(plane, RESIZED[::-1], result, interpolation=cv2.INTER_LINEAR)
        return out

    return call


def histogram(a):
    return lambda: cv2.calcHist([a], [0], None, [256], [0, 256]).ravel()


def equalize(a):
    out = np.empty_like(a)
    return lambda: cv2.equalizeHist(a, out)


def median(a):
    out = np.empty_like(a)
    return lambda: cv2.medianBlur(a, 3, out)


def dilate(a):
    out, square = np.empty_like(a), np.ones((2 * RADIUS + 1,) * 2, np.uint8)
    return lambda: cv2.dilate(a, square, out, **_EDGES)


def demosaic(a):
    """OpenCV fills the outermost pixels in its own way, so thin padded strips redo them."""
    out = np.empty((*a.shape, 3), a.dtype)

    def strip(part):
        padded = cv2.copyMakeBorder(part, 2, 2, 2, 2, cv2.BORDER_REPLICATE)
        return cv2.demosaicing(padded, cv2.COLOR_BayerRGGB2RGB)[2:-2, 2:-2]

    def call():
        cv2.demosaicing(a, cv2.COLOR_BayerRGGB2RGB, out)
        out[0], out[-1] = strip(a[:2])[0], strip(a[-2:])[-1]
        out[:, 0], out[:, -1] = strip(a[:, :2])[:, 0], strip(a[:, -2:])[:, -1]
        return out

    return call


def integral(a):
    out = np.empty(np.add(a.shape, 1), np.int32)  # with a first row and column of zeros
    return lambda: cv2.integral(a, out, cv2.CV_32S)[1:, 1:]


def jacobi(a):
    planes, cross = np.empty((2, *a.shape), a.dtype), np.float32([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    cross /= 5

    def call():
        source = a
        for step in range(STEPS):
            source = cv2.filter2D(source, -1, cross, planes[step % 2], **_EDGES)
        return source

    return call

"""The pipelines in OpenCV."""

import cv2
import numpy as np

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


def jacobi(a):
    planes, cross = np.empty((2, *a.shape), a.dtype), np.float32([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    cross /= 5

    def call():
        source = a
        for step in range(STEPS):
            source = cv2.filter2D(source, -1, cross, planes[step % 2], **_EDGES)
        return source

    return call

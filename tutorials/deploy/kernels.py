"""Two kernels to ship. Each function returns the arguments of one, in C's order."""

import numpy as np

from loopwright import ops, te


def blur():
    """A 3 x 3 box blur of an image of any size, whose edge pixels repeat."""
    height, width = te.var("height"), te.var("width")
    Image = te.placeholder((height, width), name="image")

    def pixel(y, x):
        return Image[te.min(te.max(y, 0), height - 1), te.min(te.max(x, 0), width - 1)]

    def mean(y, x):
        return sum(pixel(y + dy, x + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)) / 9

    return [Image, te.compute((height, width), mean, name="blurred")]


def classify(rows, features):
    """A dense layer and a softmax. The weights go into the library, packed for its tiles."""
    X = te.placeholder((rows, features), name="x")
    Weights = te.constant(np.eye(10, features, dtype="float32"), name="weights")
    return [X, ops.softmax(ops.dense(X, Weights), name="odds")]

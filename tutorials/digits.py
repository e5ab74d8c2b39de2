"""Trains a small convolutional network to read handwritten digits, in plain NumPy style.

It needs `pip install scikit-learn`, which has the 1,797 images of 8 by 8 pixels.

    python tutorials/digits.py
"""

import numpy
from sklearn.datasets import load_digits

import loopwright as lw
import loopwright.numpy as np

EPOCHS, BATCH, RATE, MOMENTUM = 15, 64, 0.05, 0.9


# 1. The data: images, and labels as rows with a single 1. A fifth is kept for the test.
def load():
    digits = load_digits()
    order = numpy.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, :, :, None] / 16).astype("float32")
    labels = numpy.eye(10, dtype="float32")[digits.target[order]]
    cut = len(order) * 4 // 5
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def batches(images, labels, epoch):
    order = numpy.random.default_rng(epoch).permutation(len(images))
    for start in range(0, len(order) - BATCH + 1, BATCH):
        chosen = order[start : start + BATCH]
        yield images[chosen], labels[chosen]


# 2. The model is a dict of weights and a function. A convolution is a sum over sliding windows.
def initial_weights(seed=0):
    random = numpy.random.default_rng(seed)

    def layer(*shape):
        scale = (2 / numpy.prod(shape[:-1])) ** 0.5
        return np.array(random.normal(0, scale, shape), "float32"), np.zeros(shape[-1], "float32")

    return {"first": layer(3, 3, 1, 16), "second": layer(3, 3, 16, 32), "last": layer(128, 10)}


def convolve(x, filters, bias):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
    return np.einsum("nyxcij,ijcf->nyxf", windows, filters) + bias


def predict(weights, images):
    x = np.maximum(convolve(images, *weights["first"]), 0)  # 6 by 6 pixels are left
    x = np.maximum(convolve(x, *weights["second"]), 0)  # and then 4 by 4
    x = x.reshape(-1, 2, 2, 2, 2, 32).max(axis=(2, 4))  # of which each 2 by 2 block keeps one
    matrix, bias = weights["last"]
    return x.reshape(-1, 128) @ matrix + bias


def loss(weights, images, labels):
    scores = predict(weights, images)
    scores = scores - lw.stop_gradient(scores.max(axis=1, keepdims=True))
    return np.mean(np.log(np.exp(scores).sum(axis=1)) - (scores * labels).sum(axis=1))


def accuracy(weights, images, labels):
    return float(np.mean(predict(weights, images).argmax(axis=1) == labels.argmax(axis=1)))


# 3. One step of gradient descent with momentum. It changes the arrays in place, as NumPy code does.
def descend(weights, speeds, gradients):
    for name in weights:
        for weight, speed, gradient in zip(
            weights[name], speeds[name], gradients[name], strict=True
        ):
            speed[...] = MOMENTUM * speed - RATE * gradient
            weight += speed


@lw.jit  # compiles the loss, its gradient and the update into one native function
def step(weights, speeds, images, labels):
    gradients, value = lw.grad_and_loss(loss)(weights, images, labels)
    descend(weights, speeds, gradients)
    return value


# 4. The training loop is ordinary Python.
def train(step, weights, show=print):
    training, test = load()
    speeds = {name: tuple(map(np.zeros_like, layer)) for name, layer in weights.items()}
    for epoch in range(1, EPOCHS + 1):
        losses = [step(weights, speeds, *batch) for batch in batches(*training, epoch)]
        show(f"epoch {epoch:2}: loss {numpy.mean(losses):.4f}")
    show(f"test accuracy: {accuracy(weights, *test):.1%}")


if __name__ == "__main__":
    train(step, initial_weights())

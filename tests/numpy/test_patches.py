"""Under `grad`, a small write to a large array costs what it writes."""

import tracemalloc

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np

SHAPE = (70, 64)


def small_key(rng):
    i, j = (int(rng.integers(4)) for _ in range(2))
    keys = [(i, j), i, (slice(None), j), (slice(i, i + 2), slice(9, None, -2)), ([i, 1], [j, 0])]
    return keys[rng.integers(len(keys))]


def program(np, x, seed):
    rng, y = numpy.random.default_rng(seed), np.zeros(SHAPE, order="CF"[seed % 2])
    row, column, total = y[1], y.T[2], 0
    for _ in range(30):
        key, other, step = small_key(rng), small_key(rng), rng.integers(12)
        value = np.sin(np.sum(y[other]) + x[rng.integers(5)])
        if step < 4:
            y[key] = value * numpy.cos(numpy.arange(y[key].size)).reshape(y[key].shape)
        elif step < 7:
            y[key] += value
        elif step == 7:
            y[key] = 0.5
        elif step == 8:
            row[:5] = x * column[:5]
        elif step == 9:
            np.multiply(column, 0.9, out=column)
        else:
            total = total + np.sum((y if step == 10 else y[2, 1:]) ** 2)
    return total + np.sum(row * row) + np.sum(np.cos(y[:5])), y


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_means_what_it_does_in_numpy(seed):
    x, gradient = numpy.linspace(0.1, 1, 5), lw.grad(lambda x: program(np, x, seed)[0])

    def slopes(f):
        return [(f(x + step) - f(x - step)) / 2e-7 for step in numpy.eye(5) * 1e-7]

    found, y = lw.grad(lambda x: program(np, x, seed), has_aux=True)(x)
    numpy.testing.assert_allclose(y, program(numpy, x, seed)[1], 1e-9, 1e-9)
    numpy.testing.assert_allclose(found, slopes(lambda x: program(numpy, x, seed)[0]), 1e-4, 1e-4)
    second = lw.jvp(gradient, [x], [numpy.eye(5)[0]])[1]
    numpy.testing.assert_allclose(second, slopes(gradient)[0], 1e-4, 1e-3)


def test_an_array_that_outlives_the_gradient_is_ordinary():
    y = np.zeros(SHAPE)

    def f(x):
        y[0], y[1, 1] = x, 2 * x
        return y[1, 1]

    assert lw.grad(f)(3.0) == 2
    y[1] += 1
    assert y[:3, 1].tolist() == [3, 7, 0]


def test_filling_an_array_in_a_loop_keeps_no_copy_for_each_step():
    def f(x):
        y = np.zeros((len(x), 256))
        for i in range(1, len(x)):
            y[i] = y[i - 1] + x[i]
        return np.sum(y)

    tracemalloc.start()
    found, peak = lw.grad(f)(numpy.ones(400)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == [0, *range(399 * 256, 0, -256)]
    assert peak < 40 * 400 * 256 * 8

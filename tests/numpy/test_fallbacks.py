"""Functions that have no override, and so fall back to NumPy."""

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from tests.numpy.tracing import assert_same

X = numpy.array([3.0, 1.0, 2.0, 1.0])


def test_they_give_numpys_results_and_are_counted():
    np.fallbacks(clear=True)
    x = np.array(X)
    assert type(np.unique(x)) is np.ndarray
    assert_same(np.fft.rfft(x), numpy.fft.rfft(X))
    assert_same(np.unique(x, return_counts=True), numpy.unique(X, return_counts=True))
    assert np.gcd.reduce(np.array([12, 18])) == 6
    assert np.fallbacks() == {"numpy.unique": 2, "numpy.fft.rfft": 1, "numpy.gcd.reduce": 1}


def test_one_that_writes_its_argument_writes_ours():
    x = np.array(X)
    np.place(x[1:], x[1:] == 1, [7, 8])
    assert x.tolist() == [3, 7, 2, 8]


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("numpy.i0", np.i0),
        ("numpy.linalg.qr", lambda x: np.linalg.qr(x.reshape(2, 2) * 1j)),
        ("numpy.pad", lambda x: np.pad(x, 1, "mean")),
        ("numpy.place", lambda x: np.place(np.zeros(4), X > 1, x)),
        ("numpy.ndarray.view", lambda x: x.view("f4")),
    ],
)
def test_a_lost_derivative_raises_by_name(name, use):
    with pytest.raises(lw.LoopwrightError, match=f"{name} falls back"):
        lw.grad(lambda x: np.sum(use(x)))(X)


def test_one_that_gives_integers_needs_no_derivative():
    assert lw.grad(lambda x: x[np.searchsorted(x[1:3], 1.5)])(X).tolist() == [0, 1, 0, 0]


def test_one_runs_in_numpy_under_jit():
    compiled = lw.jit(lambda x: np.i0(x + 1) * 2)
    for x in (X, X / 2, X / 3):
        assert_same(compiled(x), numpy.i0(x + 1) * 2)


def test_one_whose_shape_depends_on_values_stays_right_under_jit():
    compiled = lw.jit(lambda x: np.unique(x).sum())
    assert [float(compiled(x)) for x in (X, X * 0 + 1, X)] == [6, 1, 6]

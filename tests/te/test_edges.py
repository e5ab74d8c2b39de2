import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, call, plainly

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
modes = pytest.mark.parametrize("mode", MODES)


def padded(X, mode, width):
    E = te.extend(X, mode)
    shape = [n + 2 * width for n in X.shape]
    return te.compute(shape, lambda *index: E(*(i - width for i in index)))


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


@modes
@pytest.mark.parametrize(("shape", "width"), [((1, 2), 1), ((2, 3), 2), ((3, 4), 3), ((1, 5), 11)])
def test_it_matches_numpy(mode, shape, width):
    X, x = te.placeholder(shape), numbered(*shape)
    np.testing.assert_array_equal(plainly([X, padded(X, mode, width)], x), np.pad(x, width, mode))


@modes
def test_symbolic_sizes(mode):
    X = te.placeholder((te.var("h"), te.var("w")))
    kernel = lw.compile(args := [X, padded(X, mode, 3)])
    for shape in [(1, 1), (2, 1), (3, 2), (4, 37)]:
        expected = np.pad(x := numbered(*shape), 3, mode)
        np.testing.assert_array_equal(call(kernel, args, x, shapes=[expected.shape]), expected)


@modes
def test_a_filter_needs_no_check_and_no_remainder_but_to_wrap(mode):
    X, x = te.placeholder((5, 40), name="X"), numbered(5, 40)
    E, k = te.extend(X, mode), te.reduce_axis((-2, 3), "k")
    Y = te.compute(X.shape, lambda i, j: te.sum(E[i, j + k], axis=k))
    assert "X[i, " in str(Y.op.body[0]) and ("%" in str(Y.op.body[0])) == (mode == "wrap")
    assert not lw.lower(te.create_schedule(Y.op), [X, Y]).checks
    wide = np.pad(x, [(0, 0), (2, 2)], mode)
    np.testing.assert_array_equal(
        automatically([X, Y], x), sum(wide[:, n : n + 40] for n in range(5))
    )


@modes
def test_indices_from_data(mode):
    X, At, x, at = te.placeholder((4,)), te.placeholder((41,), "int64"), numbered(4), range(-20, 21)
    Y = te.compute((41,), lambda i: te.extend(X, mode)[At[i]])
    np.testing.assert_array_equal(automatically([X, At, Y], x, at), np.pad(x, (20, 17), mode))


def test_the_value_takes_the_type_of_the_tensor():
    X = te.placeholder((2,), "uint8")
    Y = te.compute((4,), lambda i: te.extend(X, value=255)[i - 1])
    assert Y.dtype == "uint8" and plainly([X, Y], [1, 2]).tolist() == [255, 1, 2, 255]


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_call_with_nothing_to_repeat_fails(mode):
    X = te.placeholder((te.var("n"),))
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        lw.compile([X, padded(X, mode, 1)])(numbered(0))


def test_bad_arguments():
    X = te.placeholder((3, 0), name="X")
    for message, attempt in {
        "mode must be one of constant, edge": lambda: te.extend(X, "clamp"),
        "takes a tensor": lambda: te.extend(np.zeros(3)),
        "has no element for mode 'wrap'": lambda: te.extend(X, "wrap"),
        "takes 2 indices, got 1": lambda: te.extend(X)[0],
        "an index of X must be an integer": lambda: te.extend(X)[0.5, 0],
    }.items():
        with pytest.raises(lw.LoopwrightError, match=message):
            attempt()

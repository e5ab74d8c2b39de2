"""`in_place=`, and the operators that are scans, on a GPU."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from tests.cuda.support import automatically
from tests.support import integers

Y, y = te.placeholder((9, 64), name="Y"), integers(9, 64)


@pytest.mark.parametrize(
    ("New", "expected"),
    [
        (ops.add(Y, 1), y + 1),
        (ops.flip(Y), y[::-1, ::-1]),
        (ops.subtract(Y, ops.max(Y, 1, keepdims=True)), y - y.max(1, keepdims=True)),
        (te.scatter(Y, (64,), lambda j: ((0, j), 7)), np.r_[np.full((1, 64), 7), y[1:]]),
    ],
)
def test_an_update_in_place(New, expected):
    lw.compile([Y, New], "cuda", in_place={New: Y})(array := lw.nd.array(y, lw.cuda()))
    np.testing.assert_array_equal(array.numpy(), expected)


@pytest.mark.parametrize("k", [3, 64])
def test_top_k(k):
    _, positions = automatically([Y, *ops.top_k(Y, k)], y)
    np.testing.assert_array_equal(positions, np.argsort(-y, kind="stable")[:, :k])

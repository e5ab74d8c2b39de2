"""Every schedule that the rules offer must give the right answer, not only the fastest."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright import te
from loopwright.autotune.machine import Machine
from loopwright.autotune.space import Space
from tests.support import automatically, integers, matmul, python, run


def transposed_with_an_epilogue():
    A, W, k = te.placeholder((31, 26)), te.constant(integers(45, 31)), te.reduce_axis((0, 31))
    C = te.compute((26, 45), lambda i, j: te.max(te.sum(W[j, k] * A[k, i], axis=k) + j, 0))
    return [A, C], lambda a: np.maximum(a.T @ integers(45, 31).T + np.arange(45), 0)


def convolution():
    X, W = te.placeholder((5, 11, 23)), te.placeholder((7, 5, 3, 3))
    c, r, q = (te.reduce_axis((0, n)) for n in (5, 3, 3))
    Y = te.compute(
        (7, 9, 11), lambda o, y, x: te.sum(X[c, y + r, 2 * x + q] * W[o, c, r, q], axis=[c, r, q])
    )
    return [X, W, Y], lambda x, w: np.einsum(
        "cyxrq,ocrq->oyx", sliding_window_view(x, (3, 3), (1, 2))[:, :, ::2], w
    )


def farthest_coordinate():
    P, Q, k = te.placeholder((19, 40)), te.placeholder((35, 40)), te.reduce_axis((0, 40))
    D = te.compute((19, 35), lambda i, j: te.max(te.abs(P[i, k] - Q[j, k]), axis=k))
    return [P, Q, D], lambda p, q: abs(p[:, None] - q).max(2)


CONTRACTIONS = {
    "matmul": lambda: (matmul(53, 70, 67), np.matmul),
    "int16 matmul": lambda: (matmul(21, 17, 50, "int16"), np.matmul),
    "one row": lambda: (matmul(1, 90, 77), np.matmul),
    "transposed": transposed_with_an_epilogue,
    "convolution": convolution,
    "distances": farthest_coordinate,
}


@pytest.mark.parametrize("define", CONTRACTIONS.values(), ids=list(CONTRACTIONS))
def test_random_points_of_the_space_are_right(define):
    args, expected = define()
    inputs = [integers(*tensor.shape, dtype=tensor.dtype) for tensor in args[:-1]]
    space, rng = Space(te.Program(args), Machine(lw.target.Target(), 2)), random.Random(0)
    assert space.knobs
    for _ in range(6):
        choice = tuple(tuple(rng.randrange(len(x)) for x in k.values()) for k in space.knobs)
        s = space.schedule(space.candidate(choice))
        np.testing.assert_array_equal(run(s, args, *inputs), expected(*inputs), s.script())


def test_other_programs_are_parallel_and_vectorized():
    A, k = te.placeholder((300, 501)), te.reduce_axis((0, 501))
    Top = te.compute((300,), lambda i: te.max(A[i, k], axis=k))
    Gap = te.compute((300, 501), lambda i, j: Top[i] - A[i, j])
    Out = te.compute((300, 501), lambda i, j: Gap[i, j] * 2)
    space = Space(te.Program([A, Out]), Machine(lw.target.Target(), 2))
    text = str(lw.lower(space.schedule(space.candidate(())), [A, Out]))
    assert "parallel(" in text
    assert "vectorized(" in text
    a = integers(300, 501)
    np.testing.assert_array_equal(automatically([A, Out], a), (a.max(1)[:, None] - a) * 2)


def test_compile_does_not_import_the_learned_model():
    job = """
        import loopwright as lw, tests.support as support
        lw.compile(support.matmul(64, 64, 64))
        print("xgboost" in sys.modules)
    """
    assert python(job).strip() == "False"

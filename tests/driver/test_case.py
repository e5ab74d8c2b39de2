"""The check that every candidate must pass lets rounding through, and nothing else."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.driver.case import Case

X, W = te.placeholder((64, 128), name="X"), te.placeholder((128, 64), name="W")
Products = ops.matmul(ops.tanh(X), W)
OUTPUTS = {
    "masked": te.compute((64, 64), lambda i, j: te.if_then_else(j * 9 <= i, Products[i, j], -1e9)),
    "logarithms": ops.sum(ops.log(X), 1),
    "quantised": ops.cast(ops.multiply(Products, 1000.0), "int16"),
    "signs": ops.greater(ops.matmul(ops.multiply(X, 0.1), W), 0.0),
    "cancelling": ops.mean(ops.layer_norm(X), 1),
    "halves": ops.softmax(ops.cast(X, "float16")),
}


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=list(OUTPUTS))
def test_a_right_kernel_passes_and_a_few_wrong_elements_do_not(output):
    args = [X, W, output]
    case = Case.of(te.Program(args), None, seed=0)
    lw.compile(args)(*case.arguments)
    assert case.mismatch() is None
    flat = case.arguments[-1].reshape(-1)
    count, step = (1, 0.05) if flat.dtype.kind == "f" else (20, 50)
    flat[:count] = (
        ~flat[:count] if flat.dtype == bool else flat[:count] + step * (1 + abs(flat[0]) // 50)
    )
    assert f"{output.name}[0" in case.mismatch()


def test_a_program_that_is_always_nan_needs_inputs():
    program = te.Program([X, ops.sqrt(ops.subtract(X, 5.0))])
    with pytest.raises(lw.LoopwrightError, match="most of an output is NaN"):
        Case.of(program, None, seed=0)
    assert Case.of(program, {X: np.full(X.shape, 9)}, seed=0).compared == 64 * 128


def test_a_quotient_at_a_pole_may_be_any_size_but_no_other_may():
    A, B = te.placeholder((100,)), te.placeholder((100,))
    Gap = te.compute((100,), lambda i: A[i] - B[i])
    a = np.linspace(2, 3, 100, dtype=np.float32)
    a[7] = 1 + 2**-22
    program = te.Program([A, B, te.compute((100,), lambda i: 1 / Gap[i])])
    case = Case.of(program, {A: a, B: np.ones(100, np.float32)}, 0)
    case.arguments[2][:] = 1 / (a - 1)
    case.arguments[2][7] *= 8
    assert case.mismatch() is None
    case.arguments[2][8] *= 8
    assert "[8]" in case.mismatch()

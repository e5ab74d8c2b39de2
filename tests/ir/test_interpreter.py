import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.interpreter import interpret


def interpreted(*lines):
    head = "def f(A: float32[4, 4], B: out(float32[4])):"
    function, b = lw.ir.parse("\n    ".join([head, *lines])), np.zeros(4, "f4")
    interpret(function, dict(zip(function.params, [np.eye(4, dtype="f4"), b], strict=True)))
    return b.tolist()


def test_a_branch_that_is_not_taken_is_not_evaluated():
    assert interpreted("for i in vectorized(4): B[i] = A[i + 1, 1] if i < 3 else 5.0") == [
        1,
        0,
        0,
        5,
    ]


def test_vectors_run_lane_by_lane_under_their_mask():
    lanes = "ramp(0, 1, 8)"
    assert interpreted(f"if {lanes} < broadcast(4, 8): B[{lanes}] = A[ramp(0, 5, 8)]") == [1] * 4


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["for i in range(4): B[i] = A[0, i + 1]"], r"reads A\[0, 4\], outside(.|\n)*At: i = 3"),
        (["for i in range(4): B[i - 1] = 0.0"], r"writes B\[-1\], outside"),
        (["for i in range(3): B[i] = 0.0"], r"B\[3\] is never written"),
        (["T = allocate(float32[2])", "T[0] = 0.0", "B[0] = T[1]"], "which nothing has written"),
        (["for i in parallel(8): B[i // 2] = 0.0"], r"race: it writes B\[0\], which iteration 0"),
        (["B[0] = 0.0", "for i in vectorized(3): B[i + 1] = B[i]"], r"race: it reads B\[1\]"),
        (["B[checked(4, 4)] = 0.0"], r"4 is not in \[0, 4\)"),
    ],
)
def test_a_fault_is_reported_with_its_place(lines, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        interpreted(*lines)


def test_a_buffer_inside_a_parallel_loop_is_private():
    body = ["T = allocate(float32[1])", "T[0] = A[i, i]", "B[i] = T[0]"]
    assert interpreted("for i in parallel(4):", *(f"    {line}" for line in body)) == [1] * 4

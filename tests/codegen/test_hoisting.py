"""What a loop does not change is computed before it, but only where the loop would compute it."""

import textwrap

import numpy as np
import pytest

import loopwright as lw
from tests.support import fenced

HEAD = "def f(A: float32[{}], N: int64[1], B: out(float32[8])):\n"


def built(body, length=2):
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return lw.build(lw.ir.parse(HEAD.format(length) + body))


def result(body, a, count=0):
    b = np.zeros(8, np.float32)
    built(body, len(a))(fenced(np.array(a, np.float32)), np.array([count]), b)
    return b.tolist()


def test_a_division_of_loads_leaves_both_loops():
    source = built("""
        for i in range(2):
            for j in range(4):
                B[i * 4 + j] = A[0] / A[1]
        """).get_source()
    assert source.index("fdiv") < source.index("phi")


@pytest.mark.parametrize(
    "inner",
    [
        "for j in range(index(N[0])):\n        B[i] = A[1]",
        "if index(N[0]) > i:\n        B[i] = A[1]",
        "B[i] = A[1] if index(N[0]) > i else 0.0",
    ],
)
def test_a_load_that_never_runs_is_not_hoisted(inner):
    body = f"for i in range(8):\n    {inner}"
    assert result(body, [5]) == [0] * 8  # A[1] is in a protected page
    assert result(body, [5, 7], 8) == [7] * 8


def test_a_load_stays_in_a_loop_that_writes_its_buffer():
    body = """
        for i in range(7):
            for j in range(2):
                B[i + 1] = B[0] + A[0]
            B[0] = B[i + 1]
        """
    assert result(body, [2]) == [14, 2, 4, 6, 8, 10, 12, 14]

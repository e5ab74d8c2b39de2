import textwrap

import loopwright as lw
from loopwright import te
from tests.support import matmul


def test_loops_read_like_python():
    A, B, C = matmul(4, 5, 6)
    s = te.create_schedule(C.op)
    s[C].parallel(C.op.axis[0])
    assert str(lw.lower(s, [A, B, C], name="matmul")) == textwrap.dedent("""\
        def matmul(A: float32[4, 5], B: float32[5, 6], C: out(float32[4, 6])):
            for i in parallel(4):
                for j in range(6):
                    C.acc = registers(float32[()])
                    C.acc[()] = 0.0
                    for k in range(5):
                        C.acc[()] = C.acc[()] + A[i, k] * B[k, j]
                    C[i, j] = C.acc[()]""")


def test_parentheses_follow_the_structure():
    A = te.placeholder((3,), name="A")
    assert str(A[0] - (A[1] - A[2])) == "A[0] - (A[1] - A[2])"
    assert str((A[0] + A[1]) * -A[2]) == "(A[0] + A[1]) * -A[2]"


def test_shared_subexpressions_keep_the_text_short():
    value = te.placeholder((1,), name="A")[0]
    for _ in range(200):
        value = value * value
    assert len(str(value)) < 10_000

"""Large programs compile, and those past a stated limit get a clear refusal."""

from itertools import pairwise

import numpy as np
import pytest

import loopwright as lw
from benchmarks.scaling import PLACES, long_chain
from loopwright import te
from tests.support import chain, plainly, run


@pytest.mark.parametrize("place", PLACES)
def test_hundreds_of_chained_stages(place):
    s, args = long_chain(250, place)
    np.testing.assert_array_equal(run(s, args, np.zeros((4, 16))), 250)


def test_an_expression_thousands_deep():
    A = te.placeholder((3,), "int32")
    B = te.compute((3,), lambda i: sum((A[i] * n for n in range(3000)), A[i]))
    assert plainly([A, B], [0, 1, 2]).tolist() == [0, 4498501, 8997002]
    text = str(lw.lower(te.create_schedule(B), [A, B]))
    assert str(lw.ir.parse(text)) == text


def test_loops_nested_almost_to_the_limit():
    tensors = [te.placeholder((5,))]
    for _ in range(48):
        tensors.append(te.compute((5,), lambda i: tensors[-1][i] + tensors[-1][4 - i] * 0))
    s = te.create_schedule(tensors[-1].op)
    for producer, reader in pairwise(tensors[1:]):
        s[producer].compute_at(s[reader], s[reader].split(reader.op.axis[0], nparts=2)[1])
    assert "llvm" in lw.build(s, [tensors[0], tensors[-1]]).get_source()


def huge_expression():
    A = te.placeholder((1,))
    te.compute((1,), lambda i: sum(A[i] * float(n) for n in range(40_000)))


def huge_unrolling():
    A, _, C = chain(10**6)
    s = te.create_schedule(C.op)
    s[C].unroll(C.op.axis[0])
    lw.build(s, [A, C])


def huge_buffer():
    Huge = te.compute((2**25, 2**25), lambda i, j: i + j)
    plainly([te.compute((1,), lambda i: Huge[i, i])])


def deep_nest():
    Row = te.compute((te.var("n"),), lambda i: i)
    s = te.create_schedule(Row.op)
    for _ in range(101):
        s[Row].split(s[Row].loops[0], 2)
    lw.build(s, [Row])


@pytest.mark.parametrize(
    ("excess", "message"),
    [
        (lambda: te.placeholder((1,) * 33), "33 dimensions, and the limit is 32"),
        (lambda: te.placeholder((2**30, 2**30)), "more than 2"),
        (huge_expression, "over 100,000 distinct parts"),
        (huge_unrolling, "1,000,000 statements, and the limit is 8,192"),
        (huge_buffer, "bytes of memory, and the limit is"),
        (deep_nest, "nest over 100 deep"),
    ],
)
def test_a_limit_is_named(excess, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        excess()


@pytest.mark.parametrize("place", ["at the root", "in one loop"])
def test_a_long_chain_with_parallel_loops(place):
    s, args = long_chain(70, place)
    for stage in s.stages[1:]:
        stage.parallel(stage.loops[0])
    np.testing.assert_array_equal(run(s, args, np.zeros((4, 16))), 70)

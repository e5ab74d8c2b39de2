import math

import numpy as np
import pytest

from loopwright import ops, te
from tests.ops.support import check, refused, stages, tensor
from tests.support import automatically, integers


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (5, 4, 2)),
    ],
)
def test_matmul(left, right):
    a, b = integers(*left), integers(*right, seed=1)
    check(ops.matmul, [a, b], a @ b, automatically)


def test_dense_with_a_symbolic_batch():
    x, w, b = integers(2, 5, 7), integers(19, 7), integers(19)
    check(ops.dense, [x, w, b], x @ w.T + b, automatically, [(te.var(), 5, 7), (19, 7), (19,)])


def test_products_of_halves_do_not_overflow_on_the_way():
    a, b = np.array([[300, 300]], "float16"), np.array([[300, -299]], "float16")
    check(ops.dense, [a, b], np.array([[300]], "float16"))
    check(lambda a, b: ops.einsum("ij,ij,ij->", a, a, b), [a / 2, b], np.float16(22500))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("i...i -> ...i", [(3, 2, 3)]),
        ("i,j", [(2,), (3,)]),
        (",aB", [(), (2, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,ij->i", [(3, 1), (1, 4)]),
        ("ij,kl->i", [(2, 3), (4, 5)]),
        ("ij,jk,kl,l->i", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("bi,bij,bj->b", [(1, 3), (2, 3, 4), (2, 1)]),
    ],
)
def test_einsum(subscripts, shapes):
    arrays = [integers(*shape, seed=n) for n, shape in enumerate(shapes)]
    check(lambda *x: ops.einsum(subscripts, *x), arrays, np.einsum(subscripts, *arrays))


def test_einsum_meets_the_vector_first():
    M = tensor(50, 50)
    for op in stages(ops.einsum("ij,jk,kl,l->i", M, M, M, tensor(50))).values():
        assert math.prod(int(x.extent) for x in op.axis + op.reduce_axis) == 50 * 50


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "needs 1 operands, got 2"),
        ("i,jk", "'i' does not fit"),
        ("i1,jk", "must be made of letters"),
        ("ij,ij", "the extent of 'i': 3 is not 2"),
        ("ii,jk", "the extent of 'i': 3 is not 2"),
        ("ij,jk->z", "has 'z' but no operand does"),
        ("ij,jk->ii", "has 'i' twice"),
        ("...j,jk->k", "needs an ellipsis"),
    ],
)
def test_bad_subscripts(subscripts, message):
    with refused(f"^ops.einsum: .*{message}"):
        ops.einsum(subscripts, tensor(2, 3), tensor(3, 4))


def test_bad_shapes():
    with refused("^ops.matmul: .* summed over: 1 is not 3"):
        ops.matmul(tensor(2, 1), tensor(3, 4))
    with refused("^ops.matmul: .* do not broadcast"):
        ops.matmul(tensor(2, 3, 3), tensor(4, 3, 3))
    with refused(r"^ops.dense: W of shape \(3,\) must have the dimensions \(out, in\)"):
        ops.dense(tensor(2, 3), tensor(3, name="W"))

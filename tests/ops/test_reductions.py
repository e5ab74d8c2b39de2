import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from tests.ops.support import check, normal, refused, tensor
from tests.support import automatically, integers, plainly, run


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "min", "max", "var", "any", "all"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), ((-1, 0), True), ((), False)])
def test_reductions(name, axis, keepdims):
    x = integers(2, 3, 4)
    expected = getattr(np, name)(x, axis, keepdims=keepdims)
    check(lambda x: getattr(ops, name)(x, axis, keepdims), [x], expected)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8"])
def test_small_integers_add_up_in_64_bits(dtype):
    x = np.full(300, 100, dtype)
    check(ops.sum, [x], x.sum())


def test_halves_accumulate_in_float32():
    x = np.full(3000, 100, "float16")
    check(ops.mean, [x], np.float16(100))
    check(ops.cumsum, [x / 100], np.arange(1, 3001).astype("float16"))


def test_variance_far_from_zero_with_a_symbolic_count():
    x = normal(3, 20) + 1000
    expected = x.astype("float64").var(1, ddof=1).astype("float32")
    check(lambda x: ops.var(x, 1, ddof=1), [x], expected, automatically, [(3, te.var())], 1e-4)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize(("axis", "runner"), [(None, plainly), (0, plainly), (-1, automatically)])
def test_the_first_extreme_or_nan_wins(name, axis, runner):
    inf, nan = np.inf, np.nan
    x = np.array([[1, 3, 3, 1], [-inf] * 4, [inf] * 4, [0, nan, inf, nan]], "float32")
    check(lambda x: getattr(ops, name)(x, axis), [x], getattr(np, name)(x, axis), runner)


def test_ties_do_not_depend_on_the_schedule():
    X = tensor(8, dtype="int32")
    Y = ops.argmax(X)
    s = te.create_schedule(Y)
    outer, inner = s[Y].split(Y.op.reduce_axis[0], 4)
    s[Y].reorder(inner, outer)
    assert run(s, [X, Y], [0, 0, 0, 7, 7, 0, 0, 0]) == 3


@pytest.mark.parametrize(("shape", "axis"), [((2, 3), None), ((2, 5, 3), 1), ((2, 0), -1)])
def test_cumsum(shape, axis):
    x = integers(*shape, dtype="int32")
    check(lambda x: ops.cumsum(x, axis), [x], np.cumsum(x, axis))
    symbolic = [[te.var() for _ in shape]]
    check(lambda x: ops.cumsum(x, axis), [x], np.cumsum(x, axis), automatically, symbolic)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_a_symbolic_axis_with_nothing_to_choose_fails_the_call(name):
    X = tensor(te.var("rows"), te.var("n"))
    kernel, x = lw.compile([X, getattr(ops, name)(X, 1)]), integers(3, 5)
    np.testing.assert_array_equal(kernel(x), getattr(np, name)(x, 1))
    assert kernel(x[:0]).shape == (0,)
    with refused(r"has shape \(rows, n\)"):
        kernel(x[:, :0])


def test_bad_axes():
    with refused("ops.sum: axis 2 is out of range for 2 dimensions"):
        ops.sum(tensor(2, 3), 2)
    with refused("ops.mean: .* name one dimension twice"):
        ops.mean(tensor(2, 3), (1, -1))
    with refused("ops.argmax: .* has no element"):
        ops.argmax(tensor(2, 0), 1)
    with refused("ops.max: x must be a tensor, got 3"):
        ops.max(3)

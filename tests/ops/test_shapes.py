import itertools
import math

import numpy as np
import pytest

from loopwright import ops, te
from tests.ops.support import check, refused, stages, tensor
from tests.support import automatically, plainly


def counting(*shape):
    return np.arange(math.prod(shape), dtype="int32").reshape(shape)


# Each is called with NumPy and with `ops`, on a constant shape and on a symbolic one.
CALLS = {
    "reshape": lambda m, x: m.reshape(x, (-1, x.shape[0], 2)),
    "transpose": lambda m, x: m.transpose(x, (1, -1, 0)),
    "reverse": lambda m, x: m.transpose(x),
    "squeeze": lambda m, x: m.squeeze(m.expand_dims(x, (0, -1, 2)), (0, 2)),
    "broadcast_to": lambda m, x: m.broadcast_to(m.expand_dims(x, 2), (2, *x.shape[:2], 5, 4)),
    "concatenate": lambda m, x: m.concatenate([x, m.flip(x), m.flip(x, 0)], 1),
    "stack": lambda m, x: m.stack([x, m.negative(x), m.flip(x, (0, 2))], -2),
    "split": lambda m, x: m.split(x, 2, -1)[1],
    "split at": lambda m, x: m.concatenate(m.split(x, [1, -1, 9], 1)[::-1], 1),
    "tile": lambda m, x: m.tile(x, (2, 1, 2, 3)),
    "tile the last": lambda m, x: m.tile(x, 2),
    "repeat": lambda m, x: m.repeat(x, 3, 1),
    "repeat flat": lambda m, x: m.repeat(x, 2),
    "pad": lambda m, x: m.pad(x, (1, 2)),
    "edge": lambda m, x: m.pad(x, [(0, 0), (2, 1), (0, 5)], "edge"),
    "reflect": lambda m, x: m.pad(x, [(1, 0), (7, 6), (3, 2)], "reflect"),
    "symmetric": lambda m, x: m.pad(x, [(1, 0), (7, 6), (3, 2)], "symmetric"),
    "wrap": lambda m, x: m.pad(x, [(1, 0), (7, 6), (3, 2)], "wrap"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_shape_operators_agree_with_numpy(call):
    x = counting(2, 3, 4)
    check(lambda x: call(ops, x), [x], call(np, x))
    check(lambda x: call(ops, x), [x], call(np, x), automatically, [(te.var(), te.var("m"), 4)])


@pytest.mark.parametrize(
    ("old", "new"), [((), (1, 1)), ((1, 1), ()), ((6, 1, 4), (4, 6)), ((2, 0, 3), (0, 5))]
)
def test_reshape(old, new):
    check(lambda x: ops.reshape(x, new), [counting(*old)], counting(*new))


def test_reshape_divides_only_what_it_merges():
    n = te.var("n")
    assert "//" not in str(stages(ops.reshape(tensor(n, 6), (n, 1, 2, -1)))["reshape"].body)
    assert ops.flatten(tensor(n, 3, 4, 5), 1, 2).shape == (n, 12, 5)


@pytest.mark.parametrize(
    "key", [np.s_[1], np.s_[..., None, -1], np.s_[::-1, 9:0:-2], np.s_[-9:1, None, 3:1]], ids=str
)
def test_strided_slice(key):
    x = counting(3, 5)
    check(lambda x: ops.strided_slice(x, key), [x], x[key])
    check(lambda x: ops.strided_slice(x, key), [x], x[key], shapes=[(te.var(), te.var("m"))])


def test_slices_have_the_length_of_python_slices():
    ends = [None, -7, -5, -1, 0, 2, 5, 7]
    for key in itertools.starmap(slice, itertools.product(ends, ends, [1, 2, -1, -3])):
        assert ops.strided_slice(tensor(5), key).shape == (len(range(5)[key]),)


def test_symbolic_slices_of_one_length_match():
    def difference(x):
        return ops.subtract(ops.strided_slice(x, np.s_[1:]), ops.strided_slice(x, np.s_[:-1]))

    x = counting(6) ** 2
    check(difference, [x], np.diff(x), shapes=[(te.var(),)])


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_take_wraps_negative_indices(axis):
    x, indices = counting(3, 4), np.array([[0, -1], [2, -3]])
    check(lambda x, i: ops.take(x, i, axis), [x, indices], np.take(x, indices, axis), automatically)


@pytest.mark.parametrize("index", [3, -4])
def test_take_out_of_range_fails_the_call(index):
    X, Indices = tensor(3), tensor(1, dtype="int8")
    with refused("out of range"):
        plainly([X, Indices, ops.take(X, Indices)], np.zeros(3), [index])


def test_full_and_the_value_of_a_border():
    check(lambda: ops.full((2, 3), 0.1, "float64"), [], np.full((2, 3), 0.1), tolerance=0)
    check(lambda x: ops.pad(x, 1, value=7), [counting(2)], np.array([7, 0, 1, 7], "int32"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.reshape(x, (4, -1)), "reshape: .* 6 elements"),
        (lambda x: ops.reshape(x, (-1, -1)), "reshape: .* one -1"),
        (lambda x: ops.reshape(tensor(te.var()), (2, -1)), "reshape: .* n elements"),
        (lambda x: ops.squeeze(x, 0), "squeeze: axis 0 .* extent 1"),
        (lambda x: ops.transpose(x, [0]), "transpose: .* each dimension"),
        (lambda x: ops.broadcast_to(x, (3,)), "broadcast_to: .* does not broadcast"),
        (lambda x: ops.concatenate([x, tensor(2, 4)]), "concatenate: .* only along axis 0"),
        (lambda x: ops.stack(x), "stack: expected a list"),
        (lambda x: ops.split(x, 2, 1), "split: .* no 2 equal parts"),
        (lambda x: ops.strided_slice(x, (0, 0, 0)), "strided_slice: 3 indices are too many"),
        (lambda x: ops.strided_slice(x, -3), "strided_slice: index -3 is out of range"),
        (lambda x: ops.pad(x, 1, "mean"), "pad: mode must be one of constant, edge, reflect"),
        (lambda x: ops.pad(x, -9), "pad: cannot pad .* by -9"),
        (lambda x: ops.take(x, x), "take: indices must be integers"),
    ],
)
def test_bad_input(call, message):
    with refused(f"^ops.{message}"):
        call(tensor(2, 3))

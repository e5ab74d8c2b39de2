"""What shares memory with what, when arrays are traced: as in NumPy."""

import copy
import itertools

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from tests.numpy.tracing import assert_same, replayed, traced

X = numpy.array([0.5, -1.0, 2.0])


def cube():
    return numpy.arange(24.0).reshape(2, 3, 4)


GIVEN = {
    "row-major": cube,
    "column-major": lambda: numpy.asfortranarray(cube()),
    "permuted": lambda: cube().transpose(1, 0, 2),
    "with gaps": lambda: cube()[:, :2],
    "backwards": lambda: cube()[::-1, ::-1, ::-1],
}
MADE = [
    *("x", "x * 2", "np.sin(x.T)", "x.T + x.T[0]", "np.where(x > 3, x, 0)", "x.T.clip(1, 9)"),
    *("x.T.copy()", "x.copy('F')", "np.copy(x.T)", "copy.deepcopy(x.T)", "np.array(x)"),
    *("x.T.astype('f4')", "x.astype('f4', order='C')", "np.zeros_like(x.T) + x.T"),
    *("np.full_like(x, x[0, 0, 1])", "np.asfortranarray(x)", "np.ascontiguousarray(x[1:])"),
    *("np.concatenate([x.T, x.T])", "np.sum(x.T, 1)", "np.cumsum(x, 1)", "np.sort(x.T)"),
    *("x[:, [1, 0, 1]]", "np.einsum('ijk,ljk->ki', x, x)", "np.delete(x, [0, 2], 2)"),
    *("np.vecdot(x, x)", "x[..., None] @ x[..., None, :]", "x @ x.mT"),
    "assigned(np.zeros(x.shape, order='F'), x)",
]
SEEN = ["y.reshape(-1)", "y.T.reshape(-1)", "y.ravel()", "y.reshape(-1, y.shape[-1])"]


def assigned(target, x):
    target[...] = x
    return target


@pytest.mark.parametrize("made", MADE)
def test_a_reshape_is_a_view_when_numpys_is(made):
    for given, seen in itertools.product(GIVEN.values(), SEEN):

        def write(x, module=np, seen=seen):
            y = eval(made, {**globals(), "np": module, "copy": copy, "x": x})
            assigned(eval(seen), -1)
            return x, y

        wanted = write(given(), numpy)
        assert_same(traced(write, given()), wanted, 1e-6)
        assert_same(lw.vjp(write, given())[0], wanted, 1e-6)


def test_a_function_of_rows_is_called_once_for_each():
    rows = []
    lw.vjp(lambda x: np.apply_along_axis(lambda r: rows.append(r) or r * 2, 0, x.T), cube())
    assert len(rows) == 6


def test_a_replay_follows_the_strides_of_each_call():
    def write(x):
        y = x * 2
        y.reshape(-1)[0] = -1
        return y

    def read(x):
        return x.reshape(-1) * 2

    writing, reading = lw.jit(write), lw.jit(read)
    for given in [cube, GIVEN["column-major"]] * 2:
        assert_same([writing(given()), reading(given())], [write(given()), read(given())])
    assert (len(writing.graphs), len(reading.graphs)) == (2, 2)


def test_as_strided_follows_the_strides_of_each_call():
    def pairs(x):
        return np.lib.stride_tricks.as_strided(x, (2, 2), (x.strides[-1], 8)) * 1

    compiled = lw.jit(pairs)
    for given in [cube, GIVEN["column-major"], lambda: cube()[..., ::2]] * 2:
        assert_same(compiled(given()), pairs(given()))
    with pytest.raises(lw.LoopwrightError, match="reaches outside"):
        lw.vjp(pairs, cube()[..., ::2])


def imported(make):
    plain = X.copy()
    return make(plain), plain


def exported(make):
    ours = np.array(X)
    return ours, make(ours)


@pytest.mark.parametrize(
    "pair",
    [
        lambda: imported(lambda x: x),
        lambda: imported(lambda x: numpy.broadcast_to(x, 3)),
        lambda: imported(np.asarray),
        lambda: imported(np.ravel),
        lambda: imported(np.from_dlpack),
        lambda: exported(numpy.asarray),
        lambda: exported(numpy.from_dlpack),
        lambda: exported(lambda x: x.view("f8")),
    ],
)
def test_a_write_through_an_alias_does_not_spoil_a_gradient(pair):
    def loss(x, scale, alias):
        total = np.sum(x * x * scale)
        alias[:] = 0
        return total

    array, alias = pair()
    assert_same(lw.grad(loss)(array, X, alias), 2 * X * X)
    array, alias = pair()
    assert_same(lw.grad(loss)(X, array, alias), 2 * X * X)
    array, alias = pair()
    _, pullback = lw.vjp(lambda x: np.sum(x * x * array), X)
    alias[:] = 0
    assert_same(pullback(1.0)[0], 2 * X * X)
    assert not array.any()


PAIRS = [
    lambda: imported(np.asarray),
    lambda: imported(lambda x: np.asarray(x[:])),
    lambda: imported(lambda x: np.reshape(x, (1, 3))[0]),
    lambda: imported(np.from_dlpack),
    lambda: exported(numpy.asarray),
    lambda: exported(lambda x: x.view("f8")),
]


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_shared_memory_takes_known_values_and_refuses_derivatives(pair, is_inside):
    made = pair()

    def loss(v, is_stopped):
        array, alias = pair() if is_inside else made
        before = np.sum(array * v)
        array[0] = lw.stop_gradient(v) if is_stopped else v
        alias[1] = 7
        return before + v * (alias[0] + array[1])

    assert lw.grad_and_loss(loss)(2.0, True) == (1.5 + 9, 3 + 18)
    with pytest.raises(lw.LoopwrightError, match="shares its memory"):
        lw.grad(loss)(2.0, False)


@pytest.mark.parametrize("pair", PAIRS[:3] + PAIRS[4:5])
def test_memory_whose_other_names_are_gone_takes_derivatives(pair):
    def loss(v):
        array = pair()[0]
        head, tail = array[:1], array[1:]
        tail[0] = v * v
        return np.sum(array) + head[0]

    assert lw.grad_and_loss(loss)(3.0) == (6, 12)


def test_a_view_by_numpy_of_what_the_tape_has_follows_the_array():
    scale = np.array(X)

    def loss(x):
        total = np.sum(x * scale)
        scale.view("i8")[:] = 0
        return total + np.sum(x * scale)

    assert_same(lw.grad(loss)(X), X)


@pytest.mark.parametrize("module", [numpy, np])
@pytest.mark.parametrize("size", [3, 100_000])
def test_an_argument_may_not_be_read_once_the_original_has_changed(module, size):
    def loss(x):
        original[0] += 1
        return np.sum(x * x)

    original = module.ones(size)
    for derive in (lw.grad(loss), lambda x: lw.vjp(loss, x), lambda x: lw.jvp(loss, (x,), (x,))):
        with pytest.raises(lw.LoopwrightError, match="under another name"):
            derive(original)


def test_an_alias_may_be_made_after_the_tape_has_the_array():
    scale = np.array(X)

    def loss(x):
        total = np.sum(x * scale)
        numpy.asarray(scale)[:] = 0
        return total

    assert_same(lw.grad(loss)(X), X)
    assert not scale.any()


@pytest.mark.parametrize("other", [[[[1.0]], [[2.0]]], [[1.0, 2.0]], ((1.0,), (2.0,), (3.0,))])
def test_a_list_has_its_part_in_the_layout_of_a_result(other):
    def f(module, x):
        results = x.T + other, module.where(other, x.T, 0.0)
        for y in results:
            y.reshape(-1)[1] = 7  # it is lost if the reshape is a copy
        return results

    x = numpy.arange(6.0).reshape(2, 3)
    for ours, theirs in zip(replayed(f, np, x), f(numpy, x), strict=True):
        assert ours.tolist() == theirs.tolist()

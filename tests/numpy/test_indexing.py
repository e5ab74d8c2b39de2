"""Reading and writing by index, and through views, against NumPy."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import loopwright as lw
import loopwright.numpy as np
from tests.numpy.tracing import assert_same, traced

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
VIEWS = {
    "transpose": lambda x: x.T,
    "flatten": lambda x: x.reshape(-1),
    "ravel": lambda x: x.ravel(),
    "flip": lambda x: x[..., None][::-1],
    "roll axes": lambda x: x[None].swapaxes(0, -1),
}


def numbered(shape, start=0.0):
    return numpy.asarray(start + numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape))


@st.composite
def keys(draw, shape):
    """Any mixture of basic and advanced indices, which NumPy may refuse."""
    items, axis = [], 0
    for kind in draw(st.lists(st.sampled_from("isnealmbz"), max_size=len(shape) + 1)):
        extent = shape[axis] if axis < len(shape) else 1
        positions = st.integers(-extent, max(extent - 1, 0))
        lengths = st.sampled_from([(2,), (1,), (3, 1), (0,)])
        span = draw(st.integers(1, 2)) if kind == "m" else int(kind in "isalz")
        strategy = {
            "i": positions,
            "s": st.slices(extent),
            "n": st.none(),
            "e": st.just(...),
            "a": arrays.arrays(int, lengths, elements=positions),
            "z": arrays.arrays(int, (), elements=positions),
            "l": st.lists(positions, max_size=2),
            "m": arrays.arrays(bool, shape[axis : axis + span]),
            "b": st.booleans(),
        }
        items.append(draw(strategy[kind]))
        axis += span
    return tuple(items)


@given(st.data(), SHAPES)
def test_reading_matches_numpy(data, shape):
    x, key = numbered(shape), data.draw(keys(shape))
    ours = tuple(np.array(item) if type(item) is numpy.ndarray else item for item in key)
    try:
        wanted = x[key]
    except (IndexError, DeprecationWarning) as error:
        with pytest.raises(type(error)):
            np.array(x)[ours]
        return
    assert_same(np.array(x)[ours], wanted)
    assert_same(traced(lambda x: x[key], x), wanted)  # the trace captures the arrays of the key
    counts = numpy.bincount(numpy.ravel(wanted).astype(int), minlength=x.size).reshape(shape)
    assert_same(lw.grad(lambda x: x[ours].sum())(x), counts.astype(float))


@given(st.data(), SHAPES)
def test_writing_through_views_matches_numpy_and_has_its_derivative(data, shape):
    steps, view = [], numbered(shape)
    for _ in range(data.draw(st.integers(0, 3))):
        key = data.draw(arrays.basic_indices(view.shape, allow_newaxis=True))
        step = data.draw(st.sampled_from([lambda x, key=key: x[key], *VIEWS.values()]))
        if type(step(view)) is numpy.ndarray:
            steps, view = [*steps, step], step(view)
    key = data.draw(keys(view.shape))
    try:
        target = numpy.shape(view[key])
    except (IndexError, DeprecationWarning):
        key, target = ..., view.shape
    extents = [data.draw(st.sampled_from([n, n, 1])) for n in target]
    x, new = numbered(shape), numbered(extents[data.draw(st.integers(0, len(target))) :], 100.0)

    def write(x, new):
        whole = view = x.copy()
        for step in steps:
            view = step(view)
        view[key] = new
        view *= 2
        return whole, view

    wanted = write(x, new)
    assert_same(write(np.array(x), np.array(new)), wanted)
    assert_same(traced(write, x, new), wanted)
    assert_same(traced(lambda new: write(np.array(x.tolist()).reshape(shape), new), new), wanted)
    assert_same(lw.jvp(write, (x, new), (x, new))[1], wanted)  # as it is linear
    gx, gnew = lw.grad(lambda x, new: (write(x, new)[0] ** 2).sum() / 2, [0, 1])(x, new)
    assert (gx * x).sum() + (gnew * new).sum() == pytest.approx((wanted[0] ** 2).sum())


def test_an_element_is_a_copy_and_a_row_is_a_view():
    def f(x):
        element, row = x[0, 0], x[1]
        element += 5
        row += x[0]
        return x

    x = numbered((2, 3))
    assert_same(traced(f, x), f(x.copy()))


def test_a_value_that_the_tape_holds_survives_a_later_write():
    def f(x):
        scale = np.ones(2)
        total = (x * scale).sum()
        scale[0] = 100
        return total + (x * scale).sum()

    assert lw.grad(f)(np.zeros(2)).tolist() == [101, 2]


def test_masked_updates_and_traced_positions():
    def f(x, start):
        x[x < 0] = 0.5
        x[x > 1] *= x[0]
        is_small = x < 0.7
        x[is_small] = 1 - x[is_small] * 3
        row = x.reshape(4, 2)[start]
        row += 1
        return x, x[start : start + 2]

    x = numpy.random.default_rng(0).normal(size=8)
    assert_same(traced(lambda x, start: f(x, start[()]), x, numpy.array(1)), f(x.copy(), 1))


@pytest.mark.parametrize(
    ("key", "new", "error"),
    [
        (3, 0, IndexError),
        ((0, 0, 0), 0, IndexError),
        ([0, 5], 0, IndexError),
        (1.5, 0, IndexError),
        ([True], 0, IndexError),
        (([0, 1], [0, 1, 2]), 0, IndexError),
        (0, [1, 2], ValueError),
    ],
)
def test_bad_assignments_raise_what_numpy_does(key, new, error):
    for run in (lambda f, x: f(x), lambda f, x: f(np.array(x)), traced):
        with pytest.raises(error):
            run(lambda x: x.__setitem__(key, new), numbered((2, 3)))


def test_views_that_repeat_elements_are_read_only():
    for run in (lambda f, x: f(np.array(x)), traced):
        with pytest.raises(ValueError, match="read-only"):
            run(lambda x: np.broadcast_to(x, (2, 3)).__setitem__(0, 1), numbered(3))


def test_an_eager_assignment_copies_nothing():
    def f(x):
        known = np.zeros(1000)
        address = known.ctypes.data
        for n in range(1, 4):
            known[n] = known[n - 1] + 1
            assert known.ctypes.data == address
        return x * known.sum()

    assert f(1.0) == lw.grad(f)(1.0) == 6

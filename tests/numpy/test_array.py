"""The array's protocols, and the names of the module."""

import collections
import copy
import importlib
import math
import operator
import pickle

import numpy
import pytest
from matplotlib.figure import Figure

import loopwright as lw
import loopwright.numpy as np
from tests.numpy.tracing import assert_same, traced


def round_trip(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, round_trip, np.array])
def test_a_duplicate_shares_nothing(duplicate):
    x = np.arange(6.0).reshape(2, 3).T
    other = duplicate(x)
    x += 1
    assert type(other) is np.ndarray
    assert other.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_copy_keeps_its_derivative():
    assert lw.grad(lambda x: copy.deepcopy({"x": x})["x"] * copy.copy(x))(3.0) == 6


def test_an_array_that_release_0_1_pickled_still_loads():
    stored = (
        b"cloopwright.numpy._arrays\nnew_array\np0\n(cnumpy._core.multiarray\n_reconstruct\np1\n(c"
        b"numpy\nndarray\np2\n(I0\ntp3\nc_codecs\nencode\np4\n(Vb\np5\nVlatin1\np6\ntp7\nRp8\ntp9\n"
        b"Rp10\n(I1\n(I2\ntp11\ncnumpy\ndtype\np12\n(Vi1\np13\nI00\nI01\ntp14\nRp15\n(I3\nV|\np16\n"
        b"NNNI-1\nI-1\nI0\ntp17\nbI00\ng4\n(V\x01\x02\np18\ng6\ntp19\nRp20\ntp21\nbc"
        b"loopwright.numpy._arrays\nRole\np22\n(I1\ntp23\nRp24\ntp25\nRp26\n."
    )
    x = pickle.loads(stored)
    assert type(x) is np.ndarray and x.dtype == "int8" and x.tolist() == [1, 2]


def test_functions_and_scalar_types_can_be_pickled():
    for x in (np.tanh, np.sum, np.zeros, np.float32, np.linalg.norm, np.unique):
        assert round_trip(x) is x


def test_memory_is_shared_with_numpy_both_ways():
    plain = numpy.zeros(3)
    np.asarray(plain)[0] = 1
    imported = np.from_dlpack(plain)
    exported = numpy.from_dlpack(np.asarray(plain))
    plain[1] = 2
    assert type(imported) is np.ndarray
    assert imported.tolist() == exported.tolist() == plain.tolist() == [1, 2, 0]


def test_numpy_functions_keep_derivatives():
    def f(x):
        return numpy.sum(numpy.ones(2) * numpy.sin(x)) + numpy.add.reduce(numpy.float64(2) * x)

    assert_same(lw.grad(f)(np.zeros(2)), numpy.full(2, 3.0))


@pytest.mark.parametrize(
    "leave",
    [
        float,
        complex,
        math.exp,
        numpy.asarray,
        numpy.from_dlpack,
        pickle.dumps,
        lambda x: x.item(),
        lambda x: x.tolist(),
        lambda x: numpy.zeros(1).__iadd__(x),
    ],
)
def test_nothing_loses_a_derivative_silently(leave):
    with pytest.raises(lw.LoopwrightError, match="lose the derivative"):
        lw.grad(lambda x: leave(x) * x)(np.array(1.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (
            list(x),
            list(reversed(x)),
            len(x),
            2.5 in x,
            7 in x,
            divmod(x, 2),
            divmod(7, x),
        ),
        lambda x: (
            round(x[0, 1]),
            round(x[0, 0], 1),
            int(x[1, 1]),
            math.floor(x[1, 0]),
            bool(x[0, 0]),
        ),
        lambda x: (x.ndim, x.size, x.itemsize, x.nbytes, x.strides, x.T.flags.f_contiguous, x.mT),
        lambda x: (x.sum(0), x.clip(0, 2), x.astype("i4"), x.conj(), x.real, x.imag, x.flat[::2]),
        lambda x: (x.sort(0), x.fill(x[0, 1]), x)[-1],
        lambda x: (x.T.flat.__setitem__(slice(1, 4), [8, 9]), x)[-1],
        lambda x: (setattr(x, "shape", -1), x)[-1],
        lambda x: (
            operator.eq(x, None),
            x != "text",
            x.transpose(1, 0),
            x.view(),
            x.compress([0, 1], 0),
        ),
    ],
)
def test_operators_methods_and_attributes_match_numpy(use):
    x = numpy.array([[1.26, 2.5], [-3.5, 4.75]])
    assert_same(use(np.array(x)), use(x.copy()))
    assert_same(traced(use, x), use(x.copy()))


def test_arrays_print_as_numpy_does():
    plain = numpy.array([1.5, 2])
    assert (repr(np.array(plain)), str(np.array(plain))) == (repr(plain), str(plain))
    shown = []
    lw.grad(lambda x: shown.append(f"{x.sum():.2f}") or x.sum())(plain)
    assert shown == ["3.50"]


def test_other_dtypes_work_on_known_values():
    words, waves = np.array(["b", "a"]), np.exp(1j * np.arange(2))
    assert (np.sort(words) == "a").tolist() == [True, False]
    assert_same(waves.conj().imag, -numpy.sin([0.0, 1.0]))


def test_a_masked_array_keeps_its_mask():
    assert np.reshape(numpy.ma.masked_less([1, -2], 0), (2, 1)).sum() == 1


def test_a_dtype_cannot_be_assigned():
    with pytest.raises(AttributeError, match="Use view"):
        np.zeros(2).dtype = "i8"


def test_scalar_types_are_dtypes_and_casts():
    x = np.zeros(2, np.float32)
    assert x.dtype == np.float32 == numpy.float32 and np.float32 != np.float64
    assert isinstance(x[0], np.float32) and type(np.float32(1)) is numpy.float32
    assert np.issubdtype(np.float32, np.floating) and np.finfo(np.float32).bits == 32
    assert np.iinfo(np.int8).max == 127 and np.result_type(np.int8, np.float16) == np.float16
    assert lw.grad(lambda x: np.float32(x) ** 2)(3.0) == 6


def test_both_kinds_of_array_are_ndarrays():
    assert isinstance(np.ones(1), np.ndarray) and isinstance(numpy.ones(1), np.ndarray)
    assert not isinstance(np.ones(1)[0], np.ndarray)


@pytest.mark.parametrize("path", ["", ".linalg", ".random", ".fft", ".lib.stride_tricks"])
def test_every_name_is_there(path):
    ours, theirs = (importlib.import_module(root + path) for root in ("loopwright.numpy", "numpy"))
    starred = {}
    exec(f"from {ours.__name__} import *", starred)
    assert starred.keys() >= set(ours.__all__)
    assert all(
        hasattr(ours, name)
        for name in getattr(theirs, "__all__", dir(theirs))
        if not name.startswith("_")
    )
    assert not hasattr(ours, "no_such_name")


def test_other_libraries_take_our_arrays():
    x = np.linspace(0, 1, 3)
    numpy.testing.assert_allclose(x, [0, 0.5, 1])
    with pytest.raises(AssertionError):
        np.testing.assert_array_equal(x, x + 1)
    axes = Figure().subplots()
    (line,) = axes.plot(x, 2 * x)
    axes.imshow(np.eye(2))
    axes.hist(x)
    axes.scatter(x, x, c=x)
    assert line.get_xydata().tolist() == [[0, 0], [0.5, 1], [1, 2]]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_matrix_multiplies_as_one_or_is_refused():
    plain = numpy.array([[1.0, 2], [3, 4]])
    matrix = plain.T.view(numpy.matrix)
    uses = [lambda x: matrix * x, lambda x: x * matrix, lambda x: np.dot(matrix, x)]
    for use in (*uses, lambda x: (matrix @ x) * x, lambda x: (matrix + x) ** 2):
        assert_same(use(np.array(plain)), use(plain))
        with pytest.raises(lw.LoopwrightError, match=r"numpy\.matrix"):
            lw.grad(lambda x, use=use: use(x).sum())(plain)
    gradient = lw.grad(lambda x: (np.asarray(matrix) @ x).sum())(plain)
    assert_same(gradient, plain @ numpy.ones((2, 2)))


@pytest.mark.parametrize("module", [np, numpy])
def test_arrays_are_found_in_any_sequence(module):
    def f(x):
        return module.concatenate(collections.deque([x, 2 * x])).sum()

    assert f(np.ones(2)) == 6
    assert lw.grad(f)(np.ones(2)).tolist() == [3, 3]


def test_a_request_for_no_copy_is_met_or_refused():
    x = np.zeros((2, 2))
    numpy.asarray(x, copy=False)[0, 0] = numpy.asarray(x.flat, copy=False)[1] = 1
    numpy.array(x)[1, 0] = numpy.array(x.flat)[2] = numpy.from_dlpack(x, copy=True)[1, 1] = 1
    assert x.tolist() == [[1, 1], [0, 0]]
    for refused in ((x, "f4"), (x.T.flat,)):
        with pytest.raises(ValueError, match="copy"):
            numpy.asarray(*refused, copy=False)
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.12")


def test_a_buffer_is_not_searched_for_arrays():
    assert numpy.dot(np.ones(3), memoryview(numpy.ones((3, 2)))).tolist() == [3, 3]

"""`in_place=`: an output that takes the array of an input."""

import ctypes
import json
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.runtime.signature import manifest, read_manifest
from tests.support import fenced, integers

X, Y = (te.placeholder((23, 37), name=name) for name in "XY")
Sum = te.compute(X.shape, lambda i, j: 2 * X[i, j] + Y[i, j], name="Sum")
x, y = integers(23, 37), integers(23, 37, seed=1)


def copies(kernel):
    """Whether the kernel has temporary memory, in which to keep the old values."""
    return ".old" in str(kernel)


def fused(stage):
    outer, inner = stage.split(stage.fuse(*stage.op.axis), 20)
    stage.parallel(outer)
    stage.vectorize(inner)


def tiled(stage):
    rows, columns, inner, lanes = stage.tile(*stage.op.axis, 4, 8)
    stage.parallel(stage.fuse(rows, columns))
    stage.unroll(inner)
    stage.vectorize(lanes)


def by_columns(stage):
    i, j = stage.op.axis
    stage.reorder(j, i)
    stage.parallel(stage.split(stage.fuse(j, i), nparts=3)[0])


def in_parts(stage):
    stage.parallel(stage.split(stage.op.axis[0], nparts=4)[0])


SCHEDULES = [lambda stage: None, fused, tiled, by_columns, in_parts]


def updated(New, Old, schedule, array):
    """Returns what the kernel leaves in `array`, and its loops."""
    s = te.create_schedule(New.op)
    schedule(s[New])
    lowered = lw.lower(s, [Old, New], in_place={New: Old})
    lw.build(lowered)(array := fenced(array))
    return array, lowered


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("shape", [y.shape, (te.var("n"), te.var("m"))], ids=str)
def test_an_elementwise_update_needs_no_copy(schedule, shape):
    Old = te.placeholder(shape)
    found, lowered = updated(te.compute(shape, lambda i, j: Old[i, j] * 2 + 1), Old, schedule, y)
    np.testing.assert_array_equal(found, y * 2 + 1)
    assert not copies(lowered) or (schedule is by_columns and shape != y.shape)


E, k = te.extend(Y, "wrap"), te.reduce_axis((0, 37))
NEIGHBOURS = {
    "left": (lambda i, j: E[i, j - 1], np.roll(y, 1, 1)),
    "right": (lambda i, j: te.extend(Y)[i, j + 1], np.pad(y[:, 1:], [(0, 0), (0, 1)])),
    "below": (lambda i, j: te.extend(Y)[i + 1, j], np.pad(y[1:], [(0, 1), (0, 0)])),
    "above": (lambda i, j: te.extend(Y)[i - 1, j], np.pad(y[:-1], [(1, 0), (0, 0)])),
    "flipped": (lambda i, j: Y[22 - i, j], y[::-1]),
    "halved": (lambda i, j: Y[i, j // 2] + 1, y[:, np.arange(37) // 2] + 1),
    "first": (lambda i, j: Y[i, j] - Y[0, 0], y - y[0, 0]),
    "row sum": (lambda i, j: te.sum(Y[i, k], axis=k), y.sum(1, keepdims=True) + 0 * y),
    "by data": (
        lambda i, j: Y[i, Y[i, j].astype("int32") + 4],
        np.take_along_axis(y, y.astype(int) + 4, 1),
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES[:4])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_reads_of_other_elements_see_the_old_values(name, schedule):
    element, expected = NEIGHBOURS[name]
    found, _ = updated(te.compute(Y.shape, element), Y, schedule, y)
    np.testing.assert_array_equal(found, expected)


def test_a_later_stage_sees_the_old_values_and_its_result_is_returned():
    Both = te.compute(X.shape, lambda i, j: Sum[i, j] * Y[i, j])
    both = lw.compile([X, Y, Sum, Both], in_place={Sum: Y})(x, given := y.copy())
    np.testing.assert_equal([given, both], [2 * x + y, (2 * x + y) * y])


def test_outputs_of_one_stage_need_no_copy():
    def step(i, j):
        velocity = X[i, j] / 2 + Y[i, j]
        return velocity, Y[i, j] - velocity

    V, W = te.compute(X.shape, step)
    s = te.create_schedule(V.op)
    tiled(s[V])
    lowered = lw.lower(s, [X, Y, V, W], in_place={V: X, W: Y})
    lw.build(lowered)(v := x.copy(), w := y.copy())
    np.testing.assert_equal([v, w], [x / 2 + y, -x / 2])
    assert not copies(lowered)


def test_two_arrays_can_trade_values():
    P, Q = te.compute(X.shape, lambda i, j: (Y[i, j], X[i, j]))
    lw.compile([X, Y, P, Q], in_place={P: X, Q: Y})(p := x.copy(), q := y.copy())
    np.testing.assert_equal([p, q], [y, x])


def test_a_softmax_by_rows_needs_no_copy():
    Odds = ops.softmax(Y)
    s = te.create_schedule(Odds.op)
    outer, _ = s[Odds].split(Odds.op.axis[0], 4)
    s[Odds].parallel(outer)
    for stage in s.stages:
        if stage.loops and stage is not s[Odds]:
            stage.compute_at(s[Odds], outer)
    lw.build(s, [Y, Odds], in_place={Odds: Y})(found := y.copy())
    np.testing.assert_allclose(found, np.exp(y) / np.exp(y).sum(1, keepdims=True), 1e-5)
    assert not copies(lw.lower(s, [Y, Odds], in_place={Odds: Y}))


def test_a_scatter_touches_only_its_updates():
    Table, Rows = te.placeholder((te.var("n"), 37), name="Table"), te.placeholder((23,), "int64")
    New = te.scatter(Table, X.shape, lambda r, j: ((Rows[r], j), X[r, j]), te.sum)
    args, rows = [Table, Rows, X, New], np.arange(23) % 5
    lowered = lw.lower(te.create_schedule(New.op), args, in_place={New: Table})
    assert "range(n)" not in str(lowered)
    np.add.at(expected := y.copy(), rows, x)
    lw.compile(args, in_place={New: Table})(found := y.copy(), rows, x)
    np.testing.assert_array_equal(found, expected)


def test_a_scatter_that_reads_its_table_sees_the_old_values():
    New = te.scatter(Y, (22, 37), lambda i, j: ((i + 1, j), Y[i, j]))
    lw.compile([Y, New], in_place={New: Y})(found := y.copy())
    np.testing.assert_array_equal(found, y[[0, *range(22)]])


def test_a_product_that_adds_to_its_input():
    A, k = te.placeholder((23, 23)), te.reduce_axis((0, 23))
    New = te.compute(Y.shape, lambda i, j: te.sum(A[i, k] * Y[k, j], axis=k) + Y[i, j])
    lw.compile([A, Y, New], in_place={New: Y})(a := integers(23, 23), found := y.copy())
    np.testing.assert_array_equal(found, a @ y + y)


def test_strided_arrays_pickles_and_libraries(tmp_path):
    kernel = lw.compile({"axpy": [X, Y, Sum]}, in_place={Sum: Y})
    kernel.export_library(path := tmp_path / "libaxpy.so")
    found = np.asfortranarray(y)
    for each in (kernel, pickle.loads(pickle.dumps(kernel)), lw.runtime.load_module(path)):
        assert each(x, found) is None
    found = np.ascontiguousarray(found)
    assert ctypes.CDLL(path).axpy(*(ctypes.c_void_p(a.ctypes.data) for a in (x, found))) == 0
    np.testing.assert_array_equal(found, 8 * x + y)
    header = path.with_suffix(".h").read_text()
    assert "Y: input and output" in header and "axpy(const float *X, float *Y)" in header


def test_a_library_that_updates_nothing_keeps_the_format_of_the_last_release():
    signature = lw.compile([X, Y, Sum]).signature
    document = json.loads(text := manifest([signature]))
    assert document["version"] == 2
    assert document["functions"][0][1][2] == ["Sum", "float32", [23, 37], True]
    assert read_manifest(text.encode()) == [signature]


def test_refusals():
    plain, kernel = lw.compile([X, Y, Sum]), lw.compile([X, Y, Sum], in_place={Sum: Y})
    Other, Row, z = ops.exp(Y), ops.sum(Y, 0), y.copy()
    for message, attempt in {
        r"compile with in_place=\{Sum: Y\}": lambda: plain(x, z, z),
        r"\(Y\): expected an array of its own": lambda: kernel(z, z),
        r"takes 2 arguments \(X, Y\), got 3.$": lambda: kernel(x, z, z),
        "expected a writable array": lambda: kernel(x, np.broadcast_to(z, z.shape)),
        "must be a dict": lambda: lw.compile([X, Y, Sum], in_place=[Sum, Y]),
        "maps each output to the placeholder": lambda: lw.compile([X, Y, Sum], in_place={Y: Sum}),
        "needs that shape and dtype": lambda: lw.compile([Y, Row], in_place={Row: Y}),
        "needs both exp and X": lambda: lw.compile([Y, Other], in_place={Other: X}),
        "Y to two outputs": lambda: lw.compile([X, Y, Sum, Other], in_place={Sum: Y, Other: Y}),
    }.items():
        with pytest.raises(lw.LoopwrightError, match=message):
            attempt()
    np.testing.assert_array_equal(z, y)

"""Long sums are about as accurate as NumPy's, under any schedule and at symbolic sizes."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import ops, te
from tests.support import run

TENTH = float(np.float32(0.1))
CLOSE = 2e-6  # added one by one, a million tenths are 1% off


def tenths(*shape, dtype="float32"):
    return np.full(shape, 0.1, dtype)


def test_a_hundred_million_ones():
    X = te.placeholder((10**8,))
    S = ops.sum(X)
    assert lw.build(te.create_schedule(S.op), [X, S])(np.ones(X.shape, "f4")) == 1e8


def as_written(s, S, j, k):
    pass


def terms_outside(s, S, j, k):
    s[S].reorder(k, j)


def in_registers(s, S, j, k):
    outer, inner = s[S].split(j, 4)
    s[S].reorder(outer, k, inner)
    s[S].vectorize(inner)


def small_blocks(s, S, j, k):
    blocks, step = s[S].split(k, 3)
    s[S].reorder(blocks, j, step)
    s[S].unroll(step)


def few_blocks(s, S, j, k):
    blocks, step = s[S].split(k, nparts=3)
    s[S].reorder(blocks, j, step)


def across_lanes(s, S, j, k):
    s[S].vectorize(s[S].split(k, 8)[1])


def factored(s, S, j, k):
    parts = s.rfactor(S, s[S].split(k, nparts=2)[0])
    s[parts].parallel(s[parts].op.axis[0])


def factored_finely(s, S, j, k):
    s.rfactor(S, s[S].split(k, 2)[0])


def with_a_producer(s, S, j, k):
    blocks, _ = s[S].split(k, 7)
    s[s.cache_read(S.op.input_tensors[0], "local", [S])].compute_at(s[S], blocks)


SCHEDULES = [as_written, terms_outside, in_registers, small_blocks, few_blocks, across_lanes]
SCHEDULES += [factored, factored_finely, with_a_producer]


@pytest.mark.parametrize("rows", [300_007, te.var("n")], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_schedule_is_accurate_and_keeps_infinities(schedule, rows):
    X = te.placeholder((rows, 5))
    S = ops.sum(X, 0)
    schedule(s := te.create_schedule(S.op), S, *S.op.axis, *S.op.reduce_axis)
    x = tenths(300_007, 5)
    x[1000, 1:], x[200_000, 2:4] = np.inf, (-np.inf, np.nan)
    x[1000, 4] = 0.1
    wanted = [TENTH * len(x), np.inf, np.nan, np.nan, TENTH * len(x)]
    np.testing.assert_allclose(run(s, [X, S], x), wanted, CLOSE)


@pytest.mark.parametrize("shape", [(10**6, 3), (3, 10**6), (1000, 3000), (0, 5), (70, 1)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_mean_over_two_symbolic_axes(shape, threads):
    X = te.placeholder((te.var("n"), te.var("m")))
    M = ops.mean(X)
    for kernel in (lw.compile([X, M], threads=threads), lw.build(te.create_schedule(M.op), [X, M])):
        np.testing.assert_allclose(kernel(tenths(*shape)), TENTH if shape[0] else np.nan, CLOSE)


@pytest.mark.parametrize(("dtype", "close"), [("float64", 4e-15), ("float16", 1e-3)])
def test_other_floats(dtype, close):
    X, x = te.placeholder((3_000_000,), dtype), tenths(3_000_000, dtype=dtype)
    M = ops.mean(X)
    np.testing.assert_allclose(run(te.create_schedule(M.op), [X, M], x), x[0], close)


@pytest.mark.parametrize("depth", [10**6, te.var("n")], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("order", ["ijk", "ikj"])
def test_a_deep_product(depth, order):
    A, B = te.placeholder((2, depth)), te.placeholder((depth, 3))
    C = ops.matmul(A, B)
    loops = dict(zip("ijk", (*C.op.axis, *C.op.reduce_axis), strict=True))
    (s := te.create_schedule(C.op))[C].reorder(*map(loops.get, order))
    got = run(s, [A, B, C], np.ones((2, 10**6)), tenths(10**6, 3))
    np.testing.assert_allclose(got, np.full((2, 3), TENTH * 10**6), 1e-5)


def test_a_total_that_another_total_reads_has_no_carry():
    def merge(x, y):
        count = x[0] + y[0]
        return count, x[1] + (y[1] - x[1]) * (y[0] / te.max(count, 1))

    X, k = te.placeholder((1000,)), te.reduce_axis((0, 1000))
    running_mean = te.comm_reducer(merge, lambda *_: (0, 0))
    N, M = te.compute((), lambda: running_mean((te.const(1, "float32"), X[k]), axis=k))
    assert run(te.create_schedule(M.op), [X, N, M], np.arange(1000)) == [1000, 499.5]


def test_a_running_sum_is_as_pytorchs():
    x = np.full(480_000, 0.0576, "f4")
    wanted = np.cumsum(x, dtype="f8").astype("f4")
    X, node = te.placeholder((te.var("n"),)), G.input("x", x.shape)
    graph = G.Graph([node], G.cumsum(node))
    for got in (lw.compile([X, ops.cumsum(X)])(x), *graph.compile().run([x]), *graph.evaluate([x])):
        np.testing.assert_array_equal(got, wanted)


def test_a_folded_sum_down_columns_is_as_accurate_as_a_compiled_one():
    np.testing.assert_allclose(G.sum(tenths(10**6, 2), 0), [TENTH * 10**6] * 2, CLOSE)


@pytest.mark.parametrize("shape", [(1, 3, 128, 128), (2, 3, 1, 1037), (2, 3, 7, 77)])
def test_a_flat_image_has_no_variance(shape):
    X, node, x = te.placeholder(shape), G.input("x", shape), np.full(shape, 254.3, "f4")
    norms = [ops.group_norm(X, 1), ops.instance_norm(X), ops.layer_norm(X), ops.var(X)]
    graph = G.Graph([node], [G.layer_norm(node, axis=(1, 2, 3)), G.var(node, (0, 2, 3))])
    results = [*lw.compile([X, *norms])(x), *graph.compile().run([x]), *graph.evaluate([x])]
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("length", [768, 50_000])
@pytest.mark.parametrize("first", [255, 1e6, np.inf])
def test_an_outlier_at_the_start_of_a_row_costs_its_norm_no_accuracy(length, first):
    X, x = te.placeholder((2, length)), np.random.default_rng(0).random((2, length), "f4")
    x[0, 0] = first
    with np.errstate(invalid="ignore"):
        wanted = (x - x.mean(1, "f8", keepdims=True)) / np.sqrt(
            x.var(1, "f8", keepdims=True) + 1e-5
        )
    np.testing.assert_allclose(lw.compile([X, ops.layer_norm(X)])(x), wanted, 1e-5, 1e-5)

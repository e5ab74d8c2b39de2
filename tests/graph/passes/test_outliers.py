"""Splitting the outliers of int8 weights, and the sums in 16 bits that this allows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.graph.passes import optimize
from loopwright.graph.passes.outliers import _split
from loopwright.ir.small_sums import RUNS, SmallSums, has_small_sums
from tests.support import HOST, call

AVX2, VNNI = (f"llvm -mtriple=x86_64-linux-gnu -mcpu={x}" for x in ("haswell", "cascadelake"))
HERE = AVX2 if HOST == "x86_64" else None


def with_outliers(shape, count=12, seed=0):
    """Small weights, and a few at the extremes that come in pairs of neighbours on each axis."""
    rng = np.random.default_rng(seed)
    weights = rng.integers(-9, 10, shape)
    for _ in range(count):
        corner = (slice(start := rng.integers(n), start + 2) for n in shape)
        weights[tuple(corner)] = rng.choice([-128, 127])
    return weights.astype(np.int8)


def product(weights, rows=16):
    x = G.input("x", (rows, weights.shape[0]), "uint8")
    return G.Graph([x], G.matmul(G.cast(x, "int32") - 3, G.cast(G.constant(weights), "int32")))


def depths(graph, target):
    products = (x for x in optimize(graph, target).nodes if x.primitive.name == "product")
    return [max(x.operands[0].shape[1:]) for x in products]


@settings(max_examples=60)
@given(st.sampled_from(RUNS), st.integers(96, 130), st.integers(0, 4), st.integers(0, 999))
def test_a_split_keeps_every_weight_and_leaves_no_lane_that_can_overflow(run, depth, count, seed):
    weights = with_outliers((2, depth, 5), count, seed)
    if (split := _split(weights, run)) is None:
        return
    total = np.zeros(weights.shape, int)
    np.add.at(total, (slice(None), [*range(depth), *split.sources]), split.weights)
    np.testing.assert_array_equal(total, weights)
    lanes = split.weights.astype(int).reshape(2, -1, run // 4, 2, 2, 5)
    assert 255 * np.maximum(lanes, 0).sum((2, 4)).max() <= 32767
    assert 255 * np.minimum(lanes, 0).sum((2, 4)).min() >= -32768


@pytest.mark.parametrize("rows", [16, "n"])
def test_a_product_with_outliers_is_exact_at_the_extremes(rows):
    weights = with_outliers((515, 200))
    graph = product(weights, rows)
    assert 515 < depths(graph, AVX2)[0] < 600
    x = np.random.default_rng(0).choice(np.uint8([0, 255]), (16, 515))
    x[0], x[1], x[2] = 255, 255 * (weights[:, 7] > 0), 255 * (weights[:, 7] < 0)
    (y,) = graph.compile(HERE).run([x])
    np.testing.assert_array_equal(y, (x.astype(int) - 3) @ weights)


def test_a_convolution_with_outliers_is_exact_at_the_extremes():
    weights, x = with_outliers((48, 128, 3, 3), 2), G.input("x", (1, 128, 6, 7), "int8")
    sums = G.conv(G.cast(x, "int32") - -5, G.cast(G.constant(weights), "int32"), padding=1)
    graph, image = G.Graph([x], sums), np.full(x.shape, 127, np.int8)
    assert depths(graph, AVX2)[0] > 128
    np.testing.assert_array_equal(graph.compile(HERE).run([image]), graph.evaluate([image]))


def test_nothing_is_split_where_it_would_not_pay():
    full = np.random.default_rng(0).integers(-128, 128, (512, 200), np.int8)
    assert depths(product(full), AVX2) == [512]
    assert depths(product(with_outliers((512, 200))), VNNI) == [512]
    assert depths(product(with_outliers((512, 200)), rows=1), AVX2) == [512]


def test_layers_of_one_shape_get_one_depth_so_that_they_share_a_kernel():
    x = G.input("x", (16, 512), "uint8")
    layers = (G.constant(with_outliers((512, 200), count, count)) for count in (2, 5, 9))
    graph = G.Graph([x], [G.matmul(G.cast(x, "int32"), G.cast(w, "int32")) for w in layers])
    assert len(set(depths(graph, AVX2))) == 1


def test_the_promise_of_small_sums_is_checked_and_holds_only_for_aligned_runs():
    weights = np.tile(np.int8([0, 127, 127, 0, 0, -128, -128, 0]), (8, 5)).T.copy()
    assert [has_small_sums(weights, 0, run) for run in (4, 8)] == [True, True]
    with pytest.raises(lw.LoopwrightError, match="do not fit in 16 bits"):
        SmallSums("W", np.roll(weights, 1, 0), 0, 4)
    W, A = SmallSums("W", weights, 0, 8).output(0), te.placeholder((9, 32), "uint8")
    a, k = np.full(A.shape, 255, np.uint8), te.reduce_axis((0, 32))
    for start in (0, 1):

        def element(i, j, start=start):
            return te.sum(A[i, k].astype("int32") * W[k + start, j].astype("int32"), k)

        C = te.compute((9, 8), element)
        kernel = lw.compile([A, C], AVX2)
        assert ("vpmaddubsw" in kernel.get_source("asm")) == (start == 0)
        if HERE:
            wanted = a.astype(int) @ weights[start : start + 32]
            np.testing.assert_array_equal(call(kernel, [A, C], a), wanted)

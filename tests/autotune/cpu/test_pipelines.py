"""The untuned picks for filters, triangles, ragged sums and running sums: right, with no cliff."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.driver.case import Case
from loopwright.ir.visit import allocated
from loopwright.passes.guards import work
from tests.autotune.cpu.test_rules import picked
from tests.support import automatically, integers, run


def near(i, n):
    return te.min(te.max(i, 0), n - 1)


def temporaries(args):
    """The elements of the largest buffer in the pick."""
    return max(int(x.size) for x in allocated(lw.lower(picked(args), args).kernel.body))


@pytest.mark.parametrize("wide", ["uint16", "int32", "float32"])
def test_a_blur_of_interleaved_bytes(wide):
    A, taps = te.placeholder((300, 211, 3), "uint8"), list(enumerate((1, 4, 6, 4, 1), -2))
    Down = te.compute(
        A.shape, lambda y, x, c: sum(A[near(y + d, 300), x, c].astype(wide) * t for d, t in taps)
    )
    Both = te.compute(
        A.shape, lambda y, x, c: sum(Down[y, near(x + d, 211), c] * t for d, t in taps)
    )
    Y = te.compute(A.shape, lambda *i: (Both[i] // 256).astype("uint8"))
    a = np.random.default_rng(0).integers(0, 256, A.shape, np.uint8)
    a[:9] = 255
    padded = np.pad(np.int32(a), ((2, 2), (2, 2), (0, 0)), "edge")
    total = sum(padded[2 + d :][:300, 2 + e :][:, :211] * t * u for d, t in taps for e, u in taps)
    np.testing.assert_array_equal(automatically([A, Y], a), total // 256)


@pytest.mark.parametrize(
    "other",
    [lambda G, y, x: G[x, y], lambda G, y, x: G[te.max(y - 400, 0), x]],
    ids=["transposed", "clamped far away"],
)
def test_a_producer_that_no_block_can_bound_is_not_computed_for_each_block(other):
    A = te.placeholder((1000, 1000))
    G = te.compute(A.shape, lambda y, x: te.exp(te.sin(A[y, x])))
    Y = te.compute(A.shape, lambda y, x: G[y, x] + other(G, y, x))
    loops = lw.lower(picked([A, Y]), [A, Y]).kernel.body
    assert work(loops) < work(lw.lower(te.create_schedule(Y.op), [A, Y]).kernel.body)


@pytest.mark.parametrize("operator", [ops.cumsum, ops.softmax])
def test_a_symbolic_row_is_not_computed_again_for_each_block_of_it(operator):
    X = te.placeholder((16, te.var("n")))
    args = [X, operator(X, 1)]
    parallel = re.findall(r"in parallel\((.*)\):", str(lw.lower(picked(args), args)))
    assert not any("n" in extent for extent in parallel)


def test_attention_over_many_tokens_keeps_a_few_rows_of_scores():
    Q, K, V = (te.placeholder((32768, 64)) for _ in "QKV")
    assert temporaries([Q, K, V, ops.attention(Q, K, V, causal=True)]) <= 96 * 32784


@pytest.mark.parametrize("is_separate", [False, True])
def test_half_of_a_product_skips_the_other_half(is_separate):
    A, k = te.placeholder((100, 60)), te.reduce_axis((0, 60))

    def dot(i, j):
        return te.sum(A[i, k] * A[j, k], axis=k)

    source = te.compute((100, 100), dot) if is_separate else dot
    Y = te.compute((100, 100), lambda i, j: te.if_then_else(j <= i, source(i, j), 0.0))
    s, a = picked([A, Y]), integers(100, 60)
    assert s[Y].op.reduction is not None
    np.testing.assert_array_equal(run(s, [A, Y], a), np.tril(a @ a.T))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("shape", [(50, 150), (te.var("n"), te.var("m")), (50, 2, 75)], ids=str)
def test_a_triangular_solve_takes_blocks_of_steps(shape, is_masked):
    L, B, X = te.placeholder(shape[:1] * 2), te.placeholder(shape), te.placeholder(shape)

    def step(i, *j):
        k = te.reduce_axis((0, shape[0] if is_masked else i))
        total = te.sum(L[i, k] * X(k, *j), axis=k, where=k < i if is_masked else None)
        return (B(i, *j) - total) / L[i, i]

    first = te.compute((1, *shape[1:]), lambda _, *j: B(0, *j) / L[0, 0])
    args = [L, B, te.scan(first, te.compute(shape, step), X)]
    assert "block_steps" in {step[0] for step in picked(args).trace.steps}
    a, b = np.tril(integers(50, 50)) / 50 + np.eye(50, dtype="f4"), integers(50, 150)
    right = b.reshape(50, *shape[1:]) if len(shape) > 2 else b
    got = automatically(args, a, right, shapes=[right.shape])
    np.testing.assert_allclose(got.reshape(b.shape), np.linalg.solve(a, b), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "rewrite"),
    [((5, 3, 1100), "split"), ((te.var("n"), te.var("m")), "split"), ((90, 100), "pack")],
    ids=str,
)
def test_a_running_sum_along_rows_gathers_nothing(shape, rewrite):
    X = te.placeholder(shape, "int32")
    args = [X, ops.cumsum(X, -1)]
    s = picked(args)
    (scan,) = (stage for stage in s.stages if stage.name == "cumsum.scan")
    assert ("vectorized" in repr(scan)) == (rewrite == "split")
    assert rewrite in {step[0] for step in s.trace.steps}
    x = integers(*(n if isinstance(n, int) else 37 for n in shape), dtype="int32")
    np.testing.assert_array_equal(automatically(args, x, shapes=[x.shape]), x.cumsum(-1))


def test_stages_that_read_alike_share_their_loops():
    A = te.placeholder((90, 100))
    Change = te.compute((90, 99), lambda y, x: te.exp(A[y, x + 1] - A[y, x]))
    P, Q = (te.compute((90, 99), lambda y, x, f=f: f(Change[y, x])) for f in (te.sqrt, te.tanh))
    Y = te.compute((88, 99), lambda y, x: sum(P[y + d, x] * Q[y + d, x] for d in range(3)))
    assert "compute_with" in {step[0] for step in picked([A, Y]).trace.steps}
    change = np.exp(np.diff(a := integers(90, 100)))
    both = np.sqrt(change) * np.tanh(change)
    np.testing.assert_allclose(automatically([A, Y], a), both[:-2] + both[1:-1] + both[2:], 1e-5)


def test_a_choice_by_parity_loads_whole_vectors():
    A, B = (te.placeholder((40, 64), "uint16") for _ in "AB")
    Y = te.compute(A.shape, lambda y, x: te.if_then_else(x % 2 == 0, A[y, x], B[y, x]))
    kernel, a, b = lw.compile([A, B, Y]), *(integers(40, 64, dtype="uint16") + n for n in (0, 9))
    assert "masked.load" not in kernel.get_source("ll")
    np.testing.assert_array_equal(kernel(a, b), np.where(np.arange(64) % 2, b, a))


def test_gathered_rows_are_prefetched_without_reading_past_their_indices():
    Starts, Where = te.placeholder((4,), "int32"), te.placeholder((30,), "int32")
    X = te.placeholder((20_000, 32))

    def element(i, j):
        k = te.reduce_axis((Starts[i], Starts[i + 1]))
        return te.sum(X[Where[k], j], axis=k)

    s = picked(args := [Starts, Where, X, te.compute((3, 32), element)])
    assert "prefetch(" in str(lw.lower(s, args))
    starts, where, x = np.int32([0, 2, 2, 29]), np.arange(30, dtype="i4"), integers(20_000, 32)
    where[-1] = 10**9  # no row reads it, so it is no error
    lw.check(s, args, inputs={Starts: starts, Where: where, X: x})
    expected = [x[:2].sum(0), np.zeros(32), x[2:29].sum(0)]
    np.testing.assert_array_equal(run(s, args, starts, where, x), expected)


@pytest.mark.parametrize(
    ("dtype", "combine", "ufunc"),
    [("float32", te.sum, np.add), ("float64", te.max, np.maximum), ("int8", te.sum, np.add)],
)
def test_a_running_total_of_any_length_is_parallel_and_vectorized(dtype, combine, ufunc):
    X = te.placeholder((te.var("n"),), dtype)
    Total = te.placeholder(X.shape, dtype)
    Next = te.compute(X.shape, lambda t: combine(Total[t - 1], X[t]))
    args = [X, te.scan(te.compute((1,), lambda _: X[0]), Next, Total)]
    s = picked(args)
    assert re.search(r"parallel.*vectorized", repr(s[args[1]]))
    for x in (integers(n, dtype=dtype) for n in (1, 2, 37, 1000)):
        expected = ufunc.accumulate(x, dtype=dtype)
        np.testing.assert_array_equal(run(s, args, x, shapes=[x.shape]), expected)


def test_a_long_running_sum_is_checked_against_numpy():
    X = te.placeholder((100_000,), "int32")
    Total = te.placeholder(X.shape, "int32")
    Next = te.compute(X.shape, lambda t: Total[t - 1] + 2 * X[t])
    args, x = (
        [X, te.scan(te.compute((1,), lambda _: 7), Next, Total)],
        integers(100_000, dtype="int32"),
    )
    (expected,) = Case.of(te.Program(args), {X: x}, 0).outputs.values()
    np.testing.assert_array_equal(expected.values, 7 + 2 * (x.cumsum() - x[0]))


def test_a_ragged_range_is_checked_unless_it_is_empty():
    Ends, X = te.placeholder((2,), "int32"), te.placeholder((10,))
    k = te.reduce_axis((Ends[0], Ends[1]))
    kernel, x = lw.compile([Ends, X, te.compute((), lambda: te.sum(X[k], axis=k))]), integers(10)
    assert [kernel(np.int32(ends), x) for ends in ([2, 10], [50, 50], [7, -3])] == [
        x[2:].sum(),
        0,
        0,
    ]
    for ends in ([-1, 3], [3, 11]):
        with pytest.raises(lw.LoopwrightError, match="out of range"):
            kernel(np.int32(ends), x)


@pytest.mark.parametrize("is_constant", [False, True])
def test_threads_take_whole_rows_of_a_matrix_that_is_streamed_unless_it_is_packed(is_constant):
    w, x, k = integers(2100, 500), integers(2100), te.reduce_axis((0, 2100))
    X, W = te.placeholder(x.shape), te.constant(w) if is_constant else te.placeholder(w.shape)
    args = [X, *[W] * (not is_constant), te.compute((500,), lambda j: te.sum(X[k] * W[k, j], k))]
    s = picked(args)
    assert ("rfactor" in {step[0] for step in s.trace.steps}) != is_constant
    np.testing.assert_array_equal(run(s, args, *(x, w)[: len(args) - 1]), x @ w)


def test_a_stage_reads_two_running_sums_along_its_rows():
    X, W = te.placeholder((3, 200)), te.placeholder((3, 200))
    args, x, w = (
        [X, W, ops.cumsum(X * W, -1) - ops.cumsum(W, -1)],
        integers(3, 200),
        integers(3, 200) + 5,
    )
    np.testing.assert_array_equal(automatically(args, x, w), (x * w).cumsum(1) - w.cumsum(1))


def test_compounded_returns_keep_their_order():
    X, k = te.placeholder((100_000,)), te.reduce_axis((0, 100_000))
    compound = te.comm_reducer(lambda a, b: (1 + a) * (1 + b) - 1, lambda _: 0)
    x = np.float32([-1, *[4] * 99_999])
    assert automatically([X, te.compute((), lambda: compound(X[k], axis=k))], x) == -1


def test_a_choice_by_parity_between_stencils_survives_a_masked_tail():
    A = te.placeholder((4, 11), "int64")

    def pixel(y, x):
        both = A[y, near(x + 1, 11)] + A[y, near(x + 2, 11)]
        return te.if_then_else(x % 2 < 1, both - 2, both + 2)

    s = te.create_schedule((Y := te.compute(A.shape, pixel)).op)
    s[Y].split(Y.op.axis[1], 8)
    tiled = s[s.cache_write(Y, "local")]
    tiled.vectorize(tiled.split(tiled.op.axis[-1], 4)[1])
    a, x = integers(4, 11, dtype="int64"), np.arange(11)
    expected = a[:, np.minimum(x + 1, 10)] + a[:, np.minimum(x + 2, 10)] + np.where(x % 2, 2, -2)
    np.testing.assert_array_equal(run(s, [A, Y], a), expected)


def test_pivots_that_are_read_through_an_inlined_stage_count_too():
    A, D = te.placeholder((1024, 1024)), te.placeholder((4, 1024, 1024))
    Second = te.compute(D.shape, lambda t, i, j: D[t - 1, i, 1] * 2)
    Next = te.compute(D.shape, lambda t, i, j: D[t - 1, i, j] + D[t - 1, i, 0] - Second[t, i, j])
    All = te.scan(te.compute((1, *A.shape), lambda _, i, j: A[i, j]), Next, D)
    expected = a = integers(1024, 1024)
    for _ in range(3):
        expected = expected + expected[:, :1] - expected[:, 1:2] * 2
    got = automatically([A, te.compute(A.shape, lambda i, j: All[3, i, j])], a)
    np.testing.assert_array_equal(got, expected)

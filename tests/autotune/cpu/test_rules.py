"""Every schedule that the rules offer must give the right answer, not only the fastest."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright import ops, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.evolution import random_choice
from loopwright.autotune.search.space import RuleSpace
from loopwright.driver.case import Case
from tests.support import automatically, fragile_product, integers, matmul, python, run, sum_of


def transposed_with_an_epilogue():
    A, W, k = te.placeholder((31, 26)), te.constant(integers(45, 31)), te.reduce_axis((0, 31))
    C = te.compute((26, 45), lambda i, j: te.max(te.sum(W[j, k] * A[k, i], axis=k) + j, 0))
    return [A, C], lambda a: np.maximum(a.T @ integers(45, 31).T + np.arange(45), 0)


def convolution():
    X, W = te.placeholder((5, 11, 23)), te.placeholder((7, 5, 3, 3))
    c, r, q = (te.reduce_axis((0, n)) for n in (5, 3, 3))
    Y = te.compute(
        (7, 9, 11), lambda o, y, x: te.sum(X[c, y + r, 2 * x + q] * W[o, c, r, q], axis=[c, r, q])
    )
    return [X, W, Y], lambda x, w: np.einsum(
        "cyxrq,ocrq->oyx", sliding_window_view(x, (3, 3), (1, 2))[:, :, ::2], w
    )


def farthest_coordinate():
    P, Q, k = te.placeholder((19, 40)), te.placeholder((35, 40)), te.reduce_axis((0, 40))
    D = te.compute((19, 35), lambda i, j: te.max(te.abs(P[i, k] - Q[j, k]), axis=k))
    return [P, Q, D], lambda p, q: abs(p[:, None] - q).max(2)


CONTRACTIONS = {
    "matmul": lambda: (matmul(53, 70, 67), np.matmul),
    "int16 matmul": lambda: (matmul(21, 17, 50, "int16"), np.matmul),
    "one row": lambda: (matmul(1, 90, 77), np.matmul),
    "transposed": transposed_with_an_epilogue,
    "convolution": convolution,
    "distances": farthest_coordinate,
}


def space_of(args, **options):
    return RuleSpace(te.Program(args), Machine.of("llvm", threads=2), **options)


def picked(args):
    space = space_of(args)
    return space.schedule(space.picks(random.Random(0))[0])


@pytest.mark.parametrize("define", CONTRACTIONS.values(), ids=list(CONTRACTIONS))
def test_random_points_of_the_space_are_right(define):
    args, expected = define()
    inputs = [integers(*tensor.shape, dtype=tensor.dtype) for tensor in args[:-1]]
    space, rng = space_of(args), random.Random(0)
    for _ in range(6):
        s = space.schedule(space.candidate(random_choice(space, ((0,),), rng)))
        np.testing.assert_array_equal(run(s, args, *inputs), expected(*inputs), s.script())


def test_the_way_that_a_product_is_written_does_not_change_its_plan():
    A, B = te.placeholder((200, 12, 20), name="x"), te.placeholder((12, 20, 300), name="y")
    p, q = te.reduce_axis((0, 12)), te.reduce_axis((0, 20))
    Turned = ops.transpose(B)
    estimates = {
        space_of([A, B, te.compute((200, 300), body)]).picks(random.Random(0))[0].estimate
        for body in (
            lambda i, j: te.sum(A[i, p, q] * B[p, q, j], axis=[p, q]),
            lambda m, n: te.sum(B[p, q, n] * A[m, p, q], axis=[q, p]),
            lambda i, j: te.sum(A[i, p, q] * Turned[j, q, p], axis=[p, q]),
        )
    }
    assert max(estimates) == pytest.approx(min(estimates))


@pytest.mark.parametrize(
    "operator", [ops.softmax, ops.layer_norm, lambda x: ops.attention(x, x, x)]
)
def test_stages_that_share_their_rows_become_one_parallel_loop(operator):
    X = te.placeholder((12, 256, 96))
    args = [X, operator(X)]
    s = picked(args)
    assert str(lw.lower(s, args)).count("parallel(") == 1
    case = Case.of(te.Program(args), None, 0)
    lw.build(s, args)(*case.arguments)
    assert case.mismatch() is None


def test_an_epilogue_is_merged_and_constant_weights_are_not_copied_at_run_time():
    X, weights = te.placeholder((64, 96)), integers(200, 96)
    args = [X, ops.relu(ops.dense(X, te.constant(weights), te.constant(integers(200))))]
    s, x = picked(args), integers(64, 96)
    assert "merge(" in s.script()
    assert "constant.packed = " not in str(lw.lower(s, args).kernel)
    np.testing.assert_array_equal(run(s, args, x), np.maximum(x @ weights.T + integers(200), 0))


def test_padding_that_is_written_inside_a_sum_is_hoisted_out():
    X, W, r = te.placeholder((500,)), te.placeholder((16, 5)), te.reduce_axis((-2, 3))
    Y = te.compute(
        (16, 500),
        lambda o, i: te.sum(
            te.if_then_else(te.all(i + r >= 0, i + r < 500), X[i + r], 0) * W[o, r + 2], axis=r
        ),
    )
    s, x, w = picked([X, W, Y]), integers(500), integers(16, 5)
    assert "hoist(" in s.script()
    np.testing.assert_array_equal(
        run(s, [X, W, Y], x, w), w @ sliding_window_view(np.pad(x, 2), 5).T
    )


def test_a_long_sum_is_shared_among_threads_and_lanes():
    args = sum_of(1_000_003)
    text = str(lw.lower(picked(args), args))
    assert "parallel(" in text
    assert "vectorized(" in text


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_a_transpose_moves_whole_tiles_through_registers(dtype):
    X, x = te.placeholder((77, 130), dtype), np.arange(77 * 130).reshape(77, 130).astype(dtype)
    args = [X, ops.transpose(X)]
    assert "shuffle(" in str(lw.explain(picked(args), args)["transpose_tiles"])
    np.testing.assert_array_equal(automatically(args, x), x.T)


@pytest.mark.parametrize(("tile", "bound"), [(2, 1e-6), (4, 2e-5)])
@pytest.mark.parametrize("groups", [1, 2])
def test_winograd_is_within_its_stated_error(tile, bound, groups):
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((2, 24, 13, 10), np.float32),
        rng.standard_normal((18, 24 // groups, 3, 3), np.float32),
    )
    X = te.placeholder(x.shape)
    Y = ops.relu(ops.conv(X, te.constant(w), padding=1, groups=groups))
    windows = sliding_window_view(
        np.pad(x.astype("f8"), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    sums = np.einsum(
        "ngcyxrq,gocrq->ngoyx",
        windows.reshape(2, groups, -1, 13, 10, 3, 3),
        w.reshape(groups, -1, *w.shape[1:]),
    )
    expected = np.maximum(sums.reshape(Y.shape), 0)
    got = run(picked([X, te.winograd(Y, tile)]), [X, Y], x)
    assert 0 < abs(got - expected).max() < bound * expected.max()


def test_winograd_says_when_it_does_not_apply():
    X, W = te.placeholder((1, 8, 9, 9)), te.placeholder((8, 8, 3, 3))
    with pytest.raises(lw.LoopwrightError, match="with constant weights"):
        te.winograd(ops.conv(X, W))


def test_compile_does_not_import_the_learned_model():
    job = """
        import loopwright as lw, tests.support as support
        lw.compile(support.matmul(64, 64, 64))
        print("xgboost" in sys.modules)
    """
    assert python(job).strip() == "False"


def test_a_table_that_is_gathered_from_is_not_prefetched_whole():
    table = te.placeholder((30000, 384), name="table")
    ids = te.placeholder((128,), "int64", name="ids")
    program = te.Program([table, ids, ops.layer_norm(ops.take(table, ids, 0))])
    space = RuleSpace(program, Machine.of(None, 2))
    rng = random.Random(0)
    picks = space.picks(rng)
    for candidate in (
        *picks,
        *(space.candidate(random_choice(space, picks[0].choice, rng)) for _ in range(40)),
    ):
        assert "prefetch(table" not in space.schedule(candidate).script(program.tensors)


def test_an_epilogue_that_reads_its_product_twice_computes_it_once():
    A, B = te.placeholder((64, 64), name="A"), te.placeholder((64, 64), name="B")
    product = ops.matmul(A, B)
    program = te.Program([A, B, ops.multiply(product, ops.sigmoid(product))])
    space = RuleSpace(program, Machine.of(None, 2))
    loops = str(lw.lower(space.schedule(space.picks(random.Random(0))[0]), program.args))
    assert loops.count("registers(") == 1


def picked_plan(*args):
    space = RuleSpace(
        te.Program(args), Machine.of("llvm -mtriple=x86_64-linux-gnu -mcpu=znver3", 2)
    )
    _, ((plan,),) = space.picks(random.Random(0))[0].identity
    return plan


def test_a_layer_that_streams_its_weights_gains_by_asking_a_panel_ahead():
    X = te.placeholder((100, 500))
    program = te.Program([X, ops.matmul(X, te.constant(integers(500, 1500)))])
    (group,) = RuleSpace(program, Machine.of("llvm", 2)).sketch(((0,),)).groups
    plans = {x: group.plan(x, 0) for x in group.passed}
    streaming = (x for x in plans.values() if x.axes.columns == (1,) and not x.rows_outside)
    assert next(streaming).prefetch_panel


@pytest.mark.parametrize("rows", [8, 16, 100])
def test_a_wide_operand_of_few_rows_is_never_copied_whole_or_down_its_columns(rows):
    plan = picked_plan(*matmul(rows, 1024, 4096))
    assert not plan.axes.on_depth
    _, how = plan.packing[1]
    assert how != "whole"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((1 << 18,), [0]), ((6, 5000), [1]), ((700, 4, 20), [0, 1])]
)
def test_a_product_of_floats_keeps_its_order_under_every_choice(shape, axes, dtype):
    args, x, expected = fragile_product(shape, axes, dtype)
    space, rng = space_of(args), random.Random(0)
    first = space.picks(rng)[0].choice
    for choice in (first, *(random_choice(space, first, rng) for _ in range(4))):
        got = run(space.schedule(space.candidate(choice)), args, x)
        np.testing.assert_array_equal(got, expected)
    (reference,) = Case.of(space.program, {args[0]: x}, 0).outputs.values()
    np.testing.assert_array_equal(reference.values, expected.ravel())

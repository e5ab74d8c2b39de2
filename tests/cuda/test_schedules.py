"""Schedules by hand: what each primitive does on a GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.passes import GPU_PASSES, insert_barriers
from tests.cuda.support import (
    BX,
    BY,
    TX,
    TY,
    TZ,
    assert_multiplies,
    call,
    classic_matmul,
    fetch_together,
    plain,
    run,
    source,
    spread,
)
from tests.support import chain, integers, matmul


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("sizes", [(64, 24, 32), (37, 21, 45)])
@pytest.mark.sanitized
def test_virtual_threads_over_shared_and_local_tiles(sizes, doubled):
    A, B, C = matmul(*sizes)
    assert_multiplies(classic_matmul(A, B, C, doubled), A, B, C)


def test_a_tile_is_fetched_once_for_all_virtual_threads_between_two_barriers():
    args = matmul(64, 24, 32)
    text = source(classic_matmul(*args), args)
    assert (text.count(", A + "), text.count("__syncthreads")) == (1, 2)
    assert "A_shared[256]" in text
    assert "A_shared_local[8]" in text  # it differs along one of the two virtual directions


def test_double_buffering_needs_one_barrier_and_twice_the_memory():
    args = matmul(64, 24, 32)
    text = source(classic_matmul(*args, doubled=True), args)
    assert text.count("__syncthreads") == 1
    assert "A_shared[512]" in text


def without_barriers(keep):
    """The pipeline, keeping only the barriers with these numbers."""

    def drop(function, target):
        barriers = [x for x in lw.ir.statements(function.body) if isinstance(x, lw.ir.Barrier)]

        def visit(stmt):
            is_dropped = stmt in barriers and barriers.index(stmt) not in keep
            return lw.ir.Block(()) if is_dropped else lw.ir.map_parts(stmt, visit)

        return replace(function, body=visit(function.body))

    return lw.passes.insert(drop, insert_barriers.__name__, GPU_PASSES)


@pytest.mark.parametrize("keep", [(), (0,), (1,)])
def test_the_emulation_notices_each_missing_barrier(keep, count, capfd):
    A, B, C = matmul(32, 24, 32)
    with pytest.raises(lw.LoopwrightError, match="LAUNCH_FAILED"):
        assert_multiplies(classic_matmul(A, B, C), A, B, C, without_barriers(keep))
    assert "depends on the order of the threads" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("store", "report"),
    [
        ("B[t] = A[t + 1]", "heap-buffer-overflow"),
        (
            "if t < 2:\n                barrier()\n            B[t] = A[t]",
            "wait at different places",
        ),
        ("B[ramp(t + 1, 1, 2)] = A[ramp(t, 1, 2)]", "misaligned"),
    ],
)
def test_the_emulation_notices_what_a_gpu_would_suffer(store, report, count, capfd):
    function = lw.ir.parse(f"""
def f(A: float32[8], B: out(float32[16])):
    with kernel():
        for t in threadIdx.x(8):
            {store}
""")
    with pytest.raises(lw.LoopwrightError, match="LAUNCH_FAILED"):
        lw.build(function, target="cuda", passes=[])(np.ones(8, "f4"), np.ones(16, "f4"))
    assert report in capfd.readouterr().err


@pytest.mark.sanitized
def test_threads_that_a_tail_excludes_still_fetch_and_reach_the_barrier():
    n = te.var("n")
    A = te.placeholder((n + 2,), name="A")
    B = te.compute((n,), lambda i: A[i] + A[i + 1] + A[i + 2], name="B")
    s = te.create_schedule(B.op)
    Tile = s.cache_read(A, "shared", [B])
    s[Tile].compute_at(s[B], spread(s[B], 32)[1])
    fetch_together(s[Tile], [(TX, 32)])
    kernel = lw.build(s, [A, B], "cuda")
    assert "\n  __syncthreads();" in kernel.get_source("cu")
    for size in (0, 1, 33, 64):
        a = integers(size + 2)
        np.testing.assert_array_equal(
            call(kernel, [A, B], a, shapes=[(size,)]), a[:-2] + a[1:-1] + a[2:]
        )


def rows(shape, reducer, dtype="float32"):
    A = te.placeholder(shape, dtype, name="A")
    k = te.reduce_axis((0, shape[1]), name="k")
    return A, k, te.compute(shape[:1], lambda i: reducer(A[i, k], axis=k), name="B")


@pytest.mark.parametrize("rows_in_a_block", [1, 8])
@pytest.mark.sanitized
def test_the_maximum_of_negative_rows_of_eleven(rows_in_a_block):
    A, k, B = rows((1024, 11), te.max)
    s = te.create_schedule(B.op)
    for loop, tag in zip(
        (*s[B].split(B.op.axis[0], rows_in_a_block), k), (BX, TY, TX), strict=True
    ):
        s[B].bind(loop, tag)
    a = -1 - np.random.default_rng(0).random((1024, 11), np.float32)
    assert "__shfl_down_sync" in source(s, [A, B])
    np.testing.assert_array_equal(run(s, [A, B], a), a.max(1))


@pytest.mark.parametrize(
    ("width", "height", "dtype"),
    [
        (8, 3, "int8"),
        (32, 2, "float64"),
        (33, 3, "int64"),
        (3, 50, "float16"),
        (96, 2, "float32"),
        (1000, 1, "uint32"),
    ],
)
def test_any_number_of_threads_can_share_a_sum(width, height, dtype):
    A, k, B = rows((53, 1001), te.sum, dtype)
    s = te.create_schedule(B.op)
    loops = (*s[B].split(B.op.axis[0], height), s[B].split(k, width)[1])
    for loop, tag in zip(loops, (BX, TY, TX), strict=True):
        s[B].bind(loop, tag)
    a = integers(53, 1001, dtype=dtype)
    np.testing.assert_array_equal(run(s, [A, B], a), a.sum(1, dtype=dtype))


@pytest.mark.parametrize("tags", [(TX, TY, TZ), (TZ, TX, TY), (TY, TZ, TX)])
@pytest.mark.sanitized
def test_an_argmax_shared_along_two_directions_breaks_ties_by_index(tags):
    def better(x, y):
        wins = (x[1] > y[1]) | ((x[1] == y[1]) & (x[0] < y[0]))
        return tuple(te.if_then_else(wins, a, b) for a, b in zip(x, y, strict=True))

    argmax = te.comm_reducer(better, lambda *types: (2**30, te.min_value(types[1])))
    A, k = te.placeholder((7, 200), name="A"), te.reduce_axis((0, 200), name="k")
    At, Top = te.compute((7,), lambda i: argmax((k, A[i, k]), axis=k), name="best")
    s = te.create_schedule(At.op)
    block, row = s[At].split(At.op.axis[0], 3)
    rest, first = s[At].split(k, 13)
    for loop, tag in zip((block, first, s[At].split(rest, 5)[1], row), (BX, *tags), strict=True):
        s[At].bind(loop, tag)
    a = integers(7, 200)
    np.testing.assert_equal(run(s, [A, At, Top], a), [a.argmax(1), a.max(1)])


def test_a_factored_reduction_with_a_store_predicate():
    A, k, B = rows((te.var("n"), te.var("m")), te.sum)
    s = te.create_schedule(B.op)
    Parts = s.rfactor(B, s[B].split(k, factor=16)[1])
    for loop, tag in zip(s[B].split(s[B].op.axis[0], factor=32), (BX, TY), strict=True):
        s[B].bind(loop, tag)
    s[B].bind(s[B].op.reduce_axis[0], TX)
    s[Parts].compute_at(s[B], s[B].op.reduce_axis[0])
    s[B].set_store_predicate(TX.var.equal(0))
    a = integers(40, 50)
    np.testing.assert_array_equal(run(s, [A, B], a, shapes=[(40,)]), a.sum(1))


def test_a_store_predicate_on_the_reader_of_a_shared_reduction():
    A, k, Sum = rows((3, 70), te.sum)
    B = te.compute((3,), lambda i: Sum[i] + 1, name="C")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], BX)
    s[Sum].compute_at(s[B], B.op.axis[0])
    s[Sum].bind(k, TX)
    s[B].set_store_predicate(TX.var.equal(0))
    np.testing.assert_array_equal(run(s, [A, B], integers(3, 70)), integers(3, 70).sum(1) + 1)


@pytest.mark.parametrize("site", [0, 1])
def test_a_statistic_attached_to_the_block_or_to_its_threads(site):
    A, k, Top = rows((5, 70), te.max)
    B = te.compute((5, 70), lambda i, j: A[i, j] - Top[i], name="C")
    s = te.create_schedule(B.op)
    loops = B.op.axis[0], s[B].split(B.op.axis[1], nparts=64)[0]
    s[B].bind(loops[0], BX)
    s[B].bind(loops[1], TX)
    s[Top].compute_at(s[B], loops[site])
    s[Top].bind(s[Top].split(k, 40)[1], TX)
    a = integers(5, 70)
    np.testing.assert_array_equal(run(s, [A, B], a), a - a.max(1, keepdims=True))


def test_threads_inside_a_reduce_loop_keep_only_their_own_sums():
    A, B, C = matmul(6, 9, 40)
    s = te.create_schedule(C.op)
    s[C].reorder(*C.op.reduce_axis, *C.op.axis)
    s[C].bind(C.op.axis[0], BY)
    s[C].bind(C.op.axis[1], TX)
    assert "C_acc[1]" in source(s, [A, B, C])
    assert_multiplies(s, A, B, C)


def vectorized_copy(shape, dtype, begin, lanes):
    A = te.placeholder(shape, dtype, name="A")
    B = te.compute((shape[0], shape[1] - begin), lambda i, j: A[i, j + begin], name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], BX)
    s[B].vectorize(s[B].split(B.op.axis[1], lanes)[1])
    return s, [A, B]


@pytest.mark.parametrize(
    ("shape", "dtype", "begin", "widths"),
    [
        ((1, 3), "float16", 1, {"B": 2}),
        ((3, 16), "float16", 0, {"A": 8, "B": 8}),
        ((3, 12), "float32", 2, {"A": 2, "B": 2}),
        ((3, 9), "float32", 1, {"B": 4}),
        ((3, 11), "int8", 0, {}),
    ],
)
def test_an_access_is_as_wide_as_its_alignment_allows(shape, dtype, begin, widths):
    s, args = vectorized_copy(shape, dtype, begin, 8)
    copies = re.findall(r"lw_copy<(\d+)>(.*)", source(s, args))
    assert {
        name: int(n) for n, rest in copies for name in re.findall(r"\b([AB])(?: \+|[,)])", rest)
    } == widths
    a = np.random.default_rng(0).integers(
        0, 120, (shape[0], shape[1] * np.dtype(dtype).itemsize), "u1"
    )
    assert run(s, args, a.view(dtype)).tobytes() == a.view(dtype)[:, begin:].tobytes()


@pytest.mark.sanitized
def test_rows_of_a_symbolic_length_are_checked_before_a_wide_access():
    s, args = vectorized_copy((3, te.var("n")), "float32", 0, 4)
    kernel = lw.build(s, args, "cuda")
    assert re.search(r"if \(n % 4 == 0\) \{\s+lw_copy<4>", kernel.get_source("cu"))
    for a in (integers(3, 8), integers(3, 7)):
        np.testing.assert_array_equal(call(kernel, args, a, shapes=[a.shape]), a)


@pytest.mark.sanitized
def test_a_padded_tile_larger_than_static_shared_memory():
    A = te.placeholder((128, 128), name="A")
    B = te.compute((128, 128), lambda i, j: A[j, i], name="B")
    s = te.create_schedule(B.op)
    Tile = s.cache_read(A, "shared", [B])
    s[B].bind(block := s[B].fuse(), BX)
    s[B].bind(B.op.axis[1], TX)
    s[Tile].compute_at(s[B], block)
    s[Tile].storage_align(Tile.op.axis[0], 32, 1)
    fetch_together(s[Tile], [(TX, 128)])
    assert f"{128 * 129 * 4} bytes of dynamic shared memory" in source(s, [A, B])
    np.testing.assert_array_equal(run(s, [A, B], integers(128, 128)), integers(128, 128).T)


def test_each_stage_at_the_root_is_a_kernel():
    A, _, C = chain(7, 30)
    kernel = lw.build(plain(C), [A, C], "cuda")
    assert len(kernel.imported_modules[0].usage) == 2
    np.testing.assert_array_equal(call(kernel, [A, C], integers(7, 30)), (integers(7, 30) + 1) * 2)


@pytest.mark.parametrize(("shift", "launches"), [(0, 1), (1, 4)])
def test_a_scan_is_a_launch_for_each_step_only_if_its_columns_interact(shift, launches, count):
    X = te.placeholder((te.var("m"), 70), name="X")
    State = te.placeholder(X.shape)
    First = te.compute((1, 70), lambda _, i: X[0, i])
    Next = te.compute(X.shape, lambda t, i: State[t - 1, (i + shift) % 70] + X[t, i])
    Sums, wanted = te.scan(First, Next, State), integers(5, 70)
    for t in range(1, 5):
        wanted[t] += np.roll(wanted[t - 1], -shift)
    before = count("launches")
    got = run(plain(Sums), [X, Sums], integers(5, 70), shapes=[wanted.shape])
    np.testing.assert_array_equal(got, wanted)
    assert count("launches") - before == 2 + launches  # after First, and its copy into row 0


def test_a_bound_stage_that_reads_only_constants_is_folded_on_the_host():
    A, W = te.placeholder((50,), name="A"), te.constant(integers(50, seed=1))
    Twice = te.compute((50,), lambda i: W[i] * 2)
    B = te.compute((50,), lambda i: A[i] + Twice[i])
    kernel = lw.build(plain(B), [A, B], "cuda")
    assert len(kernel.imported_modules[0].usage) == 1
    np.testing.assert_array_equal(
        call(kernel, [A, B], integers(50)), integers(50) + 2 * integers(50, seed=1)
    )


def test_a_script_makes_the_same_schedule():
    args = matmul(64, 24, 32)
    s, names = classic_matmul(*args, doubled=True), {"te": te}
    exec(s.script(args), names)
    assert str(lw.lower(names["schedule"](*args), args)) == str(lw.lower(s, args))


def test_check_interprets_the_loops_and_runs_the_kernel():
    A, k, B = rows((5, 11), te.max)
    s = te.create_schedule(B.op)
    s[B].bind(k, TX)
    assert lw.check(s, [A, B], target="cuda").is_interpreted
    assert "__shfl" in lw.explain(s, [A, B], "cuda").cuda

"""Intrinsics that users declare, in schedules of every shape."""

import json
import pickle
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.intrinsics import DOT, dot, lanewise, library, product, tiled
from tests.support import ROOT, call, command, integers, matmul, run


def checked(s, args, *inputs, shapes=None):
    """Runs a schedule that must call an intrinsic, in the interpreter and then natively."""
    body = lw.lower(s, args).kernel.body
    assert any(isinstance(x, lw.ir.Invoke) for x in lw.ir.statements(body))
    lw.check(s, args, dict(zip(args, inputs, strict=False)))
    return run(s, args, *inputs, shapes=shapes)


def assert_product(s, A, B, C, sizes=None):
    rows, depth, columns = sizes or (*A.shape, B.shape[1])
    a, b = integers(rows, depth, dtype=A.dtype), integers(depth, columns, dtype=B.dtype, seed=1)
    got = checked(s, [A, B, C], a, b, shapes=[(rows, columns)])
    np.testing.assert_array_equal(got, a.astype(C.dtype) @ b.astype(C.dtype))


def int8_product(rows, depth, columns):
    A = te.placeholder((rows, depth), "int8", "A")
    B = te.placeholder((depth, columns), "int8", "B")
    k = te.reduce_axis((0, depth), "k")
    return (
        A,
        B,
        te.compute(
            (rows, columns),
            lambda i, j: te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k),
            "C",
        ),
    )


@pytest.mark.parametrize("sizes", [(4, 8, 16), (5, 11, 19), (2, 5, 9)], ids=str)
def test_a_c_function_multiplies_with_tails_on_every_axis(sizes):
    A, B, C = matmul(*sizes)
    assert_product(tiled(C, product(2, 4, 8, "small")), A, B, C)


def test_a_large_micro_kernel_runs_in_parallel_with_tails():
    A, B, C = matmul(70, 150, 45)
    s = tiled(C, product(32, 64, 32, "gemm"))
    s[C].parallel(s[C].loops[0])
    a, b = integers(70, 150), integers(150, 45)
    np.testing.assert_array_equal(run(s, [A, B, C], a, b), a @ b)


@pytest.mark.parametrize("sizes", [(5, 11, 19), (3, 2, 1), (2, 0, 8)], ids=str)
def test_sizes_may_be_symbolic(sizes):
    A, B, C = matmul(te.var("m"), te.var("d"), te.var("n"))
    assert_product(tiled(C, product(2, 4, 8, "small")), A, B, C, sizes)


def test_a_long_sum_stays_accurate():
    A, B, C = matmul(2, 40_000, 8)
    a, b = np.full(A.shape, 0.1, "f4"), np.ones(B.shape, "f4")
    got = run(tiled(C, product(2, 4, 8, "small")), [A, B, C], a, b)
    np.testing.assert_allclose(got, a.astype("f8") @ b, rtol=1e-5)


@pytest.mark.parametrize("order", ["k i j", "i k j"])
def test_the_outer_reduce_loop_may_be_anywhere(order):
    A, B, C = matmul(5, 11, 19)
    s = tiled(C, product(2, 4, 8, "small"))
    outer = dict(zip("ijk", s[C].loops, strict=False))
    s[C].reorder(*map(outer.get, order.split()))
    s[C].unroll(outer["j"])
    assert_product(s, A, B, C)


def test_a_vectorized_reduce_loop_around_it_keeps_the_tile_dense():
    A, B, C = matmul(4, 12, 16)
    s = tiled(C, product(2, 4, 8, "small"))
    s[C].vectorize(s[C].loops[2])
    assert_product(s, A, B, C)


@pytest.mark.parametrize("kind", ["vectorize", "unroll", "parallel"])
def test_a_scalar_dot_product_in_llvm_ir_runs_inside_any_loop(kind):
    A, B, C = int8_product(3, 10, 5)
    s = tiled(C, dot())
    getattr(s[C], kind)(C.op.axis[1])
    assert_product(s, A, B, C)


def test_llvm_ir_may_take_pointers_and_come_from_clang():
    code = (
        DOT.replace("define", "define internal")
        + """
    define dso_local void @f(ptr %c, ptr %a, ptr %b) #0 {
      %x = load <4 x i8>, ptr %a, align 1
      %y = load <4 x i8>, ptr %b, align 1
      %t = load i32, ptr %c
      %r = call i32 @dot(i32 %t, <4 x i8> %x, <4 x i8> %y)
      store i32 %r, ptr %c
      ret void
    }
    attributes #0 = { noinline "target-cpu"="sapphirerapids" "target-features"="+avx512f" }"""
    )
    A, B, C = int8_product(3, 10, 5)
    assert_product(tiled(C, dot(code)), A, B, C)


def test_packed_operands_are_passed_where_they_lie():
    A, B, C = matmul(5, 12, 19)
    s = tiled(C, product(2, 4, 8, "small"))
    io, jo, ko, ii, ji, ki = s[C].loops
    s.pack(B, C, [jo, ko, ki, ji])
    s[s.pack(A, C, [io, ko, ii, ki])].compute_at(s[C], io)
    assert_product(s, A, B, C)
    assert ", B.packed[" in next(
        line for line in str(lw.explain(s, [A, B, C])["flatten"]).splitlines() if "small(" in line
    )


def test_an_attached_stage_with_an_epilogue_and_an_attached_producer():
    A, B = te.placeholder((5, 11), name="A"), te.placeholder((11, 19), name="B")
    P, k = te.compute(A.shape, lambda i, j: A[i, j] + 1, "P"), te.reduce_axis((0, 11), "k")
    C = te.compute((5, 19), lambda i, j: te.max(te.sum(P[i, k] * B[k, j], k) + B[0, j], 0), "C")
    D = te.compute(C.shape, lambda i, j: C[i, j] * 2, "D")
    s = te.create_schedule(D.op)
    s[C].compute_at(s[D], s[D].tile(*D.op.axis, 4, 16)[1])
    tiled(C, product(2, 4, 8, "small"), s)
    s[P].compute_at(s[C], s[C].loops[2])
    a, b = integers(5, 11), integers(11, 19)
    expected = 2 * np.maximum((a + 1) @ b + b[0], 0)
    np.testing.assert_array_equal(checked(s, [A, B, D], a, b), expected)


def test_a_region_of_the_intrinsics_size_needs_no_split():
    A, B, C = matmul(5, 12, 19)
    s = te.create_schedule(C.op)
    local = s.cache_write(C, "local")
    s[local].compute_at(s[C], s[C].tile(*C.op.axis, 2, 8)[1])
    ko, ki = s[local].split(s[local].op.reduce_axis[0], 4)
    s[local].reorder(ko, *s[local].op.axis, ki)
    s[local].tensorize(s[local].op.axis[0], product(2, 4, 8, "small"))
    assert_product(s, A, B, C)


def test_halves_match_an_intrinsic_that_sums_in_float32():
    a, b = te.placeholder((4,), "float16", "a"), te.placeholder((4,), "float16", "b")
    k = te.reduce_axis((0, 4), "k")
    c = te.compute((), lambda: te.sum(a[k].astype("float32") * b[k].astype("float32"), k), "c")
    code = """define float @f(<4 x half> %a, <4 x half> %b) {
      %x = fpext <4 x half> %a to <4 x float>
      %y = fpext <4 x half> %b to <4 x float>
      %p = fmul <4 x float> %x, %y
      %s = call float @llvm.vector.reduce.fadd(float 0.0, <4 x float> %p)
      ret float %s
    }"""
    A, B, C = matmul(3, 10, 5, "float16")
    assert_product(tiled(C, te.decl_tensor_intrin(c, code)), A, B, C)


@pytest.mark.parametrize(
    ("function", "code", "dtypes", "expected"),
    [
        (lambda a, b, c: a * b + c, "llvm.fmuladd", ["float32"] * 3, lambda a, b, c: a * b + c),
        (te.max, "llvm.smax", ["int16"] * 2, np.maximum),
        (te.abs, "llvm.fabs", ["float16"], np.abs),
    ],
    ids=["fmuladd", "smax", "half"],
)
def test_an_llvm_intrinsic_maps_elements(function, code, dtypes, expected):
    n = te.var("n")
    inputs = [te.placeholder((n,), x) for x in dtypes]
    C = te.compute((n,), lambda i: function(*(x[i] for x in inputs)))
    arrays = [integers(11, dtype=x, seed=seed) for seed, x in enumerate(dtypes)]
    s = tiled(C, lanewise(function, code, *dtypes))
    got = checked(s, [*inputs, C], *arrays, shapes=[(11,)])
    np.testing.assert_array_equal(got, expected(*arrays))


def test_a_transposition_of_tiles_also_works_in_place():
    a, A = te.placeholder((4, 4), "int32", "a"), te.placeholder((10, 10), "int32", "A")
    own = te.decl_tensor_intrin(
        te.compute((4, 4), lambda i, j: a[j, i]), "transpose", library=library()
    )
    C, x = te.compute(A.shape, lambda i, j: A[j, i], "C"), integers(10, 10, dtype="i4")
    np.testing.assert_array_equal(checked(tiled(C, own), [A, C], x), x.T)
    lw.build(tiled(C, own), [A, C], in_place={C: A})(y := x.copy())
    np.testing.assert_array_equal(y, x.T)


def test_a_maximum_starts_from_its_identity():
    def row_max(rows, depth):
        A, k = te.placeholder((rows, depth), name="A"), te.reduce_axis((0, depth), "k")
        return A, te.compute((rows,), lambda i: te.max(A[i, k], axis=k), "C")

    (A, C), a = row_max(7, 21), integers(7, 21) - 10
    own = te.decl_tensor_intrin(row_max(4, 8), "row_max", library=library())
    np.testing.assert_array_equal(checked(tiled(C, own), [A, C], a), a.max(1))


@pytest.mark.parametrize("padding", [0, 2])
def test_a_sliding_window_reads_each_element_once(padding):
    def filtered(count, taps, padding):
        A = te.placeholder((count + taps - 1 - padding,), name="A")
        W, k = te.placeholder((taps,), name="W"), te.reduce_axis((0, taps), "k")

        def read(at):
            return te.if_then_else(at >= padding, A[at - padding], 0) if padding else A[at]

        return A, W, te.compute((count,), lambda i: te.sum(read(i + k) * W[k], axis=k), "C")

    A, W, C = filtered(21, 7, padding)
    own = te.decl_tensor_intrin(filtered(8, 3, 0), "filter", library=library())
    a, w = integers(*A.shape), integers(7)
    expected = np.correlate(np.pad(a, (padding, 0)), w)
    np.testing.assert_array_equal(checked(tiled(C, own), [A, W, C], a, w), expected)


def test_pairs_of_neighbours_match_rows_of_a_matrix():
    a, k = te.placeholder((8,), "int32", "a"), te.reduce_axis((0, 2), "k")
    code = """define <4 x i32> @pairs(<8 x i32> %a) {
      %even = shufflevector <8 x i32> %a, <8 x i32> poison, <4 x i32> <i32 0, i32 2, i32 4, i32 6>
      %odd = shufflevector <8 x i32> %a, <8 x i32> poison, <4 x i32> <i32 1, i32 3, i32 5, i32 7>
      %r = add <4 x i32> %even, %odd
      ret <4 x i32> %r
    }"""
    own = te.decl_tensor_intrin(te.compute((4,), lambda j: te.sum(a[2 * j + k], k)), code)
    A, r = te.placeholder((7, 5), "int32", "A"), te.reduce_axis((0, 5), "r")
    C, x = te.compute((7,), lambda i: te.sum(A[i, r], r), "C"), integers(7, 5, dtype="i4")
    np.testing.assert_array_equal(checked(tiled(C, own), [A, C], x), x.sum(1))


def test_an_operand_under_a_condition_is_not_read_out_of_range():
    own = lanewise(
        lambda m, a: te.if_then_else(m, a, 0), "blend", "bool", "float32", library=library()
    )
    A, a = te.placeholder((8,), name="A"), integers(8)
    C = te.compute((8,), lambda i: te.if_then_else(i < 7, A[i + 1], 0), "C")
    np.testing.assert_array_equal(checked(tiled(C, own), [A, C], a), [*a[1:], 0])

    At = te.placeholder((8,), "int32", "At")
    D = te.compute((8,), lambda i: te.if_then_else(At[i] != -1, A[At[i]], 0), "D")
    with pytest.raises(lw.ScheduleError, match="only under a condition"):
        lw.lower(tiled(D, own), [A, At, D])


def test_the_step_of_a_scan_is_tensorized():
    W, first = te.placeholder((8, 8), name="W"), te.placeholder((1, 2, 8), name="first")
    state, k = te.placeholder((3, 2, 8), name="state"), te.reduce_axis((0, 8), "k")
    step = te.compute(state.shape, lambda t, i, j: te.sum(state[t - 1, i, k] * W[k, j], k), "step")
    S = te.scan(first, step, state)
    s = tiled(step, product(2, 4, 8, "small"), te.create_schedule(S.op))
    w, x = integers(8, 8), integers(1, 2, 8)
    np.testing.assert_array_equal(checked(s, [W, first, S], w, x)[2], x[0] @ w @ w)


def test_a_mismatch_is_explained_in_the_users_names():
    A, B, C = matmul(8, 8, 8)
    s = te.create_schedule(C.op)
    s[C].tensorize(C.op.axis[0], product(2, 4, 8, "small"))
    with pytest.raises(lw.ScheduleError) as raised:
        lw.lower(s, [A, B, C])
    for part in ("C.tensorize(i, small)", "a[i, k] * b[k, j]", "A[i, k] * B[k, j]", "Split"):
        assert part in str(raised.value)
    A, B, C = matmul(4, 8, 16, "float64")
    with pytest.raises(lw.ScheduleError, match="a is float32"):
        lw.lower(tiled(C, product(2, 4, 8, "small")), [A, B, C])


def test_a_kernel_with_a_c_function_exports_and_pickles(tmp_path):
    args = matmul(5, 11, 19)
    own = pickle.loads(pickle.dumps(product(2, 4, 8, "small")))
    kernel = lw.build(tiled(args[2], own), args, name="multiply")
    kernel.export_library(tmp_path / "libmultiply.so")
    a, b = integers(5, 11), integers(11, 19)
    for copy in (
        lw.runtime.load_module(tmp_path / "libmultiply.so"),
        pickle.loads(pickle.dumps(kernel)),
    ):
        np.testing.assert_array_equal(call(copy, args, a, b), a @ b)


def test_a_trace_a_script_and_printed_loops_take_the_intrinsic_from_their_reader():
    args, own = matmul(5, 11, 19), product(2, 4, 8, "small")
    s = tiled(args[2], own)
    text, steps = str(lw.lower(s, args)), json.loads(json.dumps(s.trace.steps))
    assert str(lw.lower(te.create_schedule(args[2].op).replay(steps, [own]), args)) == text
    with pytest.raises(lw.ScheduleError, match="'small', which is not built in"):
        te.create_schedule(args[2].op).replay(steps)

    exec(s.script(args), names := {"te": te})
    assert str(lw.lower(names["schedule"](*args, own), args)) == text

    parsed = lw.ir.parse(text, intrinsics=[own])
    assert str(parsed) == text
    a, b = integers(5, 11), integers(11, 19)
    np.testing.assert_array_equal(call(lw.build(parsed), args, a, b), a @ b)
    with pytest.raises(lw.LoopwrightError, match="if small is an intrinsic"):
        lw.ir.parse(text)
    with pytest.raises(lw.LoopwrightError, match="each of 3 tiles"):
        lw.ir.parse(text.replace(", b[0])", ")"), {"small": own})


@pytest.mark.parametrize("inputs", [lambda *given: given, lambda *given: [lw.lower(*given)]])
def test_two_intrinsics_with_one_name_do_not_share_cached_code(inputs):
    args, a, b = matmul(2, 8, 8), integers(2, 8), integers(8, 8)
    for function, start in (("small", 0), ("overwrites", 4)):
        kernel = lw.build(*inputs(tiled(args[2], product(2, 4, 8, function, "same")), args))
        np.testing.assert_array_equal(call(kernel, args, a, b), a[:, start:] @ b[start:])


def test_the_tutorial_tensorizes_and_calls_c():
    printed = command(sys.executable, ROOT / "tutorials" / "tensorize.py", cwd=ROOT)
    assert "the loops do not do what the intrinsic does" in printed
    assert "differs from its definition" in printed
    assert printed.endswith("the medians agree with NumPy\n")

"""`te.extern`: a stage that a C function computes from whole buffers."""

import json

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from tests.intrinsics import library
from tests.support import automatically, call, integers, plainly, run


def reversal(X, name="R"):
    return te.extern(X.shape, [X, X.shape[0]], "reverse", name, library=library())


def pipeline(size):
    """C = 2 * reversed(B) + B, and B = A + 1."""
    A = te.placeholder((size,), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, "B")
    R = reversal(B)
    return A, B, R, te.compute(A.shape, lambda i: 2 * R[i] + B[i], "C")


def expected(a):
    return 2 * (a[::-1] + 1) + a + 1


@pytest.mark.parametrize("how", [plainly, automatically])
@pytest.mark.parametrize(("size", "length"), [(37, 37), (te.var(), 3000), (te.var(), 0)], ids=str)
def test_it_runs_in_the_middle_of_a_program(how, size, length):
    (A, _, _, C), a = pipeline(size), integers(length)
    np.testing.assert_array_equal(how([A, C], a, shapes=[a.shape]), expected(a))


def test_it_is_an_output_and_takes_scalars_of_each_type():
    n, scale = te.var("n"), te.var("scale", "float32")
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), "int8", "B")
    inputs = [A, B, n, scale * 2, te.const(0.1, "float64")]
    C = te.extern((n,), inputs, "axpy", dtype="float64", library=library())
    args, a, b = [A, B, scale, C], integers(9), integers(9, dtype="i1", seed=1)
    got = automatically(args, a, b, 1.5, shapes=[(9,)])
    np.testing.assert_array_equal(got, (a * 3 + b).astype("f8") + 0.1)
    assert lw.check(te.create_schedule(C), args).is_interpreted


def test_it_may_read_nothing_or_one_tensor_twice():
    Count = te.extern(5, [5], "count", dtype="int32", library=library())
    assert automatically([Count]).tolist() == [0, 1, 2, 3, 4]
    A = te.placeholder(())
    assert plainly([A, te.extern((), [A, A], "add", library=library())], 4) == 8


def test_the_other_stages_are_scheduled_by_hand():
    (A, B, R, C), a = pipeline(37), integers(37)
    s = te.create_schedule(C.op)
    te.schedule.AutoInlineInjective(s)
    local = s.cache_write(B, "local")
    for producer, reader in ((local, B), (s.cache_read(R, "local", [C]), C)):
        outer, inner = s[reader].split(s[reader].op.axis[0], 8)
        s[reader].parallel(outer)
        s[reader].vectorize(inner)
        s[producer].compute_at(s[reader], outer)
    np.testing.assert_array_equal(run(s, [A, C], a), expected(a))
    lw.check(s, [A, C])
    exec(s.script([A]), names := {"te": te})
    assert str(lw.lower(names["schedule"](A, C), [A, C])) == str(lw.lower(s, [A, C]))
    assert "R: by the C function reverse" in repr(s)
    assert "R = reverse(B, 37)" in s._repr_html_()


def test_its_input_is_never_padded():
    A = te.placeholder((3, 4))
    B = A + 1
    R = te.extern(12, [B, 12], "reverse", library=library())
    s, a = te.create_schedule(R), integers(3, 4)
    s[B].storage_align(B.op.axis[0], 16, 1)
    np.testing.assert_array_equal(run(s, [A, R], a), a.ravel()[::-1] + 1)


@pytest.mark.parametrize("how", [plainly, automatically])
def test_it_reads_every_row_of_a_scan_and_a_scan_reads_it(how):
    A, a = te.placeholder((40,), name="A"), integers(40)
    C = lw.ops.cumsum(reversal(lw.ops.cumsum(A, 0)), 0)
    np.testing.assert_array_equal(how([A, C], a), a.cumsum()[::-1].cumsum())


@pytest.mark.parametrize("how", [plainly, automatically])
def test_it_reads_constants_and_stages_that_are_folded(how):
    A, a, w = te.placeholder((9,)), integers(9), integers(9, seed=1)
    W = te.constant(w)
    np.testing.assert_array_equal(how([A, reversal(W) + reversal(W * 2) + A], a), 3 * w[::-1] + a)


def test_in_place_it_never_overwrites_what_is_still_to_be_read():
    A, a = te.placeholder((9,), name="A"), integers(9)
    R = reversal(A)
    lw.compile([A, R], in_place={R: A})(x := a.copy())
    np.testing.assert_array_equal(x, a[::-1])

    R = reversal(A + 1)
    assert "A.old" not in str(lw.lower(te.create_schedule(R), [A, R], in_place={R: A}))
    C = R + A
    lw.build(te.create_schedule(C), [A, R, C], in_place={R: A})(
        x := a.copy(), c := np.empty_like(a)
    )
    np.testing.assert_array_equal([x, c], [a[::-1] + 1, a[::-1] + 1 + a])


@pytest.mark.parametrize("is_alone", [False, True])
def test_the_tuner_measures_it(tmp_path, is_alone):
    (A, _, _, C), a = pipeline(37), integers(37)
    C = reversal(A) if is_alone else C
    result = autotune.tune([A, C], trials=2, log=tmp_path / "log.jsonl", progress=False)
    assert not result.failures
    np.testing.assert_array_equal(result.build()(a), a[::-1] if is_alone else expected(a))


def test_it_survives_json_text_and_export(tmp_path):
    (A, _, _, C), a = pipeline(te.var("n")), integers(11)
    copy = te.Program.from_json(text := te.Program([A, C]).to_json())
    assert copy.key == te.Program([A, C]).key
    loops = str(lw.lower(te.create_schedule(copy.outputs), copy.args, "mirror"))
    parsed = lw.ir.parse(loops)
    assert str(parsed) == loops
    lw.build(parsed).export_library(tmp_path / "libmirror.so")
    kernel = lw.runtime.load_module(tmp_path / "libmirror.so")
    np.testing.assert_array_equal(call(kernel, [A, C], a, shapes=[a.shape]), expected(a))
    with pytest.raises(lw.LoopwrightError, match="not a valid call"):
        te.Program.from_json(text.replace('"reverse"', json.dumps("f()\n")))
    with pytest.raises(lw.LoopwrightError, match="first element of each buffer"):
        lw.ir.parse(loops.replace("R[0]", "R[1]"))


def test_the_check_notices_elements_that_it_leaves_unwritten():
    A = te.placeholder((9,))
    R = te.extern(9, [A, 8], "reverse", "R", library=library())
    with pytest.raises(lw.LoopwrightError, match="part of R was not written"):
        lw.check(te.create_schedule(R), [A, R])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s, A, B, R, C: s[R].fuse(), "R is one call of the C function reverse"),
        (lambda s, A, B, R, C: s[R].compute_inline(), "one call"),
        (lambda s, A, B, R, C: s[R].compute_at(s[C], C.op.axis[0]), "one call"),
        (lambda s, A, B, R, C: s.cache_write(R, "local"), "one call"),
        (lambda s, A, B, R, C: s.cache_read(B, "local", [R]), "one call"),
        (lambda s, A, B, R, C: s.pack(B, R, []), "one call"),
        (lambda s, A, B, R, C: s[B].compute_inline(), "R passes B to a C function"),
        (lambda s, A, B, R, C: s[B].compute_at(s[C], C.op.axis[0]), "R passes B"),
        (lambda s, A, B, R, C: te.gradient(C, [A]), "reverse, which has no derivative"),
        (lambda s, A, B, R, C: te.jvp(C, A, te.placeholder(A.shape)), "no derivative"),
        (lambda s, A, B, R, C: te.scan(te.placeholder((1,)), C, A), "must be a te.compute"),
        (lambda s, A, B, R, C: lw.compile([A, C], "cuda"), "a C function in te.extern"),
        (lambda s, A, B, R, C: te.extern(8, [A], lambda ins, outs: 0), r'\[A, B, n\], "f"'),
        (lambda s, A, B, R, C: te.extern(8, [A], fcompute=print), "name of a C function"),
        (lambda s, A, B, R, C: te.extern(8, [A], "f()"), "cannot be the name"),
        (lambda s, A, B, R, C: te.extern(8, A, "f"), "must be a list"),
        (lambda s, A, B, R, C: te.extern(8, [8, A], "f"), "tensors before its scalars"),
        (lambda s, A, B, R, C: te.extern(8, [np.ones(8)], "f"), "te.constant"),
        (lambda s, A, B, R, C: te.extern(8, [A[0]], "f"), "depends on an axis or on data"),
        (lambda s, A, B, R, C: te.extern(8, [te.var("h", "float16")], "f"), "scalar float16"),
        (lambda s, A, B, R, C: te.extern([(8,), (8,)], [A], "f"), "one output"),
        (lambda s, A, B, R, C: te.extern(-1, [A], "f"), "negative"),
        (lambda s, A, B, R, C: lw.compile([te.extern(8, [te.var("m")], "f")]), "uses m"),
    ],
)
def test_what_it_cannot_do_is_refused(use, message):
    tensors = pipeline(8)
    with pytest.raises(lw.LoopwrightError, match=message):
        use(te.create_schedule(tensors[-1]), *tensors)


def test_a_derivative_may_stop_at_it():
    (A, _, R, C), a = pipeline(8), integers(8)
    (slope,) = te.gradient(C * C, [R], head=te.compute((8,), lambda i: 1.0))
    np.testing.assert_array_equal(plainly([A, slope], a), 4 * expected(a))

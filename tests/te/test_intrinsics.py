"""Declaring an intrinsic, checking it, and keeping its code out of tuning logs."""

import json
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from loopwright.target import cpus
from tests.intrinsics import DOT, dot, lanewise, library, product, tiled
from tests.support import HOST, ROOT, assert_multiplies, matmul

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"

n, k = te.var("n"), te.reduce_axis((0, 4), "k")
a, b = te.placeholder((4,), name="a"), te.placeholder((4,), "int8", "b")
c = te.compute((4,), lambda i: a[i] * b[i], "c")
half, huge = te.placeholder((4,), "float16"), te.placeholder((2**40,), name="huge")
late, wide = te.reduce_axis((1, 4), "late"), te.reduce_axis((0, 2**20), "wide")


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (None, "must be defined by a te.compute"),
        ([], "must be defined by a te.compute"),
        (a, "must be defined by a te.compute"),
        ([a, c], r"and then its output: \[a, b, c\]"),
        ([a, b, b, c], "each input of f once"),
        ([a, [], c], "each input of f once"),
        (c + 1, "c, which is not a placeholder"),
        (te.compute((4,), lambda i: (a[i], a[i]))[0], "must have one output"),
        (te.compute((n,), lambda i: a[0]), "i of f must run from 0 to a fixed extent"),
        (te.compute((0,), lambda i: a[0]), "fixed extent of 1 or more"),
        (te.compute((), lambda: te.sum(a[late], late)), "runs from 1 to 4"),
        (te.compute((4,), lambda i: te.placeholder((n,))[i]), "must be fixed"),
        (te.compute((4,), lambda i: huge[i]), "1 to 65,536 elements"),
        (te.compute((), lambda: te.sum(a[wide % 4], wide)), "1,048,576 points"),
        (te.compute((1,) * 9, lambda *i: a[0]), "9 axes"),
        (te.compute((), lambda: a[0]), "0 axes"),
        (te.compute((), lambda: te.sum(a[k], k) + 1), "more after its reduction"),
        (te.compute((), lambda: te.sum(half[k], k)), r'astype\("float32"\)'),
        (te.compute((4,), lambda i: a[i] * n), "uses the scalar n"),
        (te.compute((4,), lambda i: a[b[i]]), "must not read data"),
        (te.compute((4,), lambda i: a[i + 1]), "must stay inside"),
    ],
)
def test_a_bad_definition_is_refused(definition, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        te.decl_tensor_intrin(definition, "g", "f")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"implementation": x}, "name of a C function")
            for x in (lambda i, o: 0, "", "a b", "é")
        ),
        *(({"name": x}, "name") for x in (3, "", "a\nb", "for", "prefetch")),
        *(({"library": x}, "path of a shared library") for x in (3, "", b"x", "a\0")),
        ({"implementation": "llvm.fabs", "library": "x.so"}, "only for a C function"),
        *(({"features": x}, "list of names") for x in ("avx2", None, [3], ["-avx"], ['a"b'])),
        ({"ranges": [(0, 1)]}, "must be a dict"),
        ({"ranges": {c: (0, 1)}}, "not an input"),
        ({"ranges": {a: (0, 1)}}, "only integers"),
        *(({"ranges": {b: x}}, "two integers") for x in (3, (1, 0), (0, 128), (0, 1.5), (0, 1, 2))),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        te.decl_tensor_intrin(c, **{"implementation": "g", **options})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("define oops", "not valid: 1:8"),
        (DOT + DOT.replace("@dot", "@other"), "defines 2"),
        ("define void @f() { ret void }", r"must be i32 \(i32, <4 x i8>, <4 x i8>\)"),
        ("declare void @absent()" + DOT, "uses @absent"),
        ("llvm.x86.avx512.vpdpbusd.256", "LLVM has no"),  # on which its parser aborts
        (DOT.replace("ret i32 %r", "unreachable"), "never returns"),
        ("absent", "no C function named absent"),
    ],
    ids=["syntax", "two", "type", "undefined", "aborts", "unreachable", "c"],
)
def test_bad_code_is_an_error_and_never_an_abort(code, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.check(dot(code))


def test_a_huge_vector_is_refused():
    with pytest.raises(lw.LoopwrightError, match="takes pointers"):
        lw.check(lanewise(te.abs, "llvm.fabs", "float32", lanes=4096))


def built(intrinsic, target):
    inputs = [te.placeholder((16,), x.dtype) for x in intrinsic.inputs]
    C = te.compute((16,), lambda i: inputs[0][i] + inputs[1][i])
    return lw.build(tiled(C, intrinsic), [*inputs, C], target, name="f")


def adding(code, **options):
    return lanewise(lambda x, y: x + y, code, "int32", "int32", **options)


@pytest.mark.parametrize(
    ("code", "target"), [("llvm.x86.sha1msg1", X86), ("llvm.aarch64.neon.sqadd", X86)]
)
def test_an_instruction_that_the_target_lacks_is_an_error(code, target):
    with pytest.raises(lw.LoopwrightError, match=r"(?s)cannot compile lanewise.*features="):
        built(adding(code), target)


def test_code_that_needs_the_c_compilers_helpers_is_an_error():
    with pytest.raises(lw.LoopwrightError, match="no instruction for __"):
        lw.check(lanewise(te.sqrt, "llvm.sqrt", "float16"), target=X86)


def test_a_feature_is_any_that_llvm_knows():
    own = adding("llvm.x86.sha1msg1", features=["sha"])
    assert "sha1msg1" in built(own, f"{X86} -mcpu=goldmont").get_source("asm")
    with pytest.raises(lw.ScheduleError, match=r"needs the feature sha, which .* lacks"):
        built(own, f"{X86} -mcpu=haswell")
    with pytest.raises(lw.ScheduleError, match="LLVM does not know on aarch64"):
        built(adding("g", features=["avx2"]), ARM)


def test_code_for_a_feature_that_this_cpu_lacks_is_not_run():
    rare = {"x86_64": "lwp", "aarch64": "tme"}[HOST]
    rare = "avx512vp2intersect" if cpus.has_feature(cpus.host(), rare) else rare
    code = "define <4 x i32> @f(<4 x i32> %a, <4 x i32> %b) { ret <4 x i32> %a }"
    kernel = built(adding(code, features=[rare]), f"llvm -mattr=+{rare}")
    with pytest.raises(lw.LoopwrightError, match="this CPU cannot run"):
        kernel(*np.zeros((3, 16), "i4"))


def test_each_kind_of_intrinsic_needs_its_kind_of_target():
    A, B, C = matmul(16, 16, 16)
    s = tiled(C, product(2, 4, 8, "small"))
    s[C].bind(s[C].loops[0], te.thread_axis("blockIdx.x"))
    with pytest.raises(lw.ScheduleError, match="small is an intrinsic for CPUs"):
        lw.build(s, [A, B, C], "cuda")
    A, B, C = matmul(16, 16, 16, "float16")
    with pytest.raises(lw.ScheduleError, match="tensorized for a GPU"):
        lw.build(tiled(C, te.wmma()), [A, B, C], "llvm")
    with pytest.raises(lw.LoopwrightError, match="Check a schedule"):
        lw.check(te.wmma())


def test_the_built_in_intrinsics_of_this_cpu_pass_their_check():
    for own in te.intrinsics():
        assert lw.check(own).compared
    assert te.create_schedule(c).trace.encode(pickle.loads(pickle.dumps(te.intrinsic("sdot")))) == {
        "intrinsic": "sdot"
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("overwrites", r"(?s)overwrites differs from its definition: c\[0, 0\] is .*accumulate"),
        ("overruns", "writes past the end of c"),
        ("scribbles", "writes to its input a"),
    ],
)
def test_the_check_of_a_schedule_blames_a_wrong_implementation(function, message):
    args = matmul(2, 4, 8)
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.check(tiled(args[2], product(2, 4, 8, function)), args)


def test_the_check_tries_extremes_within_the_ranges_and_lowering_proves_them():
    def pairs(length, limit=lambda y: y):
        x, y = te.placeholder((length,), "uint8", "x"), te.placeholder((length,), "int8", "y")
        r = te.reduce_axis((0, length), "r")
        term = x[r].astype("int32") * limit(y[r]).astype("int32")
        return x, y, te.compute((), lambda: te.sum(term, r), "z")

    tiles = pairs(2)
    with pytest.raises(lw.LoopwrightError, match=r"(?s)is -32.*x = \[255, 255\].*ranges="):
        lw.check(te.decl_tensor_intrin(tiles, "saturating", library=library()))
    own = te.decl_tensor_intrin(
        tiles, "saturating", library=library(), ranges={tiles[1]: (-64, 64)}
    )
    args = pairs(9, lambda y: y & 15)
    lw.check(tiled(args[2], own), args)
    args = pairs(9)
    with pytest.raises(lw.ScheduleError, match=r"y must be in \[-64, 64\]"):
        lw.lower(tiled(args[2], own), args)


def test_a_template_tunes_among_intrinsics_and_its_log_holds_no_code(tmp_path):
    @autotune.template("tensorized")
    def template():
        autotune.get_config().define_knob("function", ["overwrites", "small"])
        args = matmul(4, 8, 16)
        return tiled(args[2], product(2, 4, 8, autotune.get_config()["function"].val)), args

    log = tmp_path / "log.jsonl"
    result = autotune.tune(template.task(), trials=2, log=log, progress=False)
    assert "small" in result.config["function"]
    assert "wrong answer" in result.failures[0]
    assert_multiplies(result.build(), *result.args)
    assert "libtiles" not in log.read_text()


@pytest.mark.parametrize("keeps_digest", [True, False])
def test_a_record_cannot_bring_an_intrinsic(tmp_path, keeps_digest):
    args, log = matmul(4, 8, 16), tmp_path / "log.jsonl"
    own = product(2, 4, 8, "overwrites")
    *_, last = trace = tiled(args[2], own).trace.steps
    last[2][1] |= json.loads(own.to_json())
    if not keeps_digest:
        del last[2][1]["digest"]
    row = json.loads((ROOT / "tests/autotune/stored/log_v1.jsonl").read_text().splitlines()[0])
    task = {"workload": te.Program(args).key, "target": lw.target.Target().key, "threads": 1}
    log.write_text(json.dumps(row | task | {"trace": trace, "sizes": [], "winograd": 0}))
    with pytest.warns(UserWarning, match="skipped a tuning record.*overwrites"):
        kernel = lw.compile(args, log=log, threads=1)
    assert kernel.origin == "model"
    assert_multiplies(kernel, *args)


@pytest.mark.parametrize("is_whole", [True, False])
def test_winograd_calls_no_c_function_of_a_program_which_a_log_may_bring(is_whole):
    shape, stored = (64, 64, 3, 3), te.constant(np.ones((64, 64, 3, 3), "f4"))
    if is_whole:
        W = te.extern(shape, [stored], "f", library="absent.so")
    else:
        W = te.compute(
            shape, lambda *i: te.call_extern("float32", "f", stored[i], library="absent.so")
        )
    X = te.placeholder((1, 64, 8, 8))
    te.winograd(lw.ops.conv2d(X, stored))
    with pytest.raises(lw.LoopwrightError, match=r"te\.winograd found no"):
        te.winograd(lw.ops.conv2d(X, W))

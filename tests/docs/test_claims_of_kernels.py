"""What the pages on expressions, tuning, deployment and TVM promise, and no other test checks."""

import ctypes
import gc
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, ops, te
from loopwright.autotune.database.records import Log
from tests.cli.test_commands import loopwright
from tests.support import assert_multiplies, elementwise, matmul, plainly


def test_reinterpret_keeps_the_bits():
    x = np.float32([1, -0.0, np.inf])
    assert (elementwise(lambda x: te.reinterpret("uint32", x), x) == x.view("u4")).all()


def test_indexdiv_rounds_down():
    assert elementwise(lambda x: te.indexdiv(x, 2), np.int32([-3, 3])).tolist() == [-2, 1]


def test_arithmetic_on_axes_is_exact_unless_it_is_cast_first():
    Exact = te.compute((3,), lambda i: i * 2**30 // 2**29)
    Wrapped = te.compute((3,), lambda i: i.astype("int32") * 2**30 // 2**29)
    assert [x.tolist() for x in plainly([Exact, Wrapped])] == [[0, 2, 4], [0, 2, -4]]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int64", "float16", "float16"),
        ("int8", "uint8", "uint8"),
        ("float16", "bfloat16", "float32"),
    ],
)
def test_types_promote_as_the_manual_says(left, right, result):
    assert (te.const(1, left) + te.const(1, right)).dtype == result


def test_a_product_of_axes_has_a_limit():
    def lowered(last):
        Cubes = te.compute((2**20 + 1, last + 1), lambda i, j: (i * i * j).astype("int64"))
        return lw.lower(te.create_schedule(Cubes), [Cubes])

    lowered(2**22 - 1)
    with pytest.raises(lw.LoopwrightError, match="64 bits of an index"):
        lowered(2**22)


def test_the_stages_of_a_transposed_convolution():
    X, W = te.placeholder((1, 1, 2)), te.placeholder((1, 1, 3))
    for stride, between in ((1, []), (2, ["Y.taps.phases"])):
        s = te.create_schedule(ops.conv_transpose(X, W, stride=stride, name="Y"))
        assert [x.name for x in s.stages if x.name[0] == "Y"] == ["Y.taps", *between, "Y"]


def test_a_maximum_of_no_terms_is_its_identity():
    X = te.placeholder((te.var("n"),))
    Top = te.compute((), lambda: te.max(X[k := te.reduce_axis((0, X.shape[0]))], axis=k))
    assert lw.compile([X, Top])(np.zeros(0, "f4")) == -np.inf


def test_a_negative_size_is_an_error_code_in_c(tmp_path):
    X = te.placeholder((te.var("n"),))
    lw.compile([X, ops.relu(X)], name="f").export_library(tmp_path / "libf.so")
    code = ctypes.CDLL(tmp_path / "libf.so").f(None, None, ctypes.c_int64(-1))
    assert f"LOOPWRIGHT_BAD_SIZE {code} " in (tmp_path / "libf.h").read_text()


def test_a_library_for_two_named_cpus_runs_here(tmp_path):
    X = te.placeholder((2,))
    lw.compile([X, ops.relu(X)], "llvm -mcpu=haswell,znver4").export_library(tmp_path / "libf.so")
    assert lw.runtime.load_module(tmp_path / "libf.so")(np.float32([-1, 2])).tolist() == [0, 2]


def test_an_asynchronous_client_is_refused():
    with pytest.raises(lw.LoopwrightError, match="asynchronous"):
        autotune.tune(matmul(4, 4, 4), cluster=SimpleNamespace(asynchronous=True))


@pytest.mark.parametrize(("count", "descriptors"), [(1, 0), (300_000, 1)])
def test_only_a_large_library_keeps_a_descriptor(tmp_path, count, descriptors):
    X, table = te.placeholder((count,)), te.constant(np.arange(count, dtype="f4"))
    lw.compile([X, ops.add(X, table)]).export_library(tmp_path / "libf.so")
    gc.collect()  # or an earlier test's garbage could close a file meanwhile
    before = len([*Path("/proc/self/fd").iterdir()])
    loaded = lw.runtime.load_module(tmp_path / "libf.so")
    assert len([*Path("/proc/self/fd").iterdir()]) - before == descriptors
    assert loaded(np.ones(count, "f4"))[-1] == count


def test_a_log_that_does_not_exist_is_empty_unless_that_is_ruled_out(tmp_path):
    assert lw.compile(matmul(4, 4, 4), log=tmp_path / "absent").origin == "model"
    with pytest.raises(lw.LoopwrightError, match="no record"):
        lw.compile(matmul(4, 4, 4), log=tmp_path / "absent", strict=True)


def test_a_random_search_takes_inputs_by_name_and_leaves_an_empty_lock(tmp_path):
    args, log, inputs = matmul(8, 8, 8), tmp_path / "log", {"A": np.ones((8, 8), "f4")}
    result = autotune.tune(args, trials=2, log=log, inputs=inputs, search="random", progress=False)
    assert_multiplies(result.build(), *args)
    assert re.fullmatch(r"[\d.]+ .?s, [\d.]+ GFLOPS; 2 trials", result.summary)
    assert (tmp_path / "log.lock").read_bytes() == b""


def test_the_command_takes_several_sizes_and_a_negative_argument(tmp_path):
    (tmp_path / "shifts.py").write_text(
        "from loopwright import ops, te\n"
        "def shift(by):\n"
        "    return [X := te.placeholder((te.var('n'),)), ops.add(X, by)]\n"
    )
    line = "tune shifts.py:shift --size n=4 --size n=64 --trials 2 --log log -o libf.so -- -3"
    status, printed = loopwright(tmp_path, *line.split())
    assert status == 0, printed
    assert len({record.task for record in Log(tmp_path / "log").read()}) == 2
    assert lw.runtime.load_module(tmp_path / "libf.so")(np.ones(1, "f4")) == -2


@pytest.mark.parametrize(
    ("use", "replacement"),
    [
        (lambda: lw.topi, "ops"),
        (lambda: lw.autotvm, "autotune.tune"),
        (lambda: autotune.task, "autotune.tune"),
        (lambda: lw.tir.decl_buffer, "tensor"),
        (lambda: lw.tir.call_llvm_pure_intrin, "te.decl_tensor_intrin"),
    ],
)
def test_what_tvm_had_names_its_replacement(use, replacement):
    with pytest.raises(lw.LoopwrightError, match=replacement):
        use()

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import ROOT, assert_multiplies, call, command, integers, matmul, python
from tutorials.matmul import schedule_by_hand

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
COMPILERS = [["cc", "-std=c99"], ["c++", "-x", "c++"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, args = tmp_path_factory.mktemp("with space"), matmul(150, 150, 150)
    lw.build(schedule_by_hand(*args), args, name="matmul").export_library(folder / "libmatmul.so")
    return folder


def scaling(factor, name="scale"):
    A, Factor = te.placeholder((3,)), te.constant(np.float32([factor] * 3))
    B = te.compute((3,), lambda i: A[i] * Factor[i])
    return lw.lower(te.create_schedule(B.op), [A, B], name=name), [A, B]


@pytest.mark.parametrize("compiler", COMPILERS, ids=["C", "C++"])
def test_a_c_program_gets_the_right_product(folder, compiler):
    flags = ["-DSIZE=150", "-I.", "-L.", "-lmatmul", "-Wl,-rpath,$ORIGIN", "-o", "main"]
    command(*compiler, *STRICT, ROOT / "tutorials" / "matmul.c", *flags, cwd=folder)
    assert "right product" in command(folder / "main", env={})


def test_the_library_needs_only_the_c_library(folder):
    needed = re.findall(r"NEEDED.*\[(\w+)", command("readelf", "-d", folder / "libmatmul.so"))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libpthread"}


def test_a_loaded_library_multiplies_and_checks_its_arguments(folder):
    kernel = lw.runtime.load_module(folder / "libmatmul.so")
    assert_multiplies(kernel, *matmul(150, 150, 150))
    with pytest.raises(lw.LoopwrightError, match=r"expected shape \(150, 150\)"):
        assert_multiplies(kernel, *matmul(150, 150, 149))


def test_loading_by_a_bare_name_imports_no_compiler(folder):
    job = "import loopwright as lw; lw.runtime.load_module('libmatmul.so'); print(*sys.modules)"
    assert not {"llvmlite", "xgboost"}.intersection(python(job, cwd=folder).split())


def test_a_path_that_is_exported_to_again_gives_the_new_library(tmp_path):
    for factor in (2, 3):
        lowered, args = scaling(factor)
        lw.build(lowered).export_library(tmp_path / "lib.so")
        kernel = lw.runtime.load_module(tmp_path / "lib.so")
        np.testing.assert_array_equal(call(kernel, args, np.ones(3)), [factor] * 3)


def test_one_library_holds_several_functions(tmp_path):
    (twice, args), (thrice, _) = scaling(2, "twice"), scaling(3, "thrice")
    lw.build([twice, thrice]).export_library(tmp_path / "lib.so")
    module, a = lw.runtime.load_module(tmp_path / "lib.so"), integers(3)
    np.testing.assert_array_equal(call(module["twice"], args, a), a * 2)
    np.testing.assert_array_equal(call(module["thrice"], args, a), a * 3)


@pytest.mark.parametrize("compiler", COMPILERS, ids=["C", "C++"])
def test_awkward_names_give_a_valid_header(tmp_path, compiler):
    names = ["int", "a.b", "x */ y", "重み", "same", "same", "", '"\\\n', "9", "int32_t"]
    inputs = [te.placeholder((2,), name=name) for name in names]
    total = te.compute((2,), lambda i: sum(tensor[i] for tensor in inputs), name="same")
    kernel = lw.build(te.create_schedule(total.op), [*inputs, total], name="add")
    kernel.export_library(tmp_path / "libadd.so")
    (tmp_path / "use.c").write_text('#include "libadd.h"\n#include "libadd.h"\n')
    command(*compiler, *STRICT, "-fsyntax-only", "use.c", cwd=tmp_path)
    assert list(call(kernel, [*inputs, total], *np.ones((10, 2)))) == [10, 10]


@pytest.mark.parametrize("name", ["int", "a b", "free", "exp"])
def test_a_name_that_c_cannot_have_is_refused(tmp_path, name):
    with pytest.raises(lw.LoopwrightError, match="another name="):
        lw.build(scaling(2, name)[0]).export_library(tmp_path / "lib.so")


def test_a_missing_c_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(lw.LoopwrightError, match="needs a C compiler"):
        lw.build(scaling(2)[0]).export_library(tmp_path / "lib.so")


@pytest.mark.parametrize(("length", "message"), [(0, "not a library"), (9000, "cut short")])
def test_a_damaged_library_is_refused(folder, tmp_path, length, message):
    (tmp_path / "lib.so").write_bytes((folder / "libmatmul.so").read_bytes()[:length])
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.runtime.load_module(tmp_path / "lib.so")

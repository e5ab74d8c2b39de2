import ctypes
import os
import shutil

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.driver.test_shipping import emulated
from tests.support import HOST, automatically, command, compiler, elementwise, python


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extern")
    (folder / "own.c").write_text("int divide(int x, signed char y) { return x / y; }")
    command("cc", "-O2", "-shared", "-fPIC", "own.c", "-o", "libown.so", cwd=folder)
    return folder / "libown.so"


def test_a_function_of_the_c_library():
    x = np.arange(21, dtype="f4")
    got = elementwise(lambda a: te.call_extern("float32", "atan2f", a, 2.0), x)
    np.testing.assert_allclose(got, np.arctan2(x, 2), rtol=1e-6)


def test_a_guarded_call_is_made_only_for_its_lanes_and_exports(library, tmp_path):
    A = te.placeholder((21,), "int8")
    B = te.compute(
        (21,),
        lambda i: te.if_then_else(
            A[i] != 0, te.call_extern("int32", "divide", 60, A[i], library=library), 0
        ),
    )
    a, b = np.arange(21, dtype="i1") % 5 - 2, np.empty(21, "i4")
    expected = [60 // int(x) if x else 0 for x in a]
    assert automatically([A, B], a).tolist() == expected
    lw.compile([A, B], name="shares").export_library(tmp_path / "libshares.so")
    lw.runtime.load_module(tmp_path / "libshares.so")(a, b)
    assert b.tolist() == expected


def test_a_missing_function_is_named():
    with pytest.raises(lw.LoopwrightError, match="no C function named absent"):
        elementwise(lambda a: te.call_extern("float32", "absent", a), np.zeros(1, "f4"))


ONE = np.ones(1, "f4")


def built(folder, source, *flags, cc="cc"):
    """Every library made here has one file name, and one soname."""
    folder.mkdir(exist_ok=True)
    flags = ["-shared", "-fPIC", "-fno-builtin", "-Wl,-soname,libmine.so.1", *flags]
    command(cc, "-x", "c", "-", "-x", "none", *flags, "-o", folder / "libmine.so", input=source)
    return folder / "libmine.so"


def adding(folder, amount, name="mine", cc="cc"):
    """Its call of `amount` must not go to another library's, either."""
    source = f"int amount() {{ return {amount}; }} float {name}(float x) {{ return x + amount(); }}"
    return built(folder, source, cc=cc)


def calling(library, function="mine", name="f", target="llvm"):
    X = te.placeholder((1,))
    Y = te.compute((1,), lambda i: te.call_extern("float32", function, X[i], library=library))
    return lw.build(te.create_schedule(Y.op), [X, Y], target, name=name)


def reloaded(kernel, path):
    kernel.export_library(path)
    return lw.runtime.load_module(path)


def test_each_kernel_calls_the_file_that_was_at_its_path(tmp_path):
    kernels = []
    for amount, folder, function in ((1, "a", "mine"), (2, "b", "mine"), (3, 'c "é', "other")):
        kernels.append(calling(adding(tmp_path / folder, amount, function), function))
        kernels.append(reloaded(kernels[-1], tmp_path / f"lib{amount}.so"))
    kernels.append(calling(adding(tmp_path / "a", 4)))
    kernels.append(lw.runtime.load_module(tmp_path / "lib1.so"))
    assert [kernel(ONE)[0] for kernel in kernels] == [2, 2, 3, 3, 4, 4, 5, 5]


def test_the_reference_follows_a_library_that_is_rebuilt(tmp_path):
    X, library = te.placeholder((1,)), tmp_path / "libmine.so"
    Y = te.compute((1,), lambda i: te.call_extern("float32", "mine", X[i], library=library))
    for amount in (1, 2):
        adding(tmp_path, amount)
        lw.check(te.create_schedule(Y.op), [X, Y])
        assert automatically([X, Y], ONE) == 1 + amount


def test_a_function_of_the_same_name_in_the_process_is_not_taken_for_the_users(tmp_path):
    kernel = calling(adding(tmp_path, 1, "expf"), "expf")
    assert kernel(ONE) == reloaded(kernel, tmp_path / "libf.so")(ONE) == 2


def test_a_library_shares_its_state_and_finds_its_neighbours(tmp_path):
    source = "int two() { return 2; }"
    command("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libtwo.so", input=source)
    source = "float scale; int two(); float mine(float x) { return x * scale * two(); }"
    library = built(tmp_path, source, f"-L{tmp_path}", "-ltwo", "-Wl,-rpath,$ORIGIN")
    kernel = calling(library)
    ctypes.c_float.in_dll(ctypes.CDLL(library), "scale").value = 5
    assert kernel(ONE) == reloaded(kernel, tmp_path / "libf.so")(ONE) == 10


def test_a_library_that_is_overwritten_is_read_again_unless_it_is_in_use(tmp_path):
    first, second = adding(tmp_path / "a", 1), adding(tmp_path / "b", 2)
    job = f"""
        import os, shutil
        from tests.te.test_externs import ONE, calling, lw
        shutil.copy({str(first)!r}, "libmine.so")
        print(calling("libmine.so")(ONE))
        shutil.copy({str(second)!r}, "libmine.so")
        print((kernel := calling("libmine.so"))(ONE))
        shutil.copy2({str(first)!r}, "libmine.so")
        del kernel
        try:
            calling("libmine.so")
        except lw.LoopwrightError as error:
            print(error, flush=True)
        os._exit(0)
    """
    printed = python(job, cwd=tmp_path)
    assert printed.startswith("[2.]\n[3.]\n")
    assert "libmine.so was overwritten while a kernel had it loaded" in printed


MAIN = r"""
#include <stdio.h>
#include "libf.h"
#include "libg.h"
int main(void) {
  float x = 1, y = 0, z = 0;
  int first = f(&x, &y), second = g(&x, &z);
  printf("%d %d %g %g", first, second, y, z);
}
"""


def program(folder, suffix, arch):
    """It calls two exports, which call functions of one name in libraries of one soname."""
    for amount, name in enumerate("fg", 1):
        library = adding(folder / name, amount, cc=compiler(arch))
        kernel = calling(library, name=name, target=f"llvm -mtriple={arch}-linux-gnu")
        kernel.export_library(folder / f"lib{name}{suffix}")
    (folder / "main.c").write_text(MAIN)
    libraries = [folder / f"lib{name}{suffix}" for name in "fg"]
    command(compiler(arch), "main.c", *libraries, "-pthread", "-o", "main", cwd=folder)
    return folder / "main"


@pytest.mark.parametrize(("suffix", "arch"), [(".so", "x86_64"), (".a", "aarch64")])
def test_two_exports_in_a_c_program_each_call_their_own_library(tmp_path, suffix, arch):
    assert emulated(arch, "max", program(tmp_path, suffix, arch)) == "0 0 2 3"


def test_a_library_that_has_moved_is_found_by_its_soname_or_else_reported(tmp_path):
    main = program(tmp_path, ".so", HOST)
    (tmp_path / "g" / "libmine.so").rename(tmp_path / "libmine.so.1")
    shutil.rmtree(tmp_path / "f")
    assert command(main) == "7 7 0 0"
    assert command(main, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}) == "0 0 3 3"
    adding(tmp_path / "f", 1, "renamed")
    with pytest.raises(lw.LoopwrightError, match=r"f/libmine\.so: undefined symbol: mine"):
        lw.runtime.load_module(tmp_path / "libf.so")


def test_an_export_for_another_machine_names_a_missing_function(tmp_path):
    other = "aarch64" if HOST == "x86_64" else "x86_64"
    library = adding(tmp_path, 1, cc=compiler(other))
    with pytest.raises(lw.LoopwrightError, match=r"undefined reference to .absent"):
        calling(library, "absent", target=f"llvm -mtriple={other}-linux-gnu").export_library(
            tmp_path / "libf.so"
        )

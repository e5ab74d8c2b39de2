"""Libraries for other programs and other machines."""

import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from tests.cli.test_commands import loopwright as run_cli
from tests.driver.test_export import STRICT, scaling
from tests.support import HOST, ROOT, assert_multiplies, chain, command, compiler, matmul, python
from tutorials.deploy.kernels import blur, classify

DEPLOY = ROOT / "tutorials" / "deploy"
PRINTED = "blurred: 1.00 0.00\nodds: 0.50 0.10\n"
MULTI, ARM = "llvm -mcpu=multi", "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
LEVELS = "llvm -mcpu=x86-64,x86-64-v3,x86-64-v4"


def loopwright(*words, cwd):
    status, printed = run_cli(cwd, *words)
    assert not status, printed
    return printed


def emulated(arch, cpu, program):
    """Runs a program under QEMU, and returns what it prints, even if it exits with status 1."""
    root = [] if arch == HOST else ["-L", f"/usr/{arch}-linux-gnu"]
    return command(
        "sh", "-c", '"$@"; [ $? -lt 2 ]', "-", f"qemu-{arch}", "-cpu", cpu, *root, program
    )


@cache
def kernels(target, is_scheduled):
    """The tutorial's two functions. Plain loops compile faster, and still show what a CPU lacks."""
    programs = {"blur": blur(), "classify": classify(64, 256)}
    if is_scheduled:
        return lw.compile(programs, target)
    lowered = [
        lw.lower(te.create_schedule(args[-1]), args, name) for name, args in programs.items()
    ]
    return lw.build(lowered, target=target)


def deployed(folder, target, library, arch=HOST, is_scheduled=True):
    kernels(target, is_scheduled).export_library(folder / library)
    flags = ["-std=c99", *STRICT, "-I.", folder / library, "-lm", "-pthread"]
    command(compiler(arch), DEPLOY / "main.c", *flags, "-o", "main", cwd=folder)
    return folder / "main"


@pytest.mark.parametrize("library", ["libkernels.so", "libkernels.a", "libkernels.o"])
def test_each_form_serves_the_tutorials_program_and_shows_only_its_functions(tmp_path, library):
    assert command(deployed(tmp_path, "llvm", library)) == PRINTED
    table = "--dynamic" if library.endswith(".so") else "--extern-only"
    listed = command("nm", table, "--defined-only", tmp_path / library)
    assert sorted(re.findall(r"^\w+ \w (\S+)", listed, re.M)) == ["blur", "classify"]
    header = (tmp_path / "libkernels.h").read_text()
    assert "image: input of shape (height, width), float32" in header
    assert all(word in header for word in ("aligned", "LOOPWRIGHT_NUM_THREADS", "UNSUPPORTED_CPU"))


def test_the_cmake_example_builds(tmp_path):
    program = shutil.which("loopwright", path=Path(sys.executable).parent)
    command("cmake", "-S", DEPLOY, "-B", tmp_path, f"-DLOOPWRIGHT={program}")
    command("cmake", "--build", tmp_path)
    assert command(tmp_path / "main") == PRINTED


def test_one_library_runs_on_every_x86_cpu(tmp_path):
    main = deployed(tmp_path, MULTI, "libkernels.so", "x86_64")
    assert [emulated("x86_64", cpu, main) for cpu in ("qemu64", "Nehalem", "Haswell")] == [
        PRINTED
    ] * 3
    code = command(
        f"{'x86_64-linux-gnu-' * (HOST != 'x86_64')}objdump", "-d", tmp_path / "libkernels.so"
    )
    assert all(sign in code for sign in ("\tmulps", "%ymm", "%zmm"))


def test_the_best_variant_is_the_one_that_runs(tmp_path):
    """Only with a fused multiply-add does anything of 1 + 2**-24 survive."""
    A = te.placeholder((2,))
    args = [A, te.compute((1,), lambda _: A[0] * A[0] - A[1])]
    lw.compile(args, MULTI, "f").export_library(tmp_path / "libf.a")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "libf.h"\n'
        'int main() { float a[] = {1 + 0x1p-12f, 1 + 0x1p-11f}, b; f(a, &b); printf("%a", b); }'
    )
    command(compiler("x86_64"), "main.c", "libf.a", "-pthread", "-o", "main", cwd=tmp_path)
    cpus = ("Nehalem", "Haswell", "Haswell,-xsave", "Haswell,-bmi2")
    printed = [emulated("x86_64", cpu, tmp_path / "main") for cpu in cpus]
    assert printed == ["0x0p+0", "0x1p-24", "0x0p+0", "0x0p+0"]


@pytest.mark.parametrize(
    ("built_for", "cpu"),
    [("haswell", "Nehalem"), ("skylake-avx512", "Haswell"), ("alderlake", "Haswell")],
)
def test_a_cpu_that_lacks_the_instructions_gets_an_error(tmp_path, built_for, cpu):
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={built_for}"
    main = deployed(tmp_path, target, "libkernels.so", "x86_64", is_scheduled=False)
    assert emulated("x86_64", cpu, main) == "a kernel failed with status 6\n"


def test_another_vendors_multiply_add_is_not_taken_for_the_usual_one(tmp_path):
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=bdver1"
    main = deployed(tmp_path, target, "libkernels.so", "x86_64", is_scheduled=False)
    assert emulated("x86_64", "Opteron_G4", main) == PRINTED


@pytest.mark.parametrize("library", ["libkernels.so", "libkernels.a"])
def test_a_library_for_arm_runs_on_the_cpus_with_its_instructions(tmp_path, library):
    main = deployed(tmp_path, ARM, library, "aarch64")
    assert emulated("aarch64", "cortex-a76", main) == PRINTED
    assert emulated("aarch64", "cortex-a53", main) == "a kernel failed with status 6\n"


def test_a_product_for_arm_fills_its_registers_and_is_right(tmp_path):
    kernel = lw.compile(matmul(150, 150, 150), ARM, "matmul", threads=2)
    loops = re.split(r"^\.LBB\w+:", kernel.get_source("asm"), flags=re.M)
    steady = max(loops, key=lambda text: text.count("fmla"))
    assert len(set(re.findall(r"fmla\s+(v\d+)", steady))) > 16
    kernel.export_library(tmp_path / "libmatmul.a")
    source = ROOT / "tutorials" / "matmul.c"
    command(
        compiler("aarch64"),
        "-DSIZE=150",
        "-I.",
        source,
        "libmatmul.a",
        "-pthread",
        "-o",
        "main",
        cwd=tmp_path,
    )
    assert "right product" in emulated("aarch64", "max", tmp_path / "main")


def test_a_variant_takes_the_records_of_its_vector_width(tmp_path):
    args, log = matmul(20, 30, 40), tmp_path / "log.jsonl"
    autotune.tune(args, seconds=None, trials=1, log=log, progress=False)
    kernel = lw.compile({"first": args, "second": matmul(5, 6, 7)}, MULTI, log=log)
    if HOST == "x86_64":
        assert {lw.compile(args, x, log=log).origin for x in (MULTI, LEVELS)} == {"record"}
        kernel.export_library(tmp_path / "lib.so")
        for module in (kernel, lw.runtime.load_module(tmp_path / "lib.so")):
            assert_multiplies(module["first"], *args)
    with pytest.raises(lw.LoopwrightError, match="several CPUs"):
        autotune.tune(args, MULTI)


@pytest.mark.parametrize("suffixes", [(".a", ".a"), (".so", ".so"), (".o", ".so")])
def test_several_libraries_share_a_process(tmp_path, suffixes):
    for factor, name, suffix in zip((2, 3), ("twice", "thrice"), suffixes, strict=True):
        lw.build(scaling(factor, name)[0]).export_library(tmp_path / f"lib{name}{suffix}")
    (tmp_path / "main.c").write_text(
        '#include "libtwice.h"\n#include "libthrice.h"\n'
        "int main(void) { float a[3] = {1}, b[3];"
        "return twice(a, b) || thrice(b, a) || a[0] != 6; }"
    )
    libraries = [f"./libtwice{suffixes[0]}", f"./libthrice{suffixes[1]}"]
    command("cc", *STRICT, "main.c", *libraries, "-pthread", "-o", "main", cwd=tmp_path)
    command("./main", cwd=tmp_path)


def test_the_same_input_gives_the_same_bytes(tmp_path):
    for run in "12":
        (folder := tmp_path / run).mkdir()
        job = """
            import loopwright as lw
            from tutorials.deploy.kernels import blur, classify
            module = lw.compile({"blur": blur(), "classify": classify(8, 64)})
            for name in ("lib.so", "lib.a", "lib.o"):
                module.export_library(name)
        """
        python(
            job, cwd=folder, env=os.environ | {"PYTHONHASHSEED": run, "LOOPWRIGHT_CACHE_MB": "0"}
        )
    first, second = ({x.name: x.read_bytes() for x in (tmp_path / run).iterdir()} for run in "12")
    assert len(first) == 4
    assert first == second


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (library := tmp_path / "lib.so").write_text("old")
    with pytest.raises(lw.LoopwrightError, match="could not link"):
        lw.build(scaling(2)[0]).export_library(library, cc="false")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir() if x.is_file()] == [
        ("lib.so", "old")
    ]


def test_an_export_replaces_only_what_it_could_have_written(tmp_path):
    lowered = scaling(2)[0]
    module = lw.build(lowered)
    (tmp_path / "mine.h").write_text("int mine;")
    os.mkfifo(tmp_path / "pipe.so")
    for path, message in (
        (tmp_path / "mine.so", "not a header that Loopwright wrote"),
        (tmp_path / "pipe.so", "not a regular file"),
        (f"{tmp_path}/new/", "name a file"),
        (None, "expected the path"),
    ):
        with pytest.raises(lw.LoopwrightError, match=message):
            module.export_library(path)
    with pytest.raises(lw.LoopwrightError, match="only Linux"):
        lw.build(lowered, target="llvm -mtriple=aarch64-apple-darwin").export_library(
            tmp_path / "a.so"
        )
    (tmp_path / "lib.so").symlink_to("lib.so.1")
    module.export_library(tmp_path / "lib.so")
    assert (tmp_path / "lib.so").is_symlink()
    assert (tmp_path / "lib.so.1").read_bytes().startswith(b"\x7fELF")


def test_a_template_is_exported_with_its_record(tmp_path):
    (tmp_path / "mine.py").write_text(TEMPLATE)
    words = ["mine.py:tiled", "--log", "log.jsonl", "--strict", "-o", "lib.so", "--target"]
    (tmp_path / "log.jsonl").touch()
    with pytest.raises(AssertionError, match="has no record"):
        loopwright("export", *words, "llvm", cwd=tmp_path)
    loopwright("tune", *words[:3], "--trials", "1", cwd=tmp_path)
    printed = loopwright("export", *words, MULTI if HOST == "x86_64" else "llvm", cwd=tmp_path)
    assert re.search(r"[:,] tuned for", printed)


TEMPLATE = """
from loopwright import autotune, te

@autotune.template("tiled")
def tiled():
    A, config = te.placeholder((64,)), autotune.get_config()
    config.define_knob("tile", [4, 8])
    s = te.create_schedule(B := te.compute((64,), lambda i: A[i] * 2))
    s[B].split(B.op.axis[0], config["tile"].val)
    return s, [A, B]
"""


def test_memory_stays_flat_over_many_calls_loads_and_a_fork(tmp_path):
    A, B, C = chain(16, 256)
    s = te.create_schedule(C.op)
    for stage in (s[B], s[C]):
        stage.parallel(stage.op.axis[0])
        stage.vectorize(stage.op.axis[1])
    assert "workspace" in str(lw.explain(s, [A, C])["plan_storage"])
    lw.build(s, [A, C], name="twice").export_library(tmp_path / "lib.so")
    command(
        "cc",
        "-O1",
        Path(__file__).with_name("soak.c"),
        "-pthread",
        "-ldl",
        "-o",
        "soak",
        cwd=tmp_path,
    )
    printed = command("./soak", "./lib.so", cwd=tmp_path, env={"LOOPWRIGHT_NUM_THREADS": "3"})
    early_calls, calls, early_loads, loads = np.array(printed.split(), int).reshape(4, 3)
    # In KiB of heap and of resident memory. Each thread that calls at once may add a workspace.
    assert (calls - early_calls <= [8 * 17 + 8, 1024, 0]).all(), printed
    assert (loads - early_loads <= [0, 256, 0]).all(), printed
    assert loads[2] == 1


def test_loading_needs_only_numpy(tmp_path):
    lw.build(scaling(2)[0]).export_library(tmp_path / "lib.so")
    job = """
        import numpy as np
        before = set(sys.modules)
        import loopwright as lw
        print(lw.runtime.load_module("lib.so")(np.ones(3, "f4")))
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print(*sorted(new - sys.stdlib_module_names - {"numpy"}))
    """
    assert python(job, cwd=tmp_path) == "[2. 2. 2.]\nloopwright\n"


def test_a_file_that_cannot_be_loaded_says_why(tmp_path):
    lowered, other = scaling(2)[0], "aarch64" if HOST == "x86_64" else "x86_64"
    for name in ("lib.so", "lib.a", "lib.o"):
        lw.build(lowered).export_library(tmp_path / name)
    lw.build(lowered, target=f"llvm -mtriple={other}-linux-gnu").export_library(
        tmp_path / "other.so"
    )
    content = (tmp_path / "lib.so").read_bytes()
    (tmp_path / "old.so").write_bytes(content.replace(b'"version": 2', b'"version": 1'))
    (tmp_path / "new.so").write_bytes(content.replace(b'"version": 2', b'"version": 9'))
    command("cc", "-shared", "-x", "c", "-", "-o", tmp_path / "foreign.so", input="int f;")
    for name, message in {
        "lib.a": "is a static archive",
        "lib.o": "is an object",
        "other.so": f"is for {other}",
        "old.so": "format version 1.*Export it again",
        "new.so": "format version 9.*Upgrade Loopwright",
        "foreign.so": "not a library that Loopwright exported",
    }.items():
        with pytest.raises(lw.LoopwrightError, match=message):
            lw.runtime.load_module(tmp_path / name)


def test_export_uses_the_log_a_given_schedule_and_names(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from loopwright import te\n"
        "def twice(n):\n    A = te.placeholder((n,))\n"
        "    return [A, te.compute((n,), lambda i: A[i] * 2)]\n"
        "def by_hand():\n    args = twice(3)\n    return te.create_schedule(args[1]), args\n"
    )
    loopwright("tune", "mine.py:twice", "64", "--trials", "1", "--log", "log.jsonl", cwd=tmp_path)
    words = [
        "mine.py:twice",
        "64",
        "small=mine.py:twice",
        "n=5",
        "mine.py:by_hand",
        "--log",
        "log.jsonl",
    ]
    printed = loopwright("export", *words, "-o", "lib.so", cwd=tmp_path)
    assert re.match(
        r"twice: tuned for .*\nsmall: not tuned for .*\nby_hand: its own schedule", printed
    )
    assert (
        lw.runtime.load_module(tmp_path / "lib.so")["small"](np.ones(5, "f4")).tolist() == [2] * 5
    )
    for mistake, message in (
        ([*words, "--strict"], "has no record"),
        (["mine.py:twice", "1", "mine.py:twice", "2"], "NAME=mine.py:twice"),
        (["mine.py"], "expected FILE.py:FUNCTION"),
        (["mine.py:by_hand", "--log", "none.jsonl"], "there is no log"),
    ):
        with pytest.raises(AssertionError, match=f"error: .*{message}"):
            loopwright("export", *mistake, "-o", "lib.so", cwd=tmp_path)

import pytest

import loopwright as lw
from loopwright.target import Target
from tests.support import assert_multiplies, matmul

X86 = "llvm -mtriple=x86_64-linux-gnu"
ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"


@pytest.mark.parametrize(
    ("text", "vector_bytes", "registers", "instruction"),
    [
        (X86, 16, 16, "mulps"),
        (f"{X86} -mcpu=haswell", 32, 16, "ymm"),
        (f"{X86} -mcpu=skylake-avx512", 64, 32, "zmm"),
        (ARM, 16, 32, "fmla"),
    ],
)
def test_code_follows_the_target(text, vector_bytes, registers, instruction):
    target = Target(text)
    assert (target.vector_bytes, target.registers) == (vector_bytes, registers)
    args = matmul(37, 29, 70)
    kernel = lw.compile(args, target)
    assert instruction in kernel.get_source("asm")
    if target.runs_here:
        assert_multiplies(kernel, *args)
    else:
        with pytest.raises(lw.LoopwrightError, match="this CPU cannot run"):
            assert_multiplies(kernel, *args)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("opencl", "unknown target"),
        ("llvm -mcpu=multi,haswell", "multi cannot be in a list"),
        ("llvm -O3", "cannot read '-O3'"),
        ("llvm -mcpu=abacus", "abacus"),
        ("llvm -mtriple=riscv64-linux-gnu", "only x86_64 and aarch64"),
    ],
)
def test_a_bad_target_is_named(text, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        Target(text)


@pytest.mark.parametrize(("cpu", "has_them"), [("knl", False), ("skylake-avx512", True)])
def test_only_a_cpu_with_the_later_parts_of_avx512_is_asked_for_them(cpu, has_them):
    features = Target(f"{X86} -mcpu={cpu}").cpu.portable_features
    assert {"avx512f", "avx512cd"} <= set(features)
    assert [f"avx512{x}" in features for x in ("bw", "dq", "vl")] == [has_them] * 3

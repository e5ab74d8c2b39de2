from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

import loopwright as lw
from loopwright.target import Target, cpus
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (X86, ""),
        (f"{X86} -mcpu=core2", "ssse3"),
        (f"{X86} -mcpu=x86-64-v4", "ssse3 f16c"),
        (f"{X86} -mcpu=alderlake", "ssse3 f16c avxvnni"),
        (f"{X86} -mcpu=cascadelake", "ssse3 f16c avx512vnni"),
        (f"{X86} -mcpu=sapphirerapids", "ssse3 f16c avxvnni avx512vnni avx512bf16"),
        (f"{X86} -mcpu=znver4 -mattr=-avx512f,+avxvnni", "ssse3 f16c avxvnni"),
        ("llvm -mtriple=aarch64-linux-gnu", "neon"),
        (ARM, "neon dotprod"),
        (f"{ARM} -mattr=+i8mm", "neon dotprod i8mm"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1", "neon dotprod i8mm bf16"),
    ],
)
def test_a_named_cpu_reports_its_instructions_for_narrow_types(text, expected):
    cpu = Target(text).cpu
    others = {"sse4.2", "avx", "avx2", "fma", "avx512f", "avx512bw"}
    assert cpu.vector_features - others == set(expected.split())
    assert cpu.vector_features <= set(cpu.portable_features)


def test_probing_this_cpu_finds_what_the_system_reports():
    host = cpus.host()
    assert cpus.named(host.triple, host.name, host.features).vector_features == host.vector_features


def test_an_arm_host_takes_its_features_from_linux(monkeypatch):
    words = {cpus.AT_HWCAP: 1 << 1 | 1 << 20, cpus.AT_HWCAP2: 1 << 14}
    libc = SimpleNamespace(getauxval=lambda key: words[key])
    listed = llvm.targets.FeatureMap(neon=True)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: listed)
    monkeypatch.setattr(cpus.ctypes, "CDLL", lambda _: libc)
    host = cpus.host.__wrapped__()
    assert host.vector_features == {"neon", "dotprod", "bf16"}
    assert {"+dotprod", "-i8mm"} <= set(host.features.split(","))


@pytest.mark.parametrize(
    ("host", "names", "key"),
    [
        ("haswell", "x86-64-v4 haswell x86-64", "x86_64 haswell 256"),
        ("alderlake", "x86-64-v4 alderlake x86-64-v3 x86-64", "x86_64 alderlake 256"),
        ("znver4", "znver4 x86-64-v4 x86-64-v3 x86-64", "x86_64 znver4 512"),
        ("nehalem", "x86-64-v4 x86-64-v3 x86-64", "x86_64 nehalem 128"),
    ],
)
def test_multi_serves_this_cpu_and_every_level_and_logs_keep_their_key(
    monkeypatch, host, names, key
):
    monkeypatch.setattr(cpus, "host", lambda: cpus.named("x86_64-linux-gnu", host, ""))
    assert [x.cpu.name for x in Target("llvm -mcpu=multi").variants] == names.split()
    assert Target("llvm").key == key

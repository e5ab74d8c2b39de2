"""Describes CPUs. The system tells us about this one, and LLVM about any other."""

from __future__ import annotations

import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from loopwright.cache import disk_cached
from loopwright.errors import LoopwrightError

_TYPICAL_CACHES = (32 << 10, 512 << 10, 32 << 20)

# LLVM cannot list a CPU's features, so we look for these patterns in the assembly of `_PROBE`.
_FEATURE_PATTERNS = {
    "sse4.2": "pcmpgtq|vpcomgtq",
    "avx": "%ymm",
    "avx2": "vpaddd\t%ymm",
    "fma": r"vfmadd\d",  # without the digits, it is AMD's FMA4
    "f16c": "vcvtph2ps",
    "avx512f": "%zmm",
    "avx512bw": "vpaddw\t%zmm",
}
# The other features that an x86 CPU has whenever it has one of those.
_IMPLIED_FEATURES = {
    "sse4.2": ("sse3", "ssse3", "sse4.1", "popcnt", "cx16", "sahf"),
    "avx2": ("bmi", "bmi2", "lzcnt", "movbe"),
    "avx512f": ("avx512cd",),
    "avx512bw": ("avx512dq", "avx512vl"),
}
BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
_PROBE = """
import sys
import llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
triple, cpu, features = sys.argv[1:]
machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
print(machine.emit_assembly(llvm.parse_assembly('''
define <16 x float> @f(<16 x float> %x) {
  %y = call <16 x float> @llvm.fmuladd(<16 x float> %x, <16 x float> %x, <16 x float> %x)
  ret <16 x float> %y
}
define float @h(half %x) {
  %y = fpext half %x to float
  ret float %y
}
define <2 x i64> @e(<2 x i64> %a, <2 x i64> %b) {
  %c = icmp sgt <2 x i64> %a, %b
  %d = sext <2 x i1> %c to <2 x i64>
  ret <2 x i64> %d
}
define <32 x i16> @w(<32 x i16> %a, <32 x i16> %b) {
  %c = add <32 x i16> %a, %b
  ret <32 x i16> %c
}
define <8 x i32> @g(<8 x i32> %a, <8 x i32> %b) {
  %c = add <8 x i32> %a, %b
  ret <8 x i32> %c
}''')))
"""


@dataclass(frozen=True)
class Cpu:
    """One model of CPU, such as znver4, or one level of an architecture, such as x86-64-v3."""

    triple: str
    name: str
    features: str  # in LLVM's form, beyond those that `name` implies
    vector_features: frozenset[str]
    caches: tuple[int, ...] = _TYPICAL_CACHES  # bytes of data cache at levels 1, 2 and 3

    @property
    def arch(self) -> str:
        return arch_of(self.triple)

    @property
    def is_generic(self) -> bool:
        """Whether it is a level of the architecture, such as x86-64-v3, and not a real model."""
        return self.name.startswith(BASELINES[self.arch])

    @property
    def portable_features(self) -> list[str]:
        """The features that exported code may use. A library can test for each with CPUID."""
        more = (x for feature in self.vector_features for x in _IMPLIED_FEATURES.get(feature, ()))
        return sorted({*self.vector_features, *more})


def arch_of(triple: str) -> str:
    """Returns the architecture, such as "aarch64", of a triple or of `platform.machine()`."""
    arch = triple.split("-")[0]
    return "aarch64" if arch == "arm64" else arch


@cache
def host() -> Cpu:
    """Returns this machine's CPU."""
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    present = frozenset(name for name in _FEATURE_PATTERNS if features.get(name))
    name = llvm.get_host_cpu_name()
    return Cpu(llvm.get_process_triple(), name, features.flatten(), present, _host_caches())


@cache
def named(triple: str, name: str, features: str) -> Cpu:
    """Returns the CPU that LLVM knows as `name`, with `features` added or taken away."""
    return disk_cached(("cpu", triple, name, features), lambda: _probed(triple, name, features))


def _probed(triple: str, name: str, features: str) -> Cpu:
    """Compiles `_PROBE` in another process, since LLVM aborts on a CPU that it does not know."""
    command = [sys.executable, "-P", "-c", _PROBE, triple, name, features]
    probe = subprocess.run(command, capture_output=True, text=True, check=False)
    if probe.returncode or "not a recognized" in probe.stderr:
        lines = probe.stderr.strip().splitlines() or ["no reason given"]
        reason = next((line for line in lines if "not a recognized" in line), lines[-1])
        raise LoopwrightError(f"LLVM cannot compile for {name} on {triple}: {reason}")
    present = (x for x, pattern in _FEATURE_PATTERNS.items() if re.search(pattern, probe.stdout))
    return Cpu(triple, name, features, frozenset(present))


def _host_caches() -> tuple[int, ...]:
    sizes = dict(enumerate(_TYPICAL_CACHES, 1))
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = (
                (folder / x).read_text().strip() for x in ("level", "type", "size")
            )
            if kind != "Instruction" and int(size[:-1]):
                sizes[int(level)] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
        except (OSError, ValueError, KeyError):
            continue  # some virtual machines list a cache but not its size
    return sizes[1], sizes[2], sizes[3]

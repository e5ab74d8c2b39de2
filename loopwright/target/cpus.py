"""Describes CPUs. The system tells us about this one, and LLVM about any other."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from loopwright.cache import disk_cached
from loopwright.errors import LoopwrightError

_TYPICAL_CACHES = (32 << 10, 512 << 10, 32 << 20)

# Where Linux reports each AArch64 feature: the key for `getauxval`, and the bit in its result.
AT_HWCAP, AT_HWCAP2 = 16, 26
HWCAP_BITS = {
    "neon": (AT_HWCAP, 1),
    "dotprod": (AT_HWCAP, 20),
    "i8mm": (AT_HWCAP2, 13),
    "bf16": (AT_HWCAP2, 14),
}
X86_EXTENSIONS = frozenset({"avxvnni", "avx512vnni", "avx512bf16"})  # no level, such as v4, has any
_X86_LEVELS = ("ssse3", "sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw")
# The features that `Cpu.vector_features` reports, under LLVM's names.
_FEATURES = {"x86_64": (*_X86_LEVELS, *sorted(X86_EXTENSIONS)), "aarch64": tuple(HWCAP_BITS)}
# The other features that an x86 CPU has whenever it has one of those.
_IMPLIED_FEATURES = {
    "ssse3": ("sse3",),
    "sse4.2": ("sse4.1", "popcnt", "cx16", "sahf"),
    "avx2": ("bmi", "bmi2", "lzcnt", "movbe"),
    "avx512f": ("avx512cd",),
    "avx512bw": ("avx512dq", "avx512vl"),
}
BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
# LLVM cannot list a CPU's features, and aborts on an instruction that the CPU lacks. But it inlines
# a function only if the caller has all its features. So this calls one function for each feature,
# and prints the assembly. The calls that are left name the features that the CPU lacks.
_PROBE = """
import sys
import llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
triple, cpu, features, *wanted = sys.argv[1:]
machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
module = llvm.parse_assembly(f'target triple = "{triple}"' + "".join(f'''
define internal void @needs_{name}_(ptr %p) "target-features"="{features},+{name}" {{
  store volatile i8 0, ptr %p
  ret void
}}
define void @tries_{name}(ptr %p) {{
  call void @needs_{name}_(ptr %p)
  ret void
}}''' for name in wanted))
builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
builder.getModulePassManager().run(module, builder)
print(machine.emit_assembly(module))
"""


@dataclass(frozen=True)
class Cpu:
    """One model of CPU, such as znver4, or one level of an architecture, such as x86-64-v3."""

    triple: str
    name: str
    features: str  # in LLVM's form, beyond those that `name` implies
    vector_features: frozenset[str]  # those of `_FEATURES` that it has, such as avx2 or dotprod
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
        """The features that exported code may use. A library tests for each when it runs."""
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

    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if (arch := arch_of(triple)) == "aarch64":
        features.update(_arm_features())  # LLVM's own list leaves out dotprod, i8mm and bf16
    present = frozenset(name for name in _FEATURES.get(arch, ()) if features.get(name))
    return Cpu(triple, llvm.get_host_cpu_name(), features.flatten(), present, _host_caches())


def _arm_features() -> dict[str, bool]:
    """Asks Linux which of `HWCAP_BITS` this CPU has. Other systems give no answer."""
    if (getauxval := getattr(ctypes.CDLL(None), "getauxval", None)) is None:
        return {}
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name: bool(getauxval(key) >> bit & 1) for name, (key, bit) in HWCAP_BITS.items()}


@cache
def named(triple: str, name: str, features: str) -> Cpu:
    """Returns the CPU that LLVM knows as `name`, with `features` added or taken away."""
    return disk_cached(("cpu", triple, name, features), lambda: _probed(triple, name, features))


def _probed(triple: str, name: str, features: str) -> Cpu:
    """Compiles `_PROBE` in another process, since LLVM aborts on a CPU that it does not know."""
    wanted = _FEATURES[arch_of(triple)]
    command = [sys.executable, "-P", "-c", _PROBE, triple, name, features, *wanted]
    probe = subprocess.run(command, capture_output=True, text=True, check=False)
    if probe.returncode or "not a recognized" in probe.stderr:
        lines = probe.stderr.strip().splitlines() or ["no reason given"]
        reason = next((line for line in lines if "not a recognized" in line), lines[-1])
        raise LoopwrightError(f"LLVM cannot compile for {name} on {triple}: {reason}")
    present = (x for x in wanted if f"needs_{x}_" not in probe.stdout)
    return Cpu(triple, name, features, frozenset(present))


def has_feature(cpu: Cpu, name: str) -> bool | None:
    """Whether `cpu` has any feature of LLVM's. It is None for a name that LLVM does not know."""
    if name in cpu.portable_features or name in _FEATURES[cpu.arch]:
        return name in cpu.portable_features
    return _has_rare_feature(cpu.triple, cpu.name, cpu.features, name)


@cache
def _has_rare_feature(*asked: str) -> bool | None:
    def probed() -> bool | None:
        command = [sys.executable, "-P", "-c", _PROBE, *asked]
        probe = subprocess.run(command, capture_output=True, text=True, check=False)
        if "not a recognized" in probe.stderr:
            return None
        return not probe.returncode and f"needs_{asked[-1]}_" not in probe.stdout

    return disk_cached(("feature", *asked), probed)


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

"""An exported library picks the most capable variant that the CPU can run."""

import pytest

import loopwright as lw
from loopwright import te
from loopwright.codegen.export.cpu_dispatch import SYMBOL, dispatch_source
from loopwright.target import Target
from tests.driver.test_shipping import emulated
from tests.support import command, compiler

X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3,alderlake,cascadelake,sapphirerapids"
ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=generic,neoverse-n1,neoverse-v1"

# QEMU has neither VNNI nor AVX-512. These macros answer for CPUID and XGETBV in its place.
SIMULATED_CPUID = """
#include <cpuid.h>
static int answer(unsigned leaf, unsigned subleaf, unsigned *a, unsigned *b, unsigned *c) {
  *a = *b = 0, *c = leaf == 7 ? 0 : ~0u;
  if (leaf == 7 && subleaf == 0) *a = %s, *b = %s, *c = %s;
  if (leaf == 7 && subleaf == 1) *a = %s;
  return 1;
}
#define __get_cpuid(leaf, a, b, c, d) answer(leaf, 0, a, b, c)
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) answer(leaf, subleaf, a, b, c)
#define __asm__ has[3] = %s
#define volatile(...)
"""
AVX2, BOTH = "bit_AVX2 | bit_BMI | bit_BMI2", "bit_AVXVNNI | bit_AVX512BF16"
YMM, ZMM = 0x7, 0xE7  # the registers that the OS saves


def chooser(folder, text, prelude=""):
    """Builds a program that prints the name of the CPU whose variant it would run."""
    cpus = [x.cpu for x in Target(text).variants]
    names = ", ".join(f'"{x.name}"' for x in cpus)
    main = f'int main(void) {{ printf("%s", (char *[]){{"none", {names}}}[{SYMBOL}() + 1]); }}'
    (folder / "main.c").write_text(f"#include <stdio.h>\n{prelude}{dispatch_source(cpus)}{main}")
    command(compiler(cpus[0].arch), "main.c", "-o", "main", cwd=folder)
    return folder / "main"


@pytest.mark.parametrize(
    ("answers", "chosen"),
    [
        ((0, 0, 0, 0, YMM), "none"),
        ((1, AVX2, 0, 0, YMM), "x86-64-v3"),
        ((1, AVX2, 0, "bit_AVXVNNI", YMM), "alderlake"),
        ((0, AVX2, 0, "bit_AVXVNNI", YMM), "x86-64-v3"),  # it has no subleaf 1 to believe
        ((0, "~0u", 0, 0, ZMM), "x86-64-v3"),
        ((0, "~0u", "bit_AVX512VNNI", 0, ZMM), "cascadelake"),
        ((1, "~0u", "bit_AVX512VNNI", "bit_AVX512BF16", ZMM), "cascadelake"),
        ((1, "~0u", "bit_AVX512VNNI", BOTH, ZMM), "sapphirerapids"),
        ((1, "~0u", "bit_AVX512VNNI", BOTH, YMM), "alderlake"),
    ],
)
def test_cpuid_picks_the_variant_on_x86(tmp_path, answers, chosen):
    assert emulated("x86_64", "max", chooser(tmp_path, X86, SIMULATED_CPUID % answers)) == chosen


def test_linux_picks_the_variant_on_arm(tmp_path):
    main = chooser(tmp_path, ARM)
    chosen = [emulated("aarch64", cpu, main) for cpu in ("cortex-a53", "neoverse-n1", "max")]
    assert chosen == ["generic", "neoverse-n1", "neoverse-v1"]


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        (X86, {"Nehalem": "6 0", "Haswell": "0 9"}),
        (ARM, {"cortex-a53": "0 9", "neoverse-n1": "0 9", "max": "0 9"}),
        (ARM.replace("generic,", ""), {"cortex-a72": "6 0", "cortex-a76": "0 9"}),
    ],
)
def test_a_library_for_several_cpus_runs_or_gives_an_error(tmp_path, text, printed):
    A, arch = te.placeholder((1,)), Target(text).cpu.arch
    square = te.compute((1,), lambda i: A[i] * A[i])
    lw.compile([A, square], text, "f").export_library(tmp_path / "libf.a")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "libf.h"\n'
        'int main() { float a = 3, b = 0; int code = f(&a, &b); printf("%d %g", code, b); }'
    )
    command(compiler(arch), "main.c", "libf.a", "-pthread", "-o", "main", cwd=tmp_path)
    assert {cpu: emulated(arch, cpu, tmp_path / "main") for cpu in printed} == printed

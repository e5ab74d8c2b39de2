"""Writes the C code with which an exported library picks the best variant that the CPU can run."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.target.cpus import Cpu

SYMBOL = "loopwright_variant"

# The (word, bit) pairs that each feature needs. Words 0 to 2 come from CPUID. Word 3 says which
# registers the OS saves: without those, the instructions trap even on a CPU that has them.
_BITS = {
    "sse3": [(0, 0)],
    "ssse3": [(0, 9)],
    "fma": [(0, 12)],
    "cx16": [(0, 13)],
    "sse4.1": [(0, 19)],
    "sse4.2": [(0, 20)],
    "movbe": [(0, 22)],
    "popcnt": [(0, 23)],
    "avx": [(0, 28), (3, 1), (3, 2)],
    "f16c": [(0, 29)],
    "bmi": [(1, 3)],
    "avx2": [(1, 5)],
    "bmi2": [(1, 8)],
    "avx512f": [(1, 16), (3, 5), (3, 6), (3, 7)],
    "avx512dq": [(1, 17)],
    "avx512cd": [(1, 28)],
    "avx512bw": [(1, 30)],
    "avx512vl": [(1, 31)],
    "sahf": [(2, 0)],
    "lzcnt": [(2, 5)],
}
_ON_X86 = """\
#include <cpuid.h>

__attribute__((visibility("hidden"))) int loopwright_variant(void) {
  static const unsigned needs[][4] = {NEEDS};
  static int known = -2;
  int choice = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (choice != -2) return choice;
  unsigned has[4] = {0}, a, b, c, d;
  if (__get_cpuid(1, &a, &b, &c, &d)) has[0] = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) has[1] = b;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) has[2] = c;
  if (has[0] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(has[3]), "=d"(d) : "c"(0));
  choice = -1;
  for (int n = sizeof needs / sizeof *needs - 1; n >= 0; n--) {
    unsigned missing = 0;
    for (int word = 0; word < 4; word++) missing |= needs[n][word] & ~has[word];
    if (!missing) choice = n;
  }
  __atomic_store_n(&known, choice, __ATOMIC_RELAXED);
  return choice;
}
"""
_ELSEWHERE = '__attribute__((visibility("hidden"))) int loopwright_variant(void) { return 0; }\n'


def dispatch_source(cpus: Sequence[Cpu]) -> str:
    """Returns a C function that gives the index of the first of `cpus` that fits, or -1."""
    if cpus[0].arch != "x86_64":
        return _ELSEWHERE
    rows = []
    for cpu in cpus:
        bits = [bit for feature in cpu.portable_features for bit in _BITS[feature]]
        masks = (sum(1 << bit for word, bit in bits if word == n) for n in range(4))
        rows.append(f"{{{', '.join(f'{mask:#x}' for mask in masks)}}}")
    return _ON_X86.replace("NEEDS", ", ".join(rows))

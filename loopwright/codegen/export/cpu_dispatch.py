"""Writes the C code with which an exported library picks the best variant that the CPU can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwright.target.cpus import AT_HWCAP, AT_HWCAP2, HWCAP_BITS, Cpu

SYMBOL = "loopwright_variant"

# The (word, bit) pairs that each x86 feature needs. Word 3 says which registers the OS saves:
# without those, the instructions trap even on a CPU that has them. The others come from CPUID.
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
    "avx512vnni": [(4, 11)],
    "avxvnni": [(5, 4)],
    "avx512bf16": [(5, 5)],
}
_READ_CPUID = """\
  unsigned a, b, c, d;
  if (__get_cpuid(1, &a, &b, &c, &d)) has[0] = c;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) has[2] = c;
  if (has[0] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(has[3]), "=d"(d) : "c"(0));
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    has[1] = b, has[4] = c;
    /* Subleaf 0 gives the number of the last subleaf. */
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d)) has[5] = a;
  }"""
_HWCAPS = (AT_HWCAP, AT_HWCAP2)
_SOURCE = """\
#include <{header}>

__attribute__((visibility("hidden"))) int {symbol}(void) {{
  static const unsigned needs[][{words}] = {{{needs}}};
  static int known = -2;
  int choice = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (choice != -2) return choice;
  unsigned has[{words}] = {{0}};
{reading}
  choice = -1;
  for (int n = sizeof needs / sizeof *needs - 1; n >= 0; n--) {{
    unsigned missing = 0;
    for (int word = 0; word < {words}; word++) missing |= needs[n][word] & ~has[word];
    if (!missing) choice = n;
  }}
  __atomic_store_n(&known, choice, __ATOMIC_RELAXED);
  return choice;
}}
"""


class _Detection(NamedTuple):
    """How C code learns a CPU's features: `reading` fills `has`, the words that `bits` refer to."""

    header: str
    reading: str
    bits: Mapping[str, Sequence[tuple[int, int]]]


_DETECTIONS = {
    "x86_64": _Detection("cpuid.h", _READ_CPUID, _BITS),
    "aarch64": _Detection(
        "sys/auxv.h",
        "\n".join(f"  has[{word}] = getauxval({key});" for word, key in enumerate(_HWCAPS)),
        {name: [(_HWCAPS.index(key), bit)] for name, (key, bit) in HWCAP_BITS.items()},
    ),
}


def dispatch_source(cpus: Sequence[Cpu]) -> str:
    """Returns a C function that gives the index of the first of `cpus` that fits, or -1."""
    header, reading, bits = _DETECTIONS[cpus[0].arch]
    words = 1 + max(word for pairs in bits.values() for word, _ in pairs)
    rows = []
    for cpu in cpus:
        needed = {pair for feature in cpu.portable_features for pair in bits[feature]}
        masks = (sum(1 << bit for word, bit in needed if word == n) for n in range(words))
        rows.append(f"{{{', '.join(f'{mask:#x}' for mask in masks)}}}")
    needs = ", ".join(rows)
    return _SOURCE.format(header=header, symbol=SYMBOL, words=words, needs=needs, reading=reading)

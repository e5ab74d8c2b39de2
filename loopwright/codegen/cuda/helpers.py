"""Adds to CUDA C the definitions of the `lw_` functions that it calls, and the headers it needs.

Most are paragraphs of the `.cuh` files. The matrix instructions are written here, since inline
assembly must spell out each type and each register.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from importlib import resources

from loopwright.ir.dag import postorder

_HEADERS = {
    r"__half|2half|as_half": "#include <cuda_fp16.h>",
    r"(nv_|2|as_)bfloat16": "#include <cuda_bf16.h>",
}
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32", "int8": "s8", "uint8": "u8"}
_DEPTHS = {"f16": 16, "bf16": 16, "tf32": 8, "s8": 32, "u8": 32}
_KIND = f"({'|'.join(_PTX_TYPES)})"
_FUNCTION = "__device__ __forceinline__ void"


def with_helpers(code: str) -> str:
    def needs(text: str) -> list[str]:
        found = map(_definition, dict.fromkeys(re.findall(r"\blw_\w+", text)))
        return [x for x in found if x and x != text]

    code = "\n\n".join(postorder([code], needs))
    headers = (line for sign, line in _HEADERS.items() if re.search(sign, code))
    return "\n".join([*headers, "", code])


@cache
def _definition(name: str) -> str | None:
    if found := re.fullmatch(f"lw_mma_{_KIND}_{_KIND}", name):
        return _mma(name, _PTX_TYPES[found[1]], _PTX_TYPES[found[2]])
    if found := re.fullmatch(rf"lw_wgmma_{_KIND}_(\d{{1,3}})", name):
        return _wgmma(name, found[1], int(found[2]))
    return _paragraphs().get(name)


@cache
def _paragraphs() -> dict[str, str]:
    files = (resources.files(__package__) / f"{name}.cuh" for name in ("helpers", "instructions"))
    paragraphs = (x for file in files for x in file.read_text().strip().split("\n\n")[1:])
    return {re.findall(r"lw_\w+", paragraph)[0]: paragraph for paragraph in paragraphs}


def _mma(name: str, left: str, right: str) -> str:
    """Returns the function that adds a product to 16 x 8 sums."""
    sums, letter, wide = ("int", "r", "s32") if "8" in left else ("float", "f", "f32")

    def instruction(depth: int, a: list[int], b: list[int]) -> str:
        d, x, y = _registers(0, 4), _registers(4, len(a)), _registers(4 + len(a), len(b))
        opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.{wide}.{left}.{right}.{wide}"
        outputs = ", ".join(f'"+{letter}"(sums[{n}])' for n in range(4))
        inputs = ", ".join([*(f'"r"(a[{n}])' for n in a), *(f'"r"(b[{n}])' for n in b)])
        return (
            f'  asm volatile("{opcode} {d}, {x}, {y}, {d};"\n      : {outputs}\n      : {inputs});'
        )

    body = [instruction(_DEPTHS[left], [0, 1, 2, 3], [0, 1])]
    if left == "f16":
        halves = instruction(8, [0, 1], [0]), instruction(8, [2, 3], [1])
        body = ["#if __CUDA_ARCH__ >= 800", *body, "#else", *halves, "#endif"]
    head = f"{_FUNCTION} {name}({sums} *sums, const void *left, const void *right) {{"
    words = "  const unsigned *a = (const unsigned *)left, *b = (const unsigned *)right;"
    return "\n".join([head, words, *body, "}"])


def _wgmma(name: str, kind: str, columns: int) -> str:
    """Returns the function that starts to add a product to 64 x `columns` sums."""
    count, element = columns // 2, _PTX_TYPES[kind]
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element}"
    outputs = ",\n        ".join(_lines([f'"+f"(sums[{n}])' for n in range(count)]))
    sums, words = _registers(0, count), ", ".join(f'"r"(a[{n}])' for n in range(4))
    d = [f"%{count + n}" for n in range(6)]
    return f"""\
// Each operand is transposed or not, and has panels and a stride. A panel of 0 means registers.
template <int AT, int AP, int AS, int BT, int BP, int BS>
{_FUNCTION} {name}(float *sums, const void *left, const void *right) {{
  const unsigned *a = (const unsigned *)left;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const unsigned long long b = lw_descriptor<BP, BS>(right);
  if constexpr (AP > 0)
    asm volatile("{opcode} {sums}, {d[0]}, {d[1]}, 1, 1, 1, {d[2]}, {d[3]};"
      : {outputs}
      : "l"(lw_descriptor<AP, AS>(left)), "l"(b), "n"(AT), "n"(BT));
  else
    asm volatile("{opcode} {sums}, {_registers(count, 4)}, {d[4]}, 1, 1, 1, {d[5]};"
      : {outputs}
      : {words}, "l"(b), "n"(BT));
#else
  unsigned loaded[4], b[4];
  if constexpr (AP > 0) lw_load_described<AT, AP, AS>(loaded, left, threadIdx.x / 32 * 16);
#pragma unroll
  for (int n = 0; n < {columns // 8}; ++n) {{
    if (n % 2 == 0) lw_load_described<BT, BP, BS>(b, right, n * 8);
    const unsigned column[] = {{b[n % 2], b[n % 2 + 2]}};
    lw_mma_{kind}_{kind}(sums + 4 * n, AP > 0 ? loaded : a, column);
  }}
#endif
}}"""


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + n}" for n in range(count)) + "}"


def _lines(items: list[str]) -> Iterator[str]:
    return (", ".join(items[n : n + 8]) for n in range(0, len(items), 8))

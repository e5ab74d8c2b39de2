"""Your own code inside a kernel: an instruction in LLVM IR, a micro-kernel in C, a stage in C.

It runs on any x86-64 or Arm CPU, and needs a C compiler.

    python tutorials/tensorize.py
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import loopwright as lw
from loopwright import te

rng = np.random.default_rng(0)


# 1. One function defines both the program and the intrinsic, which is the same sum on a small tile.
def int8_product(rows, depth, columns, names):
    A = te.placeholder((rows, depth), "int8", name=names[0])
    B = te.placeholder((columns, depth), "int8", name=names[1])
    k = te.reduce_axis((0, depth), name="k")

    def element(i, j):
        return te.sum(A[i, k].astype("int32") * B[j, k].astype("int32"), axis=k)

    return A, B, te.compute((rows, columns), element, name=names[2])


# 2. The implementation takes the running total and then each input, as vectors. LLVM picks the
# instructions for this one. To insist on one, give its name, such as "llvm.aarch64.neon.sdot".
DOT = """
define i32 @dot(i32 %total, <16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add(<16 x i32> %products)
  %new = add i32 %total, %sum
  ret i32 %new
}
"""
dot16 = te.decl_tensor_intrin(int8_product(1, 16, 1, "abc"), DOT, name="dot16")


# 3. Split the loops until the innermost have the intrinsic's extents, and replace those.
def tensorized(C, intrinsic, rows, depth, columns):
    s = te.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, rows, columns)
    ko, ki = s[C].split(C.op.reduce_axis[0], depth)
    s[C].reorder(io, jo, ko, ii, ji, ki)
    s[C].parallel(io)
    s[C].tensorize(ii, intrinsic)
    return s


A, B, C = int8_product(10, 70, 12, "ABC")  # the last 6 terms of each sum run as plain loops
s = tensorized(C, dot16, 1, 16, 1)
print(lw.lower(s, [A, B, C]))
lw.check(s, [A, B, C])

a, b = (rng.integers(-128, 128, x.shape, "int8") for x in (A, B))
assert np.array_equal(lw.build(s, [A, B, C])(a, b), a.astype("int32") @ b.astype("int32").T)

# 4. Two things can go wrong. Lowering notices loops that differ from the definition...
try:
    lw.lower(tensorized(C, dot16, 1, 8, 1), [A, B, C])
except lw.ScheduleError as error:
    print(f"\n{error}")

# ...and `check` notices code that differs from it. This code takes its bytes as unsigned.
try:
    lw.check(te.decl_tensor_intrin(dot16.output, DOT.replace("sext", "zext"), name="unsigned"))
except lw.LoopwrightError as error:
    print(f"\n{error}\n")

# 5. A larger tile is easier in C. The output comes first, and a reduction adds to it.
SOURCE = """
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

void gemm_4x32x4(int32_t *c, const int8_t *a, const int8_t *b) {
  for (int i = 0; i < 4; i++)
    for (int j = 0; j < 4; j++)
      for (int k = 0; k < 32; k++) c[i * 4 + j] += a[i * 32 + k] * b[j * 32 + k];
}

static int ascending(const void *x, const void *y) {
  return (*(const int32_t *)x > *(const int32_t *)y) - (*(const int32_t *)x < *(const int32_t *)y);
}

void sort_rows(int32_t *out, const int32_t *x, int64_t rows, int64_t columns) {
  memcpy(out, x, rows * columns * sizeof *x);
  for (int64_t i = 0; i < rows; i++) qsort(out + i * columns, columns, sizeof *x, ascending);
}
"""
folder = tempfile.TemporaryDirectory()
library = Path(folder.name) / "libmine.so"
flags = ["-O3", "-shared", "-fPIC", "-o", library]
subprocess.run(["cc", "-x", "c", "-", *flags], input=SOURCE, text=True, check=True)

gemm = te.decl_tensor_intrin(int8_product(4, 32, 4, "abc"), "gemm_4x32x4", "gemm", library=library)
lw.check(tensorized(C, gemm, 4, 32, 4), [A, B, C])

# 6. What no te.compute can say is a te.extern: one call on whole arrays. The stages around it are
# scheduled as usual, here by `lw.compile`.
A, B, C = int8_product(te.var("n"), 70, 11, "ABC")
Sorted = te.extern(C.shape, [C, *C.shape], "sort_rows", name="Sorted", library=library)
Median = te.compute(C.shape[:1], lambda i: Sorted[i, 5], name="Median")

medians = lw.compile([A, B, Median])(a, b[:11])
assert np.array_equal(medians, np.median(a.astype("int32") @ b[:11].astype("int32").T, axis=1))
print("the medians agree with NumPy")
folder.cleanup()

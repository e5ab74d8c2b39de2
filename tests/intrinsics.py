"""Intrinsics of each kind that run on any CPU, and the C library behind some of them."""

import functools
import tempfile
from pathlib import Path

from loopwright import te
from tests.support import command

_SOURCE = """
#include <math.h>
#include <stdint.h>
#define FOR(i, n) for (int64_t i = 0; i < (n); i++)

void gemm(float *c, const float *a, const float *b) {
  FOR(i, 32) FOR(k, 64) FOR(j, 32) c[i * 32 + j] += a[i * 64 + k] * b[k * 32 + j];
}
void small(float *c, const float *a, const float *b) {
  FOR(i, 2) FOR(k, 4) FOR(j, 8) c[i * 8 + j] += a[i * 4 + k] * b[k * 8 + j];
}
void overwrites(float *c, const float *a, const float *b) { FOR(i, 16) c[i] = 0; small(c, a, b); }
void overruns(float *c, const float *a, const float *b) { small(c, a, b); c[16] += 1; }
void scribbles(float *c, float *a, const float *b) { small(c, a, b); a[0] += 1; }
void filter(float *c, const float *a, const float *w) {
  FOR(i, 8) FOR(k, 3) c[i] += a[i + k] * w[k];
}
void row_max(float *c, const float *a) { FOR(i, 4) FOR(k, 8) c[i] = fmaxf(c[i], a[i * 8 + k]); }
void transpose(int32_t *c, const int32_t *a) { FOR(i, 4) FOR(j, 4) c[i * 4 + j] = a[j * 4 + i]; }
void blend(float *c, const _Bool *m, const float *a) { FOR(i, 4) c[i] = m[i] ? a[i] : 0; }
void saturating(int32_t *c, const uint8_t *a, const int8_t *b) {
  int32_t sum = a[0] * b[0] + a[1] * b[1];
  *c += (uint32_t)(sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum);
}

void reverse(float *out, const float *a, int64_t n) { FOR(i, n) out[i] = a[n - 1 - i]; }
void axpy(double *out, const float *a, const int8_t *b, int64_t n, float scale, double shift) {
  FOR(i, n) out[i] = a[i] * scale + b[i] + shift;
}
void count(int32_t *out, int64_t n) { FOR(i, n) out[i] = i; }
void add(float *out, const float *a, const float *b) { *out = *a + *b; }
"""


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    flags = ["-O1", "-shared", "-fPIC", "-lm", "-o", "libtiles.so"]
    command("cc", "-x", "c", "-", *flags, input=_SOURCE, cwd=folder.name)
    return folder


def library():
    return Path(_folder().name) / "libtiles.so"


def product(rows, depth, columns, function, name=None):
    a, b = te.placeholder((rows, depth), name="a"), te.placeholder((depth, columns), name="b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c")
    return te.decl_tensor_intrin(c.op, function, name or function, library=library())


DOT = """
define i32 @dot(i32 %c, <4 x i8> %a, <4 x i8> %b) {
  %x = sext <4 x i8> %a to <4 x i32>
  %y = sext <4 x i8> %b to <4 x i32>
  %p = mul <4 x i32> %x, %y
  %s = call i32 @llvm.vector.reduce.add(<4 x i32> %p)
  %r = add i32 %c, %s
  ret i32 %r
}"""


def dot(code=DOT, name="dot4", **options):
    a, b = te.placeholder((4,), "int8", "a"), te.placeholder((4,), "int8", "b")
    k = te.reduce_axis((0, 4), "k")
    c = te.compute((), lambda: te.sum(a[k].astype("int32") * b[k].astype("int32"), axis=k), "c")
    return te.decl_tensor_intrin(c.op, code, name, **options)


def lanewise(function, code, *dtypes, lanes=4, **options):
    tiles = [te.placeholder((lanes,), x, name) for x, name in zip(dtypes, "abd", strict=False)]
    c = te.compute((lanes,), lambda i: function(*(x[i] for x in tiles)), "c")
    return te.decl_tensor_intrin([*tiles, c], code, "lanewise", **options)


def tiled(C, intrinsic, s=None):
    """Splits each axis of C by the intrinsic's extent for it, and tensorizes the inner parts."""
    s = s or te.create_schedule(C.op)
    stage, own = s[C], intrinsic.definition
    outer, inner = [], []
    for axes, wanted in ((stage.op.axis, own.axis), (stage.op.reduce_axis, own.reduce_axis)):
        whole = len(axes) - len(wanted)
        outer += axes[:whole]
        for axis, like in zip(axes[whole:], wanted, strict=True):
            first, second = stage.split(axis, int(like.extent))
            outer.append(first)
            inner.append(second)
    stage.reorder(*outer, *inner)
    stage.tensorize(inner[0], intrinsic)
    return s

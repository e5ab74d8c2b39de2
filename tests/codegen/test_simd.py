"""What the assembly must look like for a kernel to be fast, checked without timing anything."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import assert_multiplies, fenced, matmul

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def busiest_block(assembly):
    return max(re.split(r"^\.LBB.*$", assembly, flags=re.M), key=lambda x: x.count("vfmadd"))


def test_an_epilogue_with_a_math_function_leaves_the_tile_in_registers():
    A, B, _ = matmul(96, 256, 72)
    k = te.reduce_axis((0, 256))
    C = te.compute((96, 72), lambda i, j: te.erf(te.sum(A[i, k] * B[k, j], axis=k)))
    s = te.create_schedule(C.op)
    *_, ii, ji = s[C].tile(*C.op.axis, 4, 24)
    s[C].reorder(k, ii, ji)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    source = lw.build(s, [A, B, C], HASWELL).get_source()
    assert (source.count("phi <8 x float>"), "alloca" in source) == (12, False)


@pytest.mark.parametrize("shape", [(96, 256, 64), (100, 251, 67)], ids=str)
def test_a_register_tile_stays_in_registers(shape):
    A, B, C = matmul(*shape)
    s = te.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, 6, 16)
    s[C].reorder(io, jo, *C.op.reduce_axis, ii, ji)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    assembly = lw.build(s, [A, B, C], HASWELL).get_source("asm")
    loop = busiest_block(assembly).partition("\tj")[0]
    assert len(re.findall(r"vfmadd\d+ps.*ymm", loop)) == 12
    assert not re.search(r"\(%r[sb]p\).*ymm|ymm.*\(%r[sb]p\)", loop)
    assert not re.search(r"vfmadd\d+ss", assembly)


@pytest.mark.parametrize("rows", [97, 101, 5])
def test_one_loop_serves_the_whole_tiles_and_the_last_tile_of_the_last_block(rows):
    A, B, C = matmul(rows, 40, 32)
    s = te.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, 6, 16)
    block, io = s[C].split(io, 4)
    s[C].reorder(block, io, jo, *C.op.reduce_axis, ii, ji)
    s[C].parallel(block)
    s[C].unroll(ii)
    s[C].vectorize(ji)
    assert lw.build(s, [A, B, C], HASWELL).get_source("asm").count("vfmadd") <= 12
    assert_multiplies(lw.build(s, [A, B, C]), A, B, C)


@pytest.mark.parametrize("stride", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_a_strided_load_under_a_mask_is_right_at_every_length(stride, dtype):
    n = te.var("n")
    X = te.placeholder((n,), dtype)
    Y = te.compute(((n - 1) // stride + 1,), lambda i: X[i * stride])
    s = te.create_schedule(Y)
    s[Y].vectorize(s[Y].split(Y.op.axis[0], 16)[1])
    f = lw.build(s, [X, Y])
    assert dtype == "uint8" or "masked.gather" not in f.get_source("ll")
    for size in range(1, 70):
        x = np.arange(size).astype(dtype)
        np.testing.assert_array_equal(f(x), x[::stride])


@pytest.mark.parametrize("factor", [2, 3, 5])
def test_an_interleaving_needs_no_gather(factor):
    X = te.placeholder((factor, 9, 96))
    Y = te.compute(
        (9, 96 * factor),
        lambda y, x: X[x % factor, y, x // factor] if factor < 5 else X[0, y, x // factor],
    )
    f, x = lw.compile([X, Y]), np.random.default_rng(0).random(X.shape, "f4")
    expected = x.transpose(1, 2, 0).reshape(9, -1) if factor < 5 else x[0].repeat(factor, 1)
    np.testing.assert_array_equal(f(x), expected)
    assert "gather" not in f.get_source("ll")


def test_a_masked_load_keeps_its_mask_inside_a_masked_multiply_add():
    n, k = te.var("n"), te.reduce_axis((0, 1))
    A, B = te.placeholder((1, 1)), te.placeholder((1, n))

    def element(i, j):
        a, b = te.if_then_else(i >= 1, A[i - 1, k], 0.0), te.if_then_else(j >= 2, B[k, j - 2], 0.0)
        return te.sum(a * b, axis=k)

    s = te.create_schedule(C := te.compute((1, n), element))
    rest, lane = s[C].split(C.op.axis[1], 8)
    tile, vector = s[C].split(rest, 3)
    s[C].reorder(tile, C.op.axis[0], k, vector, lane)
    s[C].unroll(vector)
    s[C].vectorize(lane)
    f = lw.build(s, [A, B, C])
    for at_end in (True, False):
        assert not f(np.ones((1, 1), "f4"), fenced(np.ones((1, 17), "f4"), at_end)).any()

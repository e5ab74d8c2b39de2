"""What the assembly must look like for a kernel to be fast, checked without timing anything."""

import re

import pytest

import loopwright as lw
from loopwright import te
from tests.support import matmul

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def busiest_block(assembly):
    return max(re.split(r"^\.LBB.*$", assembly, flags=re.M), key=lambda x: x.count("vfmadd"))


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

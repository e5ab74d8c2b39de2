"""The PTX in a module is for the oldest driver that we accept, whichever NVRTC made it."""

import pytest
from cuda.bindings import nvjitlink

import loopwright as lw
from loopwright import ops, te
from loopwright.target import gpus


def programs():
    """Between them: tensor cores, shuffles, wide loads, both halves, and CUDA's own functions."""
    for dtype in ("float16", "bfloat16"):
        A = te.placeholder((64, 64), dtype)
        yield dtype, [A, ops.softmax(ops.matmul(A, A))]
    X, At = te.placeholder((64, 64), "float64"), te.placeholder((64,), "int8")
    Y = te.compute((64, 64), lambda i, j: te.erf(X[At[i], j]) + te.log(X[i, j]) * (At[j] // At[i]))
    yield "mixed", [X, At, Y]


@pytest.mark.parametrize("arch", [gpu.name for gpu in gpus._KNOWN])
def test_the_assembler_of_cuda_13_0_takes_it(arch):
    if nvjitlink.version() != (13, 0):
        pytest.skip("it needs nvJitLink 13.0")
    for code in lw.compile(dict(programs()), f"cuda -arch={arch}").imported_modules:
        ptx, linker = code.get_source("ptx").encode(), nvjitlink.create(1, [f"-arch={arch}"])
        assert b"\n.version 9.0\n" in ptx
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernels")
        nvjitlink.complete(linker)
        assert nvjitlink.get_linked_cubin_size(linker) > 0
        nvjitlink.destroy(linker)

"""The automatic schedules, on the benchmark suite."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from benchmarks.suite import SUITE, matmul
from loopwright import ops, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace
from loopwright.driver.case import Case
from tests.cuda.support import automatically, call
from tests.support import fragile_product, integers

LARGE = matmul(4096, 4096, 4096)
ROWS = [*SUITE, LARGE, replace(LARGE, name=f"{LARGE.name} float16", dtype="float16")]

each_row = pytest.mark.parametrize("workload", ROWS, ids=lambda workload: workload.name)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@each_row
def test_nothing_spills_and_products_load_128_bits(workload, arch):
    (code,) = lw.compile(workload.program(), f"cuda -arch={arch}").imported_modules
    assert {(x.spilled_bytes, x.stack_bytes) for x in code.usage.values()} == {(0, 0)}
    ptx = code.get_source("ptx")
    assert f".target {arch}" in ptx
    if workload.name.startswith("matmul") and workload.inputs[0] != (64, 64):
        spaces = set(re.findall(r"ld\.(global|shared)\S*\.(?:v4\.[fbu]32|v2\.[bu]64)", ptx))
        spaces |= {"global"} if re.search(r"cp\.async\.(cg|bulk)", ptx) else set()
        assert "global" in spaces if workload.inputs[0][-1] % 4 == 0 else spaces == {"shared"}
        assert ("mma.sync" in ptx) == (workload.dtype == "float16")


def reduced(workload):
    def smaller(shapes):
        kept = {*range(13), 144}  # windows, heads and groups
        return [
            tuple(n if n in kept else 12 + n // 32 * 4 % 124 + n % 4 for n in x) for x in shapes
        ]

    return replace(workload, inputs=smaller(workload.inputs), constants=smaller(workload.constants))


@each_row
def test_the_picks_for_the_full_and_for_a_reduced_size_match_numpy_at_the_reduced_one(workload):
    programs = (te.Program(x.program()) for x in (workload, reduced(workload)))
    full, small = (RuleSpace(program, Machine.of("cuda")) for program in programs)
    choices = [space.picks(random.Random(0))[0].choice for space in (full, small)]
    # A shorter reduction has fewer ways to be split, and fewer rows have fewer rules.
    knobs = small.knobs(choices[0])
    choices[0] = tuple(
        tuple(min(n, size - 1) for n, size in zip(*x, strict=False))
        for x in zip(choices[0], knobs, strict=True)
    )
    case = Case.of(small.program, None, 0)
    for candidate in {x.identity: x for x in map(small.candidate, choices)}.values():
        case.poison()
        lw.build(small.schedule(candidate), small.program.args, "cuda")(*case.arguments)
        assert case.mismatch() is None


@pytest.mark.parametrize("operator", [ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm])
def test_row_statistics_and_their_reader_are_one_kernel(operator):
    X = te.placeholder((4096, 1024))
    (code,) = lw.compile([X, operator(X)], "cuda").imported_modules
    assert len(code.usage) == 1
    assert "__shfl_down_sync" in code.get_source()
    assert "lw_copy<4>" in code.get_source()


def test_a_transpose_goes_through_a_padded_tile():
    X = te.placeholder((2048, 2048))
    assert re.search(
        r"__shared__ .*\[(1056|2080|2112|4160)\]",
        lw.compile([X, ops.transpose(X)], "cuda").get_source("cu"),
    )


def test_a_convolution_of_halves_uses_tensor_cores():
    X, W = te.placeholder((8, 64, 28, 28), "float16"), te.placeholder((64, 64, 3, 3), "float16")
    assert "mma.sync" in lw.compile([X, W, ops.conv(X, W, None, 1, 1)], "cuda").get_source("ptx")


def test_a_long_sum_is_accurate():
    X, x = te.placeholder((10**7,)), np.random.default_rng(0).random(10**7, np.float32)
    np.testing.assert_allclose(automatically([X, ops.sum(X)], x), x.sum(dtype="f8"), 1e-5)


def test_one_kernel_serves_every_symbolic_size():
    A, B = (
        te.placeholder((te.var("m"), k := te.var("k")), "float16"),
        te.placeholder((k, te.var("n")), "float16"),
    )
    kernel = lw.compile([A, B, ops.matmul(A, B)], "cuda")
    assert "mma.sync" in kernel.get_source("ptx")
    for m, k, n in ((1, 1, 1), (130, 72, 40), (33, 0, 5), (17, 67, 75)):
        a, b, c = integers(m, k, dtype="f2"), integers(k, n, dtype="f2"), np.ones((m, n), "f2")
        kernel(a, b, c)
        np.testing.assert_array_equal(c, a.astype("f4") @ b)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_sum_of_symbolic_size_takes_many_full_blocks(rank):
    X, x = te.placeholder([te.var(f"n{n}") for n in range(rank)]), integers(*(300, 7)[:rank])
    kernel = lw.compile(args := [X, ops.sum(X)], "cuda")
    blocks, threads = re.search(r"(\d+) blocks of (\d+)", kernel.get_source("cu")).groups()
    assert min(int(blocks), int(threads)) >= 64
    assert call(kernel, args, x) == x.sum()


@pytest.mark.parametrize(("shape", "axes"), [((1 << 14,), [0]), ((700, 4, 20), [0, 1])])
def test_a_product_of_floats_keeps_its_order(shape, axes):
    args, x, expected = fragile_product(shape, axes)
    np.testing.assert_array_equal(automatically(args, x), expected)

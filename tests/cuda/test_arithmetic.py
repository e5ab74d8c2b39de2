"""CUDA C means what the expressions do: NumPy is the oracle, and UBSan watches."""

import itertools
import math
import operator
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import dtypes, te
from tests.cuda.stand_in import cuda_headers
from tests.cuda.support import BX, TX, automatically, call, plain, run
from tests.support import command, integers


def elementwise(function, *arrays):
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]
    outputs = te.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs)))
    return run(plain(*outputs), [*inputs, *outputs], *arrays)


def all_pairs(values, dtype):
    return [np.array(x, dtype) for x in zip(*itertools.product(values, repeat=2), strict=True)]


def assert_same(got, wanted):
    for n, (x, y) in enumerate(zip(got, wanted, strict=True)):
        x, y = (v.astype("f8") if "float" in v.dtype.name else v for v in (x, y))
        np.testing.assert_array_equal(x, y, f"result {n}", strict=True)


BINARY = [getattr(operator, x) for x in ("add", "sub", "mul", "floordiv", "mod", "lt", "ne")]
BITS = [getattr(operator, x) for x in ("and_", "or_", "xor", "lshift", "rshift")]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_and_never_trap(dtype):
    low, high = dtypes.parse(dtype).limits
    a, b = all_pairs([low, high, 0, 1, 3, 7, 40, 100, *((-1, -7) if low else ())], dtype)

    def everything(x, y, maximum):
        return (*(f(x, y) for f in BINARY + BITS), -x, ~x, abs(x), maximum(x, y), x + low, x ^ high)

    with np.errstate(all="ignore"):
        wanted = [
            *everything(a, b, np.maximum),
            np.bitwise_count(a.view(f"u{a.itemsize}")).astype(dtype),
        ]
    assert_same(elementwise(lambda x, y: (*everything(x, y, te.max), te.popcount(x)), a, b), wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_keep_nan_and_infinity(dtype):
    values = [math.nan, math.inf, -math.inf, 0.0, 1.0, -2.5, 0.375, 300.0]
    a, b = all_pairs(values, dtypes.parse(dtype).numpy)

    def everything(x, y, *functions):
        return (*(f(x, y) for f in (*BINARY, operator.truediv, *functions)), x - x, -(-x), abs(x))  # noqa: B002

    with np.errstate(all="ignore"):
        wanted = everything(a, b, np.maximum, np.minimum, np.fmod)
    assert_same(elementwise(lambda x, y: everything(x, y, te.max, te.min, te.fmod), a, b), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_math_functions(dtype):
    names = ["exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil", "trunc", "round"]
    a = np.array([0.5, 1.5, 2.5, 7.25, 30], dtype)

    def everything(x):
        return (*(getattr(te, name)(x) for name in names), te.erf(x), te.sigmoid(-x), x**1.5)

    wanted = [
        *(getattr(np, name)(a) for name in names),
        list(map(math.erf, a)),
        1 / (1 + np.exp(a)),
        a**1.5,
    ]
    np.testing.assert_allclose(elementwise(everything, a), wanted, 8 * np.finfo(dtype).eps)


def test_a_float_saturates_as_an_integer():
    a = np.array([math.nan, math.inf, -math.inf, -1.9, 200.7, 3e9], "f4")
    got = elementwise(lambda x: tuple(x.astype(t) for t in ("int8", "uint8", "int32", "bool")), a)
    assert [x.tolist() for x in got] == [
        [0, 127, -128, -1, 127, 127],
        [0, 255, 0, 0, 200, 255],
        [0, 2**31 - 1, -(2**31), -1, 200, 2**31 - 1],
        [True] * 6,
    ]


def test_literals_have_their_exact_bits():
    values = [
        (math.pi, "float64"),
        (math.inf, "float16"),
        (-math.inf, "float64"),
        (-0.0, "float32"),
    ]
    values += [(1e-45, "float32"), (0.1, "bfloat16"), (1e16, "float32"), (-(2**63), "int64")]
    got = elementwise(lambda _: tuple(te.const(*x) for x in values), np.zeros(1))
    wanted = [np.array([value], dtypes.parse(name).numpy) for value, name in values]
    assert [x.tobytes() for x in got] == [x.tobytes() for x in wanted]


def test_an_inlined_product_keeps_its_rounding():
    A = te.placeholder((4,), name="A")
    Square = te.compute((4,), lambda i: A[i] * A[i])
    B = te.compute((4,), lambda i: Square[i] + 1)
    ptx = lw.compile([A, B], "cuda").get_source("ptx")
    assert "mul.rn.f32" in ptx
    assert "fma" not in ptx


def test_scalars_of_each_kind_reach_the_kernel():
    scalars = [te.var("x", dtype) for dtype in ("float16", "float64", "int8", "bool", "int32")]
    B = te.compute((3,), lambda i: sum(x.astype("float64") for x in scalars) + i)
    assert run(plain(B), [*scalars, B], 0.5, 0.25, -3, True, 100).tolist() == [98.75, 99.75, 100.75]


def test_negative_indices_divide_downwards_and_large_ones_do_not_overflow():
    n = te.var("n")
    outputs = te.compute(
        (9,), lambda i: ((i - 4) // 3, (i - 4) % 3, (i - 4) // n, i * 2**30 // 7 % 1000)
    )
    i = np.arange(9)
    wanted = [(i - 4) // 3, (i - 4) % 3, (i - 4) // -2, i * 2**30 // 7 % 1000]
    np.testing.assert_array_equal(run(plain(*outputs), [n, *outputs], -2), wanted)


def test_an_offset_past_31_bits_is_wide():
    B = te.compute((2**31 + 8,), lambda i: te.const(1, "int8"), name="B")
    assert "B[(long long)bx * 64 + tx]" in lw.build(plain(B), [B], "cuda").get_source("cu")


def test_a_chain_of_selects_gives_a_short_source():
    def chained(x):
        for _ in range(200):
            x = te.if_then_else(x > 0, x - 1, x + 2)
        return x, x

    a = wanted = integers(9)
    for _ in range(200):
        wanted = np.where(wanted > 0, wanted - 1, wanted + 2)
    np.testing.assert_array_equal(elementwise(chained, a)[0], wanted)


def test_an_index_out_of_range_is_an_error_and_no_stray_access():
    X, At = te.placeholder((te.var("n"), 4), name="X"), te.placeholder((3,), "int32", name="At")
    Y = te.compute((3, 4), lambda i, j: X[At[i], j], name="Y")
    kernel, x = lw.compile([X, At, Y], "cuda"), integers(5, 4)
    for table, at in ((x, [0, 7, 1]), (x, [0, -1, 1]), (x[:0], [0, 0, 0])):
        with pytest.raises(lw.LoopwrightError, match="an index is out of range"):
            call(kernel, [X, At, Y], table, at)
    np.testing.assert_array_equal(call(kernel, [X, At, Y], x, [4, 0, 4]), x[[4, 0, 4]])


def test_an_empty_tensor_launches_nothing():
    A = te.placeholder((0, 10))
    k = te.reduce_axis((0, 0))
    args = [
        A,
        te.compute((0, 10), lambda i, j: A[i, j] + 1),
        te.compute((10,), lambda j: te.sum(A[k, j], axis=k)),
    ]
    np.testing.assert_equal(
        automatically(args, np.zeros((0, 10))), [np.zeros((0, 10)), np.zeros(10)]
    )


def test_a_device_function_is_called_by_name():
    (got,) = elementwise(
        lambda x: [te.call_extern("float32", "cbrtf", x)] * 2, np.float32([8, 27])
    )[:1]
    np.testing.assert_allclose(got, [2, 3], 1e-6)
    A = te.placeholder((4,))
    B = te.compute((4,), lambda i: te.call_extern("float32", "no_such_function", A[i]))
    with pytest.raises(lw.LoopwrightError, match="no_such_function"):
        lw.compile([A, B], "cuda")


NAMES = [
    "int",
    "a.b",
    "x */ y",
    "重み",
    "A",
    "A",
    "threadIdx",
    "expf",
    "M_PI",
    "tx",
    "linux",
    "{0}",
    "9",
]


def awkward():
    inputs = [te.placeholder((5,), "float16", name=name) for name in NAMES]
    B = te.compute(
        (5,), lambda lw_min: te.exp(sum(x[lw_min] for x in inputs) * 0), name="\n#error \\"
    )
    s = te.create_schedule(B.op)
    for loop, tag in zip(s[B].split(B.op.axis[0], 2), (BX, TX), strict=True):
        s[B].bind(loop, tag)
    return lw.build(s, [*inputs, B], "cuda", name="my kernel"), [*inputs, B]


def test_awkward_names_stay_names():
    assert call(*awkward(), *[np.ones(5)] * len(NAMES)).tolist() == [1] * 5


def test_the_source_compiles_alone_with_nvcc(tmp_path):
    A = te.placeholder((70, 70), "bfloat16")
    modules = awkward()[0], lw.compile([A, lw.ops.softmax(lw.ops.matmul(A, A))], "cuda")
    nvcc = shutil.which("nvcc", path=Path(cuda_headers()).parent / "bin") or "nvcc"
    for module in modules:
        module.imported_modules[0].save(tmp_path / "kernels.cu")
        command(nvcc, "-arch=sm_80", "-cubin", "-Werror=all-warnings", "kernels.cu", cwd=tmp_path)
        assert (tmp_path / "kernels.cubin").read_bytes().startswith(b"\x7fELF")

import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import loopwright as lw
from benchmarks.accuracy import EXACT, ulps
from loopwright import te
from tests.numpy.test_accuracy import assert_accurate, edges, pairs, samples, wide
from tests.support import elementwise
from tests.te.test_arithmetic import FLOATS, NO_F16C

SIZES = [0, 1e-45, 1e-39, 1e-20, 1, math.pi, 87.33654, 88.72283, 88.72284, 103.9, 2**20, 3e38]
SPECIAL = np.float32([*SIZES, np.inf, np.nan])
UNARY = {
    name: getattr(np, name)
    for name in """exp exp2 expm1 sinh cosh tanh log log1p log2 log10 sin cos tan asin acos
    atan""".split()  # noqa: SIM905
} | {"sigmoid": scipy.special.expit}
BINARY = {"atan2": np.atan2, "hypot": np.hypot, "copysign": np.copysign, "div": np.divide}
HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def neighbours(values, dtype, count=40):
    """The floats on either side of each value."""
    bits = np.array(values).astype(dtype).view(f"i{np.dtype(dtype).itemsize}")
    return np.add.outer(bits, np.arange(-count, count, dtype=bits.dtype)).ravel().view(dtype)


def hard_points(dtype):
    """Where a result leaves the range, where the method changes, and multiples of pi / 2."""
    info = ml_dtypes.finfo(dtype)
    top, least = math.log(info.max), math.log(info.smallest_subnormal)
    ends = [top, top + math.log(2), least, least - math.log(2), info.maxexp]
    ends += [info.minexp - info.nmant - 1, math.log(2), 0.5, 1, 2**20]
    zeros = np.random.default_rng(0).integers(1, 2**20, 2000) * np.acos(np.longdouble(0))
    x = np.concatenate([neighbours(ends, dtype), neighbours(zeros.astype("f8"), dtype, 1)])
    return np.concatenate([samples(dtype), x, -x])


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_operand_over_the_whole_range(dtype, target):
    x = hard_points(dtype)
    results = elementwise(lambda a: [getattr(te, name)(a) for name in UNARY], x, target=target)
    for (name, exact), got in zip(UNARY.items(), results, strict=True):
        assert_accurate(got, exact(wide(x)), name, x)


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_operands_over_the_whole_range(dtype, target):
    a, b = pairs(dtype)
    results = elementwise(lambda *x: [getattr(te, f)(*x) for f in BINARY], a, b, target=target)
    for (name, exact), got in zip(BINARY.items(), results, strict=True):
        assert_accurate(got, exact(wide(a), wide(b)), name, a, b)


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_landmarks_are_the_nearest_float(dtype, target):
    points = [("exp", 0), ("exp", -1e-30), ("exp2", -1e-30), ("cosh", 0), ("tanh", 50)]
    points += [("cos", 0), ("cos", math.pi), ("sin", math.pi / 2), ("atan", 1), ("atan", np.inf)]
    points += [(name, x) for name in ("asin", "acos") for x in (-1, 0, 1)]
    names, x = [name for name, _ in points], np.array([x for _, x in points], dtype)
    results = elementwise(lambda a: [getattr(te, name)(a) for name in names], x, target=target)
    exact = [UNARY[name](wide(a)) for name, a in zip(names, x, strict=True)]
    np.testing.assert_array_equal(np.diag(results), np.array(exact).astype(dtype))

    a, b = np.meshgrid(*[np.array([-np.inf, -3, -0.0, 0, 3, np.inf], dtype)] * 2)
    got = elementwise(te.atan2, a.ravel(), b.ravel(), target=target)
    np.testing.assert_array_equal(got, np.atan2(wide(a), wide(b)).astype(dtype).ravel())


@pytest.mark.parametrize("dtype", FLOATS)
def test_exp2_of_a_whole_number_is_exact(dtype):
    n = np.arange(-1100, 1100).astype(dtype)
    wanted = np.ldexp(1.0, n.astype("i4")).astype(dtype)
    np.testing.assert_array_equal(elementwise(te.exp2, n).astype("f8"), wanted.astype("f8"))


@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
def test_isinf_isfinite_and_clamp(dtype):
    x = edges(dtype) if dtype in FLOATS else np.arange(-128, 128).astype(dtype)
    got = elementwise(lambda a: (te.isinf(a), te.isfinite(a), te.clamp(a, -1, 3)), x)
    exact = x.astype("f8")
    wanted = [np.isinf(exact), np.isfinite(exact), np.clip(exact, -1, 3)]
    np.testing.assert_array_equal([y.astype("f8") for y in got], wanted)
    assert got[2].dtype == dtype


def test_integers_divide_as_in_c_and_else_become_float32():
    a, b = np.int8([7, -7, 7, -7, -128]), np.int8([2, 2, -2, -2, 3])
    assert elementwise(te.div, a, b).tolist() == [3, -3, -3, 3, -42]
    c = np.uint8([200, 1, 0, 255, 3])
    for name in ("atan2", "hypot", "copysign"):
        got = elementwise(getattr(te, name), a, c)
        np.testing.assert_allclose(got, BINARY[name](a, c, dtype="f4"), 3e-7, strict=True)


def test_clamped_and_divided_indices_need_no_check():
    n = te.var("n")
    A = te.placeholder((n + 1,), name="A")
    B = te.compute((n,), lambda i: A[te.clamp(i - 2, 0, n)] + A[te.div(i, 2)])
    assert te.clamp(n, 1, 5) is te.min(te.max(n, 1), 5)
    s = te.create_schedule(B.op)
    assert "checked" not in str(lw.lower(s, [n, A, B]))
    a, b, i = np.arange(8, dtype="f4") ** 2, np.empty(7, "f4"), np.arange(7)
    lw.build(s, [n, A, B])(7, a, b)
    np.testing.assert_array_equal(b, a[np.clip(i - 2, 0, 7)] + a[i // 2])


def test_each_function_survives_text_and_json_and_agrees_with_the_reference():
    A, B = te.placeholder((9,), name="A"), te.placeholder((9,), name="B")
    outputs = te.compute(
        (9,),
        lambda i: (
            [getattr(te, f)(te.clamp(abs(A[i]), 0.1, 0.9)) for f in UNARY]
            + [getattr(te, f)(A[i], abs(B[i]) + 1) for f in BINARY]
        ),
    )
    s, args = te.create_schedule(outputs), [A, B, *outputs]
    text, program = str(lw.lower(s, args)), te.Program(args)
    assert str(lw.ir.parse(text)) == text
    assert te.Program.from_json(program.to_json()).key == program.key
    lw.check(s, args)


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("name", EXACT)
def test_float32_functions_are_within_4_ulp(name, target):
    spread = np.arange(0, 2**32, 20_011, dtype=np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, -SPECIAL, spread, np.linspace(-12, 12, 50_001, dtype="f4")])
    got = elementwise(getattr(te, name), x, target=target)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype("f8"))
    assert ulps(got, exact).max() <= 4
    np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))


def test_the_measure_of_error_counts_what_it_should():
    got = np.float32([1 + 2**-22, np.nan, 0, np.inf, np.nan, 0])
    exact = np.array([1, 1, 2.0**-147, 1e39, np.nan, -np.inf])
    assert ulps(got, exact).tolist() == [2, np.inf, 4, 0, 0, np.inf]


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("base", [2, 10])
def test_the_logarithm_of_a_power_of_its_base_is_whole(base, dtype, target):
    info = ml_dtypes.finfo(dtype)
    least = info.smallest_subnormal if base == 2 else info.smallest_normal
    powers = {n: Fraction(base) ** n for n in range(-1074, 1024)}
    powers = {n: float(x) for n, x in powers.items() if float(least) <= x <= float(info.max)}
    x, function = np.array([*powers.values()]).astype(dtype), getattr(te, f"log{base}")
    assert elementwise(function, x, target=target).tolist() == list(powers)


def test_exp_keeps_a_subnormal_result():
    x = np.linspace(-105, -86, 10_001, dtype="f4")
    assert ulps(elementwise(te.exp, x), np.exp(x.astype("f8"))).max() <= 4


def test_round_values_are_exact():
    zero, one = np.float32([[0], [1]])
    assert elementwise(lambda x: (te.exp(x), te.cos(x), 2 * te.sigmoid(x)), zero) == [1, 1, 1]
    assert (
        elementwise(lambda x: (te.log(x), te.tanh(x * 30) - 1, te.erf(x * 5) - 1), one) == [0] * 3
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_they_are_vector_code_with_no_calls(dtype):
    names = {*UNARY, *["erf"] * (dtype == "float32")} - {"sin", "cos", "tan"}
    A, B = te.placeholder((8,), dtype), te.placeholder((8,), dtype)
    outputs = te.compute(
        (8,),
        lambda i: (
            [getattr(te, f)(A[i]) for f in sorted(names)]
            + [getattr(te, f)(A[i], B[i]) for f in BINARY]
        ),
    )
    s = te.create_schedule(outputs)
    s[outputs[0]].vectorize(outputs[0].op.axis[0])
    assembly = lw.build(s, [A, B, *outputs], HASWELL).get_source("s")
    assert "ymm" in assembly
    assert not re.search(r"call(?!q\s\w+\.body)|\bv(add|mul|div|sqrt|fn?madd\d+)s[sd]\b", assembly)


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 1e-3), ("bfloat16", 8e-3), ("float64", 1e-14)]
)
def test_other_floats(dtype, error):
    x = np.linspace(0.01, 5, 99).astype(dtype)
    results = elementwise(lambda a: [getattr(te, name)(a) for name in EXACT], x)
    for exact, got in zip(EXACT.values(), results, strict=True):
        np.testing.assert_allclose(got.astype("f8"), exact(x.astype("f8")), rtol=error)


def test_powers():
    x = np.float32([-2, -0.5, 0, 0.3, 7, np.inf])
    results = elementwise(lambda a: (a**2, a**3, a**0.7, 2**a, te.rsqrt(a)), x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(results, [x**2, x**3, x**0.7, 2**x, 1 / np.sqrt(x)], rtol=3e-7)

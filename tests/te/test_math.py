import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from benchmarks.accuracy import EXACT, ulps
from loopwright import te
from tests.support import elementwise
from tests.te.test_arithmetic import FLOATS, NO_F16C

SIZES = [0, 1e-45, 1e-39, 1e-20, 1, math.pi, 87.33654, 88.72283, 88.72284, 103.9, 2**20, 3e38]
SPECIAL = np.float32([*SIZES, np.inf, np.nan])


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


@pytest.mark.parametrize("name", sorted({*EXACT} - {"sin", "cos"}))
def test_they_are_vector_code_with_no_calls(name):
    A = te.placeholder((64,))
    B = te.compute((64,), lambda i: getattr(te, name)(A[i]))
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    assembly = lw.build(s, [A, B], "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell").get_source("s")
    assert "ymm" in assembly
    assert "call" not in assembly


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

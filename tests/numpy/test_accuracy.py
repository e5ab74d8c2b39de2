"""Compiled functions of each element, against NumPy in a higher precision."""

# ruff: noqa: SIM905 (as lists, the formatter would give each name a line)

import itertools

import ml_dtypes
import numpy
import pytest
import scipy.special

import loopwright.numpy as np
from loopwright import graph as G
from tests.graph.support import graph_of
from tests.numpy.tracing import replayed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = ["float16", "float32", "float64"]
IN_GRAPHS = """exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh
arcsinh arccosh arctanh sqrt""".split()
UNARY = [*IN_GRAPHS, "exp2", "cbrt", "deg2rad", "rad2deg"]
BINARY = "hypot arctan2 power copysign heaviside".split()


def edges(dtype):
    info = ml_dtypes.finfo(dtype)
    least, normal, most = map(float, (info.smallest_subnormal, info.smallest_normal, info.max))
    sizes = [0, least, 3 * least, normal, normal**0.5, float(info.eps), 0.3, 1, 3, 4]
    sizes += [most**0.5, most**0.5 * 2, most / 2, most, numpy.inf]
    return numpy.array([*sizes, *(-float(x) for x in sizes), numpy.nan]).astype(dtype)


def samples(dtype):
    """Edges, any bits, everyday values, and values near 1 and near where exp leaves the range."""
    rng, size, info = (
        numpy.random.default_rng(0),
        numpy.dtype(dtype).itemsize,
        ml_dtypes.finfo(dtype),
    )
    near_one = 1 + numpy.outer([1, -1], 0.5 ** numpy.arange(1, 54)).ravel()
    ends = numpy.log([float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)])
    ends = numpy.add.outer(ends, numpy.linspace(-1, 1, 41)).ravel()
    chosen = numpy.concatenate([near_one, ends, rng.uniform(0, 2, 500), rng.uniform(0, 50, 500)])
    bits = numpy.frombuffer(rng.bytes(4000 * size), dtype)
    return numpy.concatenate([edges(dtype), bits, chosen.astype(dtype), -chosen.astype(dtype)])


def pairs(dtype):
    x, rng = samples(dtype), numpy.random.default_rng(1)
    a, b = numpy.array(list(itertools.product(edges(dtype), repeat=2))).T
    alike = (x * rng.uniform(-3, 3, len(x))).astype(dtype)
    return numpy.concatenate([a, x, x]), numpy.concatenate([b, rng.permutation(x), alike])


def wide(x):
    return x.astype("f8").astype(numpy.longdouble)


def assert_accurate(got, exact, name, *operands, scale=0):
    """Within a few units in the last place of `exact`, or of `scale` if that is larger."""
    info, nearest = ml_dtypes.finfo(got.dtype), wide(exact.astype("f8").astype(got.dtype))
    most = 0.51 if got.itemsize == 2 else 4
    size = numpy.maximum(numpy.maximum(abs(exact), scale), float(info.smallest_normal))
    got = wide(got)
    errors = abs(got - exact) / numpy.ldexp(wide(info.eps), numpy.frexp(size)[1] - 1)
    is_right = (errors <= most) | (got == nearest) | (numpy.isnan(got) & numpy.isnan(exact))
    is_right &= (exact != 0) | (scale != 0) | (numpy.signbit(got) == numpy.signbit(exact))
    wrong = [[str(x[n]) for x in (*operands, got, exact)] for n in numpy.flatnonzero(~is_right)[:4]]
    assert not wrong, name


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_operand(dtype):
    x = samples(dtype)
    *results, parts = replayed(lambda x: [*(getattr(np, f)(x) for f in UNARY), np.modf(x)], x)
    for name, got in zip(UNARY, results, strict=True):
        assert_accurate(numpy.asarray(got), getattr(numpy, name)(wide(x)), name, x)
    for got, exact in zip(parts, numpy.modf(wide(x)), strict=True):
        assert_accurate(numpy.asarray(got), exact, "modf", x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_operands(dtype):
    a, b = pairs(dtype)
    names = [*BINARY, "logaddexp", "logaddexp2"]
    results = replayed(lambda a, b: [getattr(np, name)(a, b) for name in names], a, b)
    for name, got in zip(names, results, strict=True):
        exact = getattr(numpy, name)(wide(a), wide(b))
        scale = 0
        if "log" in name:  # in NumPy too, it rounds the gap, and ends with a sum that may cancel
            high, gap = wide(numpy.maximum(a, b)), abs(wide(a) - wide(b))
            scale = numpy.nan_to_num(abs(high) + abs(exact - high) * (1 + gap))
        assert_accurate(numpy.asarray(got), exact, name, a, b, scale=scale)


@pytest.mark.parametrize("dtype", ["bfloat16", *FLOATS])
def test_functions_of_graphs_compiled_and_folded(dtype):
    x = samples(dtype)
    exact = {name: getattr(numpy, name)(wide(x)) for name in IN_GRAPHS * (dtype == "bfloat16")}
    exact["rsqrt"] = 1 / numpy.sqrt(wide(x))
    exact["sigmoid"] = scipy.special.expit(wide(x))
    exact["softplus"] = numpy.logaddexp(wide(x), 0)
    exact["silu"] = wide(x) * exact["sigmoid"]
    graph = graph_of(lambda x: [getattr(G, name)(x) for name in exact], x)
    for run in (graph.compile().run, graph.evaluate):
        for name, got in zip(exact, run([x]), strict=True):
            kept = ~(exact["sigmoid"] < ml_dtypes.finfo(dtype).smallest_normal) | (name != "silu")
            assert_accurate(got[kept], exact[name][kept], name, x[kept])


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_results_are_exact(dtype):
    digits, rng = numpy.finfo(dtype).nmant + 1, numpy.random.default_rng(0)
    scales = 2.0 ** rng.integers(numpy.finfo(dtype).minexp // 3, 2, 300)
    roots = rng.integers(1, int(2 ** (digits / 3)), 300) * scales * rng.choice([1, -1], 300)
    m, n = rng.integers(1, int(2 ** (min(digits, 26) / 2 - 0.5)), (2, 300))
    a, b, c = (x * scales for x in (m * m - n * n, 2 * m * n, m * m + n * n))
    whole = rng.integers(-14, 16, 300)

    def exact(cubes, a, b, whole):
        powers = np.exp2(whole)
        logs = np.log2(powers), np.logaddexp2(whole, whole) - 1
        return np.cbrt(cubes), np.hypot(a, b), powers, *logs, np.cosh(a * 0), np.arccosh(a * 0 + 1)

    got = replayed(exact, *(x.astype(dtype) for x in (roots * roots * roots, a, b, whole)))
    wanted = [roots, c, 2.0**whole, whole, whole, numpy.ones(300), numpy.zeros(300)]
    numpy.testing.assert_array_equal([numpy.asarray(x) for x in got], wanted)


@pytest.mark.parametrize("dtype", FLOATS)
def test_ldexp_rounds_once_and_takes_any_exponent(dtype):
    x, info = samples(dtype), numpy.finfo(dtype)
    reach = 2 * info.maxexp + info.nmant + 4
    n = numpy.random.default_rng(0).integers(-reach, reach, (6, len(x)), "int32")
    n[:3] = [[2**31 - 1], [-(2**31)], [reach - 8]]
    numpy.testing.assert_array_equal(numpy.asarray(replayed(np.ldexp, x, n)), numpy.ldexp(x, n))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_log_of_a_sum_keeps_its_small_terms(dtype):
    inf = numpy.inf
    x = numpy.array([[0, -9, -12], [0, -50, -inf], [1, 1, 1], [-inf] * 3, [inf, inf, 0]], dtype)
    got = replayed(lambda x: np.logaddexp.reduce(x, 1), x)
    assert_accurate(numpy.asarray(got), numpy.logaddexp.reduce(wide(x), 1), "logaddexp", x)

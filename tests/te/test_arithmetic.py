"""Every operation on every type gives NumPy's value, at the values where compilers go wrong."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, elementwise, plainly

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NO_F16C = "llvm -mcpu=generic" if lw.target.Target().cpu.arch == "aarch64" else "llvm -mcpu=x86-64"

COMMON = [
    *(
        (f, f)
        for f in (operator.add, operator.mul, operator.lt, operator.ge, operator.eq, operator.ne)
    ),
    (te.min, np.minimum),
    (te.max, np.maximum),
]
NUMERIC = [
    *((f, f) for f in (operator.sub, operator.floordiv, operator.mod)),
    (lambda x, _: -x,) * 2,
    (lambda x, _: abs(x),) * 2,
]
BITWISE = [*((f, f) for f in (operator.and_, operator.or_, operator.xor)), (lambda x, _: ~x,) * 2]
ON_INTEGERS = [
    *((f, f) for f in (operator.lshift, operator.rshift)),
    (lambda x, _: x // 7 + x % 3 + x**3,) * 2,
    (lambda x, y: x ** (y & 127),) * 2,
    (te.fmod, np.fmod),
    (te.truncdiv, lambda x, y: (x - np.fmod(x, y)) // y),
    (lambda x, _: te.popcount(x), lambda x, _: np.bitwise_count(x.view(f"u{x.itemsize}"))),
]
ON_FLOATS = [
    (operator.truediv, operator.truediv),
    (te.fmod, np.fmod),
    (lambda x, _: x * 0.0,) * 2,
    (lambda x, _: x - x,) * 2,
    *(
        (
            lambda x, _, f=f: getattr(te, f)(x),
            lambda x, _, f=f: getattr(np, f.replace("round", "rint"))(x),
        )
        for f in ("sqrt", "floor", "ceil", "trunc", "round", "isnan")
    ),
]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 1, 0.1, 0.5, 1.5, 2.5, 7, 300.7, np.inf, info.max, info.smallest_subnormal]
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan], "f8").astype(dtype)
    info = np.iinfo(dtype)
    numbers = [0, 1, 2, 7, 100, info.bits - 1, info.bits, info.max, info.min, -1, -2, -7]
    return np.array([n for n in numbers if n >= info.min], dtype)


def assert_same(got, wanted, message=""):
    if "float" in wanted.dtype.name:
        got, wanted = got.astype("f8"), wanted.astype("f8")
    np.testing.assert_array_equal(got, wanted, message)


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_operations(dtype, target):
    own = [*NUMERIC, *(ON_FLOATS if dtype in FLOATS else [*BITWISE, *ON_INTEGERS])]
    pairs = [*COMMON, *(BITWISE if dtype == "bool" else own)]
    x, y = np.array(list(itertools.product(awkward(dtype), repeat=2))).T
    results = elementwise(lambda a, b: [ours(a, b) for ours, _ in pairs], x, y, target=target)
    for n, ((_, theirs), got) in enumerate(zip(pairs, results, strict=True)):
        with np.errstate(all="ignore"):
            assert_same(got, theirs(x, y), f"operation {n}")


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("source", ["bool", *INTEGERS, *FLOATS])
def test_casts(source, target):
    x, dtypes = awkward(source), ["bool", *INTEGERS, *FLOATS]
    results = elementwise(lambda a: [a.astype(dtype) for dtype in dtypes], x, target=target)
    for dtype, got in zip(dtypes, results, strict=True):
        with np.errstate(all="ignore"):
            wanted = x.astype(dtype)
        if source in FLOATS and dtype in INTEGERS:  # out of range, NumPy's depends on the CPU
            info = np.iinfo(dtype)
            whole = map(int, np.nan_to_num(x.astype("f8")))
            wanted = np.array([min(max(n, info.min), info.max) for n in whole], dtype)
        assert_same(got, wanted, dtype)


@pytest.mark.parametrize("target", ["llvm", NO_F16C])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_half_converts_and_every_tie_rounds_as_in_numpy(wide, half, target):
    halves = np.arange(2**16, dtype="u2").view(half)
    with np.errstate(all="ignore"):
        exact = halves.astype(wide)
        assert_same(elementwise(lambda a: a.astype(wide), halves, target=target), exact)
        ties = exact[:-1] / 2 + exact[1:] / 2
        near = [ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), [0.4999, 65519, 65520]]
        x = np.concatenate(near, dtype=wide)
        assert_same(elementwise(lambda a: a.astype(half), x, target=target), x.astype(half))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("how", ["plain", "blocked", "factored", "cached"])
def test_a_half_sum_accumulates_in_float32(half, how):
    A, k = te.placeholder((5120, 3), half), te.reduce_axis((0, 5120))
    B = te.compute((3,), lambda i: te.sum(A[k, i], axis=k))
    s = te.create_schedule(B.op)
    if how == "blocked":
        s[B].reorder(*s[B].split(k, 1), B.op.axis[0])
    elif how == "factored":
        s.rfactor(B, s[B].split(k, 2561)[0])
    elif how == "cached":
        s.cache_write(B, "local")
    result = np.empty(3, half)
    lw.build(s, [A, B])(np.ones((5120, 3), half), result)
    assert (B.dtype, result.tolist()) == (half, [5120] * 3)


def test_a_number_takes_the_type_of_a_half():
    A = te.placeholder((1,), "float16")
    assert (A[0] * 2.0).dtype == "float16"
    assert (A[0] + A[0].astype("bfloat16")).dtype == "float32"


@pytest.mark.parametrize("run", [plainly, automatically])
def test_division_of_indices_rounds_down(run):
    A = te.compute((4, 9), lambda x, y: (3 * x + (y - 1)) // 3 * 10 + (y - 1) % 4)
    x, y = np.ogrid[:4, -1:8]
    got = run([A])
    np.testing.assert_array_equal(got, (3 * x + y) // 3 * 10 + y % 4)
    assert got[1, 0] == 3


@pytest.mark.parametrize("run", [plainly, automatically])
def test_max_keeps_nan_and_starts_from_infinity(run):
    A, k = te.placeholder((3, 2)), te.reduce_axis((0, 2))
    B = te.compute((3,), lambda i: te.max(A[i, k], axis=k))
    got = run([A, B], [[np.nan, 1], [1, np.nan], [-np.inf, -np.inf]])
    np.testing.assert_array_equal(got, [np.nan, np.nan, -np.inf])


def test_inlining_keeps_the_rounding_of_a_product():
    A = te.placeholder((1,))
    Square = te.compute((1,), lambda i: A[i] * A[i])
    Rest = te.compute((1,), lambda i: Square[i] - 1)
    s = te.create_schedule(Rest.op)
    s[Square].compute_inline()
    a, rest = np.float32([1 + 2**-13]), np.empty(1, "f4")
    lw.build(s, [A, Rest])(a, rest)
    assert rest == a * a - 1


def test_a_chain_of_selects_compiles_in_linear_time():
    def chain(x, y):
        for n in range(60):
            x = te.if_then_else(y > n, x + 1, x - 1)
        return x

    y = np.arange(70, dtype="f4")
    np.testing.assert_array_equal(elementwise(chain, y * 0, y), 2 * np.minimum(y, 60) - 60)

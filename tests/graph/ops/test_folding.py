"""An operation has one value, whether it is folded, interpreted or compiled."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.graph.ops import pointwise
from loopwright.ir.dag import postorder
from loopwright.ir.evaluate import meaning
from loopwright.ir.expr import TRANSCENDENTALS, Var
from loopwright.ir.functions import FUNCTIONS
from loopwright.ir.visit import substitute
from tests.support import elementwise
from tests.te.test_arithmetic import FLOATS, INTEGERS, awkward

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = ["bool", *INTEGERS, *FLOATS]
POINTWISE = [x for x in vars(pointwise).values() if isinstance(x, pointwise.Pointwise)]
INEXACT = {"power", *(FUNCTIONS[op].name for op in TRANSCENDENTALS)}


def values(dtype):
    """Its own edges, those of each integer, near ties of the narrower floats, and any bits."""
    if dtype == "bool":
        return awkward(dtype)
    rng = np.random.default_rng(0)
    drawn = np.frombuffer(rng.bytes(8 * np.dtype(dtype).itemsize), dtype)
    whole = [2**n + d for n in (7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, 0, 1)]
    whole += [2**n + 2 ** (n - digits) + 1 for n in (30, 60) for digits in (8, 24)]
    whole += [-n for n in whole]
    if dtype in INTEGERS:
        edges = np.array([n for n in whole if lw.dtypes.parse(dtype).holds(n)], dtype)
    else:
        edges = np.array([*whole, -0.9, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40], "f8").astype(
            dtype
        )
    return np.concatenate([awkward(dtype), drawn, edges])


def interpreted(root, known):
    """By the arithmetic of the interpreter and the reference. `known` has the variables' values."""
    known = dict(known)
    for node in postorder([root], lambda x: x.operands):
        if node not in known:
            known[node] = meaning(node)(*(known[x] for x in node.operands))
    return known[root]


def defined(function, *operands):
    """The expression that a kernel has for a primitive."""
    variables = [Var(x.type, "x") for x in operands]
    (body,) = function.primitive.define(*variables).op.body
    return substitute(body, dict(zip(variables, operands, strict=True)))


def assert_agree(got, wanted, name, *operands):
    got, wanted = np.broadcast_arrays(got, wanted)
    assert got.dtype == wanted.dtype, name
    is_same = got == wanted
    if got.dtype.name in FLOATS:
        info, x, y = ml_dtypes.finfo(got.dtype), got.astype("f8"), wanted.astype("f8")
        if name in INEXACT:
            unit = abs(y) * float(info.eps) + float(info.smallest_subnormal)
            is_same |= np.isfinite(y) & (abs(x - y) <= unit * (1 if got.itemsize == 2 else 4))
        if name not in ("maximum", "minimum"):  # of 0.0 and -0.0, NumPy's depends on the CPU
            is_same &= np.signbit(x) == np.signbit(y)
        is_same |= np.isnan(x) & np.isnan(y)
    wrong = [[x[n] for x in (*operands, got, wanted)] for n in np.flatnonzero(~is_same)[:4]]
    assert not wrong, name


@pytest.mark.parametrize("dtype", DTYPES)
def test_operations(dtype):
    a, b = np.array(list(itertools.product(values(dtype), repeat=2))).T
    chosen = [f for f in POINTWISE if a.dtype.kind in f._kinds]
    x, y = (Var(lw.dtypes.parse(dtype), name) for name in "xy")
    kernels = elementwise(lambda *xs: [defined(f, *xs[: f._arity]) for f in chosen], a, b)
    for f, compiled in zip(chosen, kernels, strict=True):
        assert_agree(f(*(a, b)[: f._arity]), compiled, f.__name__, a, b)
        by_interpreter = interpreted(defined(f, *(x, y)[: f._arity]), {x: a, y: b})
        assert_agree(by_interpreter, compiled, f.__name__, a, b)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "float16", "float32", "float64"])
def test_operations_with_a_constant(dtype):
    """Lowering, LLVM and NumPy have short cuts for these, such as a root for `** 0.5`."""
    a, constants = values(dtype), [0, 1, 2, 3, 64, -1]
    constants += [0.5, np.inf, np.nan] if dtype in FLOATS else [lw.dtypes.parse(dtype).limits[0]]
    names = ["power", "floor_divide", "mod", "maximum", "left_shift", "right_shift"]
    chosen = [f for f in POINTWISE if a.dtype.kind in f._kinds and f.__name__ in names]
    cases = list(itertools.product(chosen, map(np.asarray, np.array(constants).astype(dtype))))
    kernels = elementwise(lambda x: [defined(f, x, te.const(c.item(), dtype)) for f, c in cases], a)
    for (f, c), compiled in zip(cases, kernels, strict=True):
        assert_agree(f(a, c), compiled, f.__name__, a, np.full(a.shape, c))


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source):
    a, x = values(source), Var(lw.dtypes.parse(source), "x")
    kernels = elementwise(lambda x: [x.astype(dtype) for dtype in DTYPES], a)
    for dtype, compiled in zip(DTYPES, kernels, strict=True):
        assert_agree(G.cast(a, dtype), compiled, "cast", a)
        assert_agree(interpreted(x.astype(dtype), {x: a}), compiled, "cast", a)
        folded = [interpreted(te.const(n, source).astype(dtype), {}) for n in a.tolist()]
        assert_agree(np.array(folded), compiled, "cast", a)

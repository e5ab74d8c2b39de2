"""Each function's traced path against NumPy, and its derivatives against finite differences."""

import re
import warnings

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright.numpy._core.dispatch import OVERRIDES
from tests.numpy.cases import DIFFERENTIABLE, INPUTS, OTHERS
from tests.numpy.tracing import assert_same, leaves, replayed, traced

CASES = DIFFERENTIABLE + OTHERS


def after(write, target, *args):
    copy = target.copy()
    write(copy, *args)
    return copy


def names_in(case):
    return [name for name in INPUTS if name in compile(case, "case", "eval").co_names]


def function_of(case, module, names=None):
    """The case as a function of `names`. The other inputs are fixed."""
    fixed = {name: module.array(x) for name, x in INPUTS.items()}
    parameters = ", ".join(names_in(case) if names is None else names)
    return eval(f"lambda {parameters}: {case}", {"np": module, "after": after, **fixed})


def by_numpy(case, arrays):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function_of(case, numpy)(*arrays)


def inputs_of(case, dtype=numpy.float64):
    arrays = (INPUTS[name] for name in names_in(case))
    return [x.astype(dtype if x.dtype.kind == "f" else x.dtype) for x in arrays]


@pytest.mark.parametrize("case", CASES)
def test_traced_and_known_values_match_numpy(case):
    for dtype, tolerance in ((numpy.float64, 1e-9), (numpy.float32, 2e-4)):
        arrays, function = inputs_of(case, dtype), function_of(case, np)
        wanted = by_numpy(case, arrays)
        np.fallbacks(clear=True)
        assert_same(traced(function, *arrays), wanted, max(tolerance, 1e-6 * ("32" in case)))
        assert not np.fallbacks()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_same(function(*map(np.array, arrays)), wanted, 1e-12)


@pytest.mark.parametrize("share", range(3))
def test_a_share_of_the_cases_compiles(share):
    chosen = CASES[share * 7 :: 21]
    functions = [function_of(case, np, INPUTS) for case in chosen]
    arrays, pure = list(map(np.array, INPUTS.values())), {}
    for case, function in zip(chosen, functions, strict=True):
        with numpy.errstate(all="ignore"):
            (alone := lw.jit(function))(*arrays)
        if "needs the value" not in alone.explain():
            pure[case] = function
    results = replayed(lambda *arrays: [function(*arrays) for function in pure.values()], *arrays)
    assert len(results) > 0.8 * len(chosen)
    for case, result in zip(pure, results, strict=True):
        assert_same(result, by_numpy(case, inputs_of(case)), 1e-6)


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_derivatives_match_finite_differences_to_second_order(case):
    names = [name for name in names_in(case) if INPUTS[name].dtype.kind == "f"]
    function, rng = function_of(case, np, names), numpy.random.default_rng(1)
    point = [INPUTS[name] for name in names]
    u, v = ([rng.normal(size=x.shape) for x in point] for _ in range(2))
    weights = [rng.normal(size=np.shape(x)) for x in leaves(function(*map(np.array, point)))]

    def loss(arrays):  # the sine gives even a linear function a second derivative
        results = leaves(function(*map(np.asarray, arrays)))
        return sum(np.sum(np.sin(x / 4 + w)) for x, w in zip(results, weights, strict=True))

    def forward(f, direction):
        return lambda arrays: lw.jvp(f, (arrays,), (direction,))[1]

    def reverse(f, direction):
        return lambda arrays: sum(map(np.vdot, lw.grad(f)(arrays), direction))

    def difference(f, direction, step=1e-6):
        ahead, behind = (
            [x + h * d for x, d in zip(point, direction, strict=True)] for h in (step, -step)
        )
        return pytest.approx(float(f(ahead) - f(behind)) / (2 * step), rel=2e-5, abs=1e-7)

    slope, curvature = difference(loss, u), difference(forward(loss, u), v)
    for inner in (forward, reverse):
        assert float(inner(loss, u)(point)) == slope
        for outer in (forward, reverse):
            assert float(outer(inner(loss, u), v)(point)) == curvature


@pytest.mark.parametrize("case", CASES)
def test_vmap_gives_what_a_loop_does(case):
    """Each argument is mapped alone, and then all together."""
    function, arrays = function_of(case, np), inputs_of(case)
    batches = [numpy.stack([x, x * 0.9 if x.dtype.kind == "f" else x, x]) for x in arrays]
    for axes in {*map(tuple, numpy.eye(len(arrays), dtype=bool)), (True,) * len(arrays)} - {()}:
        rows = [
            [b[n] if own else b[0] for b, own in zip(batches, axes, strict=True)] for n in range(3)
        ]
        wanted = map(numpy.stack, zip(*(leaves(by_numpy(case, x)) for x in rows), strict=True))
        given = [np.array(b if own else b[0]) for b, own in zip(batches, axes, strict=True)]
        try:
            with numpy.errstate(all="ignore"):
                found = lw.vmap(function, [0 if own else None for own in axes])(*given)
        except lw.LoopwrightError as error:  # such as a mask, which decides the result's shape
            assert "a value for each example" in str(error)
            assert "needs the value" in explained(function, arrays)
        else:
            assert_same(leaves(found), list(wanted), max(1e-9, 1e-6 * ("32" in case)))


def explained(function, arrays):
    with numpy.errstate(all="ignore"):
        (jitted := lw.jit(function))(*map(np.array, arrays))
    return jitted.explain()


def functions_in(cases):
    """The keys in OVERRIDES that the cases name."""
    paths = re.findall(r"np\.([\w.]+)", " ".join(cases))
    return {eval(f"numpy.{path}") for path in paths} & OVERRIDES.keys()


def test_the_table_has_every_function():
    ours = {key for key, f in OVERRIDES.items() if getattr(f, "_traced", True) is not None}
    of_scipy = {
        x for x in ours if isinstance(x, numpy.ufunc) and getattr(numpy, x.__name__, 0) is not x
    }
    assert not ours - of_scipy - functions_in(CASES)


def test_over_two_hundred_functions_are_differentiable():
    owners = [getattr(f, "__self__", None) for f in functions_in(DIFFERENTIABLE)]
    assert sum(not isinstance(owner, numpy.ufunc) for owner in owners) >= 200


@pytest.mark.parametrize(
    ("function", "at", "gradient"),
    [
        (np.linalg.norm, [0.0, 0.0], [0, 0]),
        (np.std, [2.0, 2.0], [0, 0]),
        (np.prod, [0.0, 3.0], [3, 0]),
        (lambda x: np.hypot(*x), [0.0, 0.0], [0, 0]),
        (lambda x: np.hypot(*x), [3e200, 4e200], [0.6, 0.8]),
        (lambda x: np.logaddexp(*x), [-numpy.inf, 1.0], [0, 1]),
        (lambda x: np.logaddexp(*x), [1e4, 1e4], [0.5, 0.5]),
        (lambda x: np.sinc(x).sum(), [0.0], [0]),
        (np.nanmean, [numpy.nan, 1.0], [0, 1]),
        (np.nanstd, [numpy.nan, 1.0, 3.0], [0, -0.5, 0.5]),
        (np.linalg.det, [[1.0, 2.0], [2.0, 4.0]], [[4, -2], [-2, 1]]),
        (lambda x: np.linalg.eigvalsh(x).sum(), [[1.0, 0.0], [0.0, 1.0]], [[1, 0], [0, 1]]),
    ],
)
def test_gradients_are_finite_at_awkward_points(function, at, gradient):
    numpy.testing.assert_allclose(lw.grad(function)(np.array(at)), gradient, atol=1e-12)


def test_a_factorisation_without_a_derivative_says_so():
    with pytest.raises(lw.LoopwrightError, match=r"linalg\.svd.*full_matrices=False"):
        lw.grad(lambda x: np.linalg.svd(x)[0].sum())(INPUTS["x"])

"""Our arrays, and the results of `grad` and `jit`, work wherever NumPy's do."""

import numpy
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse

import loopwright as lw
import loopwright.numpy as np

WAYS = {"eagerly": lambda f: f, "jit": lw.jit}


def bowl(x):
    return np.sum((x - 1) ** 2) + np.sum((x - 1) ** 4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "BFGS", "CG", "TNC", "Newton-CG"])
def test_a_gradient_is_a_jac(method, way):
    f, jac, both = map(WAYS[way], (bowl, lw.grad(bowl), lambda x: lw.grad_and_loss(bowl)(x)[::-1]))
    for own in ({"fun": f, "jac": jac}, {"fun": both, "jac": True}):
        found = scipy.optimize.minimize(x0=np.zeros(3), method=method, **own).x
        numpy.testing.assert_allclose(found, 1, atol=1e-2)


@pytest.mark.parametrize("way", WAYS)
def test_solvers_take_a_function_of_ours(way):
    f = WAYS[way](lambda x: np.tanh(x) - 0.5)
    for solve in (scipy.optimize.root, scipy.optimize.least_squares):
        numpy.testing.assert_allclose(solve(f, np.zeros(2)).x, numpy.arctanh(0.5), 1e-5)
    decay = WAYS[way](lambda t, y: np.negative(y))
    for method in ("RK45", "LSODA", "BDF"):
        end = scipy.integrate.solve_ivp(decay, (0, 1), np.ones(2), method).y[:, -1]
        numpy.testing.assert_allclose(end, numpy.exp(-1), 1e-2)


def test_numpys_own_functions_give_its_own_arrays_and_views():
    x = np.zeros(3)
    view = numpy.atleast_2d(x)
    view[0, 0] = 1
    assert type(view) is type(numpy.concatenate([x, x])) is numpy.ndarray and x[0] == 1


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
def test_an_array_gives_way_to_a_sparse_one(kind):
    a, x = kind(numpy.eye(2) * 3), numpy.ones((2, 2))
    for use in (lambda x: x * a, lambda x: x @ a, lambda x: x + a, lambda x: a @ x):
        for f in (use, lw.jit(lambda x, use=use: use(np.abs(x)))):
            got, wanted = f(np.array(x)), use(x)
            assert scipy.sparse.issparse(got) == scipy.sparse.issparse(wanted)
            assert got.dtype == wanted.dtype and got.sum() == wanted.sum()


def test_pillow_takes_an_array_or_a_view():
    from PIL import Image

    pixels = np.arange(24, dtype="uint8").reshape(2, 4, 3)
    for x in (pixels, pixels[:, ::-1, 0]):
        assert numpy.array_equal(Image.fromarray(x), x)


def test_generators_seed_other_libraries_and_advance():
    from scipy.stats import norm, qmc
    from sklearn.model_selection import train_test_split

    def draws(module):
        rng, state = module.random.default_rng(0), module.random.RandomState(0)
        split = train_test_split(numpy.arange(8), random_state=state)[0]
        sobol = qmc.Sobol(1, rng=rng).random(2)
        return [*norm.rvs(size=2, random_state=rng), *split, *sobol[0], rng.random(), state.rand()]

    assert draws(np) == draws(numpy)


def test_submodules_import_under_the_new_name():
    from loopwright.numpy.polynomial.chebyshev import Chebyshev

    assert Chebyshev is numpy.polynomial.Chebyshev
    with pytest.raises(ModuleNotFoundError):
        import loopwright.numpy.nothing  # noqa: F401


def test_a_traced_write_to_an_array_of_text_names_the_type():
    with pytest.raises(lw.LoopwrightError, match="<U3"):
        lw.grad(np.zeros(3, "U3").fill)(1.0)

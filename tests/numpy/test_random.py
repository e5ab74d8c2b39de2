"""Random numbers: NumPy's streams, whether arguments are known, differentiated or compiled."""

import pickle

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from tests.numpy.tracing import assert_same, traced

X = numpy.array([0.5, 1.0, 2.0])


def legacy(module):
    module.random.seed(3)
    return module.random


def shuffled(rng, x):
    rng.shuffle(copy := x.copy())
    return copy


SOURCES = [legacy, lambda np: np.random.RandomState(3), lambda np: np.random.default_rng(3)]
DRAWS = [
    lambda rng, x: (
        rng.random(),
        rng.standard_normal((2, 2)),
        rng.permutation(4),
        rng.choice(9, 2),
    ),
    lambda rng, x: (rng.normal(x, x[0]), rng.uniform(high=x, size=(2, 3)), rng.lognormal(x[1], x)),
    lambda rng, x: (rng.laplace(x), rng.logistic(1, x), rng.gumbel(x, 2), rng.exponential(x)),
    lambda rng, x: (rng.rayleigh(x), rng.permutation(x), rng.choice(x, 5), shuffled(rng, x)),
    lambda rng, x: (rng.poisson(x), rng.choice(x, 2, False, x / x.sum()), rng.gamma(x)),
    lambda rng, x: rng.multivariate_normal(x, x[:, None] * x + numpy.diag(X), 2),
]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("draw", DRAWS)
def test_streams_are_numpys(source, draw):
    def run(rng, x):
        return draw(rng, x), rng.random()  # the last shows that as many numbers were used

    wanted = run(source(numpy), X)
    assert_same(run(source(np), np.array(X)), wanted)
    rng = source(np)
    assert_same(traced(lambda x: run(rng, x), X), wanted)


@pytest.mark.parametrize("source", SOURCES)
def test_each_call_of_a_compiled_function_draws_afresh(source):
    def step(x):
        return rng.normal(x) + rng.random(3) * rng.permutation(x)

    rng = source(numpy)
    wanted = [step(X) for _ in range(3)]
    rng, compiled = source(np), lw.jit(step)
    assert_same([compiled(np.array(X)) for _ in range(3)], wanted)


def test_a_generator_made_inside_a_compiled_function_starts_again():
    compiled = lw.jit(lambda x: x + np.random.default_rng(1).random(3))
    assert_same([compiled(X), compiled(X)], [X + numpy.random.default_rng(1).random(3)] * 2)


def test_a_draw_has_derivatives_by_its_parameters():
    gradient = lw.grad(lambda scale: np.random.default_rng(0).normal(1.0, scale).sum())(X)
    assert_same(gradient, numpy.random.default_rng(0).standard_normal(3))
    with pytest.raises(lw.LoopwrightError, match=r"random\.gamma"):
        lw.grad(lambda shape: np.random.gamma(shape).sum())(X)


def test_state_is_shared_by_wrapping_and_kept_by_pickling():
    plain, wanted = numpy.random.default_rng(5), numpy.random.default_rng(5).random(3)
    ours = np.random.wrapping(plain)
    assert [ours.random(), plain.random(), pickle.loads(pickle.dumps(ours)).random()] == [*wanted]


@pytest.mark.parametrize("name", ["default_rng", "RandomState"])
def test_a_generator_loads_as_the_first_release_pickled_it(name):
    kind, make = type(getattr(np.random, name)()), getattr(numpy.random, name)
    (loaded := kind.__new__(kind)).__setstate__({"_plain": make(0)})
    assert loaded.random() == make(0).random()

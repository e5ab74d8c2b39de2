"""Every plan for a scatter must give NumPy's answer, and the pick must suit the output's size."""

import itertools
import random

import numpy as np
import pytest

from loopwright import te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace
from tests.support import integers, run


def scatter(rows, updates, *row, combiner=te.sum, dtype="float32"):
    Base, Picks = te.placeholder((rows, *row), dtype), te.placeholder((updates,), "int32")
    New = te.placeholder((updates, *row), dtype)
    Out = te.scatter(Base, New.shape, lambda i, *j: ((Picks[i], *j), New(i, *j)), combiner)
    return RuleSpace(te.Program([Base, Picks, New, Out]), Machine.of("llvm", threads=2))


def plans(space):
    """A candidate for each plan that has no more parts than threads."""
    (sizes,) = space.knobs(((0,),))[1:]
    every = (space.candidate(((0,), x)) for x in itertools.product(*map(range, sizes)))
    return {x.identity[-1]: x for x in every if x.identity[-1].parts <= 2}


@pytest.mark.parametrize(
    ("shape", "combiner", "ways"),
    [
        ((13, 101), te.sum, {"serial", "copies", "shards"}),
        ((1300, 21, 37), te.sum, {"serial", "axis", "copies", "shards"}),
        ((13, 21, 5), None, {"serial", "axis", "shards"}),
    ],
)
def test_every_plan_is_right(shape, combiner, ways):
    (rows, updates, *row), space = shape, scatter(*shape, combiner=combiner)
    base, new = integers(rows, *row), integers(updates, *row)
    picks, expected = np.random.default_rng(0).integers(0, 13, updates) * rows // 13, base.copy()
    for pick, value in zip(picks, new, strict=True):
        expected[pick] = value + expected[pick] * bool(combiner)
    assert {plan.way for plan in plans(space)} == ways
    for candidate in plans(space).values():
        got = run(space.schedule(candidate), space.program.args, base, picks, new)
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("shape", "ways"),
    [
        ((256, 1_000_000), {"copies"}),
        ((256, 100), {"serial"}),
        ((50_000, 10_000, 24), {"shards", "axis"}),
        ((10**8, 1000), {"shards"}),
    ],
)
def test_only_an_output_that_is_small_beside_its_updates_is_copied(shape, ways):
    assert scatter(*shape).picks(random.Random(0))[0].identity[-1].way in ways


def test_a_sum_of_halves_keeps_its_order():
    found = plans(scatter(10, 100_000, dtype="float16"))
    assert not any(plan.way == "copies" or plan.copies > 1 for plan in found)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_of_floats_keeps_its_order(dtype):
    space = scatter(4, 100_000, combiner=lambda old, new: old * new, dtype=dtype)
    base, new = np.zeros(4, dtype), np.full(100_000, 2, dtype)
    picks = np.arange(100_000) % 4
    for candidate in plans(space).values():
        got = run(space.schedule(candidate), space.program.args, base, picks, new)
        np.testing.assert_array_equal(got, base)

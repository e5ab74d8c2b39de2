import random
import statistics
import subprocess
import sys

import numpy as np
import pytest
import xgboost

from loopwright import te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.cost import shipped
from loopwright.autotune.cost.trees import Trees
from loopwright.autotune.search.evolution import spread
from loopwright.autotune.search.space import RuleSpace
from loopwright.target import Target
from tests.support import matmul
from tools.cost_model import measurements, training


@pytest.fixture(scope="module")
def examples():
    lines = measurements.lines_of(measurements.FOLDER / "znver3-256.jsonl.xz")[:68]
    found = [training.example(line, "znver3-256") for line in lines]
    assert [len(x.seconds) for x in found] == [len(x["schedules"]) for x in lines]
    return found


@pytest.mark.parametrize("rows", [6, 500])
def test_numpy_evaluates_trees_as_xgboost_does(rows, tmp_path):
    rng = np.random.default_rng(0)
    x, probes = (rng.integers(0, 9, (n, 5)) / 2 for n in (rows, 200))  # many lie on a threshold
    data = xgboost.DMatrix(x, label=x[:, 0] * np.sin(x[:, 3]))
    booster = xgboost.train({"max_depth": 4, "base_score": 0, "nthread": 1}, data, 20)
    with (tmp_path / "trees").open("w+b") as file:
        Trees.of(booster, 4).save(file)
        file.seek(0)
        trees = Trees.load(file)
    np.testing.assert_allclose(trees(probes), booster.inplace_predict(probes), atol=1e-5)


def test_the_shipped_trees_suit_todays_features_and_the_stored_timings(examples):
    """After a change to the features or the knobs, `python -m tools.cost_model train` mends it."""
    analytic, learned = (
        statistics.geometric_mean(x.regret(trees) for x in examples)
        for trees in (None, shipped.trees())
    )
    assert learned - 1 < 0.7 * (analytic - 1)


def test_training_gives_the_same_trees_again(examples, monkeypatch):
    monkeypatch.setattr(training, "ROUNDS", 5)
    first, second = training.trained(examples), training.trained(examples)
    assert first.leaves.any() and all(map(np.array_equal, first, second))


def test_a_cpu_that_was_not_measured_gets_half_of_a_correction(examples):
    stages = [[(100.0, examples[0].features[0].tolist()), (7.0, ())]]
    (own,), (other,) = (
        shipped.corrected(stages, Target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={name}"))
        for name in ("znver3", "haswell")
    )
    assert own != 107 and (other - 7) / 100 == pytest.approx(((own - 7) / 100) ** 0.5)


def test_compiling_does_not_import_xgboost():
    code = """
import sys, loopwright as lw
X = lw.te.placeholder((64, 64))
lw.compile([X, lw.ops.matmul(X, X)])
assert "xgboost" not in sys.modules and "loopwright.autotune.cost.shipped" in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pick_takes_few_estimates():
    space = RuleSpace(te.Program(matmul(500, 300, 700)), Machine.of("llvm", 2))
    (group,) = space.sketch(space.picks(random.Random(0))[0].choice).groups
    assert group._nest.cache_info().misses < 250


def test_trials_are_spread_among_unlike_candidates():
    class Point:
        def __init__(self, *features):
            self.features = features

    tried, twin, other, slow = Point(0, 0), Point(0, 0.01), Point(5, 5), Point(9, 0)
    ranked = [(1.0, twin), (1.02, other), (2.0, slow)]
    assert [x for _, x in spread(ranked, [tried.features])] == [other, twin, slow]

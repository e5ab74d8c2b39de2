"""Trains the shipped trees on the stored timings, and tests them on what they were not shown.

A schedule's time is the sum of its stages', so each stage is a row, and gets its share of the
error. As in fitting, the errors are taken from each program's mean.
"""

import statistics
from functools import partial
from typing import NamedTuple

import numpy as np
import xgboost

from loopwright.autotune.analysis.sketch import described
from loopwright.autotune.cost.trees import Trees
from loopwright.autotune.measure import parallel
from loopwright.calibration.fitting import weights_of
from tools.cost_model import measurements

ROUNDS = 300
SETTINGS = {
    "max_depth": 8,
    "eta": 0.1,
    "colsample_bynode": 0.1,
    "subsample": 0.6,
    "max_bin": 32,
    "reg_lambda": 10,
    "base_score": 0,
    "seed": 0,
    "nthread": 1,  # so that the same timings give the same trees
}
_OUTLYING = 0.2  # the error past which one counts only linearly
_LEVEL = 0.03  # the share of a program's mean error that is learned too


class Example(NamedTuple):
    """One program's schedules. The first three have a row for each stage of each."""

    features: np.ndarray
    estimates: np.ndarray  # seconds
    schedules: np.ndarray  # the position in `seconds`
    seconds: np.ndarray
    family: str
    cpu: str

    def regret(self, trees=None, trust=1):
        """The time of the first pick over the best, by the analytic model if there are no trees."""
        factors = np.exp(trust * trees(self.features)) if trees else 1
        pick = np.bincount(self.schedules, self.estimates * factors).argmin()
        return self.seconds[pick] / self.seconds.min()


def examples():
    files = sorted(measurements.FOLDER.glob("*.xz"))
    jobs = [
        partial(example, x, f.name.split(".")[0]) for f in files for x in measurements.lines_of(f)
    ]
    found = dict(parallel.results(jobs))
    return [found[n] for n in range(len(jobs)) if found[n]]


def example(line, cpu):
    space, choices, seconds = measurements.timed(line)
    rows = [
        (row, cycles / space.machine.costs.hertz, n)
        for n, choice in enumerate(choices)
        for group, options in zip(space.sketch(choice).groups, choice[1:], strict=True)
        for cycles, row in described(group.estimate(options)[1])
    ]
    if len(choices) < 2:
        return None
    return Example(*map(np.array, (*zip(*rows, strict=True), seconds)), line["family"], cpu)


def trained(given):
    starts = np.cumsum([0, *(len(x.seconds) for x in given)])
    schedule = np.concatenate([x.schedules + n for x, n in zip(given, starts, strict=False)])
    program = np.repeat(np.arange(len(given)), np.diff(starts))
    estimates = np.concatenate([x.estimates for x in given])
    measured = np.log(np.concatenate([x.seconds for x in given]))
    weights = np.concatenate([weights_of(x.seconds) for x in given])

    def objective(corrections, _):
        parts = estimates * np.exp(corrections)
        totals = np.bincount(schedule, parts)
        errors = np.log(totals) - measured
        means = (np.bincount(program, weights * errors) / np.bincount(program, weights))[program]
        errors = np.clip(errors - means, -_OUTLYING, _OUTLYING) + _LEVEL * means
        shares = weights[schedule] * parts / totals[schedule]
        return shares * errors[schedule], shares

    data = xgboost.DMatrix(np.concatenate([x.features for x in given]), nthread=1)
    return Trees.of(xgboost.train(SETTINGS, data, ROUNDS, obj=objective), SETTINGS["max_depth"])


def held_out(given, groups, trust=1):
    """Yields each example with its analytic regret, and that of trees that never saw its group."""
    for group in groups:
        trees = trained([x for x in given if not group(x)])
        yield from ((x, x.regret(), x.regret(trees, trust)) for x in given if group(x))


def table(title, results, name):
    """Prints the geometric means of some regrets, for each `name` and for all."""
    print(f"\n| {title} | programs | analytic | learned |\n|---|--:|--:|--:|")
    groups = {name(x): [row for row in results if name(row[0]) == name(x)] for x, *_ in results}
    for label, rows in (groups | {"all": results}).items():
        means = (statistics.geometric_mean(row[n] for row in rows) for n in (1, 2))
        print(f"| {label} | {len(rows)} |", *(f"{x:.3f} |" for x in means))

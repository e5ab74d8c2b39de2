"""Times the shipped models' picks on programs that no file of measurements has.

The least of many noisy timings is too low, so one race finds the best schedule, and a second one
times the picks against it.
"""

import random
import statistics

import numpy as np

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace
from loopwright.calibration.programs import FAMILIES, generated
from loopwright.calibration.sampling import built_sample

_FIRST_SEED = 10_000
_SAMPLES = 24


def regret(seeds):
    """Prints the geometric means over all families, for each of some seeds."""
    print("| seed | analytic | learned |\n|---|--:|--:|")
    every = []
    for seed in range(_FIRST_SEED, _FIRST_SEED + seeds):
        every += (own := [_regrets(family, seed) for family in FAMILIES])
        _show(seed, own)
    _show("all", every)


def _regrets(family, seed):
    space = RuleSpace(generated(family, seed), Machine.of("llvm"))
    sample, race = built_sample(space, _SAMPLES, rng := random.Random(seed))
    best, seconds, identities = np.argmin(race()), race(), [x.identity for x in sample]
    picks = space.analytic_picks()[0], space.picks(rng)[0]
    return [seconds[identities.index(x.identity)] / seconds[best] for x in picks]


def _show(label, rows):
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"| {label} |", *(f"{x:.3f} |" for x in means), flush=True)

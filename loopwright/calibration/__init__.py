"""Fits the analytic cost model to this machine. `loopwright calibrate` runs `calibrate`.

programs   generates varied programs, from the `families`
sampling   times a sample of one program's schedules
fitting    finds the costs that best explain such timings
"""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from loopwright.autotune.analysis.costs import Calibration, shipped_costs
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Choice
from loopwright.autotune.search.space import RuleSpace
from loopwright.calibration.fitting import fitted
from loopwright.calibration.programs import FAMILIES, generated
from loopwright.calibration.sampling import Timed, timed_sample
from loopwright.target import Target

_SAMPLES = 12  # of each program
_SCALE = 0.15  # of the largest programs
_TIMING_SHARE = 0.7  # of the time; fitting takes the rest
_SLOW_TO_BUILD = ("attention", "two layers", "other conv")


def calibrate(seconds: float, show: Callable[[float], None]) -> Calibration:
    """Times and fits for about `seconds`, and calls `show` with the share that is done.

    It starts from the shipped costs of the CPU's nearest relative, and not from an earlier run.
    """
    start, target = time.monotonic(), Target("llvm")
    machine, programs = Machine(target, Machine.threads_of(target), shipped_costs(target)), []
    families = [x for x in FAMILIES if x not in _SLOW_TO_BUILD]
    for seed, family in ((n, x) for n in itertools.count() for x in families):
        space = _space(family, seed, machine)
        _, choices, times = timed_sample(space, _SAMPLES, random.Random(seed))
        programs.append(partial(_timed, family, seed, machine, choices, times))
        show(min(spent := (time.monotonic() - start) / seconds, _TIMING_SHARE))
        if spent > _TIMING_SHARE:
            break
    return Calibration.of(target, fitted(programs, machine.costs))


def _space(family: str, seed: int, machine: Machine) -> RuleSpace:
    return RuleSpace(generated(family, seed, _SCALE), machine)


def _timed(
    family: str, seed: int, machine: Machine, choices: Sequence[Choice], seconds: Sequence[float]
) -> Timed:
    return Timed(_space(family, seed, machine), choices, seconds)

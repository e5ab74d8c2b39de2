"""Fits the analytic model's costs to timed schedules, by Gauss-Newton steps in their logarithms.

What counts is the order of one program's schedules, and most that of the fast ones. So errors are
taken from each program's mean. A cost that the timings say little about stays near its prior.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from loopwright.autotune.analysis.costs import CpuCosts
from loopwright.autotune.analysis.sketch import cycles_of
from loopwright.autotune.cpu.sketches import sketch_of
from loopwright.autotune.measure import parallel
from loopwright.calibration.sampling import Timed

Floats = NDArray[np.float64]

_NUDGE = 0.2  # of a logarithm, for a slope; a smaller one would miss the steps at cache sizes
_STIFFNESS = 0.12  # the squared error that it takes to move a cost by a factor of e
_STIFFER = {"hertz": 0.01, "arithmetic_ports": 1e4}  # the ports define the length of a cycle
_FARTHEST = np.log(4)  # from the prior
_OUTLYING = 0.08  # the error past which one counts only linearly
_LEVEL = 0.05  # the weight of a program's mean error, beside one of its schedules
_STEPS = 6
_SHARES = ("usable", "prefetched", "hidden", "partial_tile", "copy_readback")  # at most 1


def fitted(programs: Sequence[Callable[[], Timed]], prior: CpuCosts) -> CpuCosts:
    """Returns the costs that best explain some timings. Workers may call each of `programs`."""

    def each(function: Callable[..., Floats], costs: CpuCosts) -> list[Floats]:
        found = dict(parallel.results([partial(function, x, costs) for x in programs]))
        return [found[n] for n in range(len(programs))]

    def costs_at(moved: Floats) -> CpuCosts:
        return CpuCosts(*(np.exp(moved) * prior).tolist())

    stiffness = _STIFFNESS * np.array([_STIFFER.get(name, 1) for name in prior._fields])
    room = [
        -np.log(x) if name.startswith(_SHARES) else np.inf for name, x in prior._asdict().items()
    ]
    slopes, best, stride = np.vstack(each(_slopes, prior)), (np.inf, np.zeros(len(prior))), 1.0
    moved = step = best[1]
    for _ in range(_STEPS):
        errors, weights = np.hstack(each(_errors, costs_at(moved)))
        softened = weights / np.maximum(abs(errors) / _OUTLYING, 1)
        loss = (softened * errors**2).sum() + (stiffness * moved**2).sum()
        if loss < best[0]:
            best, weighted = (loss, moved), slopes.T * softened
            curvature = weighted @ slopes + np.diag(stiffness)
            step = np.linalg.solve(curvature, -weighted @ errors - stiffness * moved)
        else:  # the slopes are those at the prior, so a step may overshoot
            stride /= 2
        moved = np.clip(best[1] + stride * step, -_FARTHEST, np.minimum(room, _FARTHEST))
    return costs_at(best[1])


def weights_of(seconds: Sequence[float]) -> Floats:
    """Returns how much each of one program's schedules counts."""
    weights: Floats = np.maximum((min(seconds) / np.array(seconds)) ** 2, 0.1)
    return weights


def _errors(program: Callable[[], Timed], costs: CpuCosts) -> Floats:
    """Returns two rows: the errors, with the mean one last, and the weight of each."""
    timed = program()
    errors = _centred(timed, _estimates(timed, costs) - np.log(timed.seconds))
    return np.array([errors, [*weights_of(timed.seconds), _LEVEL]])


def _slopes(program: Callable[[], Timed], costs: CpuCosts) -> Floats:
    """Returns how each of those errors grows with the logarithm of each cost."""
    timed = program()
    before = _estimates(timed, costs)
    nudged = (costs._replace(**{x: n * np.exp(-_NUDGE)}) for x, n in costs._asdict().items())
    return np.array([_centred(timed, before - _estimates(timed, x)) for x in nudged]).T / _NUDGE


def _centred(timed: Timed, values: Floats) -> Floats:
    mean = np.average(values, weights=weights_of(timed.seconds))
    return np.append(values - mean, mean)


def _estimates(timed: Timed, costs: CpuCosts) -> Floats:
    """Returns the logarithm of each schedule's estimated seconds."""
    machine, groups, cycles = replace(timed.space.machine, costs=costs), {}, []
    for choice in timed.choices:
        if choice[0] not in groups:
            program = timed.space.sketch(choice).program
            groups[choice[0]] = sketch_of(program.schedule, machine, program.sizes).groups
        cycles.append(sum(map(cycles_of, groups[choice[0]], choice[1:])))
    estimates: Floats = np.log(np.array(cycles) / costs.hertz)
    return estimates

"""Searches a space by what a model says of it. Nothing here builds or runs a kernel."""

from __future__ import annotations

import random
from collections.abc import Callable, Container, Sequence
from functools import cache, partial

from loopwright.autotune.space import Candidate, Choice, Space

_STARTS = 12
_POPULATION = 96
_GENERATIONS = 4

Predict = Callable[[Sequence[Candidate]], Sequence[float]]
"""Gives the seconds that each candidate is expected to take."""


def analytic_picks(space: Space, rng: random.Random) -> list[Candidate]:
    """Local optima of the estimate, the best first. Estimates add up, so stages go one by one."""
    per_stage = []
    for stage, knobs in enumerate(space.knobs):
        cycles = cache(partial(space.cycles, stage))
        sizes = [len(options) for options in knobs.values()]
        starts = (tuple(map(rng.randrange, sizes)) for _ in range(_STARTS))
        per_stage.append(sorted((_descend(start, sizes, cycles) for start in starts), key=cycles))
    choices: list[Choice] = list(zip(*per_stage, strict=True)) or [()]
    return _distinct([space.candidate(choice) for choice in choices])


def _descend(
    point: tuple[int, ...], sizes: Sequence[int], cost: Callable[[tuple[int, ...]], float]
) -> tuple[int, ...]:
    """Sets each knob in turn to its best option, until none moves."""
    while True:
        before = point
        for knob, size in enumerate(sizes):
            line = ((*point[:knob], option, *point[knob + 1 :]) for option in range(size))
            point = min((point, *line), key=cost)
        if point == before:
            return point


def evolve(
    space: Space,
    parents: Sequence[Candidate],
    predict: Predict,
    measured: Container[object],
    rng: random.Random,
) -> list[Candidate]:
    """Breeds from `parents`. Returns candidates whose plans are not `measured`, the best first."""
    if not space.knobs:
        return []
    scored: dict[object, tuple[float, Candidate]] = {}
    population = list(parents)
    for _ in range(_GENERATIONS):
        children = [_mutate(space, _cross(population, rng), rng) for _ in range(_POPULATION)]
        fresh = [
            x for x in _distinct(list(map(space.candidate, children))) if x.plans not in scored
        ]
        scored.update((x.plans, (score, x)) for x, score in zip(fresh, predict(fresh), strict=True))
        ranked = [candidate for _, candidate in sorted(scored.values(), key=lambda pair: pair[0])]
        population = [*parents, *ranked[: _POPULATION // 6]]
    return [candidate for candidate in ranked if candidate.plans not in measured]


def _cross(population: Sequence[Candidate], rng: random.Random) -> Choice:
    mother, father = (rng.choice(population).choice for _ in range(2))
    if rng.random() < 0.7:
        return mother
    return tuple(
        tuple(map(rng.choice, zip(a, b, strict=True))) for a, b in zip(mother, father, strict=True)
    )


def _mutate(space: Space, choice: Choice, rng: random.Random) -> Choice:
    """Turns one knob or a few, mostly by a single notch."""
    stages = [list(options) for options in choice]
    while True:
        stage = rng.randrange(len(stages))
        knob = rng.randrange(len(stages[stage]))
        size = len(list(space.knobs[stage].values())[knob])
        step = rng.choice((-1, 1)) if rng.random() < 0.7 else rng.randrange(size)
        stages[stage][knob] = (stages[stage][knob] + step) % size
        if rng.random() < 0.5:
            return tuple(map(tuple, stages))


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    return list({candidate.plans: candidate for candidate in candidates}.values())

"""Evolutionary search, guided by a cost model. Nothing here builds or runs a kernel."""

from __future__ import annotations

import random
from collections.abc import Container, Hashable, Sequence

from loopwright.autotune.analysis.sketch import Candidate, Choice
from loopwright.autotune.cost.learned import CostModel
from loopwright.autotune.search.space import Space

_POPULATION = 64
_GENERATIONS = 4


def evolve(
    space: Space,
    parents: Sequence[Candidate],
    predict: CostModel,
    measured: Container[Hashable],
    rng: random.Random,
) -> list[tuple[float, Candidate]]:
    """Breeds from `parents`. Returns the unmeasured candidates with their scores, best first."""
    scored: dict[Hashable, tuple[float, Candidate]] = {}
    population = list(parents)
    for _ in range(_GENERATIONS):
        children = {mutate(space, _cross(population, rng), rng): None for _ in range(_POPULATION)}
        found = {x.identity: x for x in map(space.candidate, children)}
        fresh = [x for identity, x in found.items() if identity not in scored]
        for candidate, score in zip(fresh, predict(fresh), strict=True):
            scored[candidate.identity] = score, candidate
        ranked = sorted(scored.values(), key=lambda pair: pair[0])
        population = [*parents, *(candidate for _, candidate in ranked[: _POPULATION // 6])]
    return [pair for pair in ranked if pair[1].identity not in measured]


def random_choice(space: Space, like: Choice, rng: random.Random) -> Choice:
    """Returns a random choice in the same sketch as `like`."""
    return (like[0], *(tuple(map(rng.randrange, sizes)) for sizes in space.knobs(like)[1:]))


def is_valid(space: Space, choice: Choice) -> bool:
    """Whether a choice from a record is a point of this space."""
    try:
        groups = zip(choice, space.knobs(choice), strict=True)
        return all(0 <= n < size for a, b in groups for n, size in zip(a, b, strict=True))
    except (ValueError, IndexError):
        return False


def _cross(population: Sequence[Candidate], rng: random.Random) -> Choice:
    mother, father = (rng.choice(population).choice for _ in range(2))
    if rng.random() < 0.7 or mother[0] != father[0]:
        return mother
    pairs = zip(mother, father, strict=True)
    return tuple(tuple(map(rng.choice, zip(a, b, strict=True))) for a, b in pairs)


def mutate(space: Space, choice: Choice, rng: random.Random) -> Choice:
    """Changes one knob or a few, usually to a neighbouring value, and where the time goes."""
    groups, sizes = [list(options) for options in choice], space.knobs(choice)
    knobs = [(g, k) for g in range(1, len(sizes)) for k, size in enumerate(sizes[g]) if size > 1]
    shares = space.shares(choice)
    while knobs:
        ((g, k),) = rng.choices(knobs, [shares[g - 1] for g, _ in knobs])
        step = rng.choice((-1, 1)) if rng.random() < 0.7 else rng.randrange(sizes[g][k])
        groups[g][k] = (groups[g][k] + step) % sizes[g][k]
        if rng.random() < 0.4:
            break
    return tuple(map(tuple, groups))

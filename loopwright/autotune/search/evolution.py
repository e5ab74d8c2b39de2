"""Evolutionary search, guided by a cost model. Nothing here builds or runs a kernel."""

from __future__ import annotations

import random
from collections.abc import Container, Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from loopwright.autotune.analysis.sketch import Candidate, Choice
from loopwright.autotune.cost.learned import CostModel
from loopwright.autotune.search.space import Space

_CHILDREN, _GENERATIONS = 24, 3  # in each round
_SURVIVORS = 8  # of each generation
_MOST_KEPT = 400  # candidates, from one round to the next
_CONSIDERED = 100  # for a trial
_CROWDING = 0.08  # what a candidate's score loses by being just like one that was tried


class Population:
    """The candidates that a search has estimated, which it keeps from round to round."""

    def __init__(self, space: Space, first: Sequence[Candidate], rng: random.Random) -> None:
        self._space, self._rng = space, rng
        self._known = {x.identity: x for x in first}

    def evolve(
        self, parents: Sequence[Candidate], predict: CostModel, measured: Container[Hashable]
    ) -> list[tuple[float, Candidate]]:
        """Breeds from `parents`. Returns the unmeasured candidates and their scores, best first."""
        space, rng, known = self._space, self._rng, self._known
        ranked = list(zip(predict(list(known.values())), known.values(), strict=True))
        for _ in range(_GENERATIONS):
            ranked.sort(key=_score)
            fittest = [*parents, *(candidate for _, candidate in ranked[:_SURVIVORS])]
            children = {mutate(space, _cross(fittest, rng), rng): None for _ in range(_CHILDREN)}
            fresh = {
                x.identity: x for x in map(space.candidate, children) if x.identity not in known
            }
            ranked += zip(predict(list(fresh.values())), fresh.values(), strict=True)
            known |= fresh
        ranked.sort(key=_score)
        self._known = {x.identity: x for _, x in ranked[:_MOST_KEPT]}
        return [pair for pair in ranked if pair[1].identity not in measured]


def spread(
    ranked: Sequence[tuple[float, Candidate]], tried: Sequence[Sequence[float]]
) -> Iterator[tuple[float, Candidate]]:
    """Yields good candidates that differ from each other, and from the features already `tried`.

    A model's favourites are much alike, and it is wrong about all of them in the same way.
    """
    ranked = ranked[:_CONSIDERED]
    points = np.array([*(x.features for _, x in ranked), *tried[-_CONSIDERED:]])
    points = points / np.maximum(points.std(0), 1e-9)
    typical = abs(points - points[0]).sum(1).mean() + 1e-9

    def likeness(n: int) -> NDArray[np.float64]:
        distances: NDArray[np.float64] = abs(points[: len(ranked)] - points[n]).sum(1) / typical
        return np.exp(-3 * distances)

    scores, crowding = np.array(list(map(_score, ranked))), np.zeros(len(ranked))
    for n in range(len(ranked), len(points)):
        crowding = np.maximum(crowding, likeness(n))
    for _ in ranked:
        yield ranked[n := int(np.argmin(scores * (1 + _CROWDING * crowding)))]
        scores[n], crowding = np.inf, np.maximum(crowding, likeness(n))


def _score(pair: tuple[float, Candidate]) -> float:
    return pair[0]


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

"""What a search needs of a space of schedules, and the space that the rules offer for a program."""

from __future__ import annotations

import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from math import log2
from typing import Any, NamedTuple, Protocol

from loopwright.autotune.analysis import work
from loopwright.autotune.analysis.machine import CYCLES_PER_SECOND, Machine
from loopwright.autotune.cpu.descent import optima
from loopwright.autotune.cpu.space import Variant, variants
from loopwright.autotune.database.recipe import Recipe, rewritten
from loopwright.autotune.database.records import Record, Task
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.ir.tensor import Compute
from loopwright.schedule import Schedule
from loopwright.te import fast_convolution

Choice = tuple[tuple[int, ...], ...]
"""The position of the option that is taken for each knob, in groups.

The first group never changes in a search, and decides which knobs the others have.
"""


class Candidate(NamedTuple):
    """A point of a space, with all that ranking it needs. It has not been lowered."""

    choice: Choice
    identity: Hashable  # the same for all choices that give the same schedule
    estimate: float  # seconds
    features: list[float]


class Space(Protocol):
    """The schedules of one task, as knobs to turn."""

    machine: Machine
    program: Program  # every candidate must give what this does
    sizes: Mapping[Var, int]
    features_version: int  # records with the same one teach the model; 0 shares with none

    @property
    def key(self) -> str: ...

    def picks(self, rng: random.Random) -> list[Candidate]:
        """Where to start, the most promising first."""

    def knobs(self, choice: Choice) -> Sequence[Sequence[int]]:
        """How many options each knob has, in the part of the space that `choice` is in."""

    def candidate(self, choice: Choice) -> Candidate: ...

    def recipe(self, candidate: Candidate) -> Recipe: ...

    def portable(self, recipe: Recipe) -> Recipe:
        """A recipe from a log, with all that a worker needs."""

    def realise(self, recipe: Recipe) -> tuple[Schedule, Sequence[Argument]]:
        """The schedule and the arguments of a recipe, which may come from a log."""


class ProgramSpace(ABC):
    """What the spaces of the rules have in common, on a CPU and on a GPU."""

    def __init__(
        self,
        program: Program,
        machine: Machine,
        sizes: Mapping[Var, int] | None = None,
        exact: bool = True,
    ) -> None:
        if not program.outputs:
            raise LoopwrightError("the argument list has no output: add the computed tensor to it.")
        self.program, self.machine, self.sizes, self._exact = program, machine, sizes or {}, exact

    @property
    def key(self) -> str:
        return self.program.key

    @abstractmethod
    def schedule(self, candidate: Candidate) -> Schedule: ...

    def recipe(self, candidate: Candidate) -> Recipe:
        return Recipe(self.schedule(candidate).trace.steps)

    def portable(self, recipe: Recipe) -> Recipe:
        return recipe

    def realise(self, recipe: Recipe) -> tuple[Schedule, Sequence[Argument]]:
        return recipe.schedule(self.program), self.program.args


class _Offer(NamedTuple):
    winograd: int
    variant: Variant


class RuleSpace(ProgramSpace):
    """On a CPU. The first knob picks an algorithm, with one of the ways to group its stages."""

    features_version = 3

    @cached_property
    def _offers(self) -> list[_Offer]:
        sizes = work.Sizes(self.sizes)
        is_allowed = not self._exact and fast_convolution.applies(self.program.operations)
        algorithms = (0, *fast_convolution.TILES) if is_allowed else (0,)
        each = ((x, variants(rewritten(self.program, x), self.machine, sizes)) for x in algorithms)
        return [_Offer(tile, variant) for tile, found in each for variant in found]

    def _offer(self, choice: Choice) -> _Offer:
        return self._offers[choice[0][0]]

    def picks(self, rng: random.Random) -> list[Candidate]:
        """Clusters add up, so each is searched on its own. Each algorithm's best comes early."""
        rankings = []
        for n, (_, variant) in enumerate(self._offers):
            found = [optima(cluster) for cluster in variant.clusters]
            count = max(map(len, found), default=1)
            choices = (((n,), *(x[min(k, len(x) - 1)] for x in found)) for k in range(count))
            rankings.append(list(map(self.candidate, choices)))
        rankings.sort(key=lambda ranking: ranking[0].estimate)
        return [x for row in zip_longest(*rankings) for x in row if x is not None]

    def knobs(self, choice: Choice) -> Sequence[Sequence[int]]:
        clusters = self._offer(choice).variant.clusters
        return [[len(self._offers)], *([len(x) for *_, x in cluster.knobs] for cluster in clusters)]

    def candidate(self, choice: Choice) -> Candidate:
        (n,), *groups = choice
        tile, variant = self._offers[n]
        pairs = zip(variant.clusters, groups, strict=True)
        estimates = [cluster.estimate(options) for cluster, options in pairs]
        total = sum(estimate.cycles for estimate in estimates) + 1
        # Each stage counts by its share of the time, so the features have one length.
        parts = [part for estimate in estimates for part in estimate.parts]
        columns = zip(*([cycles / total * x for x in row] for cycles, row in parts), strict=True)
        features = [*map(sum, columns), tile, len(parts), log2(total)]
        identity = (n, *(estimate.stages for estimate in estimates))
        return Candidate(choice, identity, total / CYCLES_PER_SECOND, features)

    def schedule(self, candidate: Candidate) -> Schedule:
        plans: Any = candidate.identity
        return self._offer(candidate.choice).variant.schedule(plans[1:])

    def recipe(self, candidate: Candidate) -> Recipe:
        return super().recipe(candidate)._replace(winograd=self._offer(candidate.choice).winograd)


def task_of(space: Space) -> Task:
    sizes = tuple(space.sizes[var] for var in space.program.sizes if var in space.sizes)
    return Task(space.key, space.machine.target.key, space.machine.threads, sizes)


def realised(
    space: Space, records: Sequence[Record]
) -> Iterator[tuple[Record, Schedule, Sequence[Argument]]]:
    """The records that fit the space, each with its schedule and its arguments."""
    for record in records:
        try:
            yield record, *space.realise(record.recipe)
        except LoopwrightError as error:
            warnings.warn(f"skipped a tuning record: {error}", stacklevel=2)


def flops(space: Space) -> int:
    sizes = work.Sizes(space.sizes)
    return sum(work.flops(op, sizes) for op in space.program.operations if isinstance(op, Compute))


def traffic(space: Space) -> int:
    """The bytes that any schedule must read or write: the arguments and the constants."""
    inputs = (x for op in space.program.operations if not op.input_tensors for x in op.outputs)
    return sum(map(work.Sizes(space.sizes).bytes, {*inputs, *space.program.outputs}))

"""Defines a search space, and builds the one that the rules offer for a program."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain, zip_longest
from math import log2
from operator import attrgetter
from typing import Protocol

import numpy as np

from loopwright.autotune.analysis import work
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import (
    Candidate,
    Choice,
    Options,
    Sketch,
    StageGroup,
    cycles_of,
    described,
)
from loopwright.autotune.cost import shipped
from loopwright.autotune.cost.reranking import reranked
from loopwright.autotune.cpu.fusion import FusionGroup
from loopwright.autotune.cpu.resizing import resized
from loopwright.autotune.cpu.sketches import cpu_sketches
from loopwright.autotune.database.recipe import Recipe, rewritten
from loopwright.autotune.database.records import Record, Task, TaskInfo
from loopwright.autotune.gpu.sketches import gpu_sketches
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.ir.tensor import Compute
from loopwright.schedule import Schedule
from loopwright.schedule.primitives.scatters import is_float_sum
from loopwright.te import fast_convolution

_PICKS = 8  # of each sketch, by the learned model
_RIVALS = 100
_TOLERATED = 1.05  # how much more a candidate may lose at nearby sizes than at its own
_LIKELY_BITS = 22  # log2 of the guessed product of a tensor's symbolic extents, on a GPU


class Space(Protocol):
    """The schedules of one task, as knobs for the search to set."""

    machine: Machine
    program: Program  # the definition that every candidate is checked against
    sizes: Mapping[Var, int]
    key: str  # names the workload in the log
    features_version: int  # tasks with the same version train one model; 0 shares with none

    def picks(self, rng: random.Random) -> list[Candidate]:
        """Returns the candidates to start from, the most promising first."""

    def rivals(self) -> list[Candidate]:
        """Returns more candidates that are worth a look, if picking has found any."""
        return []

    def knobs(self, choice: Choice) -> Sequence[Sequence[int]]:
        """Returns how many values each knob has, by group, in the sketch that `choice` picks."""

    def candidate(self, choice: Choice) -> Candidate: ...

    def recipe(self, candidate: Candidate) -> Recipe: ...

    def portable(self, recipe: Recipe) -> Recipe:
        """Adds to a recipe from a log whatever a worker needs to build it."""
        return recipe

    def shares(self, choice: Choice) -> Sequence[float]:
        """Returns a weight for each group of knobs, by how much of the time it decides."""
        return [1] * (len(choice) - 1)

    def carries_over(self, candidate: Candidate, pick: Candidate) -> bool:
        """Whether `candidate` should keep up with `pick` at the other sizes that it would serve."""
        return True

    def instantiate(self, recipe: Recipe) -> tuple[Schedule, Sequence[Argument]]:
        """Returns the schedule and the kernel's arguments of a recipe, which may be from a log."""
        return recipe.instantiate(self.program)

    def replayed(self, records: Sequence[Record]) -> Iterator[tuple[Record, Schedule]]:
        """Yields each record with its schedule. It warns of, and skips, any that does not fit."""
        for record in records:
            try:
                schedule = self.instantiate(record.recipe)[0]
            except LoopwrightError as error:
                warnings.warn(f"skipped a tuning record: {error}", stacklevel=2)
                continue
            varies = any(x.atomic_scope and is_float_sum(x.op) for x in schedule.stages)
            if not (varies and self.machine.target.is_deterministic):
                yield record, schedule

    @property
    def task(self) -> Task:
        sizes = tuple(self.sizes[var] for var in self.program.sizes if var in self.sizes)
        return Task(self.key, self.machine.target.key, self.machine.threads, sizes)

    @property
    def about(self) -> TaskInfo:
        """The task's name, its operations, and the bytes of its arguments and constants."""
        program, sizes = self.program, work.Sizes(self.sizes)
        names = [x.name for x in program.outputs] + [f"{x.name}={n}" for x, n in self.sizes.items()]
        flops = sum(work.flops(op, sizes) for op in program.operations if isinstance(op, Compute))
        inputs = (x for op in program.operations if not op.input_tensors for x in op.outputs)
        return TaskInfo(", ".join(names), flops, sum(map(sizes.bytes, {*inputs, *program.outputs})))


class RuleSpace(Space):
    """The `Space` of the schedules that the CPU's or the GPU's rules offer for a program."""

    def __init__(
        self,
        program: Program,
        machine: Machine,
        sizes: Mapping[Var, int] | None = None,
        exact: bool = True,
        nearby: Sequence[Mapping[Var, int]] = (),
        learned: bool = True,
    ) -> None:
        """Describes `program` at `sizes`. Its schedule will also serve the `nearby` ones.

        If `learned`, the shipped model corrects the analytic estimates on a CPU.
        """
        if not program.outputs:
            raise LoopwrightError("the argument list has no output: add the computed tensor to it.")
        self.program, self.machine, self.sizes, self._exact = program, machine, sizes or {}, exact
        self.key, self._is_gpu = program.key, bool(machine.target.gpu)
        self._nearby, self._resized = list(map(work.Sizes, nearby)), cache(self._resized_groups)
        self._is_learned = learned and not self._is_gpu
        self.features_version = 8 if self._is_gpu else 7 if learned else 6

    @cached_property
    def _sketches(self) -> list[tuple[int, Sketch]]:
        """The pairs (Winograd tile size, sketch). The size is 0 for the program as written."""
        program, machine = self.program, self.machine
        if self._is_gpu:  # GPU workloads are large, so guess sizes that fill the device
            ranks = (sum(bool(n.variables) for n in x.extents) for x in program.tensors)
            likely = max(1 << _LIKELY_BITS // max(*ranks, 1), 1024)
            sizes = work.Sizes(dict.fromkeys(program.sizes, likely) | dict(self.sizes))
            return [(0, x) for x in gpu_sketches(program, machine, sizes)]
        is_allowed = not self._exact and fast_convolution.applies(program.operations)
        tiles, sizes = (0, *fast_convolution.TILES) if is_allowed else (0,), work.Sizes(self.sizes)
        return [(n, x) for n in tiles for x in cpu_sketches(rewritten(program, n), machine, sizes)]

    def picks(self, rng: random.Random) -> list[Candidate]:
        return self._picks(_learned_ranking) if self._is_learned else self.analytic_picks()

    def rivals(self) -> list[Candidate]:
        near = sorted(self.near_picks(), key=lambda x: sum(self.shares(x)))
        return list(map(self.candidate, near[:: len(near) // _RIVALS + 1]))

    def analytic_picks(self) -> list[Candidate]:
        """Returns the picks that the analytic model would make on its own, in its order."""
        return self._picks(attrgetter("ranking"), lambda x: sum(self.shares(x.choice)))

    def near_picks(self) -> list[Choice]:
        """Returns the points that came close while the analytic model was picking."""
        found = []
        for n, (_, sketch) in enumerate(self._sketches):
            best = [group.ranking[0] for group in sketch.groups]
            for g, group in enumerate(sketch.groups):
                passed = group.passed if isinstance(group, FusionGroup) else group.ranking
                found += [((n,), *best[:g], options, *best[g + 1 :]) for options in passed]
        return found

    def _picks(
        self,
        rank: Callable[[StageGroup], Sequence[Options]],
        cost: Callable[[Candidate], float] = attrgetter("estimate"),
    ) -> list[Candidate]:
        """Returns starting points. A sketch's k-th takes the k-th best options of each group."""
        rankings = []
        for n, (_, sketch) in enumerate(self._sketches):
            found = list(map(rank, sketch.groups))
            count = max(map(len, found), default=1)
            choices = (((n,), *(x[min(k, len(x) - 1)] for x in found)) for k in range(count))
            rankings.append(list(map(self.candidate, choices)))
        if self._is_gpu:
            return sorted(chain(*rankings), key=cost)
        rankings.sort(key=lambda ranking: cost(ranking[0]))  # then each sketch's best is early
        return [x for row in zip_longest(*rankings) for x in row if x is not None]

    def sketch(self, choice: Choice) -> Sketch:
        return self._sketches[choice[0][0]][1]

    def knobs(self, choice: Choice) -> Sequence[Sequence[int]]:
        return [[len(self._sketches)], *(group.knob_sizes for group in self.sketch(choice).groups)]

    def shares(self, choice: Choice) -> Sequence[float]:
        pairs = zip(self.sketch(choice).groups, choice[1:], strict=True)
        return [1 + cycles_of(*pair) for pair in pairs]

    def candidate(self, choice: Choice) -> Candidate:
        (n,), *options = choice
        tile, sketch = self._sketches[n]
        estimates = [x.estimate(own) for x, own in zip(sketch.groups, options, strict=True)]
        stages = described([cost for _, own in estimates for cost in own])
        total = sum(cycles for cycles, _ in stages) + 1
        # Average the features by share of the time, so that every program has equally many.
        rows = [np.multiply(row, cycles / total) for cycles, row in stages if row]
        features = np.sum(rows, 0).tolist() if rows else []
        features += [*([] if self._is_gpu else [tile]), len(stages), log2(total)]
        if self._is_learned:
            total = shipped.corrected([stages], self.machine.target)[0] + 1
        identity = (n, *(plan for plan, _ in estimates))
        return Candidate(choice, identity, total / self.machine.cycles_per_second, features)

    def carries_over(self, candidate: Candidate, pick: Candidate) -> bool:
        def cycles(choice: Choice, sizes: work.Sizes) -> float:
            pairs = zip(self._resized(choice[:1], sizes), choice[1:], strict=True)
            return 1 + sum(cycles_of(*pair) for pair in pairs)

        limit = _TOLERATED * max(candidate.estimate / pick.estimate, 1)
        return all(
            cycles(candidate.choice, x) <= limit * cycles(pick.choice, x) for x in self._nearby
        )

    def _resized_groups(self, choice: Choice, sizes: work.Sizes) -> Sequence[StageGroup]:
        return resized(self.sketch(choice), sizes)

    def schedule(self, candidate: Candidate) -> Schedule:
        return self.sketch(candidate.choice).schedule(candidate.choice[1:])

    def recipe(self, candidate: Candidate) -> Recipe:
        tile, _ = self._sketches[candidate.choice[0][0]]
        return Recipe(self.schedule(candidate).trace.steps, tile)


def _learned_ranking(group: StageGroup) -> Sequence[Options]:
    return reranked(group)[:_PICKS] if isinstance(group, FusionGroup) else group.ranking

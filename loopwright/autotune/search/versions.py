"""Picks the few schedules that a program with symbolic sizes needs on a CPU, by estimates alone.

The first is picked for large sizes. It is then estimated at *probes*, each of which makes one size
smaller. Where it seems far slower than the work requires, another is picked. In the end, those that
save little are dropped. A program with no reduction has no tile or copy that must pay for itself,
so it always gets one schedule, with blocks that suit the probes too.

A kernel of a model is told its `likely` sizes. The first then stands for the large ones, and the
others are the probes. Its schedules all share one copy of the weights.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Choice, Sketch, StageGroup, cycles_of
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.cpu.resizing import (
    blocking_knobs,
    constant_layouts,
    reduces,
    resized,
    stage_count,
)
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.search.space import RuleSpace
from loopwright.cache import disk_cached
from loopwright.ir.expr import FALSE, Var
from loopwright.ir.program import Program
from loopwright.ir.tensor import Loops
from loopwright.schedule import Schedule, create_schedule

_STEP = 4  # the ratio between neighbouring probes
_SMALLEST, _USUAL, _LARGEST = 16, 1024, 1 << 20  # for the large sizes
_ELEMENTS = 1 << 20, 1 << 24  # of the largest tensor at those, at least and at most
_STEPS = 1 << 28, 1 << 34  # of the longest loop nest, likewise
_MOST_SEARCHES = 4
_TOLERATED = 1.25  # the slowdown at a probe that is not worth another schedule
_TIE = 1.03  # the same at the large sizes
_CLOSE = 1.1  # and there for a layout that suits the probes better, and at a likely size
_WORTH_A_COPY = 1.6  # the slowdown at a probe for which large constants are packed twice
_NEGLIGIBLE = 3e-6  # seconds, about the cost of a few calls

Point = tuple[int, ...]
"""A value for each of the program's sizes."""


class Version(NamedTuple):
    """A schedule, the sizes that it was picked for, and the probes at which it is the best."""

    recipe: Recipe
    point: Point
    served: Sequence[Point]


def versions_of(program: Program, machine: Machine, likely: Sequence[Point] = ()) -> list[Version]:
    """Returns the schedules, with the one for the largest sizes last. They are cached on disk."""
    key = "versions", program.key, machine.identity, tuple(likely)
    return disk_cached(key, lambda: _Selection(program, machine, likely).versions())


def typical_sizes(program: Program, machine: Machine) -> list[dict[Var, int]]:
    """Returns the sizes to tune at if the user lists none: one set for each schedule needed."""
    versions, s = versions_of(program, machine), create_schedule(program.outputs)
    # A pick for smaller sizes may have replaced the first, but the large ones are still tuned.
    large = (_large_size(program),) * len(program.sizes)
    points = [x.point for x in versions if large not in x.served]
    # Calls go to the nearest tuned size, so the large one's range needs a size at its lower end.
    ranges = (x.served for x in versions if large in x.served and len(x.served) > 2)
    points += (min(served, key=math.prod) for served in ranges if len(versions) > 1)
    found = (dict(zip(program.sizes, point, strict=True)) for point in (*points, large))
    return [sizes for sizes in found if _is_possible(s, sizes)]


def _is_possible(s: Schedule, sizes: Mapping[Var, int]) -> bool:
    """Whether a call could have these sizes, unlike a window that is longer than its signal."""
    checks, fixed = s.bounds_checks, Sizes(sizes).fixed
    required = [condition for check in checks.values() for condition in check.requires]
    required += (n > 0 for op in checks for x in op.outputs for n in x.extents if n.variables)
    return not any(fixed(condition) is FALSE for condition in required)


class _Pick(NamedTuple):
    space: RuleSpace
    choice: Choice
    point: Point

    @property
    def sketch(self) -> Sketch:
        return self.space.sketch(self.choice)


class _Selection:
    def __init__(self, program: Program, machine: Machine, likely: Sequence[Point]) -> None:
        self._program, self._machine, self._likely = program, machine, likely
        self._large = likely[0] if likely else (_large_size(program),) * len(program.sizes)
        self._space, self._groups = cache(self._space_at), cache(self._groups_at)
        self._sharing = cache(self._sharing_at)
        self._seconds, self._work = cache(self._seconds_of), cache(self._work_at)

    def versions(self) -> list[Version]:
        first, *rivals = self._picks(self._large)
        own = (list(self._probes(first, n)) for n in range(len(self._large)))
        lines = [[x] for x in self._likely[1:]] if self._likely else list(own)
        probes = [probe for line in lines for probe in line]
        picks = [first := self._anchor(first, rivals, lines)]
        for _ in range(_MOST_SEARCHES if any(map(reduces, first.sketch.groups)) else 0):
            waste = {x: self._waste(picks, x) for line in lines for x in line}
            point = max(waste, key=waste.__getitem__, default=None)
            if point is None or waste[point] <= _TOLERATED:
                break
            before = self._best(picks, point)
            picks.append(self._another(picks, point))
            # If the worst probe of a size gained nothing, its others are not searched.
            helped = _is_slower(before, self._seconds(picks[-1], point), _TOLERATED)
            lines = [[x for x in own if x != point] for own in lines if helped or point not in own]
        if self._likely or _layouts(first):  # a pick for one row may be poor at two
            pairs = (zip(x.point, self._large, strict=True) for x in picks[1:])
            probes += (tuple(min(2 * n, max(n, large)) for n, large in own) for own in pairs)
        return self._needed(picks, list(dict.fromkeys([self._large, *probes])))

    def _probes(self, pick: _Pick, position: int) -> Iterator[Point]:
        """Yields ever smaller values of one size, until the time is too short to matter."""
        point = list(self._large)
        while point[position] > 1:
            point[position] //= _STEP
            if _is_possible(pick.sketch.program.schedule, self._sizes(probe := tuple(point))):
                yield probe
                if self._seconds(pick, probe) < _NEGLIGIBLE:
                    return

    def _anchor(
        self, best: _Pick, rivals: Sequence[_Pick], lines: Sequence[Sequence[Point]]
    ) -> _Pick:
        """Returns the pick for the large sizes.

        The others must live with its layout of constants, so a close rival that suits them may win.
        """
        probes, limit = (
            [x for line in lines for x in line],
            _CLOSE * self._seconds(best, self._large),
        )
        close = (x for x in (best, *rivals) if self._seconds(x, self._large) <= limit)
        distinct = {frozenset(_layouts(x)): x for x in reversed(list(close))}
        if len(distinct) == 1 or not probes:
            return self._generalized(best, lines)
        worst = max(probes, key=lambda x: self._waste([best], x))
        found = [self._generalized(x, lines) for x in distinct.values()]
        return min(
            found, key=lambda x: self._overall([x, self._sharing(x, worst)], [self._large, worst])
        )

    def _generalized(self, pick: _Pick, lines: Sequence[Sequence[Point]]) -> _Pick:
        """Among the blockings that tie at the large sizes, finds the best for the smaller ones."""
        probes = [
            x
            for line in lines
            for x in line[1::2] or line[: len(self._likely)]
            if self._waste([pick], x) > 1
        ]
        limit = _TIE * self._seconds(pick, self._large)

        def cost(other: _Pick) -> float:
            is_tied = self._seconds(other, self._large) <= limit
            return self._overall([other], probes) if is_tied else math.inf

        return _descended(pick, blocking_knobs, cost) if probes else pick

    def _another(self, picks: Sequence[_Pick], point: Point) -> _Pick:
        """Returns a pick for `point`. Only the second may pack large constants in a new way."""
        if not _layouts(picks[0]):
            return self._picks(point)[0]
        anchors = {frozenset(_layouts(x)): x for x in reversed(picks)}.values()
        shared = min(
            (self._sharing(x, point) for x in anchors), key=lambda x: self._seconds(x, point)
        )
        free = self._picks(point)[0] if len(picks) == 1 and not self._likely else shared
        pays = _is_slower(self._seconds(shared, point), self._seconds(free, point), _WORTH_A_COPY)
        return free if pays else shared

    def _sharing_at(self, pick: _Pick, point: Point) -> _Pick:
        """Returns the best schedule for `point` that can share the packed constants of `pick`."""
        wanted = _layouts(pick)

        def cost(other: _Pick) -> float:
            return self._seconds(other, point) if _layouts(other) == wanted else math.inf

        return _descended(pick._replace(point=point), lambda x: range(len(x.knob_sizes)), cost)

    def _needed(self, picks: list[_Pick], points: Sequence[Point]) -> list[Version]:
        """Drops each pick that the others can stand in for, and gives the rest their points."""
        best = {x: self._best(picks, x) for x in points}
        tolerated = _CLOSE if self._likely or _layouts(picks[0]) else _TOLERATED

        def serve_all(some: Sequence[_Pick]) -> bool:
            limits = ((x, _TIE if x == self._large else tolerated) for x in points)
            return not any(_is_slower(self._best(some, x), best[x], n) for x, n in limits)

        for pick in picks[::-1]:
            if (others := [x for x in picks if x is not pick]) and serve_all(others):
                picks = others
        winners = {x: min(picks, key=lambda pick: self._seconds(pick, x)) for x in points}
        found = []
        for pick in sorted(picks, key=lambda x: math.prod(x.point)):
            if served := sorted(x for x in points if winners[x] is pick):
                recipe = pick.space.recipe(pick.space.candidate(pick.choice))
                found.append(Version(recipe, pick.point, served))
        return found

    def _waste(self, picks: Sequence[_Pick], point: Point) -> float:
        """Returns the best time at `point` over the least that any schedule is likely to take.

        That is its share of the work at the large sizes, or the time of a pick for smaller ones.
        The search of a group grows with the square of its stages, and so does the loss tolerated.
        """
        effort = sum(stage_count(group) ** 2 for group in picks[0].sketch.groups)
        shares = [a / b for a, b in zip(self._work(point), self._work(self._large), strict=True)]
        share = min(shares) if min(shares) < 1 else max(shares)
        least = [self._seconds(picks[0], self._large) * share]
        smaller = (x for x in picks if all(map(int.__le__, x.point, point)))
        least += (self._seconds(x, x.point) for x in smaller)
        return (self._best(picks, point) - effort * _NEGLIGIBLE) / max(least)

    def _best(self, picks: Sequence[_Pick], point: Point) -> float:
        return min(self._seconds(pick, point) for pick in picks)

    def _overall(self, picks: Sequence[_Pick], points: Sequence[Point]) -> float:
        return sum(math.log(self._best(picks, x) + _NEGLIGIBLE) for x in points)

    def _picks(self, point: Point) -> list[_Pick]:
        space = self._space(point)
        return [_Pick(space, x.choice, point) for x in space.picks(random.Random(0))]

    def _seconds_of(self, pick: _Pick, point: Point) -> float:
        pairs = zip(self._groups(pick.space, pick.choice[:1], point), pick.choice[1:], strict=True)
        cycles = sum(cycles_of(*pair) for pair in pairs)
        return (cycles + 1) / self._machine.cycles_per_second

    def _groups_at(self, space: RuleSpace, choice: Choice, point: Point) -> Sequence[StageGroup]:
        sketch, sizes = space.sketch(choice), self._sizes(point)
        return sketch.groups if sizes == space.sizes else resized(sketch, Sizes(sizes))

    def _work_at(self, point: Point) -> tuple[int, int]:
        about = self._space(point).about
        return about.flops + 1, about.bytes + 1

    def _space_at(self, point: Point) -> RuleSpace:
        return RuleSpace(self._program, self._machine, self._sizes(point), learned=False)

    def _sizes(self, point: Point) -> dict[Var, int]:
        return dict(zip(self._program.sizes, point, strict=True))


def _large_size(program: Program) -> int:
    """Returns a value for all sizes at which the program is long enough to use the threads."""
    loops = [(*x.axis, *x.reduce_axis) for x in program.operations if isinstance(x, Loops)]
    shapes = [x.extents for op in program.operations for x in op.outputs]
    varying = [x for x in shapes if any(extent.variables for extent in x)]

    def reaches(size: int, bound: int) -> bool:
        sizes = Sizes(dict.fromkeys(program.sizes, size))
        is_large = any(math.prod(map(sizes, x)) >= _ELEMENTS[bound] + bound for x in varying)
        return is_large or any(sizes.volume(x) >= _STEPS[bound] for x in loops)

    size = _USUAL
    while size < _LARGEST and not reaches(size, 0):
        size *= _STEP
    while size > _SMALLEST and reaches(size, 1):
        size //= _STEP
    return size


def _is_slower(seconds: float, other: float, factor: float) -> bool:
    return seconds > factor * other + _NEGLIGIBLE


def _layouts(pick: _Pick) -> set[Hashable]:
    pairs = zip(pick.sketch.groups, pick.choice[1:], strict=True)
    return {layout for pair in pairs for layout in constant_layouts(*pair)}


def _descended(
    pick: _Pick, knobs: Callable[[StageGroup], Sequence[int]], cost: Callable[[_Pick], float]
) -> _Pick:
    """Sets each of the `knobs` of each group in turn to its cheapest value, twice over."""
    for _ in range(2):
        before = pick
        for n, group in enumerate(pick.sketch.groups, 1):
            for knob in knobs(group):
                choice, own = pick.choice, pick.choice[n]
                line = ((*own[:knob], x, *own[knob + 1 :]) for x in range(group.knob_sizes[knob]))
                # Most values give a plan that an earlier one gave, and need no estimate.
                plans = {group.estimate(own)[0]: own}
                for options in line:
                    plans.setdefault(group.estimate(options)[0], options)
                moves = ((*choice[:n], x, *choice[n + 1 :]) for x in plans.values())
                pick = min([pick._replace(choice=x) for x in moves], key=cost)
        if pick == before:
            break
    return pick

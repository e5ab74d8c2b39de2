"""Minimizes a fusion group's cost by coordinate descent over its knobs, from the `seeds`.

Compiling waits for this, so it tries only the values next to the current one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from math import log

from loopwright.autotune.analysis.sketch import Knobs, Options
from loopwright.autotune.cpu import seeds
from loopwright.autotune.cpu.tiling import LoopPlan

_COUNTS = ("row_blocks", "column_blocks", "batch_block", "depth")  # the knobs with a long range
_BLOCKING = ("row_blocks", "column_blocks", "batch_block", "tile")
_SHAPING = ("tile", "pack", "window")  # what decides between choices of axes
_BANDS = {
    "slides": True,
    "column_blocks": 1,
    "row_blocks": 16,
    "batch_block": 48,
    "rows_outside": True,
}
_SHAPED, _KEPT = 4, 2  # how many choices of axes get one sweep over `_SHAPING`, and a full descent
_IN_REACH = 2.0, 1.2  # how far behind the best a choice may be, for each of those
_HOPELESS = 3  # and at its first seed
_WORTH_A_SWEEP = 1.005  # the gain of a sweep that earns another
_BEST_TILES = 3


def optima(descent: Descent) -> list[Options]:
    """Returns local minima of the cost, the best first.

    They are the best unfused point, its variants with runner-up axes for one stage, and the points
    that descent reaches once the stages are fused.
    """
    cost, stages = descent.cost, range(descent.stages)
    unfused: Options = (0,) * len(descent.knobs(None))
    for stage in stages[1:]:  # or a poor start in one stage would hide the others' gains
        unfused = descent.seeded(unfused, stage)[0]
    runners_up: list[tuple[int, Options]] = []
    for stage in stages:
        unfused, *others = descent.best_axes(unfused, stage)
        runners_up += ((stage, other) for other in others)
    found = [unfused]
    for stage, other in runners_up:
        own = set(descent.knobs(stage))
        found.append(tuple((other if n in own else unfused)[n] for n in range(len(unfused))))

    if len(stages) > 1:
        blocking = descent.knobs(0, *_BLOCKING)
        fused = [descent.descend(descent.fused(x), blocking, is_wide=True) for x in found[:_KEPT]]
        if cost(fused[0]) > cost(unfused):  # perhaps each block packs the same operand again
            fused.append(descent.descend(descent.fused(unfused, "whole"), blocking, is_wide=True))
        if descent.knobs(0, "slides"):  # stencils want tall bands, which no single step reaches
            starts = (
                descent.setting(descent.fused(x), 0, _BANDS) for x in descent.seeded(unfused, 0)
            )
            fused.append(descent.descend(min(starts, key=cost), blocking, is_wide=True))
        best = min(fused, key=cost)
        if cost(best) < _IN_REACH[0] * cost(unfused):
            for stage in stages[1:]:  # small regions may want other axes
                best = descent.best_axes(best, stage, kept=1)[0]
            best = descent.descend(best, blocking, 1)
        start = min(best, unfused, key=cost)
        rest = descent.knobs(None, "attached") + descent.knobs(0) * (start is best)
        found += [*fused, best, descent.descend(start, rest, 2)]
    found.sort(key=cost)
    return list(dict.fromkeys(found))


class Descent:
    """Moves through the knobs of a group's stages. `plan` gives one stage's plan at a point."""

    def __init__(
        self,
        stages: Sequence[Knobs],
        cost: Callable[[Options], float],
        plan: Callable[[Options, int], LoopPlan],
    ) -> None:
        self._knobs = [(n, *knob) for n, knobs in enumerate(stages) for knob in knobs.items()]
        self._stages, self.stages, self._plan = stages, len(stages), plan
        self.visited: dict[Options, float] = {}
        self._cost, self.knobs = cost, cache(self._knobs_of)

    def cost(self, point: Options) -> float:
        if point not in self.visited:
            self.visited[point] = self._cost(point)
        return self.visited[point]

    def _knobs_of(self, stage: int | None, *names: str) -> list[int]:
        """Returns the indices of the knobs that start with `names`, in one stage or in all."""
        return [
            n
            for n, (owner, name, _) in enumerate(self._knobs)
            if stage in (None, owner) and name.startswith(names or "")
        ]

    def setting(self, point: Options, stage: int, wanted: seeds.Setting) -> Options:
        """Returns `point` with each knob of a stage at its `wanted` value, if it has that one."""
        options = list(point)
        for n in self.knobs(stage):
            _, name, values = self._knobs[n]
            if name in wanted and wanted[name] in values:
                options[n] = values.index(wanted[name])
            elif name in wanted and name in _COUNTS:
                value = min(wanted[name], max(values))
                options[n] = values.index(min(values, key=lambda x: abs(log(x / value) - 0.1)))
        return tuple(options)

    def fused(self, point: Options, copying: str = "block") -> Options:
        """Returns `point` with every producer attached, and `copying` in place of block copies."""
        options = list(point)
        for n, (stage, name, values) in enumerate(self._knobs):
            if stage and name == "attached":
                options[n] = values.index(True)
            elif stage and name.startswith("pack") and values[point[n]] == "block":
                options[n] = values.index(copying)
        return tuple(options)

    def seeded(self, point: Options, stage: int) -> list[Options]:
        """Returns a stage's best seed for each choice of axes and of loop order, the best first."""
        plan, knobs = self._plan(point, stage), self._stages[stage]
        found: dict[object, Options] = {}
        for axes in knobs["axes"]:
            for setting in seeds.settings(plan, axes, knobs):
                kind, seed = (axes, setting["rows_outside"]), self.setting(point, stage, setting)
                found[kind] = min(found.get(kind, seed), seed, key=self.cost)
                if self.cost(seed) > _HOPELESS * min(map(self.cost, found.values())):
                    break
        return sorted(found.values(), key=self.cost)

    def best_axes(self, point: Options, stage: int, kept: int = _KEPT) -> list[Options]:
        """Returns the best points over a stage's `axes` knob, retuning its other knobs for each."""
        starts = self._in_reach(self.seeded(point, stage), _SHAPED, _IN_REACH[0])
        shaped = [self.descend(x, self.knobs(stage, *_SHAPING), 1) for x in starts]
        rest = [n for n in self.knobs(stage) if self._knobs[n][1] not in ("axes", "attached")]
        starts = self._in_reach([point, *shaped], kept, _IN_REACH[1])
        found = {self.descend(x, rest): None for x in starts}
        return sorted(found, key=self.cost)

    def _in_reach(self, points: Iterable[Options], count: int, factor: float) -> list[Options]:
        best = sorted(dict.fromkeys(points), key=self.cost)[:count]
        return [x for x in best if self.cost(x) <= factor * self.cost(best[0])]

    def descend(
        self, point: Options, knobs: Sequence[int], sweeps: int = 3, is_wide: bool = False
    ) -> Options:
        """Moves each knob in turn while that pays. If `is_wide`, the first sweep also jumps."""
        for sweep in range(sweeps):
            before = self.cost(point)
            for knob in knobs:
                point = min((point, *self.line(point, knob, is_wide and not sweep)), key=self.cost)
                while self._knobs[knob][1] in _COUNTS:
                    start, point = point, min((point, *self.line(point, knob)), key=self.cost)
                    if point is start:
                        break
            if before < _WORTH_A_SWEEP * self.cost(point):
                break
        return point

    def line(self, point: Options, knob: int, is_wide: bool = False) -> list[Options]:
        """Returns `point` with the neighbouring values of one knob, and if `is_wide` a few more."""
        (stage, name, values), own = self._knobs[knob], point[knob]
        options: Iterable[int] = range(len(values))
        if name in _COUNTS:
            options = (n for n in options if abs(n - own) <= 2 or (is_wide and n % 3 == 0))
        elif name == "tile":
            options = map(values.index, self._tiles_near(self._plan(point, stage), values, own))
        return [(*point[:knob], n, *point[knob + 1 :]) for n in options if n != own]

    @staticmethod
    def _tiles_near(plan: LoopPlan, tiles: Sequence[seeds.Tile], own: int) -> Iterator[seeds.Tile]:
        if plan.analysis.depth:
            yield from (x for _, x in seeds.best_tiles(plan, plan.axes, tiles)[:_BEST_TILES])
        for side in (0, 1):
            line = sorted(x for x in tiles if x[side] == tiles[own][side])
            n = line.index(tiles[own])
            yield from line[max(n - 1, 0) : n + 2]

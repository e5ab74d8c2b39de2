"""Finds the options of a cluster that the estimate likes best, without measuring anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from loopwright.autotune.cpu.fusion import FusionGroup, Options

_FIRST_KNOBS = ("tile", "pack", "row_blocks", "unroll", "window")  # enough to compare the axes by
_BLOCK_KNOBS = ("row_blocks", "column_blocks", "batch_block")
_KEPT = 2  # choices of axes that get a full descent


def optima(cluster: FusionGroup) -> list[Options]:
    """Local optima, the best first: the stages apart, other axes for each, and the stages fused."""
    cost = cache(lambda options: cluster.estimate(options).cycles)
    walk = _Walk(cluster, cost)
    apart: Options = (0,) * len(cluster.knobs)
    rivals: list[tuple[int, Options]] = []
    for stage in range(len(cluster.stages)):
        apart, *others = walk.best_axes(apart, stage)
        rivals += ((stage, other) for other in others)
    found = [apart]
    for stage, other in rivals:
        own = set(walk.knobs(stage))
        found.append(tuple((other if n in own else apart)[n] for n in range(len(apart))))

    attachments = walk.knobs(None, "attached")[1:]
    if attachments:
        starts = (
            tuple(1 if n in attachments else x for n, x in enumerate(y)) for y in found[:_KEPT]
        )
        fused = [walk.descend(x, walk.knobs(0, *_BLOCK_KNOBS, "tile")) for x in starts]
        best = min(fused, key=cost)
        for stage in range(1, len(cluster.stages)):  # small regions may want other axes
            best = walk.best_axes(best, stage, kept=1)[0]
        found += [*fused, best, walk.descend(min(best, apart, key=cost), range(len(apart)), 2)]
    found.sort(key=cost)
    return list(dict.fromkeys(found))


class _Walk:
    def __init__(self, cluster: FusionGroup, cost: Callable[[Options], float]) -> None:
        self._knobs, self._cost = cluster.knobs, cost

    def knobs(self, stage: int | None, *names: str) -> list[int]:
        return [
            n
            for n, (owner, name, _) in enumerate(self._knobs)
            if stage in (None, owner) and name.startswith(names or "")
        ]

    def best_axes(self, point: Options, stage: int, kept: int = _KEPT) -> list[Options]:
        """The axes go with the tile and the packing, so each choice is tried with its own."""
        (axes,), first = self.knobs(stage, "axes"), self.knobs(stage, *_FIRST_KNOBS)
        screened = sorted(
            (self._sweep(x, first, is_rough=True) for x in self._line(point, axes)), key=self._cost
        )
        rest = [n for n in self.knobs(stage) if self._knobs[n][1] not in ("axes", "attached")]
        found = [self.descend(x, rest) for x in screened[:kept]]
        if self.knobs(stage, "prefetch_panel"):
            starts = (x for own in screened[: kept + 1] for x in self._classics(own, stage))
            found.append(self.descend(min(starts, key=self._cost), rest))
        return sorted(dict.fromkeys(found), key=self._cost)[:kept]

    def _classics(self, point: Options, stage: int) -> Iterator[Options]:
        """A product's two usual shapes, which no single step leads to from the safe start.

        In one, a block of the columns' operand stays in the cache while the rows go by. In the
        other, the rows' operand stays, and the columns' comes a panel ahead.
        """
        for rows_outside in (True, False):
            wanted: dict[str, object] = {
                "rows_outside": rows_outside,
                "prefetch_panel": not rows_outside,
            }
            wanted |= {"row_blocks": 1, "depth": 256, "column_blocks": 1}
            start = list(point)
            for n in self.knobs(stage):
                _, name, values = self._knobs[n]
                value = "block" if name.startswith("pack") else wanted.get(name)
                start[n] = values.index(value) if value in values else start[n]
            order = ("column_blocks", "row_blocks", "pack", "tile", "depth")
            yield self._sweep(tuple(start), (n for x in order for n in self.knobs(stage, x)), True)

    def descend(self, point: Options, knobs: Iterable[int], sweeps: int = 3) -> Options:
        """Sets each knob in turn to its best option, until none moves."""
        for _ in range(sweeps):
            before, point = point, self._sweep(point, knobs)
            if point == before:
                break
        return point

    def _sweep(self, point: Options, knobs: Iterable[int], is_rough: bool = False) -> Options:
        for knob in knobs:
            point = min((point, *self._line(point, knob, is_rough)), key=self._cost)
        return point

    def _line(self, point: Options, knob: int, is_rough: bool = False) -> list[Options]:
        _, name, values = self._knobs[knob]
        options: Iterable[int] = range(0, len(values), 3 if is_rough and len(values) > 6 else 1)
        if is_rough and name == "tile":  # the tallest of each width, and a few that are not
            options = (
                n for n, (a, b) in enumerate(values) if a in (1, 4) or (a + 1, b) not in values
            )
        return [(*point[:knob], option, *point[knob + 1 :]) for option in options]

"""Minimizes a fusion group's estimated cost by coordinate descent over its knobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from loopwright.autotune.analysis.sketch import Knobs, Options

_FIRST_KNOBS = ("tile", "pack", "row_blocks", "unroll", "window")  # tuned for every choice of axes
_BLOCK_KNOBS = ("row_blocks", "column_blocks", "batch_block")
_BANDS = {
    "slides": True,
    "column_blocks": 1,
    "row_blocks": 16,
    "batch_block": 48,
    "rows_outside": True,
}
_KEPT = 2  # how many choices of axes get a full descent


def optima(stages: Sequence[Knobs], cost: Callable[[Options], float]) -> list[Options]:
    """Returns local minima of `cost` over the knobs of all `stages`, the best first.

    They are the best unfused point, its variants with runner-up axes for one stage, and the points
    that descent reaches once the stages are fused.
    """
    descent = _Descent(stages, cost)
    unfused: Options = (0,) * sum(map(len, stages))
    runners_up: list[tuple[int, Options]] = []
    for stage in range(len(stages)):
        unfused, *others = descent.best_axes(unfused, stage)
        runners_up += ((stage, other) for other in others)
    found = [unfused]
    for stage, other in runners_up:
        own = set(descent.knobs(stage))
        found.append(tuple((other if n in own else unfused)[n] for n in range(len(unfused))))

    attachments = descent.knobs(None, "attached")[1:]
    if attachments:
        blocking = descent.knobs(0, *_BLOCK_KNOBS, "tile")
        fused = [descent.descend(descent.fused(x), blocking) for x in found[:_KEPT]]
        if cost(fused[0]) > cost(unfused):  # perhaps each block packs the same operand again
            fused.append(descent.descend(descent.fused(unfused, "whole"), blocking))
        if descent.knobs(0, "slides"):  # stencils want tall bands, which no single step reaches
            bands = descent.setting(descent.fused(unfused), 0, _BANDS)
            (axes,) = descent.knobs(0, "axes")
            starts = (descent.descend(x, blocking, 1) for x in descent.line(bands, axes))
            fused.append(descent.descend(min(starts, key=cost), blocking))
        best = min(fused, key=cost)
        for stage in range(1, len(stages)):  # small regions may want other axes
            best = descent.best_axes(best, stage, kept=1)[0]
        best = descent.descend(best, blocking, 1)
        polished = descent.descend(min(best, unfused, key=cost), range(len(unfused)), 2)
        found += [*fused, best, polished]
    found.sort(key=cost)
    return list(dict.fromkeys(found))


class _Descent:
    def __init__(self, stages: Sequence[Knobs], cost: Callable[[Options], float]) -> None:
        self._knobs = [(n, *knob) for n, knobs in enumerate(stages) for knob in knobs.items()]
        self._cost = cost

    def knobs(self, stage: int | None, *names: str) -> list[int]:
        """Returns the indices of the knobs that start with `names`, in one stage or in all."""
        return [
            n
            for n, (owner, name, _) in enumerate(self._knobs)
            if stage in (None, owner) and name.startswith(names or "")
        ]

    def setting(self, point: Options, stage: int, wanted: Mapping[str, object]) -> Options:
        """Returns `point` with each knob of a stage at its `wanted` value, if it has that one."""
        options = list(point)
        for n in self.knobs(stage):
            _, name, values = self._knobs[n]
            options[n] = values.index(wanted[name]) if wanted.get(name) in values else options[n]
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

    def best_axes(self, point: Options, stage: int, kept: int = _KEPT) -> list[Options]:
        """Returns the best points over a stage's `axes` knob, retuning its other knobs for each."""
        (axes,), first = self.knobs(stage, "axes"), self.knobs(stage, *_FIRST_KNOBS)
        screened = [self._sweep(x, first, is_rough=True) for x in self.line(point, axes)]
        screened.sort(key=self._cost)
        rest = [n for n in self.knobs(stage) if self._knobs[n][1] not in ("axes", "attached")]
        found = [self.descend(x, rest) for x in screened[:kept]]
        if self.knobs(stage, "prefetch_panel"):
            starts = (x for own in screened[: kept + 1] for x in self._gemm_orders(own, stage))
            found.append(self.descend(min(starts, key=self._cost), rest))
        return sorted(dict.fromkeys(found), key=self._cost)[:kept]

    def _gemm_orders(self, point: Options, stage: int) -> Iterator[Options]:
        """Yields the two usual loop orders of a matrix product, which no single step reaches.

        In one, a block of the columns' operand stays in the cache while the rows go by. In the
        other, the rows' operand stays, and the columns' operand is prefetched a panel ahead.
        """
        for rows_outside in (True, False):
            wanted: dict[str, object] = {"row_blocks": 1, "depth": 256, "column_blocks": 1}
            wanted |= {"rows_outside": rows_outside, "prefetch_panel": not rows_outside}
            wanted |= {name: "block" for _, name, _ in self._knobs if name.startswith("pack")}
            order = ("column_blocks", "row_blocks", "pack", "tile", "depth")
            knobs = (n for x in order for n in self.knobs(stage, x))
            yield self._sweep(self.setting(point, stage, wanted), knobs, True)

    def descend(self, point: Options, knobs: Iterable[int], sweeps: int = 3) -> Options:
        """Sets each knob in turn to its best option, until none moves."""
        for _ in range(sweeps):
            before, point = point, self._sweep(point, knobs)
            if point == before:
                break
        return point

    def _sweep(self, point: Options, knobs: Iterable[int], is_rough: bool = False) -> Options:
        for knob in knobs:
            point = min((point, *self.line(point, knob, is_rough)), key=self._cost)
        return point

    def line(self, point: Options, knob: int, is_rough: bool = False) -> list[Options]:
        """Returns `point` with each value of one knob, or with a sample of them if `is_rough`."""
        _, name, values = self._knobs[knob]
        options: Iterable[int] = range(0, len(values), 3 if is_rough and len(values) > 6 else 1)
        if is_rough and name == "tile":  # the tallest of each width, and a few that are not
            tiles = enumerate(values)
            options = (n for n, (a, b) in tiles if a in (1, 4) or (a + 1, b) not in values)
        return [(*point[:knob], option, *point[knob + 1 :]) for option in options]

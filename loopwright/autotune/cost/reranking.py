"""Lets the shipped model choose among the points that a group's analytic descent has passed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from loopwright.autotune.analysis.sketch import Costs, Options, described
from loopwright.autotune.cost import shipped
from loopwright.autotune.cpu.fusion import FusionGroup, charged
from loopwright.autotune.cpu.nests import Nest

_CONSIDERED = 32  # distinct plans, in each step
_LEADING = 3  # structures whose other points are scored too
_COMBINED = 6  # runners-up whose changes are tried together


def reranked(group: FusionGroup) -> list[Options]:
    """Returns options with distinct plans, in the order of their learned costs."""
    target, scores = group.stages[0].machine.target, dict[Options, float]()
    plans: set[Hashable] = set()

    def score(points: Iterable[Options]) -> None:
        fresh: dict[Options, Costs] = {}
        for point in points:
            plan, costs = group.estimate(point)
            if plan not in plans and len(fresh) < _CONSIDERED:
                plans.add(plan)
                fresh[point] = costs
        cycles = shipped.corrected(list(map(described, fresh.values())), target)
        scores.update(zip(fresh, map(charged, cycles, fresh.values()), strict=True))

    # The analytic model's best are near twins, so first comes the best point of each structure.
    structures = {x: _structure(group.estimate(x)[0]) for x in (*group.ranking, *group.passed)}
    firsts: dict[Hashable, Options] = {}
    score([*group.ranking, *(x for x, own in structures.items() if firsts.setdefault(own, x) is x)])
    leading = {structures[x] for x in sorted(scores, key=scores.__getitem__)[:_LEADING]}
    score(x for x, own in structures.items() if own in leading)
    # Descent moves one knob at a time, so good points each differ from an optimum in one way.
    best, *others = sorted(scores, key=scores.__getitem__)[: _COMBINED + 1]
    start = min(group.ranking, key=lambda x: sum(map(int.__ne__, x, best)))
    merged, combined = best, []
    for other in others:
        combined.append(_with_changes(best, start, other))
        combined.append(merged := _with_changes(merged, start, other))
    score(combined)
    ranking = sorted(scores, key=scores.__getitem__)
    return group.ranking if group.is_corrected_by_lowering(ranking[0]) else ranking


def _structure(nests: Sequence[Nest]) -> Hashable:
    """Returns what sets a point apart most: its fusion, and each root's tile, order and packing."""
    roots = ((len(nest), nest[0]) for nest in nests)
    return tuple(
        (n, x.axes, x.columns.size, x.rows.size, x.rows_outside, x.packing) for n, x in roots
    )


def _with_changes(point: Options, before: Options, after: Options) -> Options:
    """Returns `point` with the changes that lead from `before` to `after`, apart from its own."""
    return tuple(
        new if own == old else own for own, old, new in zip(point, before, after, strict=True)
    )

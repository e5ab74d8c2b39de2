"""Guesses the sizes at which a graph will run, for its kernels' schedules. Any others work too.

A symbol that an input starts with is taken for a *batch*, and any other for a *length*. Lengths are
long enough that the model's strides leave something of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from loopwright.autotune.search.versions import Point
from loopwright.graph.compile.planning import ExecutionPlan, KernelTask
from loopwright.graph.ir.inputs import size_sources
from loopwright.ir.sizes import Size, Symbol, value_at

_USUAL_LENGTH, _LONGEST = 128, 1 << 18
_SHORTEST_AXIS = 7  # of a feature map, at the usual length

Scenario = Mapping[Symbol, int]
"""A value for each symbol."""


def likely_scenarios(plan: ExecutionPlan) -> list[Scenario]:
    """Returns the sizes of some typical runs, the most typical first."""
    inputs = list(plan.graph.inputs.values())
    batches = {x for x, (n, d) in size_sources(inputs).items() if not d and inputs[n].ndim > 1}
    extents = {n for x in plan.tasks() for n in x.definition.sizes.values() if isinstance(n, Size)}

    def scenario(batch: int, length: int, *units: Symbol) -> Scenario:
        given = dict.fromkeys(batches, batch) | dict.fromkeys(units, 1)
        return defaultdict(lambda: length, given)

    varying = [x for x in extents if not batches.issuperset(x.symbols)]
    if not varying:
        return [scenario(batch, 1) for batch in (16, 1, 256)]
    length = _USUAL_LENGTH
    while length < _LONGEST and any(
        0 <= x.at(scenario(1, length)) < min(_SHORTEST_AXIS, x.at(scenario(1, _LONGEST)))
        for x in varying
    ):
        length *= 2
    own = ([x for x in node.symbols if x not in batches] for node in inputs)
    texts = dict.fromkeys(symbols[0] for symbols in own if len(symbols) == 1)
    steps = [scenario(1, length, x) for x in texts] if len(texts) > 1 else []  # of a decoder
    others = scenario(1, length // 4), scenario(8, length), scenario(1, length * 4)
    return [scenario(1, length), *steps, *others]


def likely_points(
    tasks: Iterable[KernelTask], scenarios: Sequence[Scenario]
) -> dict[str, list[Point]]:
    """Returns, by program, the values of its sizes. Those that are nearly equal count once."""
    found: dict[str, list[Point]] = {}
    for definition in (x.definition for x in tasks if x.definition.program.sizes):
        points = found.setdefault(definition.program.key, [])
        sizes = [definition.sizes[x] for x in definition.program.sizes]
        for scenario in scenarios:
            point = tuple(max(value_at(n, scenario), 1) for n in sizes)
            points += [point] * (not any(_are_near(point, x) for x in points))
    return found


def _are_near(a: Point, b: Point) -> bool:
    return all(max(pair) <= 2 * min(pair) for pair in zip(a, b, strict=True))

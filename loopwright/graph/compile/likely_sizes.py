"""Guesses the sizes at which a graph will run, for its kernels' schedules. Any others work too.

A symbol that an input starts with is taken for a *batch*, and any other for a *length*. Lengths are
long enough that the model's strides leave something of them.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.autotune.search.versions import Point
from loopwright.errors import LoopwrightError
from loopwright.graph.compile.planning import ExecutionPlan, KernelTask
from loopwright.graph.ir.inputs import Inputs, checked_inputs, in_order, size_sources
from loopwright.ir.sizes import Size, Symbol, value_at
from loopwright.ops.definitions.arguments import integer

_USUAL_LENGTH, _LONGEST = 128, 1 << 18
_SHORTEST_AXIS = 7  # of a feature map, at the usual length

Scenario = Mapping[Symbol, int]
"""A value for each symbol."""

SizeList = Sequence[Mapping[str, int]] | Mapping[str, int | Sequence[int]]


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


class Run(NamedTuple):
    """A run to tune for."""

    sizes: Scenario
    inputs: Sequence[Any]


def typical_runs(plan: ExecutionPlan, inputs: Inputs | None, sizes: SizeList | None) -> list[Run]:
    """Returns a run on `inputs`, and one on zeros at each of `sizes`, or else at the likeliest."""
    graph, usual, runs = plan.optimized, likely_scenarios(plan)[0], []
    nodes, named = list(graph.inputs.values()), {x.name: x for x in graph.sizes}
    if inputs is not None:
        given = in_order(inputs, list(graph.inputs))
        arrays, found = checked_inputs(nodes, given, graph.sizes, None, graph.requirements)
        runs.append(Run(_changed(usual, found), arrays))
    for listed in _listed(sizes) or [{}] * (not runs):
        if unknown := [x for x in listed if x not in named]:
            known = ", ".join(named) or "none"
            raise LoopwrightError(f"there is no size {unknown[0]!r}. The graph has: {known}.")
        own = _changed(usual, {named[x]: integer(n, x, 0) for x, n in listed.items()})
        shapes = ([max(value_at(n, own), 0) for n in x.shape] for x in nodes)
        runs.append(Run(own, list(map(np.zeros, shapes, (x.dtype for x in nodes)))))
    return runs


def _listed(sizes: SizeList | None) -> Sequence[Mapping[str, int]]:
    if isinstance(sizes, Mapping):
        lines = (np.atleast_1d(np.asarray(line, object)) for line in sizes.values())
        return [dict(zip(sizes, values, strict=True)) for values in itertools.product(*lines)]
    if not isinstance(sizes, list | tuple | None) or not all(
        isinstance(x, Mapping) for x in sizes or ()
    ):
        raise LoopwrightError(
            f"sizes must be a list such as [{{'n': 64}}, {{'n': 512}}], got {sizes!r}."
        )
    return sizes or ()


def _changed(scenario: Scenario, values: Mapping[Symbol, Any]) -> Scenario:
    changed: Any = copy.copy(scenario)  # which keeps its default
    changed.update(values)
    return changed  # type: ignore[no-any-return]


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

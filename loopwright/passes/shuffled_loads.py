"""Loads whose lanes follow a fixed pattern, as a few contiguous loads and shuffles.

With `x` a multiple of 8, the lanes of `A[(x + lane) // 2]` are four neighbours, each twice. Such
indices come from upsampling, interleaving and reshaping, and would otherwise be gathers.
"""

from __future__ import annotations

from collections import defaultdict

from loopwright.ir.expr import Broadcast, Expr, Load, Ramp, Shuffle, Var, index
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.visit import substitute

_MAX_RUNS = 4


def patterned(load: Load, var: Var, lanes: int) -> Expr | None:
    """The vector of `load` over `var`. Each run starts and ends at an element that a lane reads."""
    (offset,) = load.indices
    if offset.reads or Linear.of(offset).stride(var) is not None:
        return None
    scope = Scope()
    places = [Linear.of(simplify(substitute(offset, {var: index(n)}), scope)) for n in range(lanes)]
    if any(place.terms != places[0].terms for place in places):
        return None
    runs: dict[int, list[int]] = defaultdict(list)  # the lanes of each, by the offset of its start
    for lane in sorted(range(lanes), key=lambda n: places[n].constant):
        at = places[lane].constant
        runs[next((start for start in runs if at - start < lanes), at)].append(lane)
    if len(runs) > min(_MAX_RUNS, lanes // 2):
        return None

    result: Expr | None = None
    for start, members in runs.items():
        first, length = places[members[0]].expr(), places[members[-1]].constant - start + 1
        part: Expr = Broadcast(Load(load.source, (first,)), lanes)
        if length > 1:
            run = Load(load.source, (Ramp(first, 1, length),))
            picks = (places[n].constant - start if n in members else 0 for n in range(lanes))
            part = Shuffle(run, run, tuple(picks))
        blend = tuple(n + lanes * (n in members) for n in range(lanes))
        result = part if result is None else Shuffle(result, part, blend)
    return result

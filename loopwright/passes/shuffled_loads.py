"""Vectorizes a load whose lanes follow a fixed pattern, as a few contiguous loads and shuffles.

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


def as_shuffled_loads(load: Load, var: Var, lanes: int) -> Expr | None:
    """Returns `load` as a vector over `var`, or None if it has no such pattern.

    Each contiguous run starts and ends at an element that some lane reads, so it stays in range.
    """
    (offset,) = load.indices
    if offset.reads or Linear.of(offset).stride(var) is not None:
        return None
    scope = Scope()
    offsets = [
        Linear.of(simplify(substitute(offset, {var: index(n)}), scope)) for n in range(lanes)
    ]
    if any(other.terms != offsets[0].terms for other in offsets):
        return None
    runs: dict[int, list[int]] = defaultdict(list)  # each run's lanes, by its first offset
    for lane in sorted(range(lanes), key=lambda n: offsets[n].constant):
        at = offsets[lane].constant
        runs[next((start for start in runs if at - start < lanes), at)].append(lane)
    if len(runs) > min(_MAX_RUNS, lanes // 2):
        return None

    result: Expr | None = None
    for start, members in runs.items():
        first, length = offsets[members[0]].expr(), offsets[members[-1]].constant - start + 1
        part: Expr = Broadcast(Load(load.source, (first,)), lanes)
        if length > 1:
            run = Load(load.source, (Ramp(first, 1, length),))
            picks = (offsets[n].constant - start if n in members else 0 for n in range(lanes))
            part = Shuffle(run, run, tuple(picks))
        blend = tuple(n + lanes * (n in members) for n in range(lanes))
        result = part if result is None else Shuffle(result, part, blend)
    return result

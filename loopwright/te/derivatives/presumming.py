"""Splits the adjoint of a strided window into a plain product and a short gather.

The input of a convolution with stride 2 gets `head[f, y, x] * W[f, c, r, s]` added at
`[c, 2y + r, 2x + s]`. That place does not depend on f, so f is summed first, with no guard.
Each element then adds the few taps that land on it. One sum would also visit the absent taps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves
from loopwright.ir.tensor import spatial_axis
from loopwright.ir.visit import is_check, is_division, loads, nodes, substitute
from loopwright.te import reductions
from loopwright.te.derivatives.elementary import Path
from loopwright.te.derivatives.inversion import Solution, volume
from loopwright.te.derivatives.stages import stage

_FEWEST_TERMS = 8  # in the first sum
_MOST_TAPS = 16  # for each element, which bounds the memory of the first sum


class Presummed(NamedTuple):
    """The axes that are left to sum over, and the term that has the others summed."""

    axes: Sequence[Axis]
    value: Expr


def presummed(
    load: Load, axes: Sequence[Axis], path: Path, value: Expr, solution: Solution, name: str
) -> Presummed | None:
    """Sums `value` over the `axes` that neither `load` nor `path` depends on, if that pays."""
    used = load.variables.union(*(x.variables for x in path))
    summed, kept = [x for x in axes if x not in used], [x for x in axes if x in used]
    taps = [x for x in solution.free if all(x is not y for y in summed)]
    is_strided = any(map(is_division, nodes(*solution.point.values())))
    if not is_strided or volume(summed) < _FEWEST_TERMS or volume(taps) > _MOST_TAPS:
        return None
    scope = Scope().over(axes)  # the term is computed even where `path` fails
    if any(map(is_check, nodes(value))) or not all(
        proves(scope, arith.in_bounds(x)) for x in loads(value)
    ):
        return None
    own = {x: spatial_axis(x.name, x.extent) for x in _in_order(kept, load)}
    total = reductions.sum(substitute(value, own), axis=summed)
    return Presummed(kept, stage(list(own.values()), total, f"{name}.taps")(*own))


def _in_order(axes: Sequence[Axis], load: Load) -> list[Axis]:
    """Orders the axes as the load's dimensions are, but with all taps before the first window."""
    places = []
    for form in map(Linear.of, load.indices):
        spans = {x: abs(form.stride(x) or 0) * volume([x]) for x in axes if form.stride(x)}
        places.append(sorted(spans, key=spans.__getitem__))
    first = next((n for n, own in enumerate(places) if len(own) > 1), 0)
    lead, last = ([own[-1] for own in part if own] for part in (places[:first], places[first:]))
    taps = [x for x in axes if x not in {*lead, *last}]
    return list(dict.fromkeys([*lead, *taps, *last]))

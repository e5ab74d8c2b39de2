"""Decides which stages a program has on a GPU, where recomputing is cheaper than a launch."""

from __future__ import annotations

from loopwright.autotune.analysis import rewrites
from loopwright.autotune.analysis.work import Sizes, weighted
from loopwright.ir.expr import Cast, Expr, Load
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.lower import foldable

_MOST_WORK, _MOST_LOADS = 64, 16  # what inlining may cost for each element, repeats included
_TILE = 64  # outputs that share one copy of an operand of a product


def normalize(s: Schedule, sizes: Sizes) -> None:
    rewrites.hoist_operands(s, sizes, _is_more_than_widening)
    folded = foldable(AttachPoints(s))

    def should_inline(stage: Stage, evaluations: int, places: int) -> bool:
        if stage.op.reduction is not None or stage in folded:
            return False
        repeats = max(evaluations / sizes.volume(stage.op.axis), places)
        cost, reads = sum(weighted(*stage.op.body).values()), len(list(loads(*stage.op.body)))
        is_cheap = cost * repeats <= _MOST_WORK and reads * repeats <= _MOST_LOADS
        return repeats <= rewrites.FREE_REPEATS or is_cheap or (not cost and reads <= 1)

    def reuse(reader: Stage, load: Load) -> int:
        if load.variables.isdisjoint(getattr(reader.op, "reduce_axis", ())):
            return 1
        return min(sizes.volume(x for x in reader.op.axis if x not in load.variables), _TILE)

    rewrites.inline(s, sizes, should_inline, reuse)
    rewrites.merge_epilogues(s, sizes)


def _is_more_than_widening(value: Expr) -> bool:
    """Whether `value` is more than a cast of a load. Tensor cores need narrow operands uncast."""
    return not (isinstance(value, Cast) and isinstance(value.value, Load))

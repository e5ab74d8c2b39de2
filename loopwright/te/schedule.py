"""TVM's `tvm.te.schedule`. Its classes are defined in `loopwright.schedule`."""

from loopwright.ir.tensor import Compute
from loopwright.schedule import Schedule, Stage, create_schedule

__all__ = ["AutoInlineInjective", "Schedule", "Stage", "create_schedule"]


def AutoInlineInjective(schedule: Schedule) -> None:
    """Inlines every stage that is neither a reduction nor an output."""
    kept = {*schedule.output_stages, *schedule.updates}
    for stage in schedule.stages:
        if isinstance(stage.op, Compute) and stage.op.reduction is None and stage not in kept:
            stage.compute_inline()

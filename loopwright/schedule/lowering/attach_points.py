"""Groups a schedule's stages by attach point, and checks that each attach point exists."""

from __future__ import annotations

from collections import defaultdict
from typing import NoReturn

from loopwright.errors import ScheduleError
from loopwright.ir.expr import Axis
from loopwright.ir.tensor import Compute, Extern, Loops
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.scan_body import independent_dimensions, scans_of_stages
from loopwright.schedule.primitives.schedule import Schedule
from loopwright.schedule.primitives.stage import AttachPoint, Stage, names


class AttachPoints:
    """Where each stage is computed: at the root, in a scan's body, or in another stage's loop."""

    def __init__(self, schedule: Schedule) -> None:
        self.stages = schedule.stages
        self.rank = {stage: n for n, stage in enumerate(self.stages)}  # producers come lower
        self.scans = scans_of_stages(self.stages)
        self.roots: list[Stage] = []
        self.scan_bodies: dict[Stage, list[Stage]] = defaultdict(list)
        self.attached: dict[tuple[Stage, Axis], list[Stage]] = defaultdict(list)
        for stage in self.stages:
            if isinstance(stage.op, Loops | Extern) and not stage.is_inlined:
                self._group_of(stage).append(stage)

    def is_root(self, stage: Stage) -> bool:
        """Whether `stage` is neither attached to a loop nor in the body of a scan."""
        return stage.attach_point is None and stage not in self.scans

    def separate(self, scan: Stage) -> list[int]:
        """Returns the dimensions, such as a batch, along which a scan can be computed in parts.

        There are none if the scan's body stores a stage other than the updates and that of
        `block_steps`. It may get too large a region, and read outside the part.
        """
        body = (x for x, owner in self.scans.items() if owner is scan)
        stored = [x for x in body if isinstance(x.op, Loops) and not x.is_inlined]
        if not all(x in scan.schedule.updates or x.is_per_block for x in stored):
            return []
        inline = Inliner(self.stages, of_scans=False)
        ops = [Compute(x.name, x.op.axis, tuple(inline(x.name, x.op.body))) for x in stored]
        return independent_dimensions(scan.op, ops, [t for x in stored for t in x.tensors])

    def storage_depth(self, stage: Stage) -> int:
        """Returns how many loops of the stage that `stage` is attached to are around its buffer."""
        if stage.attach_point is None:
            return 0
        parent, axis = stage.attach_point
        if stage.store_point is None:
            return 0 if stage.is_stored_at_root else len(parent.loops)
        holder, site = stage.store_point
        inner: AttachPoint | None = stage.attach_point
        while inner and inner.stage is not holder:
            inner = inner.stage.attach_point
        loops = holder.loops_from(site)
        if not inner or not loops or holder.position(loops[-1]) > _position(inner):
            raise ScheduleError(
                f"{stage.name}.store_at({holder.name}, {site.name}): {stage.name} is computed at "
                f"{parent.name}.{axis.name}, which is not inside that loop.\n"
                "  Store it at the loop where it is computed, or further out."
            )
        return holder.position(loops[-1]) + 1 if holder is parent else 0

    def _group_of(self, stage: Stage) -> list[Stage]:
        """Returns the list of stages at `stage`'s attach point, or refuses an invalid point."""
        scan = self.scans.get(stage)
        if stage.attach_point is None and stage.store_point:
            raise ScheduleError(
                f"{stage.name}.store_at({names(stage.store_point)}): {stage.name} is not "
                "attached, so it is computed before that loop.\n"
                "  Attach it to that loop or to one inside it, with compute_at."
            )
        if stage.attach_point is None:
            return self.scan_bodies[scan] if scan else self.roots
        parent, axis = stage.attach_point
        loops = parent.loops_from(axis)  # if the axis was split since, the inner part counts
        if parent.is_inlined or not loops:
            fate = "was inlined" if parent.is_inlined else "has had its loops replaced"
            _refuse(
                stage,
                f"{parent.name} {fate} since.",
                f"Attach {stage.name} to a loop that exists now, or call compute_root.",
            )
        if parent is scan and loops[-1] is parent.loops[-1]:
            return self.scan_bodies[parent]
        if scan and self.scans.get(parent) is not scan and not stage.is_per_block:
            _refuse(
                stage,
                f"{stage.name} changes with each step of {scan.name}, and that loop is outside.",
                "Attach it to the scan's last loop or to one of its stages, or call compute_root.",
            )
        return self.attached[parent, loops[-1]]


def _position(point: AttachPoint) -> int:
    return point.stage.position(point.stage.loops_from(point.axis)[-1])


def refuse_stray_read(stage: Stage) -> NoReturn:
    """Raises the error for an attached stage that is read outside its loop."""
    assert stage.attach_point
    parent, axis = stage.attach_point
    _refuse(
        stage,
        f"{stage.name} is also read outside that loop, where it would not exist.",
        f"Stages that read {stage.name}: {names(stage.schedule.readers(stage))}",
        f"Attach every reader inside {parent.name}.{axis.name}, attach {stage.name} further out, "
        "or give each reader its own copy with cache_read.",
    )


def _refuse(stage: Stage, *lines: str) -> NoReturn:
    assert stage.attach_point
    raise ScheduleError(
        f"{stage.name}.compute_at({names(stage.attach_point)}): " + "\n  ".join(lines)
    )

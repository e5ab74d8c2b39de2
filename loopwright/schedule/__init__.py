"""Schedules. `primitives` has what a user calls, and `lowering` turns the result into loops."""

from loopwright.schedule.lowering.lower import Lowered
from loopwright.schedule.primitives.schedule import Schedule, create_schedule
from loopwright.schedule.primitives.stage import Stage

__all__ = ["Lowered", "Schedule", "Stage", "create_schedule"]

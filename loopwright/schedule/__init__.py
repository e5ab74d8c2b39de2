"""Schedules: stages, their primitives and the trace of those, and how they become loops."""

from loopwright.schedule.lowering.lower import Lowered
from loopwright.schedule.primitives.schedule import Schedule, create_schedule
from loopwright.schedule.primitives.stage import Stage

__all__ = ["Lowered", "Schedule", "Stage", "create_schedule"]

"""Schedules: stages, their primitives and the trace of those, and how they become loops."""

from loopwright.schedule.lower import Lowered
from loopwright.schedule.schedule import Schedule, create_schedule
from loopwright.schedule.stage import Stage

__all__ = ["Lowered", "Schedule", "Stage", "create_schedule"]

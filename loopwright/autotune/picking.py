"""Picks a schedule without measuring anything."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator, Sequence

from loopwright.autotune.machine import Machine
from loopwright.autotune.records import Log, LogPath, Record, Task, ranked
from loopwright.autotune.search import analytic_picks
from loopwright.autotune.space import Space
from loopwright.driver import CompiledModule, build
from loopwright.driver.building import DEFAULT_NAME
from loopwright.errors import ScheduleError
from loopwright.ir.program import Argument, Program
from loopwright.schedule import Schedule
from loopwright.target import Target


def compile(
    args: Sequence[Argument],
    target: Target | str | None = None,
    name: str = DEFAULT_NAME,
    log: LogPath = None,
) -> CompiledModule:
    """Builds the program that computes the outputs among `args`, with an automatic schedule.

    That is the best one in `log` for this program, target and thread count, or else the analytic
    model's pick. With no `log`, it reads the one that `autotune.tune` writes by default.
    """
    space = Space(Program(args), Machine.of(target))
    recorded = replayed(space, ranked(Log(log).read(), task_of(space)))
    _, schedule = next(recorded, (None, None))
    schedule = schedule or space.schedule(analytic_picks(space, random.Random(0))[0])
    return build(schedule, args, target, name=name)


def task_of(space: Space) -> Task:
    return Task(space.program.key, space.machine.target.key, space.machine.threads)


def replayed(space: Space, records: Sequence[Record]) -> Iterator[tuple[Record, Schedule]]:
    """The records whose traces fit the program, each with its schedule."""
    for record in records:
        try:
            yield record, space.fresh_schedule().replay(record.trace)
        except ScheduleError as error:
            warnings.warn(f"skipped a tuning record: {error}", stacklevel=2)

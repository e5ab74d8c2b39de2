"""Picks a schedule without measuring anything."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator, Mapping, Sequence

from loopwright.autotune.gpu.space import GpuSpace
from loopwright.autotune.machine import Machine
from loopwright.autotune.records import Log, LogPath, Record, Task, ranked
from loopwright.autotune.space import RuleSpace, Space
from loopwright.driver import CompiledModule, build, lower
from loopwright.driver.building import DEFAULT_NAME
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.schedule import Schedule, dispatch
from loopwright.target import Target

_MOST_BUILT = 4


def compile(
    args: Sequence[Argument],
    target: Target | str | None = None,
    name: str = DEFAULT_NAME,
    log: LogPath = None,
    *,
    threads: int | None = None,
    exact: bool = False,
    strict: bool = False,
) -> CompiledModule:
    """Builds the program that computes the outputs among `args`, with an automatic schedule.

    That is the best one in `log` for this program, target and thread count, or else the analytic
    model's pick. The module's `origin` says which: "record" or "model". With `strict`, there must
    be a record. With no `log`, it reads the one that `autotune.tune` writes by default.

    If the program was tuned at several sizes, each call runs the schedule of the nearest. A record
    may use `te.winograd`, unless `exact` is set. The model's pick never does.
    """
    space, source = space_of(Program(args), Machine.of(target, threads)), Log(log)
    task, records = task_of(space), source.read()
    versions, points = [], []
    for sizes in dict.fromkeys(x.task.sizes for x in records if x.task[:3] == task[:3]):
        usable = ranked(records, task._replace(sizes=sizes), exact)
        if len(sizes) == len(space.program.sizes) and (
            found := next(realised(space, usable), None)
        ):
            versions.append(lower(found[1], args, name))
            points.append(dict(zip(space.program.sizes, sizes, strict=True)))
    if strict and not versions:
        raise LoopwrightError(
            f"{source.path} has no record of this program for {task.target} and {task.threads} "
            "threads.\n  Run autotune.tune on it, or leave out strict=True."
        )
    if versions:
        module = build(dispatch.nearest(versions, points), target=space.machine.target)
    else:
        module = _best_pick(space, name)
    module.origin = "record" if versions else "model"
    return module.with_threads(threads)


def _best_pick(space: RuleSpace | GpuSpace, name: str) -> CompiledModule:
    """On a GPU, the first whose kernels keep their registers, or else the one that spills least."""
    built = []
    for pick in space.picks(random.Random(0))[:_MOST_BUILT]:
        built.append(
            build(space.schedule(pick), space.program.args, space.machine.target, name=name)
        )
        if not spilled_bytes(built[-1]):
            break
    return min(built, key=spilled_bytes)


def spilled_bytes(module: CompiledModule) -> int:
    return sum(x.spilled_bytes for code in module.imported_modules for x in code.usage.values())


def space_of(
    program: Program, machine: Machine, sizes: Mapping[Var, int] | None = None, exact: bool = True
) -> RuleSpace | GpuSpace:
    return (GpuSpace if machine.target.gpu else RuleSpace)(program, machine, sizes, exact)


def task_of(space: Space) -> Task:
    sizes = tuple(space.sizes[var] for var in space.program.sizes if var in space.sizes)
    return Task(space.key, space.machine.target.key, space.machine.threads, sizes)


def realised(
    space: Space, records: Sequence[Record]
) -> Iterator[tuple[Record, Schedule, Sequence[Argument]]]:
    """The records that fit the space, each with its schedule and its arguments."""
    for record in records:
        try:
            yield record, *space.realise(record.recipe)
        except LoopwrightError as error:
            warnings.warn(f"skipped a tuning record: {error}", stacklevel=2)

"""Compiles an execution plan into an executable: native segments, with host steps between them."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from loopwright.autotune.database.records import Log, LogPath, Record
from loopwright.autotune.search.picking import Picker
from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.compile.kernels import KernelCompiler
from loopwright.graph.compile.planning import ExecutionPlan, KernelTask
from loopwright.graph.compile.pool import CompilePool
from loopwright.graph.compile.programs import title
from loopwright.graph.compile.segments import SegmentPlan, compile_segment
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import CONSTANT
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.executable import Executable, HostStep
from loopwright.graph.runtime.segments import Segment
from loopwright.runtime.library import valid_threads
from loopwright.target import Target


class CompileOptions(NamedTuple):
    target: Target
    log: Log
    threads: int | None
    exact: bool
    progress: bool

    @staticmethod
    def of(
        target: Target | str | None, log: LogPath, threads: int | None, exact: bool, progress: bool
    ) -> CompileOptions:
        valid_threads(threads)
        return CompileOptions(Target(target), Log(log), threads, exact, progress)


class OutOfTime(Exception):
    """A compilation passed its deadline. The kernels that it finished are in the cache."""


def compile_graph(graph: Dataflow, options: CompileOptions) -> Executable:
    return compile_plan(ExecutionPlan.of(graph, options.target), options)


def compile_plan(
    plan: ExecutionPlan,
    options: CompileOptions,
    records: Sequence[Record] | None = None,
    until: float = math.inf,
) -> Executable:
    """Compiles `plan`, with the schedules in `records` if given, and else those in the log.

    It raises `OutOfTime` once `time.monotonic()` has passed `until`.
    """
    graph, (target, log, threads, exact, progress) = plan.graph, options
    known = log.read() if records is None else records
    tasks = [x for x in plan.steps if isinstance(x, KernelTask)]
    kernels = {
        x: KernelCompiler(x, Picker(x, log, threads, exact, False, known))
        for x in {task.target for task in tasks}
    }
    shared = [x.definition.program for x in plan.tasks_for(target)] if records is None else []
    pool = CompilePool(shared, (target.text, str(log.path), threads, exact))
    steps: list[Segment | HostStep] = []
    with pool, _counting(len(tasks), progress) as count:

        def advance(task: KernelTask) -> None:
            count()
            pool.advance(task.definition.program)
            if time.monotonic() > until and task is not tasks[-1]:
                raise OutOfTime

        for part in _segmented(plan):
            if isinstance(part, SegmentPlan):
                own = kernels[part.tasks[0].target]
                steps.append(compile_segment(graph.name, part, own, threads, advance))
            else:
                steps.append(HostStep(part.outputs, title(part)))
    given = {"target": target, "log": log.path, "threads": threads, "exact": exact}
    return Executable(graph, steps, given)


def _segmented(plan: ExecutionPlan) -> Iterator[SegmentPlan | FusionGroup]:
    """Groups consecutive kernels for one target. Between segments, values pass through Python."""
    graph, groups = plan.graph, [x.group if isinstance(x, KernelTask) else x for x in plan.steps]
    last_read = {storage(x): n for n, group in enumerate(groups) for x in group.inputs}
    last_read |= dict.fromkeys(map(storage, graph.outputs.values()), len(groups))
    names, end = {x: name for name, x in graph.inputs.items()}, 0
    for _, alike in itertools.groupby(plan.steps, lambda x: isinstance(x, KernelTask) and x.target):
        steps = list(alike)
        tasks, end = [x for x in steps if isinstance(x, KernelTask)], end + len(steps)
        if not tasks:
            yield from groups[end - len(steps) : end]
        elif len(tasks) == len(groups):
            yield SegmentPlan(tasks, list(graph.inputs.items()), list(graph.outputs.items()))
        else:
            made = dict.fromkeys(x for task in tasks for x in task.group.outputs)
            read = dict.fromkeys(storage(x) for task in tasks for x in task.group.inputs)
            passed = (x for x in read if x not in made and x.primitive is not CONSTANT)
            inputs = [(names.get(x, "value"), x) for x in passed]
            yield SegmentPlan(tasks, inputs, [("result", x) for x in made if last_read[x] >= end])


@contextmanager
def _counting(total: int, is_shown: bool) -> Iterator[Callable[[], None]]:
    """Shows a progress bar if `is_shown`, and yields the function that advances it."""
    columns = ("Compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    with bar if is_shown else nullcontext():
        yield functools.partial(bar.advance, bar.add_task("", total=total))

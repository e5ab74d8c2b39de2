"""Compiles an execution plan into an executable: native segments, with host steps between them."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.records import Log, LogPath, Record
from loopwright.autotune.search.picking import Picker
from loopwright.driver.backends import backend_of
from loopwright.graph.compile.kernels import KernelCompiler, warm_up
from loopwright.graph.compile.likely_sizes import likely_points, likely_scenarios
from loopwright.graph.compile.planning import ControlTask, ExecutionPlan
from loopwright.graph.compile.programs import title
from loopwright.graph.compile.segments import SegmentPlan, compile_segment
from loopwright.graph.ir.calls import defined_by
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import CONSTANT
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.executable import Executable, GraphCode, HostCode
from loopwright.graph.runtime.segments import SegmentCode
from loopwright.runtime.library import valid_threads
from loopwright.target import Target

T = TypeVar("T")

_MANY_NODES = 100  # a graph with these has enough kernels for all the cores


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

    def loaded(self, code: GraphCode) -> Executable:
        given = {"log": self.log.path, "threads": self.threads, "exact": self.exact}
        return Executable(code, {"target": self.target, **given})


class OutOfTime(Exception):
    """A compilation passed its deadline. The kernels that it finished are in the cache."""


def compile_graph(graph: Dataflow, options: CompileOptions) -> Executable:
    def code() -> GraphCode:
        return code_of(ExecutionPlan.of(graph, options.target), options)

    return options.loaded(cached(graph, options, "code", code))


def cached(graph: Dataflow, options: CompileOptions, key: object, make: Callable[[], T]) -> T:
    """Returns the code that `make` compiles. For a graph from files, it is cached as a whole."""
    if graph.origin is None:
        return make()
    target, log, threads, exact, _ = options
    machines = [Machine.of(x, threads).identity for x in target.variants]
    tools = Target("llvm").identity, backend_of(target).tool_version()

    def made() -> T:
        if len(graph.nodes) >= _MANY_NODES:
            warm_up()
        return make()

    return graph.origin.cached((key, target.text, machines, tools, exact, log.version()), made)


def code_of(
    plan: ExecutionPlan,
    options: CompileOptions,
    records: Sequence[Record] | None = None,
    until: float = math.inf,
) -> GraphCode:
    """Compiles `plan`, with the schedules in `records` if given, and else those in the log.

    It raises `OutOfTime` once `time.monotonic()` has passed `until`.
    """
    target, log, threads, exact, progress = options
    tasks = list(plan.tasks())
    likely = likely_points(tasks, likely_scenarios(plan))
    kernels = {
        x: KernelCompiler(x, Picker(x, log, threads, exact, False, records), likely)
        for x in {target, *(task.target for task in tasks)}
    }
    finished = itertools.count(1)
    with _counting(len(tasks), progress) as count:

        def advance() -> None:
            count()
            if next(finished) < len(tasks) and time.monotonic() > until:
                raise OutOfTime

        def compiled(own: ExecutionPlan) -> GraphCode:
            steps: list[SegmentCode | HostCode] = []
            for part in _segmented(own):
                if isinstance(part, SegmentPlan):
                    compiler = kernels[part.steps[0].target or target]
                    steps.append(compile_segment(own.graph.name, part, compiler, advance))
                else:
                    regions = list(map(compiled, part.regions))
                    steps.append(HostCode(part.group.outputs, title(part.group), regions))
            return GraphCode(own.optimized, own.graph, steps)

        return compiled(plan)


def _segmented(plan: ExecutionPlan) -> Iterator[SegmentPlan | ControlTask]:
    """Groups consecutive steps for one target. Between segments, values pass through Python."""
    graph, groups = plan.graph, [x.group for x in plan.steps]
    last_read = {storage(x): n for n, group in enumerate(groups) for x in group.inputs}
    last_read |= dict.fromkeys(map(storage, graph.outputs.values()), len(groups))
    names, end = {x: name for name, x in graph.inputs.items()}, 0
    known = list(plan.optimized.sizes)
    for target, alike in itertools.groupby(plan.steps, lambda x: x.target):
        steps = list(alike)
        made = dict.fromkeys(x for step in steps for x in step.group.outputs)
        sizes, end = known, end + len(steps)
        known = list(dict.fromkeys([*known, *(symbol for x in made for symbol in defined_by(x))]))
        if target is None:
            yield from steps  # type: ignore[misc]
            continue
        inputs = list(graph.inputs.items())
        outputs = [x for x in graph.outputs.items() if x[0] not in plan.updated.values()]
        if len(steps) < len(groups):
            read = dict.fromkeys(storage(x) for step in steps for x in step.group.inputs)
            passed = (x for x in read if x not in made and x.primitive is not CONSTANT)
            inputs = [(names.get(x, "value"), x) for x in passed]
            # The shapes of a call's results tell the later steps what sizes it has found.
            outputs = [("result", x) for x in made if last_read.get(x, 0) >= end or defined_by(x)]
        yield SegmentPlan(steps, inputs, outputs, sizes, plan.requirements, plan.updated_nodes)


@contextmanager
def _counting(total: int, is_shown: bool) -> Iterator[Callable[[], None]]:
    """Shows a progress bar if `is_shown`, and yields the function that advances it."""
    columns = ("Compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    with bar if is_shown else nullcontext():
        yield functools.partial(bar.advance, bar.add_task("", total=total))

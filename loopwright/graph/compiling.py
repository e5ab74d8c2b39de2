"""From a graph to an executable: passes, fusion, and then native segments and host steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from loopwright.autotune.picking import Picker
from loopwright.autotune.records import Log, LogPath, Record
from loopwright.graph.crew import Crew
from loopwright.graph.executable import Executable, HostStep
from loopwright.graph.fusion import Group, fuse, storage
from loopwright.graph.graph import Graph
from loopwright.graph.kernels import Kernels
from loopwright.graph.node import CONSTANT, Kind, Node
from loopwright.graph.primitives.pointwise import copy
from loopwright.graph.programs import define
from loopwright.graph.segments import Segment
from loopwright.ir import Call, nodes
from loopwright.runtime.library import valid_threads
from loopwright.target import Target


class Options(NamedTuple):
    target: Target
    log: Log
    threads: int | None
    exact: bool
    progress: bool

    @staticmethod
    def of(
        target: Target | str | None, log: LogPath, threads: int | None, exact: bool, progress: bool
    ) -> Options:
        valid_threads(threads)
        return Options(Target(target), Log(log), threads, exact, progress)


class Plan(NamedTuple):
    """A graph as it will run."""

    graph: Graph
    groups: Sequence[Group]

    @staticmethod
    def of(graph: Graph, target: Target) -> Plan:
        optimized = _with_own_outputs(graph.optimized(target))
        return Plan(optimized, fuse(optimized))


def compile_graph(graph: Graph, options: Options) -> Executable:
    return compile_plan(Plan.of(graph, options.target), options)


def compile_plan(
    plan: Plan, options: Options, records: Sequence[Record] | None = None
) -> Executable:
    """`records` are used in place of those in the log."""
    (graph, groups), (target, log, threads, exact, progress) = plan, options
    known = log.read() if records is None else records
    targets = (target, target.host) if target.gpu else (target,)
    kernels = [Kernels(x, Picker(x, log, threads, exact, False, known)) for x in targets]

    def runner(group: Group) -> Kernels | None:
        if group.is_on_host:
            return None
        return kernels[-1] if target.gpu and not suits_gpu(group) else kernels[0]

    runs = [(by, list(own)) for by, own in itertools.groupby(groups, runner)]
    last_read = {storage(x): n for n, (_, own) in enumerate(runs) for g in own for x in g.inputs}
    last_read |= dict.fromkeys(map(storage, graph.outputs.values()), len(runs))
    names = {x: name for name, x in graph.inputs.items()}
    steps: list[Segment | HostStep] = []
    native = [group for by, own in runs if by for group in own]
    crew = Crew(native if records is None else (), (target.text, str(log.path), threads, exact))
    with crew, _counting(len(native), progress, crew.advance) as advance:
        for n, (by, own) in enumerate(runs):
            if by is None:
                steps += map(HostStep, own)
                continue
            inputs, outputs = list(graph.inputs.items()), list(graph.outputs.items())
            if len(runs) > 1:
                made = dict.fromkeys(x for group in own for x in group.outputs)
                read = dict.fromkeys(storage(x) for group in own for x in group.inputs)
                passed = (x for x in read if x not in made and x.primitive is not CONSTANT)
                inputs = [(names.get(x, "value"), x) for x in passed]
                outputs = [("result", x) for x in made if last_read[x] > n]
            steps.append(Segment(graph.name, own, inputs, outputs, by, threads, advance))
    given = {"target": target, "log": log.path, "threads": threads, "exact": exact}
    return Executable(graph, steps, given)


def suits_gpu(group: Group) -> bool:
    """A kernel that calls a C function runs on the CPU."""
    operations = define(group, is_for_cpu=False).program.operations
    return not any(isinstance(x, Call) for op in operations for x in nodes(*op.expressions))


def _with_own_outputs(graph: Graph) -> Graph:
    """Each output gets memory that is no input's, no constant's and no other output's."""
    outputs, taken = [], set[Node]()
    for node in graph.outputs.values():
        is_shared = storage(node) in taken or storage(node).kind is Kind.SOURCE
        outputs.append(Node.of(copy.primitive, [node], {}) if is_shared else node)
        taken.add(storage(node))
    return graph.with_outputs(outputs)


@contextmanager
def _counting(total: int, is_shown: bool, also: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each kernel."""
    if not is_shown:
        yield also
        return
    columns = ("Compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)

        def advance() -> None:
            bar.advance(task)
            also()

        yield advance

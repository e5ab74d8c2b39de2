"""Tunes the kernels of graphs within one budget.

A profile says which kernels are worth it, and the tuner times each of those alone. There its
weights stay in the cache, which in a model they may not. So the best few of each then compete in
their place among the others, and that winner goes into the log.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from loopwright.autotune import tune_all
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.records import Record, by_task, ranked
from loopwright.autotune.search import space
from loopwright.autotune.search.budget import Budget
from loopwright.errors import LoopwrightError
from loopwright.graph.compile.compiling import CompileOptions, OutOfTime, compile_plan
from loopwright.graph.compile.planning import ExecutionPlan
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import Inputs
from loopwright.graph.runtime.executable import Executable
from loopwright.ir import Program
from loopwright.schedule import create_schedule

_SECONDS_EACH, _TRIALS_EACH = 8, 8  # with less, the search of a kernel hardly starts
_SMALLEST_SHARE = 0.002  # of a run
_ENTRANTS = 4
_FINALS_SHARE = 0.2  # of the time
_PROFILE_SHARE = 0.5  # of the time, after which estimates take the place of a profile
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30


@dataclass(frozen=True, repr=False)
class GraphTuning:
    """What `Graph.tune` did."""

    kernels: int
    """How many distinct kernels were searched."""
    trials: int
    """How many schedules were tried, in all."""
    seconds_before: float | None = None
    """The time of one run before tuning, or None if the model was not run here."""
    seconds: float | None = None
    """The same after tuning."""

    def __repr__(self) -> str:
        speed = ""
        if self.seconds and self.seconds_before:
            speed = f"; {self.seconds_before * 1e3:.4g} ms -> {self.seconds * 1e3:.4g} ms"
        return f"<GraphTuning {self.kernels} kernels, {self.trials} trials{speed}>"


class _Part(NamedTuple):
    plan: ExecutionPlan
    inputs: Inputs | None


def tune_graphs(
    graphs: Callable[[], Sequence[tuple[Dataflow, Inputs | None]]],
    options: CompileOptions,
    seconds: float | None,
    trials: int | None,
    seed: int,
    cluster: Any,
) -> GraphTuning:
    Budget(seconds, trials)  # checks them, before any work
    options.log.require_writable()
    start, (target, log, threads, exact, progress) = time.monotonic(), options
    end, profiled_by = (start + (seconds or math.inf) * share for share in (1, _PROFILE_SHARE))
    parts = [_Part(ExecutionPlan.of(graph, target), inputs) for graph, inputs in graphs()]
    tasks = (x for part in parts for x in part.plan.tasks_for(target))
    called = [x.definition.program for x in tasks]
    programs, calls = {x.key: x for x in called}, Counter(x.key for x in called)
    is_here = cluster is None and target.runs_here
    before = _profile(parts, options, profiled_by) if is_here else {}
    costs = {key: before.get(key) or _guess(x, options) * calls[key] for key, x in programs.items()}
    left = end - time.monotonic()
    most = max(min(left / _SECONDS_EACH, (trials or math.inf) / _TRIALS_EACH, len(costs)), 1)
    tunable = (key for key in costs if not _checks_indices(programs[key]))
    costliest = sorted(tunable, key=costs.__getitem__, reverse=True)[: int(most)]
    if not (keys := [x for x in costliest if costs[x] >= _SMALLEST_SHARE * sum(costs.values())]):
        return GraphTuning(0, 0)
    results = tune_all(
        [programs[key].args for key in keys],
        target,
        None if seconds is None else max(left * (1 - _FINALS_SHARE * bool(before)), 1),
        trials,
        log.path,
        seed,
        progress,
        weights=[calls[key] for key in keys],
        threads=threads,
        exact=exact,
        cluster=cluster,
    )
    tuning = GraphTuning(len(keys), sum(x.trials for x in results))
    if not before:
        return tuning
    after = _finals(parts, options, set(keys), sum(before.values()), end)
    return replace(tuning, seconds_before=sum(before.values()), seconds=after)


def _profile(parts: Sequence[_Part], options: CompileOptions, until: float) -> Mapping[str, float]:
    """The seconds that each kernel takes of a run. Without them, kernels are timed only alone."""
    try:
        executables = _compiled(parts, options, None, until)
    except OutOfTime:
        return {}
    try:
        return _contest(parts, [executables], 0)[0]
    except LoopwrightError:
        if any(part.inputs is not None for part in parts):
            raise
        return {}  # it cannot run on zeros


def _checks_indices(program: Program) -> bool:
    """Made-up data may be out of range there. Such kernels mostly wait for memory anyway."""
    return any(result.checks for result in create_schedule(program.outputs).bounds_checks.values())


def _guess(program: Program, options: CompileOptions) -> float:
    """Seconds on a nominal machine, where this one cannot measure."""
    own = space.RuleSpace(program, Machine.of(options.target, options.threads))
    return max(space.flops(own) / 1e11, space.traffic(own) / 1e10)


def _compiled(
    parts: Sequence[_Part], options: CompileOptions, records: Sequence[Record] | None, until: float
) -> list[Executable]:
    return [compile_plan(part.plan, options, records, until) for part in parts]


def _contest(
    parts: Sequence[_Part], rivals: Sequence[Sequence[Executable]], until: float
) -> list[Mapping[str, float]]:
    """For each rival, the seconds that each kernel takes of a run. They take turns."""
    times: list[dict[str, list[float]]] = [defaultdict(list) for _ in rivals]
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > until:
            break
        for own, executables in zip(times, rivals, strict=True):
            total: dict[str, float] = defaultdict(float)
            for part, executable in zip(parts, executables, strict=True):
                for row in executable.profile(part.inputs, runs=1).rows:
                    total[row.key] += row.seconds
            for key, seconds in total.items():
                own[key].append(seconds)
    return [{key: median(seconds) for key, seconds in own.items()} for own in times]


def _finals(
    parts: Sequence[_Part], options: CompileOptions, keys: set[str], seconds: float, until: float
) -> float:
    """Logs the winners, and returns the seconds of a run with them. It took `seconds` before."""
    machine, records = Machine.of(options.target, options.threads), options.log.read()
    entrants = {
        task.workload: _entrants(own, options.exact)
        for task, own in by_task(records).items()
        if task.workload in keys and task[1:3] == (machine.target.key, machine.threads)
    }
    others = [x for x in records if x.task.workload not in keys]
    rivals, began = list[list[Executable]](), time.monotonic()
    running = 2 * _FEWEST_ROUNDS * seconds  # for each rival: a round warms up, and then measures
    for n in range(_ENTRANTS):
        ready_by = until - running * (n + 1) if n else math.inf  # the tuner's winners always run
        if n and (now := time.monotonic()) + (now - began) / n > ready_by:
            break
        own = [*others, *(x[n] for x in entrants.values())]
        with suppress(OutOfTime):
            rivals.append(_compiled(parts, options._replace(progress=False), own, ready_by))
    times = _contest(parts, rivals, until - 1)
    best = {key: min(range(len(times)), key=lambda n: times[n][key]) for key in times[0]}
    options.log.append(*(x[best[key]].as_winner(options.exact) for key, x in entrants.items()))
    return sum(times[n if key in keys else 0][key] for key, n in best.items())


def _entrants(records: Sequence[Record], exact: bool) -> list[Record]:
    """The winner, the best of each other algorithm, the model's pick, and then the runners-up."""
    ranking = ranked(records, records[0].task, exact)
    of_algorithm = {x.recipe.winograd: x for x in reversed(ranking)}
    pick = min(
        (x for x in ranking if not x.recipe.winograd),
        key=lambda x: x.prediction.estimate,
        default=ranking[0],
    )
    found: list[Record] = []
    for record in (ranking[0], *(of_algorithm[x] for x in sorted(of_algorithm)), pick, *ranking):
        if len(found) < _ENTRANTS and all(record.recipe != x.recipe for x in found):
            found.append(record)
    return [*found, *[found[0]] * (_ENTRANTS - len(found))]

"""Tunes the kernels of whole graphs within one budget.

A profile picks the costliest kernels, and the tuner times each of them alone. Alone, a kernel's
weights stay in the cache, which in a model they may not. So the best few schedules of each are then
timed inside the model, and the fastest there is logged as the winner.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from loopwright.autotune import tune_all
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.records import Record, by_task, ranked
from loopwright.autotune.search.budget import Budget
from loopwright.autotune.search.space import RuleSpace
from loopwright.errors import LoopwrightError
from loopwright.graph.compile.compiling import CompileOptions, OutOfTime, code_of
from loopwright.graph.compile.likely_sizes import Run, SizeList, typical_runs
from loopwright.graph.compile.planning import ExecutionPlan
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import Inputs
from loopwright.graph.runtime.executable import Executable
from loopwright.ir import Program, Var
from loopwright.ir.sizes import value_at
from loopwright.schedule import create_schedule

_SECONDS_EACH, _TRIALS_EACH = 3, 8  # the least that is worth giving to a kernel
_SMALLEST_SHARE = 0.002  # of a run; a kernel that takes less is not tuned
_CANDIDATES = 4
_RERANK_SHARE = 0.2  # of the budget
_PROFILE_SHARE = 0.5  # of the budget, after which estimates replace the profile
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
    """The time of one run after tuning, or None if the model was not run here."""

    def __repr__(self) -> str:
        speed = ""
        if self.seconds and self.seconds_before:
            speed = f"; {self.seconds_before * 1e3:.4g} ms -> {self.seconds * 1e3:.4g} ms"
        return f"<GraphTuning {self.kernels} kernels, {self.trials} trials{speed}>"


def tune_graph(
    graph: Dataflow,
    options: CompileOptions,
    seconds: float | None,
    trials: int | None,
    inputs: Inputs | None,
    sizes: SizeList | None,
    seed: int,
    cluster: Any,
) -> GraphTuning:
    Budget(seconds, trials)  # checks them, before any work
    options.log.require_writable()
    start, (target, log, threads, exact, progress) = time.monotonic(), options
    end, profiled_by = (start + (seconds or math.inf) * share for share in (1, _PROFILE_SHARE))
    plan = ExecutionPlan.of(graph, target)
    runs = typical_runs(plan, inputs, sizes)
    tasks = [x.definition for x in plan.tasks_for(target)]
    firsts, calls = (
        {x.program.key: x for x in reversed(tasks)},
        Counter(x.program.key for x in tasks),
    )
    programs = {key: firsts[key].program for key in calls}
    points = [
        {
            var: max(value_at(n, x.sizes), 1)
            for own in firsts.values()
            for var, n in own.sizes.items()
        }
        for x in runs
    ]
    is_here = cluster is None and target.runs_here
    before = _profile(plan, runs, options, profiled_by, inputs is not None) if is_here else {}
    costs = {
        key: before.get(key) or _estimated_seconds(x, points[0], options) * calls[key]
        for key, x in programs.items()
    }
    left = end - time.monotonic()
    most = max(min(left / _SECONDS_EACH, (trials or math.inf) / _TRIALS_EACH) / len(runs), 1)
    tunable = (key for key in costs if not _checks_indices(programs[key]))
    costliest = sorted(tunable, key=costs.__getitem__, reverse=True)[: int(min(most, len(costs)))]
    if not (keys := [x for x in costliest if costs[x] >= _SMALLEST_SHARE * sum(costs.values())]):
        return GraphTuning(0, 0)
    results = tune_all(
        [programs[key].args for key in keys],
        target,
        None if seconds is None else max(left * (1 - _RERANK_SHARE * bool(before)), 1),
        trials,
        log.path,
        seed,
        progress,
        weights=[calls[key] for key in keys],
        threads=threads,
        exact=exact,
        sizes=[{x: own[x] for key in keys for x in programs[key].sizes} for own in points],
        cluster=cluster,
    )
    tuning = GraphTuning(len(keys), sum(x.trials for x in results))
    if not before:
        return tuning
    after = _rerank_in_model(plan, runs, options, set(keys), sum(before.values()), end)
    return replace(tuning, seconds_before=sum(before.values()), seconds=after)


def _profile(
    plan: ExecutionPlan, runs: Sequence[Run], options: CompileOptions, until: float, must_run: bool
) -> Mapping[str, float]:
    """Returns each kernel's seconds in all `runs`, or nothing if it cannot be run in time."""
    try:
        executable = options.loaded(code_of(plan, options, None, until))
    except OutOfTime:
        return {}
    try:
        return _time_in_turns(runs, [executable], 0)[0]
    except LoopwrightError:
        if must_run:
            raise
        return {}  # it cannot run on zeros


def _checks_indices(program: Program) -> bool:
    """Whether a program reads at indices from data. Random test inputs would fail its checks."""
    return any(result.checks for result in create_schedule(program.outputs).bounds_checks.values())


def _estimated_seconds(
    program: Program, sizes: Mapping[Var, int], options: CompileOptions
) -> float:
    """Estimates the time of a kernel from its arithmetic and traffic, when there is no profile."""
    own = RuleSpace(program, Machine.of(options.target, options.threads), sizes).about
    return max(own.flops / 1e11, own.bytes / 1e10)


def _time_in_turns(
    runs: Sequence[Run], builds: Sequence[Executable], until: float
) -> list[Mapping[str, float]]:
    """Profiles several builds of a model, in turns. Returns the seconds of each kernel in each."""
    times: list[dict[str, list[float]]] = [defaultdict(list) for _ in builds]
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > until:
            break
        for own, executable in zip(times, builds, strict=True):
            total: dict[str, float] = defaultdict(float)
            for run in runs:
                for row in executable.profile(run.inputs, runs=1).rows:
                    total[row.key] += row.seconds
            for key, seconds in total.items():
                own[key].append(seconds)
    return [{key: median(seconds) for key, seconds in own.items()} for own in times]


def _rerank_in_model(
    plan: ExecutionPlan,
    runs: Sequence[Run],
    options: CompileOptions,
    keys: set[str],
    seconds: float,
    until: float,
) -> float:
    """Times each kernel's best schedules inside the model, and logs the fastest.

    It returns the time of a run with those. `seconds` is the time before tuning.
    """
    machine, records = Machine.of(options.target, options.threads), options.log.read()
    candidates = {
        task: _candidates(own, options.exact)
        for task, own in by_task(records).items()
        if task.workload in keys and task[1:3] == (machine.target.key, machine.threads)
        if ranked(own, task, options.exact)
    }
    others = [x for x in records if x.task.workload not in keys]
    builds, began = list[Executable](), time.monotonic()
    running = 2 * _FEWEST_ROUNDS * seconds  # for each build: a round warms up, and then measures
    for n in range(_CANDIDATES):
        ready_by = until - running * (n + 1) if n else math.inf  # the tuner's winners always run
        if n and (now := time.monotonic()) + (now - began) / n > ready_by:
            break
        own = [*others, *(x[n] for x in candidates.values())]
        with suppress(OutOfTime):
            code = code_of(plan, options._replace(progress=False), own, ready_by)
            builds.append(options.loaded(code))
    times = _time_in_turns(runs, builds, until - 1)
    best = {key: min(range(len(times)), key=lambda n: times[n][key]) for key in times[0]}
    winners = (x[best[task.workload]] for task, x in candidates.items())
    options.log.append(*(x.as_winner(options.exact) for x in winners))
    return sum(times[n if key in keys else 0][key] for key, n in best.items())


def _candidates(records: Sequence[Record], exact: bool) -> list[Record]:
    """Picks schedules to time in the model: the best, each algorithm's best, the untuned pick."""
    ranking = ranked(records, records[0].task, exact)
    of_algorithm = {x.recipe.winograd: x for x in reversed(ranking)}
    pick = min(
        (x for x in ranking if not x.recipe.winograd),
        key=lambda x: x.prediction.estimate,
        default=ranking[0],
    )
    found: list[Record] = []
    for record in (ranking[0], *(of_algorithm[x] for x in sorted(of_algorithm)), pick, *ranking):
        if len(found) < _CANDIDATES and all(record.recipe != x.recipe for x in found):
            found.append(record)
    return [*found, *[found[0]] * (_CANDIDATES - len(found))]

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
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from loopwright.autotune import space, tune_all
from loopwright.autotune.budget import Budget
from loopwright.autotune.machine import Machine
from loopwright.autotune.picking import space_of
from loopwright.autotune.records import Record, by_task, ranked
from loopwright.errors import LoopwrightError
from loopwright.graph.compiling import Options, Plan, compile_plan, suits_gpu
from loopwright.graph.executable import Executable
from loopwright.graph.graph import Graph, Inputs
from loopwright.graph.programs import define
from loopwright.ir import Program
from loopwright.schedule import create_schedule

_SECONDS_EACH, _TRIALS_EACH = 8, 8  # with less, the search of a kernel hardly starts
_SMALLEST_SHARE = 0.002  # of a run
_ENTRANTS = 4
_FINALS_SHARE = 0.2  # of the time
_MOST_ROUNDS = 30


@dataclass(frozen=True, repr=False)
class GraphTuning:
    """What `Graph.tune` did. The times are of one run, and None if another machine measured."""

    kernels: int  # that were searched
    trials: int
    seconds_before: float | None = None
    seconds: float | None = None

    def __repr__(self) -> str:
        speed = ""
        if self.seconds and self.seconds_before:
            speed = f"; {self.seconds_before * 1e3:.4g} ms -> {self.seconds * 1e3:.4g} ms"
        return f"<GraphTuning {self.kernels} kernels, {self.trials} trials{speed}>"


class _Part(NamedTuple):
    plan: Plan
    inputs: Inputs | None


def tune_graphs(
    graphs: Callable[[], Sequence[tuple[Graph, Inputs | None]]],
    options: Options,
    seconds: float | None,
    trials: int | None,
    seed: int,
    cluster: Any,
) -> GraphTuning:
    Budget(seconds, trials)  # checks them, before any work
    options.log.append()
    end, (target, log, threads, exact, progress) = time.monotonic() + (seconds or math.inf), options
    parts = [_Part(Plan.of(graph, target), inputs) for graph, inputs in graphs()]
    programs, calls = _programs(parts, options)
    is_here = cluster is None and target.runs_here
    before: Mapping[str, float] = {}
    if is_here:
        executables = _compiled(parts, options, None)
        try:
            (before,) = _contest(parts, [executables], 0)
        except LoopwrightError:
            if any(part.inputs is not None for part in parts):
                raise
            is_here = False  # it cannot run on zeros, so its kernels are timed only alone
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
        None if seconds is None else max(left * (1 - _FINALS_SHARE * is_here), 1),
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
    if not is_here:
        return tuning
    with log.keeping_rewrites(exact):
        after = _finals(parts, options, set(keys), end)
    return replace(tuning, seconds_before=sum(before.values()), seconds=after)


def _programs(parts: Sequence[_Part], options: Options) -> tuple[dict[str, Program], Counter[str]]:
    """The distinct programs by key, and how often each is called."""
    programs: dict[str, Program] = {}
    calls: Counter[str] = Counter()
    for group in (x for part in parts for x in part.plan.groups if not x.is_on_host):
        if not options.target.gpu or suits_gpu(group):
            program = define(group, is_for_cpu=not options.target.gpu).program
            programs.setdefault(program.key, program)
            calls[program.key] += 1
    return programs, calls


def _checks_indices(program: Program) -> bool:
    """Made-up data may be out of range there. Such kernels mostly wait for memory anyway."""
    return any(audit.checks for audit in create_schedule(program.outputs).audits.values())


def _guess(program: Program, options: Options) -> float:
    """Seconds on a nominal machine, where this one cannot measure."""
    own = space_of(program, Machine.of(options.target, options.threads))
    return max(space.flops(own) / 1e11, space.traffic(own) / 1e10)


def _compiled(
    parts: Sequence[_Part], options: Options, records: Sequence[Record] | None
) -> list[Executable]:
    return [compile_plan(part.plan, options, records) for part in parts]


def _contest(
    parts: Sequence[_Part], rivals: Sequence[Sequence[Executable]], until: float
) -> list[Mapping[str, float]]:
    """For each rival, the seconds that each kernel takes of a run. They take turns."""
    times: list[dict[str, list[float]]] = [defaultdict(list) for _ in rivals]
    for done in range(_MOST_ROUNDS):
        if done >= 3 and time.monotonic() > until:
            break
        for own, executables in zip(times, rivals, strict=True):
            total: dict[str, float] = defaultdict(float)
            for part, executable in zip(parts, executables, strict=True):
                for row in executable.profile(part.inputs, runs=1).rows:
                    total[row.key] += row.seconds
            for key, seconds in total.items():
                own[key].append(seconds)
    return [{key: median(seconds) for key, seconds in own.items()} for own in times]


def _finals(parts: Sequence[_Part], options: Options, keys: set[str], until: float) -> float:
    """Logs the winners, and returns the seconds of a run with them."""
    machine, records = Machine.of(options.target, options.threads), options.log.read()
    entrants = {
        task.workload: _entrants(own, options.exact)
        for task, own in by_task(records).items()
        if task.workload in keys and task[1:3] == (machine.target.key, machine.threads)
    }
    others = [x for x in records if x.task.workload not in keys]
    rivals, began = list[list[Executable]](), time.monotonic()
    for n in range(_ENTRANTS):
        if n > 1 and time.monotonic() + 1.5 * (time.monotonic() - began) / n > until:
            break
        own = [x[n] for x in entrants.values()]
        rivals.append(_compiled(parts, options._replace(progress=False), [*others, *own]))
    times = _contest(parts, rivals, until - 1)
    best = {key: min(range(len(times)), key=lambda n: times[n][key]) for key in times[0]}
    options.log.append(*(x[best[key]]._replace(is_winner=True) for key, x in entrants.items()))
    return sum(times[n if key in keys else 0][key] for key, n in best.items())


def _entrants(records: Sequence[Record], exact: bool) -> list[Record]:
    """The winner, the best of each other algorithm, the model's pick, and then the runners-up."""
    ranking = ranked(records, records[0].task, exact)
    of_algorithm = {x.recipe.winograd: x for x in reversed(ranking)}
    pick = min(
        (x for x in ranking if not x.recipe.winograd),
        key=lambda x: x.guess.estimate,
        default=ranking[0],
    )
    found: list[Record] = []
    for record in (ranking[0], *(of_algorithm[x] for x in sorted(of_algorithm)), pick, *ranking):
        if len(found) < _ENTRANTS and all(record.recipe != x.recipe for x in found):
            found.append(record)
    return [*found, *[found[0]] * (_ENTRANTS - len(found))]

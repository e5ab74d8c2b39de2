"""`tune` and `tune_all`: from what the user gives to jobs, and from their winners to results."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from loopwright import libcuda
from loopwright.autotune.budget import Budget
from loopwright.autotune.cluster import ClusterExecutor
from loopwright.autotune.executor import LocalExecutor
from loopwright.autotune.job import Job, Search
from loopwright.autotune.machine import Machine
from loopwright.autotune.picking import space_of
from loopwright.autotune.progress import progress_bar
from loopwright.autotune.records import Log, LogPath, Record
from loopwright.autotune.result import TuningResult
from loopwright.autotune.space import Space
from loopwright.autotune.templates import Template, TemplateSpace, TemplateTask
from loopwright.driver import lower
from loopwright.driver.inputs import Given, converted
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.runtime.gpu import require_pycuda
from loopwright.schedule import create_schedule
from loopwright.target import Target, gpus

Tunable = Sequence[Argument] | TemplateTask
SizeList = Sequence[Mapping[Any, int]] | Mapping[Any, int | Sequence[int]]


def tune(
    args: Tunable,
    target: Target | str | None = None,
    seconds: float | None = 30,
    trials: int | None = None,
    log: LogPath = None,
    seed: int = 0,
    progress: bool = True,
    *,
    threads: int | None = None,
    exact: bool = False,
    sizes: SizeList | None = None,
    inputs: Given | None = None,
    search: Search = "learned",
    cluster: Any = None,
) -> TuningResult:
    """Searches for the fastest schedule of the program that computes the outputs among `args`.

    It stops after `seconds` or after `trials`, whichever comes first, or when no schedule is left.
    Each trial is appended to `log`, where `lw.compile` and later runs find it. With no `log`, that
    is a file in the cache folder. `args` may also be the task of a template.

    `exact` rules out changes of algorithm. A program with symbolic sizes is tuned at each of
    `sizes`, such as `[{n: 64}, {n: 4096}]`. `inputs` maps tensors to the arrays to run on, in place
    of random ones. `search` is "learned", or else "analytic" or "random", to compare with.

    `cluster` is a Dask client or a scheduler's address. Its workers that have the target's hardware
    then do the measuring, and this machine needs none of it.
    """
    options: dict[str, Any] = {
        "sizes": sizes,
        "inputs": inputs,
        "search": search,
        "cluster": cluster,
    }
    return tune_all(
        [args],
        target,
        seconds,
        trials,
        log,
        seed,
        progress,
        threads=threads,
        exact=exact,
        **options,
    )[0]


def tune_all(
    tasks: Sequence[Tunable],
    target: Target | str | None = None,
    seconds: float | None = 30,
    trials: int | None = None,
    log: LogPath = None,
    seed: int = 0,
    progress: bool = True,
    *,
    weights: Sequence[float] | None = None,
    threads: int | None = None,
    exact: bool = False,
    sizes: SizeList | None = None,
    inputs: Given | None = None,
    search: Search = "learned",
    cluster: Any = None,
) -> list[TuningResult]:
    """As `tune`, with one budget for all of `tasks`. It goes where it saves the most time.

    `weights` says how often each task is called.
    """
    budget, chosen, source = Budget(seconds, trials), Target(target), Log(log)
    weights = _require_options(tasks, weights, chosen, seed, search)
    history = source.read()
    source.append()
    with _executor(cluster, chosen, threads, seed) as executor, progress_bar(progress) as report:
        groups, machine = [], executor.machine
        for task, weight in zip(tasks, weights, strict=True):
            spaces = _spaces(task, machine, sizes, inputs or {}, exact, is_shared=len(tasks) > 1)
            worth = weight if len(tasks) > 1 else None
            groups.append([Job(*x, worth, source, history, seed, search, exact) for x in spaces])
        _require_used([x.space.program for group in groups for x in group], inputs, sizes)
        # Tasks that are the same program are tuned once.
        jobs = {job.task: job for group in reversed(groups) for job in group}
        with source.keeping_rewrites(exact):
            spent = budget.spend(list(jobs.values()), executor, report)
        winners = dict(zip(jobs, spent, strict=True))
    results = [[_result(x, winners[x.task], history, threads) for x in group] for group in groups]
    return [_joined(parts) for parts in results]


def _spaces(
    task: Tunable,
    machine: Machine,
    sizes: SizeList | None,
    inputs: Given,
    exact: bool,
    is_shared: bool,
) -> list[tuple[Space, Given]]:
    """A space for each set of sizes, with its inputs."""
    if isinstance(task, Template):
        raise LoopwrightError(f"give the template its arguments, as in {task.name}.task(...).")
    template = TemplateSpace(task, machine) if isinstance(task, TemplateTask) else None
    program = template.program if template else Program(task)  # type: ignore[arg-type]
    if program.outputs and not template:
        lower(create_schedule(program.outputs), program.args)  # one error, and not many trials
    own = {*program.args, *program.sizes}
    if isinstance(inputs, Mapping):  # a template's tensors can only be named
        named = {x.name: x for x in (*program.sizes, *program.args)}
        inputs = {named.get(key, key): value for key, value in inputs.items()}
    if is_shared and isinstance(inputs, Mapping):
        inputs = {key: value for key, value in inputs.items() if key in own}
    given = converted(inputs, own.difference(program.outputs))
    points = _points(program, sizes, given)
    if not template:
        return [
            (space_of(program, machine, x, exact), dict([*given.items(), *x.items()]))
            for x in points
        ]
    if len(points) > 1:
        raise LoopwrightError("a template is tuned at one size. Make a task for each.")
    template.sizes = points[0]
    return [(template, dict([*given.items(), *points[0].items()]))]


def _points(program: Program, sizes: SizeList | None, given: Given) -> list[dict[Var, int]]:
    """The sizes to tune at. A size may be named by its variable or by its name."""
    if isinstance(sizes, Mapping):
        lines = (np.atleast_1d(np.asarray(line, object)) for line in sizes.values())
        sizes = [dict(zip(sizes, values, strict=True)) for values in itertools.product(*lines)]
    if not isinstance(sizes, list | tuple | None) or not all(
        isinstance(x, Mapping) for x in sizes or ()
    ):
        raise LoopwrightError(
            f"sizes must be a list such as [{{n: 64}}, {{n: 4096}}], got {sizes!r}."
        )
    points = {}
    for listed in sizes or [{}]:
        point = {}
        for var in program.sizes:
            size = listed.get(
                var, listed.get(var.name, given[var].item() if var in given else None)
            )
            if not (isinstance(size, numbers.Integral) and int(size) >= 0):
                raise LoopwrightError(
                    f"cannot time a program without a size for {var.name}, got {size!r}.\n"
                    f"  List the sizes to tune at, as in sizes={{{var.name}: [64, 4096]}}."
                )
            point[var] = int(size)
        points[tuple(point.values())] = point
    return list(points.values())


def _require_used(
    programs: Sequence[Program], inputs: Given | None, sizes: SizeList | None
) -> None:
    known = {key for x in programs for arg in (*x.args, *x.sizes) for key in (arg, arg.name)}
    for keys in (inputs or {}, *([sizes] if isinstance(sizes, Mapping) else sizes or ())):
        if strays := [key for key in keys if key not in known]:
            raise LoopwrightError(f"{strays[0]!r} is not an input or a symbolic size of any task.")


def _require_options(
    tasks: Sequence[Tunable],
    weights: Sequence[float] | None,
    target: Target,
    seed: int,
    search: str,
) -> Sequence[float]:
    if not isinstance(tasks, list | tuple) or not tasks:
        raise LoopwrightError(f"tune_all takes a list of argument lists, got {tasks!r}.")
    if len(target.variants) > 1:
        raise LoopwrightError(
            f'"{target}" is several CPUs, and tuning is for one. Tune on each that you have, '
            "and lw.compile gives each variant the records of its vector width."
        )
    if not isinstance(seed, int) or seed < 0:
        raise LoopwrightError(f"seed must be an integer from 0 up, got {seed!r}.")
    if search not in get_args(Search):
        raise LoopwrightError(
            f"search must be one of {', '.join(get_args(Search))}, got {search!r}."
        )
    weights = [1.0] * len(tasks) if weights is None else np.atleast_1d(weights).tolist()
    if len(weights) != len(tasks) or not all(
        isinstance(x, int | float) and 0 < x < math.inf for x in weights
    ):
        raise LoopwrightError(f"weights must be a positive number for each task, got {weights!r}.")
    return list(weights)


def _executor(
    cluster: Any, target: Target, threads: int | None, seed: int
) -> LocalExecutor | ClusterExecutor:
    if cluster is not None:
        return ClusterExecutor(cluster, target, threads, seed)
    if target.gpu:
        _require_gpu(target.gpu)
    if not target.runs_here:
        raise LoopwrightError(
            f'this CPU cannot run, and so cannot tune, "{target}". With cluster=, another can.'
        )
    return LocalExecutor(Machine.of(target, threads), seed)


def _require_gpu(wanted: gpus.Gpu) -> None:
    libcuda.require_device(0)
    if (here := gpus.named(None)) != wanted:
        raise LoopwrightError(f"this GPU is {here.name}, so it cannot tune for {wanted.name}.")
    require_pycuda()


def _result(
    job: Job, winner: Record, history: Sequence[Record], threads: int | None
) -> TuningResult:
    assert winner.seconds
    schedule, args = job.space.realise(winner.recipe)
    return TuningResult(
        schedule,
        list(args),
        job.space.machine.target,
        threads,
        job.space.sizes,
        winner.seconds,
        job.about.flops / winner.seconds / 1e9,
        len(job.made),
        tuple(job.failures),
        _recipe=winner.recipe,
        _records=tuple(record for record in history if record.task == job.task),
    )


def _joined(parts: Sequence[TuningResult]) -> TuningResult:
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[-1],
        parts=tuple(parts),
        trials=sum(part.trials for part in parts),
        failures=tuple(error for part in parts for error in part.failures),
        _records=tuple(record for part in parts for record in part._records),
    )

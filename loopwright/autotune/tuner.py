"""The entry points `tune` and `tune_all`: they make jobs of the tasks, and run the search."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from loopwright import libcuda
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.records import Log, LogPath, Record
from loopwright.autotune.measure.executor import Executor, LocalExecutor
from loopwright.autotune.report.progress import progress_bar
from loopwright.autotune.report.result import TuningResult
from loopwright.autotune.search.budget import Budget
from loopwright.autotune.search.job import Job, Search
from loopwright.autotune.search.tasks import SizeList, Tunable, require_used, spaces_of
from loopwright.driver.inputs import Given
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Argument
from loopwright.runtime.gpu import require_pycuda
from loopwright.target import Target, gpus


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
    exact: bool = True,
    sizes: SizeList | None = None,
    inputs: Given | None = None,
    search: Search = "learned",
    cluster: Any = None,
) -> TuningResult:
    """Searches for the fastest schedule of a program, by building, checking and timing candidates.

    It stops after `seconds` or after `trials`, whichever comes first, or when no schedule is left.
    A candidate that is still running then is stopped. If no trial has finished, it warns, and gives
    the model's pick unmeasured. Only a budget under 5 seconds may be stretched, for a first trial.

    Args:
        args: The kernel's inputs and outputs, as `lw.build` takes them, or a template's task.
        target: What to tune for. The default is this CPU.
        seconds: The limit on time, or None.
        trials: The limit on candidates, or None.
        log: The file that each trial is added to, where `lw.compile` and later runs find it. The
            default is in the cache folder.
        seed: The seed of the search and of the random inputs.
        progress: Whether to show a bar on standard error.
        threads: The number of threads to tune for. The default is all.
        exact: False also tries `te.winograd`, which loses accuracy next to very large values.
        sizes: Where to tune a program with symbolic sizes: `[{n: 64}, {n: 4096}]`, or
            `{n: [64, 4096]}`. A key is a `te.var` or its name. The default, on a CPU, is the sizes
            for which `lw.compile` would pick a schedule.
        inputs: Arrays to run on in place of random ones, by tensor or by name.
        search: What guides the search: "learned", or for comparison "analytic" or "random".
        cluster: A Dask client or a scheduler's address. Its workers that have the target's
            hardware then do the measuring, and this machine needs none of it.
    """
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
        sizes=sizes,
        inputs=inputs,
        search=search,
        cluster=cluster,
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
    exact: bool = True,
    sizes: SizeList | None = None,
    inputs: Given | None = None,
    search: Search = "learned",
    cluster: Any = None,
) -> list[TuningResult]:
    """Tunes several tasks as `tune` does, spending one budget where it saves the most time.

    `weights` says how often each task is called. `sizes` and `inputs` are shared: each task takes
    the entries that name its own sizes and tensors. The results are in the order of the tasks.
    """
    budget, chosen, source = Budget(seconds, trials), Target(target), Log(log)
    weights = _task_weights(tasks, weights)
    _check_options(chosen, seed, search)
    source.require_writable()
    history, is_shared = source.read(), len(tasks) > 1
    with _executor(cluster, chosen, threads, seed) as executor:
        groups = []
        for task, weight in zip(tasks, weights, strict=True):
            spaces = spaces_of(
                task, executor.machine, sizes, inputs or {}, exact, search == "learned"
            )
            worth = weight if is_shared else None
            groups.append([Job(*x, worth, source, history, seed, search, exact) for x in spaces])
        require_used([job.space.program for group in groups for job in group], inputs, sizes)
        # Tasks that are the same program are tuned once.
        jobs = {job.task: job for group in reversed(groups) for job in group}
        with progress_bar(progress) as show:
            spent = budget.spend(list(jobs.values()), executor, show)
        winners = dict(zip(jobs, spent, strict=True))
    if late := [record.about.name for record in spent if record.seconds is None]:
        warnings.warn(
            f"no trial of {'; '.join(late)} finished within seconds={seconds}, so the schedule is "
            "the model's pick, neither checked nor timed. Allow more time, or use smaller sizes.",
            stacklevel=2,
        )
    results = [[_result(x, winners[x.task], threads) for x in group] for group in groups]
    return [_merged_result(parts) for parts in results]


def _task_weights(tasks: Sequence[Tunable], weights: Sequence[float] | None) -> list[float]:
    """Checks the tasks and their weights, and returns a weight for each."""
    if not isinstance(tasks, list | tuple) or not tasks or isinstance(tasks[0], Argument):
        raise LoopwrightError(
            f"tune_all takes a list of argument lists, such as [[A, B], [C, D]], got {tasks!r}."
        )
    weights = [1.0] * len(tasks) if weights is None else np.atleast_1d(weights).tolist()
    are_positive = all(isinstance(x, int | float) and 0 < x < math.inf for x in weights)
    if len(weights) != len(tasks) or not are_positive:
        raise LoopwrightError(f"weights must be a positive number for each task, got {weights!r}.")
    return list(weights)


def _check_options(target: Target, seed: int, search: str) -> None:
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


def _executor(cluster: Any, target: Target, threads: int | None, seed: int) -> Executor:
    if cluster is not None:
        from loopwright.autotune.measure.cluster import ClusterExecutor  # it imports asyncio

        return ClusterExecutor(cluster, target, threads, seed)
    if target.gpu:
        libcuda.require_device(0)
        if (here := gpus.named(None)) != (wanted := target.gpu):
            raise LoopwrightError(f"this GPU is {here.name}, so it cannot tune for {wanted.name}.")
        require_pycuda()
    if not target.runs_here:
        raise LoopwrightError(
            f'this CPU cannot run, and so cannot tune, "{target}". With cluster=, another can.'
        )
    return LocalExecutor(Machine.of(target, threads), seed)


def _result(job: Job, winner: Record, threads: int | None) -> TuningResult:
    seconds = winner.seconds or math.nan
    schedule, args = job.space.instantiate(winner.recipe)
    return TuningResult(
        schedule,
        list(args),
        job.space.machine.target,
        threads,
        job.space.sizes,
        seconds,
        job.about.gflops(seconds),
        len(job.records),
        tuple(job.failures),
        _recipe=winner.recipe,
        _records=tuple(record for record in job.history if record.task == job.task),
    )


def _merged_result(parts: Sequence[TuningResult]) -> TuningResult:
    """Combines one task's results at several sizes into one."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[-1],
        parts=tuple(parts),
        trials=sum(part.trials for part in parts),
        failures=tuple(error for part in parts for error in part.failures),
        _records=tuple(record for part in parts for record in part._records),
    )

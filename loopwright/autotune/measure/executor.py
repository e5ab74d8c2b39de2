"""Measures candidates in local worker processes. They build in parallel, and run one at a time."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.database.records import Prediction
from loopwright.autotune.measure.pool import DeadlineError, WorkerError, WorkerProcess, worker_pool
from loopwright.autotune.measure.task_bundle import TaskBundle, save
from loopwright.autotune.measure.worker import TrialWorker
from loopwright.errors import LoopwrightError

_MOST_WORKERS = 8
_BUILD_SECONDS = 60.0
_SET_UP_SECONDS = 120.0
_BUILDS_PER_WORKER = 400  # then the worker restarts, as LLVM leaks a little in each build
_HOPELESS = 3  # a candidate this many times slower than the best is timed by its one checked run
_SCORING_RUNS = 12  # so is one that there is no time left to run this often
_MISESTIMATE = 20  # how many times its estimate a first trial may always take, until the deadline


class Trial(NamedTuple):
    recipe: Recipe
    prediction: Prediction


class Outcome(NamedTuple):
    """The seconds that one call of a candidate takes, or the error that it gave."""

    seconds: float | None
    error: str | None = None
    slowdown: float = 1  # of the machine meanwhile


class Executor(ExitStack):
    """Measures candidates in a `with` block. Each `until` is a deadline by `time.monotonic`."""

    machine: Machine  # that it measures on
    width: int  # the largest number of trials that one call of `measure` takes

    def prepare(self, task: TaskBundle, until: float) -> None:
        """May start computing the task's reference outputs in the background, to save time."""

    @abstractmethod
    def measure(
        self, task: TaskBundle, trials: Sequence[Trial], until: float
    ) -> Iterator[Outcome | None]:
        """Builds, checks and times each trial. One that the deadline cuts short gives None."""

    @abstractmethod
    def compare(self, task: TaskBundle, recipes: Sequence[Recipe], until: float) -> list[Outcome]:
        """Times the recipes in turn, round after round, so that they all meet the same noise."""


class LocalExecutor(Executor):
    """The `Executor` for this machine. Its workers live as long as its `with` block."""

    def __init__(self, machine: Machine, seed: int) -> None:
        super().__init__()
        self.machine, self._seed = machine, seed
        self._count = min(Machine.of("llvm").threads, _MOST_WORKERS)
        self.width = max(self._count, min(4 * self._count, 8))
        self._paths: dict[TaskBundle, str] = {}
        self._evaluations: dict[TaskBundle, Future[None]] = {}  # of the reference outputs

    def __enter__(self) -> Self:
        variables = {
            "LOOPWRIGHT_NUM_THREADS": str(self.machine.threads),
            "LOOPWRIGHT_CACHE_MB": "0",  # or candidates would evict the code that is of use
        }
        target = self.machine.target.text
        if self.machine.target.threads:  # it outranks the variable, and `threads=` may differ
            target += f" -num-cores={self.machine.threads}"
        pool = worker_pool(self._count, TrialWorker, [target], variables)
        self._workers, self._root = self.enter_context(pool)
        self._threads = self.enter_context(ThreadPoolExecutor(self._count))
        for worker in self._workers:
            self.callback(worker.cancel)
        return self

    def measure(
        self, task: TaskBundle, trials: Sequence[Trial], until: float
    ) -> Iterator[Outcome | None]:
        recipes = [trial.recipe for trial in trials]
        built = self._build(task, recipes, until)
        for n, trial in enumerate(trials):
            best, is_first = task.best, task.best == math.inf
            expected = trial.prediction.estimate if is_first else best
            limit = _run_limit(expected, is_first)
            try:
                worker = built[n]
                if isinstance(worker, WorkerProcess) and n not in worker.slots:  # it has died since
                    (worker,) = self._build(task, recipes[n : n + 1], until, first_slot=n)
                if isinstance(worker, WorkerError):
                    raise worker
                # One far slower than its estimate must leave time to try another.
                patience = max((until - time.monotonic()) / 2, _MISESTIMATE * expected)
                seconds = _check(worker, n, limit, until, patience if is_first else math.inf)
                slowdown = 1.0
                is_hopeless = seconds > 0.05 and seconds > _HOPELESS * best
                if not is_hopeless and time.monotonic() + _SCORING_RUNS * seconds < until:
                    with suppress(DeadlineError):
                        seconds, slowdown = worker.call(4 * limit + 20 * seconds, until, "score", n)
                yield Outcome(seconds, None, slowdown)
            except DeadlineError:
                yield None
            except WorkerError as error:
                yield Outcome(None, str(error))

    def compare(self, task: TaskBundle, recipes: Sequence[Recipe], until: float) -> list[Outcome]:
        built = dict(enumerate(self._build(task, recipes, until)))
        errors = {n: x for n, x in built.items() if isinstance(x, WorkerError)}
        times: dict[int, list[float]] = {n: [] for n in built if n not in errors}
        limit, rounds, took = _run_limit(task.best, False), 0, 0.0
        with suppress(DeadlineError):
            while times and (began := time.monotonic()) + took / 2 < until:
                for n in list(times):
                    worker = built[n]
                    if not (isinstance(worker, WorkerProcess) and n in worker.slots):
                        del times[n]  # another recipe crashed the worker that held this one
                        continue
                    try:
                        if not rounds:
                            _check(worker, n, limit, until)
                        times[n].append(worker.call(limit, until + took, "time", n))
                    except DeadlineError:
                        raise
                    except WorkerError as error:
                        errors[n] = error
                        del times[n]
                rounds, took = rounds + 1, time.monotonic() - began
        # Only the rounds that every recipe finished count.
        fastest = {n: min(own[:rounds], default=None) for n, own in times.items()}
        return [Outcome(fastest.get(n), str(errors.get(n, "")) or None) for n in built]

    def _build(
        self, task: TaskBundle, recipes: Sequence[Recipe], until: float, first_slot: int = 0
    ) -> list[WorkerProcess | WorkerError]:
        """Builds recipes in parallel. Returns the worker that holds each one, or its error."""
        self.prepare(task, until)
        path, failure = self._paths[task], self._evaluations[task].exception()
        if isinstance(failure, DeadlineError):
            del self._evaluations[task]
            return [failure] * len(recipes)
        if failure:
            names = ", ".join(tensor.name for tensor in task.program.outputs)
            raise LoopwrightError(f"cannot evaluate {names} to check against: {failure}")
        waiting = deque(enumerate(recipes, first_slot))
        results: dict[int, WorkerProcess | WorkerError] = {}

        def serve(worker: WorkerProcess) -> None:
            if worker.builds >= _BUILDS_PER_WORKER and not first_slot:
                worker.stop()
            with suppress(IndexError):
                while True:
                    slot, recipe = waiting.popleft()
                    try:
                        worker.call(_BUILD_SECONDS, until, "build", path, slot, recipe)
                        worker.builds += 1
                        worker.slots.add(slot)
                        results[slot] = worker
                    except WorkerError as error:
                        results[slot] = error

        list(self._threads.map(serve, self._workers))
        return [results[slot] for slot in sorted(results)]

    def prepare(self, task: TaskBundle, until: float) -> None:
        if task not in self._paths:
            self._paths[task] = str(self._root / f"task{len(self._paths)}")
            save(task, self._paths[task])
        if task not in self._evaluations:
            request = (math.inf, until, "prepare", self._paths[task], self._seed)
            self._evaluations[task] = self._threads.submit(self._workers[0].call, *request)


def _check(
    worker: WorkerProcess, slot: int, limit: float, until: float, patience: float = math.inf
) -> float:
    """Runs a candidate once, checks its answer, and returns how long it ran.

    A run of over `limit` seconds has failed. One of over `patience` is only cut short.
    """
    worker.call(_SET_UP_SECONDS, until, "set_up", slot)
    seconds: float = worker.call(limit, min(until, time.monotonic() + patience), "run", slot)
    worker.call(math.inf, until, "verify", slot)
    return seconds


def _run_limit(expected: float, is_a_guess: bool) -> float:
    """Returns the seconds after which a candidate counts as hung."""
    return 5 + min(100 * expected, 5 + 10 * expected) if is_a_guess else 1 + 30 * expected

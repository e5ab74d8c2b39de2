"""Measures recipes in worker processes on this machine. Builds run together, and timings alone."""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from loopwright.autotune import parcel
from loopwright.autotune.job import Job, Trial
from loopwright.autotune.machine import Machine
from loopwright.autotune.process import OutOfTimeError, TrialError, WorkerProcess
from loopwright.autotune.recipe import Recipe
from loopwright.errors import LoopwrightError

_MOST_WORKERS = 8
_BUILD_SECONDS = 60.0
_BUILDS_PER_WORKER = 400  # LLVM keeps a little memory from each
_SLOW = 1.3  # times the best, from where one timing is enough


class Outcome(NamedTuple):
    seconds: float | None
    error: str | None = None


class Executor(Protocol):
    width: int  # how many trials `measure` takes

    def measure(self, job: Job, trials: Sequence[Trial], until: float) -> Iterator[Outcome | None]:
        """Builds, checks and times each trial. One that the deadline cuts short gives None."""

    def compare(self, job: Job, recipes: Sequence[Recipe], until: float) -> list[float | None]:
        """Times recipes in turn, round after round, so that they all meet the same noise."""


class LocalExecutor:
    def __init__(self, machine: Machine, seed: int) -> None:
        self._machine, self._seed = machine, seed
        self.width = min(Machine.of(machine.target).threads, _MOST_WORKERS)
        self._folders: dict[Job, str] = {}

    def __enter__(self) -> Self:
        self._temporary = tempfile.TemporaryDirectory(prefix="loopwright-")
        self._root = Path(self._temporary.name)
        self._workers = [WorkerProcess(self._root, self._machine) for _ in range(self.width)]
        for worker in self._workers:
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()
        self._temporary.cleanup()

    def measure(self, job: Job, trials: Sequence[Trial], until: float) -> Iterator[Outcome | None]:
        failures = self._build(job, [trial.recipe for trial in trials], 0, until)
        for worker, trial, failure in zip(self._workers, trials, failures, strict=False):
            best = job.best
            limit = _run_limit(trial.guess.estimate if best == math.inf else best, best == math.inf)
            try:
                if failure:
                    raise failure
                first = worker.ask(limit, until, "check", 0)
                is_hopeless = first > 0.1 and first > 2 * _SLOW * best
                yield Outcome(
                    first
                    if is_hopeless
                    else worker.ask(limit + 8 * first, until, "time", 0, min(_SLOW * best, 1e9))
                )
            except OutOfTimeError:
                yield None
            except TrialError as error:
                yield Outcome(None, str(error))

    def compare(self, job: Job, recipes: Sequence[Recipe], until: float) -> list[float | None]:
        times: dict[int, list[float]] = {}
        limit = _run_limit(job.best, False) + 8 * job.best
        for start in range(0, len(recipes), self.width):
            if time.monotonic() < until:
                failures = self._build(job, recipes[start : start + self.width], start, until)
                times.update((start + n, []) for n, failure in enumerate(failures) if not failure)
        rounds, took = 0, 0.0
        while times and (began := time.monotonic()) + took / 2 < until:
            for n in list(times):
                worker, slot = self._workers[n % self.width], n - n % self.width
                try:
                    if not rounds:
                        worker.ask(limit, until + took, "check", slot)
                    times[n].append(worker.ask(limit, until + took, "time", slot, 1e9))
                except OutOfTimeError:
                    return _medians(times, len(recipes), rounds)
                except TrialError:
                    del times[n]
            rounds, took = rounds + 1, time.monotonic() - began
        return _medians(times, len(recipes), rounds)

    def _build(
        self, job: Job, recipes: Sequence[Recipe], slot: int, until: float
    ) -> list[TrialError | None]:
        folder, busy = self._prepared(job), self._workers[: len(recipes)]
        for worker, recipe in zip(busy, recipes, strict=True):
            if worker.builds >= _BUILDS_PER_WORKER and not slot:
                worker.stop()
            worker.builds += 1
            worker.send("build", folder, slot, recipe)
        failures: list[TrialError | None] = []
        for worker in busy:
            try:
                failures.append(worker.receive(_BUILD_SECONDS, until))
            except TrialError as error:
                failures.append(error)
        return failures

    def _prepared(self, job: Job) -> str:
        """The folder with the job's program and test case. A worker evaluates the reference."""
        if job not in self._folders:
            folder = self._root / str(len(self._folders))
            parcel.write(folder, job.space.program, job.inputs, self._seed)
            try:
                self._workers[0].ask(math.inf, math.inf, "prepare", str(folder), self._seed)
            except TrialError as error:
                raise LoopwrightError(
                    f"cannot evaluate {job.about.name} to check against: {error}"
                ) from None
            self._folders[job] = str(folder)
        return self._folders[job]


def _run_limit(expected: float, is_a_guess: bool) -> float:
    """The seconds after which a candidate counts as hanging."""
    return 5 + min(100 * expected, 5 + 10 * expected) if is_a_guess else 1 + 30 * expected


def _medians(times: dict[int, list[float]], count: int, rounds: int) -> list[float | None]:
    """Only the rounds that every recipe finished count."""
    return [
        statistics.median(times[n][:rounds]) if n in times and rounds else None
        for n in range(count)
    ]

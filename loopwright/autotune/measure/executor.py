"""Measures recipes in worker processes on this machine. Builds run together, and timings alone."""

from __future__ import annotations

import math
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.measure import task_bundle as parcel
from loopwright.autotune.measure.process import OutOfTimeError, TrialError, WorkerProcess
from loopwright.autotune.search.job import Trial
from loopwright.driver.inputs import Given
from loopwright.errors import LoopwrightError
from loopwright.files import writing_temporaries
from loopwright.ir.program import Program

_MOST_WORKERS = 8
_BUILD_SECONDS = 60.0
_SET_UP_SECONDS = 120.0
_BUILDS_PER_WORKER = 400  # LLVM keeps a little memory from each
_HOPELESS = 3  # times the best, from where the run that was checked is timing enough


class Outcome(NamedTuple):
    """The time of one call, or why there is none."""

    seconds: float | None
    error: str | None = None


class Assignment(Protocol):
    """What measuring needs to know of a job."""

    @property
    def program(self) -> Program: ...
    @property
    def inputs(self) -> Given: ...
    @property
    def best(self) -> float: ...


class Executor(Protocol):
    """Measures recipes. Each `until` is a deadline on the clock of `time.monotonic`."""

    @property
    def machine(self) -> Machine:
        """What it measures on."""

    @property
    def width(self) -> int:
        """How many trials `measure` takes."""

    def prepare(self, job: Assignment) -> None:
        """Starts on the job's test case, if that is not under way."""

    def measure(
        self, job: Assignment, trials: Sequence[Trial], until: float
    ) -> Iterator[Outcome | None]:
        """Builds, checks and times each trial. One that the deadline cuts short gives None."""

    def compare(self, job: Assignment, recipes: Sequence[Recipe], until: float) -> list[Outcome]:
        """Times recipes in turn, round after round, so that they all meet the same noise."""


class LocalExecutor:
    """An `Executor` whose workers live as long as its `with` block."""

    def __init__(self, machine: Machine, seed: int) -> None:
        self.machine, self._seed = machine, seed
        self._count = min(Machine.of(machine.target.host).threads, _MOST_WORKERS)
        self.width = max(self._count, min(4 * self._count, 8))
        self._folders: dict[Assignment, tuple[str, Future[None]]] = {}

    def __enter__(self) -> Self:
        with writing_temporaries():
            self._temporary = tempfile.TemporaryDirectory(prefix="loopwright-")
        self._root = Path(self._temporary.name)
        self._workers = [WorkerProcess(self._root, self.machine) for _ in range(self._count)]
        self._threads = ThreadPoolExecutor(self._count)
        for worker in self._workers:
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.retire()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()
        self._temporary.cleanup()

    def measure(
        self, job: Assignment, trials: Sequence[Trial], until: float
    ) -> Iterator[Outcome | None]:
        recipes = [trial.recipe for trial in trials]
        built = self._build(job, recipes, until)
        for n, trial in enumerate(trials):
            best = job.best
            limit = _run_limit(trial.guess.estimate if best == math.inf else best, best == math.inf)
            try:
                worker = built[n]
                if isinstance(worker, WorkerProcess) and n not in worker.slots:  # it has died since
                    (worker,) = self._build(job, recipes[n : n + 1], until, first_slot=n)
                if isinstance(worker, TrialError):
                    raise worker
                first = _check(worker, n, limit, until)
                is_hopeless = first > 0.05 and first > _HOPELESS * best
                yield Outcome(
                    first if is_hopeless else worker.ask(4 * limit + 20 * first, until, "score", n)
                )
            except OutOfTimeError:
                yield None
            except TrialError as error:
                yield Outcome(None, str(error))

    def compare(self, job: Assignment, recipes: Sequence[Recipe], until: float) -> list[Outcome]:
        built = dict(enumerate(self._build(job, recipes, until)))
        errors = {n: x for n, x in built.items() if isinstance(x, TrialError)}
        times: dict[int, list[float]] = {n: [] for n in built if n not in errors}
        limit, rounds, took = _run_limit(job.best, False), 0, 0.0
        with suppress(OutOfTimeError):
            while times and (began := time.monotonic()) + took / 2 < until:
                for n in list(times):
                    try:
                        if not (
                            isinstance(worker := built[n], WorkerProcess) and n in worker.slots
                        ):
                            del times[n]  # it was lost along with another
                            continue
                        if not rounds:
                            _check(worker, n, limit, until)
                        times[n].append(worker.ask(limit, until + took, "time", n))
                    except OutOfTimeError:
                        raise
                    except TrialError as error:
                        errors[n] = error
                        del times[n]
                rounds, took = rounds + 1, time.monotonic() - began
        # Only the rounds that every recipe finished count.
        fastest = {n: min(own[:rounds], default=None) for n, own in times.items()}
        return [Outcome(fastest.get(n), str(errors.get(n, "")) or None) for n in built]

    def _build(
        self, job: Assignment, recipes: Sequence[Recipe], until: float, first_slot: int = 0
    ) -> list[WorkerProcess | TrialError]:
        """For each recipe, the worker that now holds it, or why it failed."""
        folder, waiting = self._prepared(job), deque(enumerate(recipes, first_slot))
        results: dict[int, WorkerProcess | TrialError] = {}

        def serve(worker: WorkerProcess) -> None:
            if worker.builds >= _BUILDS_PER_WORKER and not first_slot:
                worker.stop()
            with suppress(IndexError):
                while True:
                    slot, recipe = waiting.popleft()
                    try:
                        worker.ask(_BUILD_SECONDS, until, "build", folder, slot, recipe)
                        worker.builds += 1
                        worker.slots.add(slot)
                        results[slot] = worker
                    except TrialError as error:
                        results[slot] = error

        for future in [self._threads.submit(serve, worker) for worker in self._workers]:
            future.result()
        return [results[slot] for slot in sorted(results)]

    def prepare(self, job: Assignment) -> None:
        if job not in self._folders:
            folder = self._root / str(len(self._folders))
            parcel.write(folder, job.program, job.inputs)
            request = (math.inf, math.inf, "prepare", str(folder), self._seed)
            self._folders[job] = str(folder), self._threads.submit(self._workers[0].ask, *request)

    def _prepared(self, job: Assignment) -> str:
        """The folder with the job's program and test case, once a worker has evaluated that."""
        self.prepare(job)
        folder, evaluation = self._folders[job]
        if error := evaluation.exception():
            names = ", ".join(tensor.name for tensor in job.program.outputs)
            raise LoopwrightError(f"cannot evaluate {names} to check against: {error}")
        return folder


def _check(worker: WorkerProcess, slot: int, limit: float, until: float) -> float:
    """Runs a candidate once, makes sure of its answer, and returns how long it ran."""
    worker.ask(_SET_UP_SECONDS, until, "set_up", slot)
    seconds: float = worker.ask(limit, until, "run", slot)
    worker.ask(math.inf, until, "verify", slot)
    return seconds


def _run_limit(expected: float, is_a_guess: bool) -> float:
    """The seconds after which a candidate counts as hanging."""
    return 5 + min(100 * expected, 5 + 10 * expected) if is_a_guess else 1 + 30 * expected

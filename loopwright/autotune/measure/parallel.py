"""Runs the jobs of a compilation on all cores: in this process, and in worker processes.

Workers start when a job proves slow, and stay for a while, since `torch.compile` and `lw.jit`
compile many small graphs in a row. A job that a worker fails is done here, where an error or a
warning reaches the user.
"""

from __future__ import annotations

import math
import os
import queue
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from loopwright.autotune.measure.pool import WorkerProcess
from loopwright.codegen.llvm.jit import thread_count

T = TypeVar("T")

_SLOW_JOB = 0.05  # seconds; one that is in the cache takes less
_WORTH_STARTING = 1.0  # seconds of compiling, done or still to do, that repay starting workers
_USUAL_JOB = 0.2  # seconds
_IDLE_SECONDS = 20.0  # after which the workers stop
_MOST_WORKERS = 15


def results(jobs: Sequence[Callable[[], T]]) -> Generator[tuple[int, T]]:
    """Yields each job's position and result, as it ends. Jobs are started in order."""
    pool, batch = _pool, _Batch(jobs)
    try:
        for _ in jobs:
            n, outcome = batch.take() if batch.done.empty() else None, list[T]()
            if n is None:
                n, outcome = batch.done.get()
            if not outcome:
                with pool.helping(batch):
                    outcome = [jobs[n]()]
            yield n, outcome[0]
    except BaseException:
        batch.cancel()
        raise


def warm_up(job: Callable[[], object]) -> None:
    """Starts the workers ahead of many jobs. They do `job`, which imports what the others need."""
    _pool.offer(_Batch([job] * _MOST_WORKERS))


class _Batch:
    """The jobs of one call of `results`, which threads take for their workers."""

    def __init__(self, jobs: Sequence[Callable[[], Any]]) -> None:
        self.jobs, self.waiting = jobs, deque(range(len(jobs)))
        # The jobs that workers have ended, each with its result or, if it failed, with none.
        self.done: queue.SimpleQueue[tuple[int, list[Any]]] = queue.SimpleQueue()
        self.workers: set[WorkerProcess] = set()  # those that are running one
        self._lock = threading.Lock()

    def take(self, worker: WorkerProcess | None = None) -> int | None:
        with self._lock:
            if not self.waiting:
                return None
            if worker:
                self.workers.add(worker)
            return self.waiting.popleft()

    def serve(self, worker: WorkerProcess) -> None:
        """Gives jobs to a worker until none is left, or until one fails."""
        worker.call(math.inf, math.inf, "run", int)  # no job should wait for it to start
        while (n := self.take(worker)) is not None:
            outcome = []
            try:
                outcome.append(worker.call(math.inf, math.inf, "run", self.jobs[n]))
            finally:
                self.workers.discard(worker)
                self.done.put((n, outcome))

    def cancel(self) -> None:
        with self._lock:
            self.waiting.clear()
            for worker in list(self.workers):
                worker.interrupt()


class _Pool:
    """The workers of this process. Each has a thread, which serves one batch after another."""

    def __init__(self) -> None:
        self._offers: queue.SimpleQueue[tuple[_Batch, object]] = queue.SimpleQueue()
        self._lock, self._count, self._spent = threading.Lock(), 0, 0.0

    def helping(self, batch: _Batch) -> ExitStack:
        """Returns a `with` block for a job. If that runs long, workers are offered the others."""
        exits = ExitStack()
        if batch.waiting and not batch.workers:
            timer = threading.Timer(0 if self._count else _SLOW_JOB, self.offer, [batch])
            timer.daemon = True
            with suppress(RuntimeError):  # no thread can be started
                timer.start()
            exits.callback(timer.cancel)
        return exits

    def offer(self, batch: _Batch) -> None:
        wanted = min(thread_count() - 1, len(batch.waiting), _MOST_WORKERS)
        with self._lock, suppress(RuntimeError, OSError):
            self._spent += _USUAL_JOB
            if self._spent + _USUAL_JOB * len(batch.waiting) < _WORTH_STARTING:
                return
            while self._count < wanted:
                threading.Thread(target=self._work, daemon=True).start()
                self._count += 1
            for _ in range(wanted):
                self._offers.put((batch, (dict(os.environ), os.stat(".").st_ino, [*sys.path])))  # noqa: PTH116

    def _work(self) -> None:
        """Serves batches until none comes. Changed variables or paths take a new worker."""
        environment = None
        with suppress(queue.Empty), ExitStack() as exits:
            exits.callback(self._leave)
            process = exits.enter_context(ExitStack())
            while True:
                batch, wanted = self._offers.get(timeout=_IDLE_SECONDS)
                if batch.waiting and wanted != environment:
                    process.close()
                    worker, environment = WorkerProcess(CompileWorker, (), {}), wanted
                    process.callback(worker.stop)
                if batch.waiting:
                    with suppress(Exception):
                        batch.serve(worker)
                del batch  # it holds the graph's weights

    def _leave(self) -> None:
        with self._lock:
            self._count -= 1


class CompileWorker:
    """The service in each worker process."""

    def __init__(self) -> None:
        warnings.simplefilter("error", UserWarning)

    def run(self, job: Callable[[], T]) -> T:
        return job()


def _forget_workers() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_forget_workers)

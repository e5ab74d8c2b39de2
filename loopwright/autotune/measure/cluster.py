"""Measures candidates on the machines of a Dask cluster.

On each machine that fits the target, one Dask worker hosts a remote runner, and any others stay
idle. Each outcome comes back as soon as it is measured. If a runner is lost, only its unfinished
trials go to another.
"""

from __future__ import annotations

import math
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.formatting import counted
from loopwright.autotune.measure.connection import Connection
from loopwright.autotune.measure.executor import Executor, Outcome, Trial
from loopwright.autotune.measure.remote_runner import Hardware, hardware, serve
from loopwright.autotune.measure.task_bundle import TaskBundle
from loopwright.errors import LoopwrightError
from loopwright.runtime.library import valid_threads
from loopwright.target import Target
from loopwright.version import __version__

_TIMEOUT = 10.0  # seconds to wait for the scheduler, for a worker to appear, and past a deadline
_RESTART = 45.0  # seconds to wait after losing the last runner, as Dask may restart it
_LONGEST_REQUEST = 1800.0
_DISCOVER_EVERY = 15.0  # seconds, so that machines can join
_MOST_RUNNERS = 256
_MOST_LOSSES = 3  # a machine is given up after this many, with no trial finished between them


@dataclass(eq=False)
class _Runner:
    """The tuner's handle on one remote runner."""

    machine: str
    address: str
    width: int = 0
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    tasks: set[TaskBundle] = field(default_factory=set)  # the tasks that it has been sent


class ClusterExecutor(Executor):
    """The `Executor` for a cluster. Its runners stay open as long as its `with` block."""

    def __init__(self, cluster: Any, target: Target, threads: int | None, seed: int) -> None:
        super().__init__()
        self._cluster, self._target, self._seed = cluster, target, seed
        self._threads = valid_threads(threads)
        self._runners: dict[str, _Runner] = {}  # by machine
        self._workers: dict[str, Hardware | str] = {}  # by address
        self._losses, self._last_loss = Counter[str](), ""
        self._discovered = -math.inf

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self._dask = Connection(self._cluster, _TIMEOUT)
            exits.callback(self._dask.close)
            self._pool = ThreadPoolExecutor(_MOST_RUNNERS)
            exits.callback(self._pool.shutdown, wait=False, cancel_futures=True)
            exits.callback(self._close_runners)
            self._require_runners()
            self.push(exits.pop_all())
        self.machine = Machine.of(self._target, self._threads)
        return self

    def measure(
        self, task: TaskBundle, trials: Sequence[Trial], until: float
    ) -> Iterator[Outcome | None]:
        """Yields outcomes in order. If all runners are lost, yields what finished, then raises."""
        done: dict[int, Outcome | None] = {}
        given = 0

        def measure_on(runner: _Runner, own: Sequence[int]) -> None:
            with suppress(OSError):
                batch = [trials[n] for n in own]
                done[own[0]] = self._call_on_task(runner, "start", task, batch, until)
                self._losses[runner.machine] = 0
                for n in own[1:]:
                    done[n] = self._call(runner, until, "next_outcome")

        try:
            while waiting := [n for n in range(len(trials)) if n not in done]:
                self._require_runners()
                shares = self._distribute(waiting)
                for _ in self._pool.map(measure_on, shares, shares.values()):
                    while given in done:
                        yield done[given]
                        given += 1
        except LoopwrightError:
            yield from (done.get(n) for n in range(given, len(trials)))
            raise

    def compare(self, task: TaskBundle, recipes: Sequence[Recipe], until: float) -> list[Outcome]:
        for runner in list(self._runners.values()):
            with suppress(OSError):
                return list(self._call_on_task(runner, "compare", task, recipes, until))
        return [Outcome(None)] * len(recipes)

    def _distribute(self, waiting: Sequence[int]) -> dict[_Runner, list[int]]:
        """Deals the trials to the runners in turn, up to the number that each builds at once."""
        runners = list(self._runners.values())
        rounds = range(max(x.width for x in runners))
        turns = (x for n in rounds for x in runners if n < x.width)
        shares: dict[_Runner, list[int]] = {}
        for runner, n in zip(turns, waiting, strict=False):
            shares.setdefault(runner, []).append(n)
        return shares

    def _call_on_task(
        self, runner: _Runner, method: str, task: TaskBundle, items: Sequence[Any], until: float
    ) -> Any:
        if task not in runner.tasks:
            self._call(runner, math.inf, "add_task", id(task), task)
            runner.tasks.add(task)
        left = until - time.monotonic()
        return self._call(runner, until, method, id(task), task.best, items, left)

    def _call(self, runner: _Runner, until: float, *request: Any) -> Any:
        """Returns a runner's answer. If there is none, drops the runner and raises `OSError`."""
        timeout = min(max(until - time.monotonic(), 0) + 6 * _TIMEOUT, _LONGEST_REQUEST)
        try:
            return self._dask.call(runner.address, timeout, serve, runner.key, *request)
        except OSError as error:
            # `_discover` will ask it again, as it may come back at the same address.
            self._runners.pop(runner.machine, None)
            self._workers.pop(runner.address, None)
            self._losses[runner.machine] += 1
            self._last_loss, self._discovered = f"{runner.address}: {error!r}", -math.inf
            raise

    def _require_runners(self) -> None:
        give_up = time.monotonic() + (_RESTART if self._last_loss else _TIMEOUT)
        while not self._runners or time.monotonic() > self._discovered + _DISCOVER_EVERY:
            self._discover()
            if not self._runners:
                if time.monotonic() > give_up or (self._workers and not self._last_loss):
                    raise self._failure(self._lack_of_workers())
                time.sleep(0.2)

    def _lack_of_workers(self) -> str:
        counts = Counter(map(str, self._workers.values()))
        workers = "".join(f"\n  {count} x {what}" for what, count in counts.items())
        threads = f" with {counted(self._threads, 'thread')}" * bool(self._threads)
        has = f"It has:{workers}" if workers else "It has none."
        return f'no worker of the cluster can time "{self._target}"{threads}. {has}'

    def _failure(self, cause: str) -> LoopwrightError:
        loss = f"\n  The trials so far are in the log. The last worker lost was {self._last_loss}"
        return LoopwrightError(cause + loss * bool(self._last_loss))

    def _discover(self) -> None:
        """Lists the workers, and opens a runner on each machine that fits and has none."""
        try:
            present = self._dask.workers()
        except OSError as error:
            raise self._failure(f"the cluster's scheduler does not answer: {error!r}") from error
        answers = zip(present, self._pool.map(self._hardware, present), strict=True)
        self._workers = {address: answer for address, answer in answers if answer}
        fitting = {
            address: x
            for address, x in self._workers.items()
            if isinstance(x, Hardware) and self._losses[x.machine] < _MOST_LOSSES
            if x.version == __version__ and x.can_time(self._target) and x.threads >= self._threads
        }
        self._threads = self._threads or min((x.threads for x in fitting.values()), default=0)
        fresh = {x.machine: at for at, x in fitting.items() if x.machine not in self._runners}
        self._discovered = time.monotonic()
        list(self._pool.map(self._open, fresh, fresh.values()))
        self.width = sum(x.width for x in self._runners.values()) or 1

    def _hardware(self, address: str) -> Hardware | str | None:
        """Returns a worker's hardware, the error from asking for it, or None if it has left.

        The answer is kept, so that a worker that does not respond delays the run only once.
        """
        try:
            return self._workers.get(address) or self._dask.call(address, 6 * _TIMEOUT, hardware)
        except ConnectionError:
            return None
        except Exception as error:  # it may lack Loopwright, or have any other release
            return repr(error)

    def _open(self, machine: str, address: str) -> None:
        gpu, fresh = self._target.gpu, _Runner(machine, address)
        text = f"cuda -arch={gpu.name}" if gpu else self._target.text
        with suppress(OSError):
            fresh.width = self._call(fresh, 0, "open", text, self._threads, self._seed)
            self._runners[machine] = fresh

    def _close_runners(self) -> None:
        def close(runner: _Runner) -> None:
            with suppress(OSError):  # one that cannot be reached closes itself in time
                self._dask.call(runner.address, _TIMEOUT, serve, runner.key, "close")

        list(self._pool.map(close, list(self._runners.values())))

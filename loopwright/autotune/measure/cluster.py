"""Measures recipes on the machines of a Dask cluster.

One worker of each machine whose hardware fits is a *station*, and any others there stand by. Each
outcome comes back as it is measured, so a station that is lost owes only what it had not finished,
and that goes to another.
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
from loopwright.autotune.measure import remote_runner as station
from loopwright.autotune.measure import task_bundle as parcel
from loopwright.autotune.measure.connection import Connection
from loopwright.autotune.measure.executor import Assignment, Outcome
from loopwright.autotune.search.job import Trial
from loopwright.errors import LoopwrightError
from loopwright.runtime.library import valid_threads
from loopwright.target import Target
from loopwright.version import __version__

_PATIENCE = 10.0  # seconds to wait for the scheduler, for a worker to appear, and past a deadline
_RESTART = 45.0  # seconds to wait after losing the last station, as its nanny may bring it back
_LONGEST_REQUEST = 1800.0
_SURVEY_EVERY = 15.0  # seconds, so that machines can join
_MOST_STATIONS = 256
_MOST_LOSSES = 3  # of one machine with no trial finished between them, before it is given up


class _LostError(Exception):
    """A station did not answer."""


@dataclass(eq=False)
class _Station:
    machine: str
    address: str
    width: int = 0
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    jobs: set[int] = field(default_factory=set)  # those that it has learnt


class ClusterExecutor:
    """An `Executor` whose stations are open as long as its `with` block."""

    def __init__(self, cluster: Any, target: Target, threads: int | None, seed: int) -> None:
        self._cluster, self._target, self._seed = cluster, target, seed
        self._threads = valid_threads(threads)
        self._stations: dict[str, _Station] = {}  # by machine
        self._workers: dict[str, station.Hardware | str] = {}  # by address
        self._losses, self._last_loss = Counter[str](), ""
        self._jobs: dict[Assignment, tuple[int, str, dict[str, Any]]] = {}
        self._surveyed = -math.inf

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self._dask = Connection(self._cluster, _PATIENCE)
            exits.callback(self._dask.close)
            self._pool = ThreadPoolExecutor(_MOST_STATIONS)
            exits.callback(self._pool.shutdown, wait=False, cancel_futures=True)
            exits.callback(self._close_stations)
            self._require_stations()
            self._exits = exits.pop_all()
        self.machine = Machine.of(self._target, self._threads)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def width(self) -> int:
        return sum(x.width for x in self._stations.values()) or 1

    def prepare(self, job: Assignment) -> None:
        if job not in self._jobs:
            inputs = parcel.numbered(job.program, job.inputs)
            self._jobs[job] = len(self._jobs), job.program.to_json(), inputs

    def measure(
        self, job: Assignment, trials: Sequence[Trial], until: float
    ) -> Iterator[Outcome | None]:
        """If the cluster fails as a whole, that is raised once the finished trials are given."""
        done: dict[int, Outcome | None] = {}
        given = 0
        try:
            while waiting := [n for n in range(len(trials)) if n not in done]:
                self._require_stations()
                shares = self._shares(waiting)
                running = [
                    self._pool.submit(self._work, x, job, own, trials, until, done)
                    for x, own in shares
                ]
                for future in running:
                    future.result()
                    while given in done:
                        yield done[given]
                        given += 1
        except LoopwrightError:
            yield from (done.get(n) for n in range(given, len(trials)))
            raise

    def compare(self, job: Assignment, recipes: Sequence[Recipe], until: float) -> list[Outcome]:
        for chosen in list(self._stations.values()):
            with suppress(_LostError):
                outcomes: list[Outcome] = self._ask_about(chosen, "compare", job, recipes, until)
                return outcomes
        return [Outcome(None)] * len(recipes)

    def _shares(self, waiting: Sequence[int]) -> list[tuple[_Station, list[int]]]:
        """The stations take turns, each until it has as many as it builds at once."""
        stations = list(self._stations.values())
        turns = (
            x
            for level in range(max(x.width for x in stations))
            for x in stations
            if level < x.width
        )
        shares: dict[_Station, list[int]] = {}
        for chosen, n in zip(turns, waiting, strict=False):
            shares.setdefault(chosen, []).append(n)
        return list(shares.items())

    def _work(
        self,
        chosen: _Station,
        job: Assignment,
        own: Sequence[int],
        trials: Sequence[Trial],
        until: float,
        done: dict[int, Outcome | None],
    ) -> None:
        with suppress(_LostError):
            done[own[0]] = self._ask_about(chosen, "begin", job, [trials[n] for n in own], until)
            self._losses[chosen.machine] = 0
            for n in own[1:]:
                done[n] = self._ask(chosen, until, "proceed")

    def _ask_about(
        self, chosen: _Station, method: str, job: Assignment, items: Sequence[Any], until: float
    ) -> Any:
        self.prepare(job)
        number, *description = self._jobs[job]
        if number not in chosen.jobs:
            self._ask(chosen, math.inf, "learn", number, *description)
            chosen.jobs.add(number)
        return self._ask(chosen, until, method, number, job.best, items, until - time.monotonic())

    def _ask(self, chosen: _Station, until: float, *request: Any) -> Any:
        timeout = min(max(until - time.monotonic(), 0) + 6 * _PATIENCE, _LONGEST_REQUEST)
        try:
            return self._dask.call(chosen.address, timeout, station.serve, chosen.key, *request)
        except OSError as error:
            # The next survey asks it again, as it may come back at the same address.
            self._stations.pop(chosen.machine, None)
            self._workers.pop(chosen.address, None)
            self._losses[chosen.machine] += 1
            self._last_loss, self._surveyed = f"{chosen.address}: {error!r}", -math.inf
            raise _LostError from None

    def _require_stations(self) -> None:
        give_up = time.monotonic() + (_RESTART if self._last_loss else _PATIENCE)
        while not self._stations or time.monotonic() > self._surveyed + _SURVEY_EVERY:
            self._survey()
            if not self._stations:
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

    def _survey(self) -> None:
        """Opens a station on each machine that fits and has none."""
        try:
            present = self._dask.workers()
        except OSError as error:
            raise self._failure(f"the cluster's scheduler does not answer: {error!r}") from error
        answers = zip(present, self._pool.map(self._hardware, present), strict=True)
        self._workers = {address: answer for address, answer in answers if answer}
        fitting = {
            address: x
            for address, x in self._workers.items()
            if isinstance(x, station.Hardware) and self._losses[x.machine] < _MOST_LOSSES
            if x.version == __version__ and x.can_time(self._target) and x.threads >= self._threads
        }
        self._threads = self._threads or min((x.threads for x in fitting.values()), default=0)
        fresh = {x.machine: at for at, x in fitting.items() if x.machine not in self._stations}
        self._surveyed = time.monotonic()
        list(self._pool.map(self._open, fresh, fresh.values()))

    def _hardware(self, address: str) -> station.Hardware | str | None:
        """Or why it does not say, or None if it has left. Asking once, a mute one delays once."""
        try:
            return self._workers.get(address) or self._dask.call(
                address, 6 * _PATIENCE, station.hardware
            )
        except ConnectionError:
            return None
        except Exception as error:  # it may lack Loopwright, or have any other release
            return repr(error)

    def _open(self, machine: str, address: str) -> None:
        gpu, fresh = self._target.gpu, _Station(machine, address)
        text = f"cuda -arch={gpu.name}" if gpu else self._target.text
        with suppress(_LostError):
            fresh.width = self._ask(fresh, 0, "open", text, self._threads, self._seed)
            self._stations[machine] = fresh

    def _close_stations(self) -> None:
        def close(chosen: _Station) -> None:
            with suppress(OSError):  # one that cannot be reached closes itself in time
                self._dask.call(chosen.address, _PATIENCE, station.serve, chosen.key, "close")

        list(self._pool.map(close, list(self._stations.values())))

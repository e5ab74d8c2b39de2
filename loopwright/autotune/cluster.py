"""Measures recipes on the machines of a Dask cluster.

One worker of each machine whose hardware fits is a *station*, and any others there stand by. Each
outcome comes back as it is measured, so a station that is lost owes only what it had not finished,
and that goes to another.
"""

from __future__ import annotations

import asyncio
import math
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from loopwright import __version__
from loopwright.autotune import parcel, station
from loopwright.autotune.executor import Assignment, Outcome
from loopwright.autotune.job import Trial
from loopwright.autotune.machine import Machine
from loopwright.autotune.recipe import Recipe
from loopwright.errors import LoopwrightError
from loopwright.runtime.library import valid_threads
from loopwright.target import Target

_PATIENCE = 10.0  # seconds to wait for the scheduler, for a worker to appear, and past a deadline
_LONGEST_REQUEST = 1800.0
_SURVEY_EVERY = 15.0  # seconds, so that machines can join
_MOST_STATIONS = 256


class _LostError(Exception):
    """A station did not answer."""


@dataclass(eq=False)
class _Station:
    address: str
    width: int
    jobs: set[int] = field(default_factory=set)  # those that it has learnt


class ClusterExecutor:
    """`cluster` is a scheduler's address, a client, or a cluster object such as `LocalCluster`."""

    def __init__(self, cluster: Any, target: Target, threads: int | None, seed: int) -> None:
        self._cluster, self._target, self._seed = cluster, target, seed
        self._threads, self._run = valid_threads(threads), uuid.uuid4().hex
        self._stations: dict[str, _Station] = {}  # by machine
        self._lost: set[str] = set()
        self._jobs: dict[Assignment, tuple[int, str, dict[str, Any]]] = {}
        self._surveyed = -math.inf

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self._client = _connected(self._cluster, exits)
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
                        yield done[(given := given + 1) - 1]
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
            for n in own[1:]:
                done[n] = self._ask(chosen.address, until, "proceed")

    def _ask_about(
        self, chosen: _Station, method: str, job: Assignment, items: Sequence[Any], until: float
    ) -> Any:
        self.prepare(job)
        number, *description = self._jobs[job]
        if number not in chosen.jobs:
            self._ask(chosen.address, math.inf, "learn", number, *description)
            chosen.jobs.add(number)
        return self._ask(
            chosen.address, until, method, number, job.best, items, until - time.monotonic()
        )

    def _ask(self, address: str, until: float, *request: Any) -> Any:
        timeout = min(max(until - time.monotonic(), 0) + 6 * _PATIENCE, _LONGEST_REQUEST)
        try:
            return self._on_workers([address], timeout, station.serve, self._run, *request)[address]
        except (OSError, KeyError):  # which has timeouts and closed connections
            self._lost.add(address)
            self._surveyed = -math.inf
            for machine, lost in list(self._stations.items()):
                if lost.address == address:
                    self._stations.pop(machine, None)
            raise _LostError from None

    def _on_workers(
        self, addresses: Sequence[str] | None, timeout: float, *call: Any, **options: Any
    ) -> Any:
        """Unlike a task, this goes to just those workers.

        The scheduler knows at once if one has gone, yet would try to reach it for half a minute.
        """

        async def run() -> Any:
            answer = asyncio.ensure_future(self._client.run(*call, workers=addresses, **options))
            try:
                while not (await asyncio.wait([answer], timeout=1))[0]:
                    if addresses and not await self._client.nthreads(addresses):
                        raise ConnectionError("the worker has left")
                return answer.result()
            finally:
                answer.cancel()

        return self._client.sync(run, callback_timeout=timeout)

    def _require_stations(self) -> None:
        give_up, seen = time.monotonic() + _PATIENCE, Counter[str]()
        while not self._stations or time.monotonic() > self._surveyed + _SURVEY_EVERY:
            seen = self._survey()
            if not self._stations and (time.monotonic() > give_up or (seen and not self._lost)):
                workers = "".join(f"\n  {count} x {what}" for what, count in seen.items())
                threads = f" with {self._threads} threads" * bool(self._threads)
                raise LoopwrightError(
                    f'no worker of the cluster can time "{self._target}"{threads}. '
                    f"{'The trials so far are in the log. ' * bool(self._lost)}"
                    f"It has{f':{workers}' if seen else ' none.'}"
                )
            time.sleep(0.2 * (not self._stations))

    def _survey(self) -> Counter[str]:
        """Opens a station on each machine that fits and has none, and describes all the workers."""
        self._surveyed = time.monotonic()
        try:
            answers = self._on_workers(None, 6 * _PATIENCE, station.hardware, on_error="return")
        except (OSError, RuntimeError) as error:
            raise LoopwrightError(f"the cluster's scheduler does not answer: {error!r}") from error
        fitting = {
            address: x
            for address, x in answers.items()
            if isinstance(x, station.Hardware) and address not in self._lost
            if x.version == __version__ and x.can_time(self._target) and x.threads >= self._threads
        }
        self._threads = self._threads or min((x.threads for x in fitting.values()), default=0)
        fresh = {
            x.machine: address
            for address, x in sorted(fitting.items())
            if x.machine not in self._stations
        }
        list(self._pool.map(self._open, fresh, fresh.values()))
        return Counter(
            str(x) if isinstance(x, station.Hardware) else repr(x) for x in answers.values()
        )

    def _open(self, machine: str, address: str) -> None:
        gpu = self._target.gpu
        text = f"cuda -arch={gpu.name}" if gpu else self._target.text
        with suppress(_LostError):
            self._stations[machine] = _Station(
                address, self._ask(address, 0, "open", text, self._threads, self._seed)
            )

    def _close_stations(self) -> None:
        with suppress(OSError, RuntimeError):
            addresses = [x.address for x in self._stations.values()]
            self._on_workers(
                addresses, _PATIENCE, station.serve, self._run, "close", on_error="ignore"
            )


def _connected(cluster: Any, exits: ExitStack) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise LoopwrightError(
            "tuning on a cluster needs Dask. Run pip install 'loopwright[cluster]'."
        ) from error
    if isinstance(cluster, Client):
        return cluster
    if not (isinstance(cluster, str) and cluster) and not hasattr(cluster, "scheduler_address"):
        raise LoopwrightError(
            'cluster must be a Dask client or an address such as "tcp://host:8786", '
            f"got {cluster!r}."
        )
    try:
        client = Client(cluster, timeout=_PATIENCE, set_as_default=False)  # type: ignore[no-untyped-call]
        return exits.enter_context(client)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise LoopwrightError(f"cannot reach the cluster at {cluster}: {error}") from error

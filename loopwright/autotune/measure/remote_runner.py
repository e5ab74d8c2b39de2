"""A machine's end of tuning on a cluster: the local executor, inside a Dask worker.

Candidates still run in processes of their own, so one that crashes does not take the worker down.
"""

from __future__ import annotations

import asyncio
import math
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.measure import task_bundle as parcel
from loopwright.autotune.measure.executor import LocalExecutor, Outcome
from loopwright.autotune.search.job import Trial
from loopwright.driver.inputs import Given
from loopwright.files import writing_temporaries
from loopwright.ir.program import Program
from loopwright.target import Target, gpus
from loopwright.target.target import are_alike
from loopwright.version import __version__

_IDLE_SECONDS = 600.0  # after which the tuner is taken to be gone
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # which containers on one machine share

_stations: dict[str, _Station] = {}  # by the key that the tuner opened each with


class Hardware(NamedTuple):
    """What a worker says of itself. Its text names the targets that it can time."""

    machine: str
    version: str
    cpu: str  # its key as a target
    features: frozenset[str]
    gpu: str | None
    threads: int

    def can_time(self, target: Target) -> bool:
        """A generic level stands for any CPU that has its instructions and no wider vectors."""
        if target.gpu:
            return self.gpu == target.key
        is_alike = target.cpu.is_generic and are_alike(self.cpu, target.key)
        return (is_alike or self.cpu == target.key) and target.cpu.vector_features <= self.features

    def __str__(self) -> str:
        arch, name, _ = self.cpu.split()
        gpu = f' and "cuda -arch={self.gpu.split()[1]}"' if self.gpu else ""
        cpu = f'"llvm -mtriple={arch}-linux-gnu -mcpu={name}"'
        return f"{cpu}{gpu}, {self.threads} threads, Loopwright {self.version}"


def hardware() -> Hardware:
    own = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
    host, gpu = Machine.of("llvm"), Target("cuda").key if gpus.present() else None
    machine = os.environ.get("LOOPWRIGHT_MACHINE") or own
    return Hardware(
        machine, __version__, host.target.key, host.target.cpu.vector_features, gpu, host.threads
    )


async def serve(key: str, method: str, *args: Any) -> Any:
    """The work leaves the worker's event loop free, which must go on answering the scheduler."""
    return await asyncio.to_thread(_serve, key, method, *args)


def _serve(key: str, method: str, *args: Any) -> Any:
    if method == "open":
        _stations[key] = _Station(key, *args)
        return _stations[key].executor.width
    if method == "close":
        return _stations.pop(key).close() if key in _stations else None
    if key not in _stations:
        raise ConnectionError("the worker has started afresh, or was idle for too long")
    return _stations[key].serve(method, *args)


@dataclass(eq=False)
class _Assignment:
    program: Program
    inputs: Given
    best: float = math.inf


class _Station:
    """Deadlines come as seconds from now, since the tuner has another clock."""

    def __init__(self, key: str, target: str, threads: int, seed: int) -> None:
        self._key, self._exits = key, ExitStack()
        self.executor = self._exits.enter_context(LocalExecutor(Machine.of(target, threads), seed))
        self._jobs: dict[int, _Assignment] = {}
        self._outcomes: Iterator[Outcome | None] = iter(())
        self._timer = self._countdown()
        name = f"loopwright-{hardware().machine.encode().hex()[:80]}-{os.getuid()}.lock"
        with writing_temporaries():
            self._turn = filelock.FileLock(Path(tempfile.gettempdir()) / name)

    def serve(self, method: str, *args: Any) -> Any:
        """Other runs on this machine wait, so that nothing disturbs a timing."""
        self._timer.cancel()
        try:
            with self._turn:
                return getattr(self, method)(*args)
        finally:
            self._timer = self._countdown()

    def learn(self, job: int, text: str, inputs: Mapping[str, Any]) -> None:
        program = Program.from_json(text)
        self._jobs[job] = _Assignment(program, parcel.named(program, inputs))

    def begin(
        self, job: int, best: float, trials: Sequence[Trial], seconds: float
    ) -> Outcome | None:
        """Builds the trials, and gives the outcome of the first. `proceed` gives each other's."""
        self._jobs[job].best = best
        self._outcomes = self.executor.measure(self._jobs[job], trials, time.monotonic() + seconds)
        return self.proceed()

    def proceed(self) -> Outcome | None:
        return next(self._outcomes)

    def compare(
        self, job: int, best: float, recipes: Sequence[Recipe], seconds: float
    ) -> list[Outcome]:
        self._jobs[job].best = best
        return self.executor.compare(self._jobs[job], recipes, time.monotonic() + seconds)

    def close(self) -> None:
        self._timer.cancel()
        self._exits.close()

    def _countdown(self) -> threading.Timer:
        timer = threading.Timer(_IDLE_SECONDS, _serve, (self._key, "close"))
        timer.daemon = True
        timer.start()
        return timer

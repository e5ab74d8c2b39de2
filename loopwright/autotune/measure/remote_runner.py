"""The remote runner: a `LocalExecutor` inside a Dask worker, which measures for a distant tuner.

Candidates still run in processes of their own, so a crash does not take the Dask worker down.
"""

from __future__ import annotations

import asyncio
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.measure.executor import LocalExecutor, Outcome, Trial
from loopwright.autotune.measure.task_bundle import TaskBundle
from loopwright.files import writing_temporaries
from loopwright.target import Target, gpus
from loopwright.target.target import are_alike
from loopwright.version import __version__

_IDLE_SECONDS = 600.0  # with no request, after which a runner assumes that the tuner is gone
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the same in all containers on a machine

_runners: dict[str, _Runner] = {}  # by the key that the tuner opened each with


class Hardware(NamedTuple):
    """A Dask worker's description of its machine. `str` gives the targets that it can time."""

    machine: str
    version: str
    cpu: str  # the `key` of its target
    features: frozenset[str]
    gpu: str | None
    threads: int

    def can_time(self, target: Target) -> bool:
        """Whether this machine can time code for `target`: it has that GPU, or that CPU model.

        For a generic CPU target, any model with its instructions and vector width will do.
        """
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
    features = host.target.cpu.vector_features
    return Hardware(machine, __version__, host.target.key, features, gpu, host.threads)


async def serve(key: str, method: str, *args: Any) -> Any:
    """Calls a method of the runner `key`, in a thread so that Dask's event loop stays free."""
    return await asyncio.to_thread(_serve, key, method, *args)


def _serve(key: str, method: str, *args: Any) -> Any:
    if method == "open":
        _runners[key] = _Runner(key, *args)
        return _runners[key].executor.width
    if method == "close":
        return _runners.pop(key).close() if key in _runners else None
    if key not in _runners:
        raise ConnectionError("the worker has started afresh, or was idle for too long")
    return _runners[key].serve(method, *args)


class _Runner:
    """Serves one tuning run. A deadline arrives as the seconds `left`, since the clocks differ."""

    def __init__(self, key: str, target: str, threads: int, seed: int) -> None:
        self._key = key
        self.executor = LocalExecutor(Machine.of(target, threads), seed).__enter__()  # see `close`
        self._tasks: dict[int, TaskBundle] = {}
        self._outcomes: Iterator[Outcome | None] = iter(())
        self._timer = self._start_idle_timer()
        name = f"loopwright-{hardware().machine.encode().hex()[:80]}-{os.getuid()}.lock"
        with writing_temporaries():
            self._lock = filelock.FileLock(Path(tempfile.gettempdir()) / name)

    def serve(self, method: str, *args: Any) -> Any:
        """Calls a method under a lock for the whole machine, so that no other run disturbs it."""
        self._timer.cancel()
        try:
            with self._lock:
                return getattr(self, method)(*args)
        finally:
            self._timer = self._start_idle_timer()

    def add_task(self, task: int, bundle: TaskBundle) -> None:
        self._tasks[task] = bundle

    def start(self, task: int, best: float, trials: list[Trial], left: float) -> Outcome | None:
        """Builds the trials and measures the first. Each `next_outcome` measures one more."""
        self._tasks[task].best = best
        self._outcomes = self.executor.measure(self._tasks[task], trials, time.monotonic() + left)
        return self.next_outcome()

    def next_outcome(self) -> Outcome | None:
        return next(self._outcomes)

    def compare(self, task: int, best: float, recipes: list[Recipe], left: float) -> list[Outcome]:
        self._tasks[task].best = best
        return self.executor.compare(self._tasks[task], recipes, time.monotonic() + left)

    def close(self) -> None:
        self._timer.cancel()
        self.executor.close()

    def _start_idle_timer(self) -> threading.Timer:
        timer = threading.Timer(_IDLE_SECONDS, _serve, (self._key, "close"))
        timer.daemon = True
        timer.start()
        return timer

"""Measures traces in worker processes on this machine. Builds run together, and timings alone."""

from __future__ import annotations

import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from loopwright.autotune.machine import Machine
from loopwright.driver.case import Case
from loopwright.ir.program import Program
from loopwright.schedule.trace import Step

PROGRAM_FILE, CASE_FILE = "program.json", "case.npz"

_MOST_WORKERS = 8
_BUILD_SECONDS = 60.0
_BUILDS_PER_WORKER = 400  # LLVM keeps a little memory from each
_SLOW = 1.5  # times the best, from where one timing is enough


class Outcome(NamedTuple):
    seconds: float | None
    error: str | None = None


class _TrialError(Exception):
    pass


class _Worker:
    """A process that is started when it is needed, and again after it has died."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        self._folder, self._machine = folder, machine
        self._process: subprocess.Popen[bytes] | None = None
        self.builds = 0

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            home = str(Path(__file__).parents[2])
            paths = [path for path in sys.path if path] + [home]
            settings = {
                "LOOPWRIGHT_NUM_THREADS": str(self._machine.threads),
                "OPENBLAS_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join(paths),
            }
            module = ["-P", "-m", "loopwright.autotune.worker"]
            with (self._folder / f"errors{id(self)}").open("wb") as errors:
                self._process = subprocess.Popen(
                    [sys.executable, *module, str(self._folder), self._machine.target.text],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=os.environ | settings,
                    start_new_session=True,  # Ctrl-C is for the tuner, which then stops this
                )
        return self._process

    def send(self, *request: Any) -> None:
        pipe = self.start().stdin
        assert pipe
        with suppress(BrokenPipeError):  # `receive` finds out why
            pipe.write(json.dumps(request).encode() + b"\n")
            pipe.flush()

    def receive(self, timeout: float) -> Any:
        process = self.start()
        assert process.stdout
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        if not poller.poll(timeout * 1000):
            self.stop()
            raise _TrialError(f"timed out after {timeout:.1f} s")
        if not (line := process.stdout.readline()).endswith(b"\n"):
            code = process.wait()
            self.stop()
            said = (self._folder / f"errors{id(self)}").read_text(errors="replace").strip()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise _TrialError(f"crashed: {cause}. {said[-300:]}".strip())
        answer = json.loads(line)
        if "error" in answer:
            raise _TrialError(answer["error"])
        return answer["value"]

    def ask(self, timeout: float, *request: Any) -> Any:
        self.send(*request)
        return self.receive(timeout)

    def stop(self) -> None:
        if process := self._process:
            self._process, self.builds = None, 0
            with suppress(BrokenPipeError), process:
                process.kill()


class LocalExecutor:
    def __init__(self, program: Program, machine: Machine, seed: int) -> None:
        self._program, self._machine, self._seed = program, machine, seed
        self.width = min(machine.threads, _MOST_WORKERS)  # how many traces `measure` takes

    def __enter__(self) -> Self:
        self._temporary = tempfile.TemporaryDirectory(prefix="loopwright-")
        folder = Path(self._temporary.name)
        self._workers = [_Worker(folder, self._machine) for _ in range(self.width)]
        try:
            (folder / PROGRAM_FILE).write_text(self._program.to_json())
            for worker in self._workers:
                worker.start()
            Case.of(self._program, None, self._seed).save(folder / CASE_FILE)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()
        self._temporary.cleanup()

    def measure(
        self, traces: Sequence[list[Step]], expected: float, best: float
    ) -> Iterator[Outcome]:
        """Builds, checks and times each trace. `expected` sets how long one may run."""
        failures = self._build(traces, slot=0)
        limit = _run_limit(expected)
        for worker, failure in zip(self._workers, failures, strict=False):
            try:
                if failure:
                    raise failure
                first = worker.ask(limit, "check", 0)
                is_hopeless = first > 0.1 and first > 2 * _SLOW * best
                yield Outcome(
                    first if is_hopeless else worker.ask(limit, "time", 0, min(_SLOW * best, 1e9))
                )
            except _TrialError as error:
                yield Outcome(None, str(error))

    def compare(
        self, traces: Sequence[list[Step]], expected: float, until: float
    ) -> list[float | None]:
        """Times traces in turn, round after round, so that they all meet the same noise."""
        times: dict[int, list[float]] = {}
        for start in range(0, len(traces), self.width):
            failures = self._build(traces[start : start + self.width], slot=start)
            times.update((start + n, []) for n, failure in enumerate(failures) if not failure)
        limit, step = _run_limit(expected), "check"
        for _ in range(16):
            began = time.monotonic()
            for n in list(times):
                worker, slot = self._workers[n % self.width], n - n % self.width
                try:
                    if step == "check":
                        worker.ask(limit, "check", slot)
                    times[n].append(worker.ask(limit, "time", slot, 1e9))
                except _TrialError:
                    del times[n]
            step = "time"
            if 2 * time.monotonic() - began > until:
                break
        return [statistics.median(times[n]) if n in times else None for n in range(len(traces))]

    def _build(self, traces: Sequence[list[Step]], slot: int) -> list[_TrialError | None]:
        busy = self._workers[: len(traces)]
        for worker, trace in zip(busy, traces, strict=True):
            if worker.builds >= _BUILDS_PER_WORKER and not slot:
                worker.stop()
            worker.builds += 1
            worker.send("build", slot, trace)
        failures: list[_TrialError | None] = []
        for worker in busy:
            try:
                failures.append(worker.receive(_BUILD_SECONDS))
            except _TrialError as error:
                failures.append(error)
        return failures


def _run_limit(expected: float) -> float:
    return 5 + 100 * expected

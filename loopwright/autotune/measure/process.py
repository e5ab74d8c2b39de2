"""The tuner's end of a worker process."""

from __future__ import annotations

import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from loopwright.autotune.analysis.machine import Machine
from loopwright.codegen.llvm.jit import unpinned
from loopwright.files import writing_temporaries


class TrialError(Exception):
    """A candidate raised, crashed, hung or answered wrongly."""


class OutOfTimeError(TrialError):
    """The budget ended first, which says nothing about the candidate."""


def worker_environment() -> dict[str, str]:
    """For a process that must import what this one does."""
    paths = [*filter(None, sys.path), str(Path(__file__).parents[3])]
    return os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}


class WorkerProcess:
    """It is started when it is needed, and again after it has died."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        self._errors, self._machine = folder / f"errors{id(self)}", machine
        self._process: subprocess.Popen[bytes] | None = None
        self._is_retired = False
        self.builds = 0
        self.slots: set[int] = set()  # those that hold a candidate

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            settings = {
                "LOOPWRIGHT_NUM_THREADS": str(self._machine.threads),
                "LOOPWRIGHT_CACHE_MB": "0",  # or candidates would push out what is of use
            }
            module = ["-P", "-m", "loopwright.autotune.measure.worker"]
            with writing_temporaries():
                errors = self._errors.open("wb")
            with errors, unpinned():
                self._process = subprocess.Popen(
                    [sys.executable, *module, self._machine.target.text],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=worker_environment() | settings,
                    start_new_session=True,  # Ctrl-C is for the tuner, which then stops this
                )
        return self._process

    def send(self, *request: Any) -> None:
        pipe = self.start().stdin
        assert pipe
        with suppress(BrokenPipeError):  # `receive` finds out why
            pipe.write(json.dumps(request).encode() + b"\n")
            pipe.flush()

    def receive(self, timeout: float, until: float) -> Any:
        """Passing `timeout` is the candidate's fault, and passing `until` is not."""
        process = self._process
        assert process and process.stdout
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        wait = max(min(timeout, until - time.monotonic()), 0)
        if not poller.poll(None if wait == math.inf else wait * 1000):
            self.stop()
            raise (
                TrialError(f"timed out: it ran for over {timeout:.1f} s")
                if wait == timeout
                else OutOfTimeError
            )
        if not (line := process.stdout.readline()).endswith(b"\n"):
            code = process.wait()
            self.stop()
            said = self._errors.read_text(errors="replace").strip()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise TrialError(f"crashed: {cause}. {said[-300:]}".strip())
        answer = json.loads(line)
        if "error" in answer:
            raise TrialError(answer["error"])
        return answer["value"]

    def ask(self, timeout: float, until: float, *request: Any) -> Any:
        if self._is_retired or time.monotonic() > until:
            raise OutOfTimeError
        self.send(*request)
        return self.receive(timeout, until)

    def retire(self) -> None:
        """Makes a request that another thread is waiting on fail, and any later one."""
        self._is_retired = True
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        if process := self._process:
            self._process, self.builds, self.slots = None, 0, set()
            with suppress(BrokenPipeError), process:
                process.kill()

"""Compiles kernels on the other cores, from the last back, as this process starts at the first.

The processes share nothing with it but the cache of compiled code, so whatever they do not finish
is simply not found there. Each runs this module on a list of programs.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from loopwright import cache
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.records import Log
from loopwright.autotune.measure.process import worker_environment
from loopwright.autotune.search.picking import Picker
from loopwright.codegen.llvm import jit, machine
from loopwright.graph.compile.kernels import Kernels
from loopwright.ir import Program
from loopwright.target import Target

_PATIENCE = 1.5  # seconds of compiling, before it is worth starting a process
_KERNELS_EACH = 4  # at least
_MOST = 7


class Crew:
    """`settings` are the target, the path of the log, the threads and whether to be exact."""

    def __init__(self, programs: Sequence[Program], settings: Sequence[Any]) -> None:
        self._waiting, self._settings = {x.key: x for x in programs}, settings
        self._start: float | None = time.monotonic()
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def advance(self, program: Program) -> None:
        """This process has compiled `program`."""
        self._waiting.pop(program.key, None)
        if self._start is not None and time.monotonic() - self._start > _PATIENCE:
            self._start = None
            with suppress(OSError):
                self._hire()

    def _hire(self) -> None:
        waiting = list(self._waiting.values())[:0:-1]  # but for the one that this process does next
        count = min(Machine.of("llvm").threads - 1, len(waiting) // _KERNELS_EACH, _MOST)
        for share in (waiting[n::count] for n in range(count if cache.is_on() else 0)):
            programs = [x.to_json(False) for x in share]
            with tempfile.TemporaryFile("w+") as file, jit.unpinned():
                json.dump([self._settings, programs], file)
                file.seek(0)
                command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
                self._processes.append(
                    subprocess.Popen(
                        command, stdin=file, stdout=quiet, stderr=quiet, env=worker_environment()
                    )
                )


def _work() -> None:
    (text, log, threads, exact), programs = json.load(sys.stdin)
    target = Target(text)
    kernels = Kernels(target, Picker(target, Log(log), threads, exact, False))
    for program in map(Program.from_json, programs):
        for artifact, variant in zip(kernels.artifacts(program)[1], target.variants, strict=True):
            machine.compile_kernel(artifact.kernel.source, variant)


if __name__ == "__main__":
    _work()

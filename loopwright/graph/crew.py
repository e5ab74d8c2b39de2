"""Compiles kernels on the other cores, from the last back, as this process starts at the first.

The processes share nothing with it but the cache of compiled code, so whatever they do not finish
is simply not found there. Each runs `python -m loopwright.graph.crew` on a list of programs.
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
from loopwright.autotune.machine import Machine
from loopwright.autotune.picking import Picker
from loopwright.autotune.process import worker_environment
from loopwright.autotune.records import Log
from loopwright.codegen.llvm import machine
from loopwright.graph.fusion import Group
from loopwright.graph.kernels import Kernels
from loopwright.graph.node import type_of
from loopwright.graph.programs import define
from loopwright.ir import Program
from loopwright.target import Target

_PATIENCE = 1.5  # seconds of compiling, before it is worth starting a process
_KERNELS_EACH = 4  # at least
_MOST = 7


class Crew:
    """`settings` are the target, the path of the log, the threads and whether to be exact."""

    def __init__(self, groups: Sequence[Group], settings: Sequence[Any]) -> None:
        self._groups, self._settings, self._done = groups, settings, 0
        self._start: float | None = time.monotonic()
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def advance(self) -> None:
        """This process has finished one more of the groups."""
        self._done += 1
        if self._start is not None and time.monotonic() - self._start > _PATIENCE:
            self._start = None
            with suppress(OSError):
                self._hire()

    def _hire(self) -> None:
        firsts = {_outline(x): n for n, x in reversed(list(enumerate(self._groups)))}
        waiting = sorted((n for n in firsts.values() if n > self._done), reverse=True)
        count = min(Machine.of("llvm").threads - 1, len(waiting) // _KERNELS_EACH, _MOST)
        is_for_cpu = not Target(self._settings[0]).gpu
        for share in (waiting[n::count] for n in range(count if cache.is_on() else 0)):
            programs = [define(self._groups[n], is_for_cpu).program.to_json(False) for n in share]
            with tempfile.TemporaryFile("w+") as file:
                json.dump([self._settings, programs], file)
                file.seek(0)
                command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
                self._processes.append(
                    subprocess.Popen(
                        command, stdin=file, stdout=quiet, stderr=quiet, env=worker_environment()
                    )
                )


def _outline(group: Group) -> tuple[Any, ...]:
    """Groups that differ in this are different programs, and it is quick to find."""
    return tuple((x.primitive, type_of(x)) for x in group.nodes), *map(type_of, group.inputs)


def _work() -> None:
    (text, log, threads, exact), programs = json.load(sys.stdin)
    target = Target(text)
    kernels = Kernels(target, Picker(target, Log(log), threads, exact, False))
    for program in map(Program.from_json, programs):
        for blueprint, variant in zip(kernels.blueprints(program)[1], target.variants, strict=True):
            machine.compile_kernel(blueprint.kernel.source, variant)


if __name__ == "__main__":
    _work()

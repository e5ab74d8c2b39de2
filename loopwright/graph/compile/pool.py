"""Compiles a graph's kernels in worker processes, when compiling takes long enough to repay them.

The main process goes through the kernels from the first, and the workers from the last. They share
only the disk cache, so the main process simply compiles whatever the workers have not finished.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from loopwright import cache
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.database.records import Log
from loopwright.autotune.measure.pool import WorkerProcess, worker_pool
from loopwright.autotune.search.picking import Picker
from loopwright.autotune.search.versions import Point
from loopwright.codegen.llvm import machine
from loopwright.errors import LoopwrightError
from loopwright.graph.compile.kernels import KernelCompiler, Likely
from loopwright.ir import Program
from loopwright.target import Target

_DELAY = 1.5  # seconds of compiling before workers are worth starting
_FEWEST_KERNELS = 4  # for each worker
_MOST_WORKERS = 7


class CompilePool(ExitStack):
    """Compiles `programs` ahead, in a `with` block. `settings` are `CompileWorker`'s arguments."""

    def __init__(
        self, programs: Sequence[Program], likely: Likely, settings: Sequence[object]
    ) -> None:
        super().__init__()
        self._likely = likely
        self._waiting, self._settings = {x.key: x for x in programs}, settings
        self._start: float | None = time.monotonic()
        self._workers: list[WorkerProcess] = []

    def advance(self, program: Program) -> None:
        """Notes that the main process has compiled `program`, and starts workers if it is time."""
        self._waiting.pop(program.key, None)
        if self._start is not None and time.monotonic() - self._start > _DELAY:
            self._start = None
            with suppress(OSError, LoopwrightError):  # the main process can do without them
                self._start_workers()

    def _start_workers(self) -> None:
        waiting = list(self._waiting.values())[:0:-1]  # all but the main process's next kernel
        count = min(Machine.of("llvm").threads - 1, len(waiting) // _FEWEST_KERNELS, _MOST_WORKERS)
        if count and cache.is_on():
            pool = worker_pool(count, CompileWorker, self._settings, {})
            self._workers, folder = self.enter_context(pool)
            for n, worker in enumerate(self._workers):
                file = folder / f"programs{n}.json"  # a pipe would block until the worker is up
                own = [(x.to_json(False), self._likely.get(x.key, ())) for x in waiting[n::count]]
                file.write_text(json.dumps(own))
                worker.send("compile", str(file))


class CompileWorker:
    """The service in each worker process. It compiles programs into the disk cache."""

    def __init__(self, target: str, log: str, threads: int | None, exact: bool) -> None:
        chosen, self._likely = Target(target), dict[str, list[Point]]()
        picker = Picker(chosen, Log(log), threads, exact, False)
        self._kernels = KernelCompiler(chosen, picker, self._likely)

    def compile(self, file: str) -> None:
        for text, points in json.loads(Path(file).read_text()):
            program = Program.from_json(text)
            self._likely[program.key] = list(map(tuple, points))
            _, artifacts = self._kernels.artifacts(program)
            for artifact, variant in zip(artifacts, self._kernels.target.variants, strict=True):
                machine.compile_kernel(artifact.kernel.source, variant)

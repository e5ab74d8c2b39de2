"""The process that builds and times candidates, so that one that crashes takes nothing with it.

It is started as `python -m loopwright.autotune.worker FOLDER TARGET`, and answers each line of
JSON on its standard input with one on its standard output. It exits when its input closes, which
also happens if the tuner is killed.
"""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from loopwright.autotune.executor import CASE_FILE, PROGRAM_FILE
from loopwright.driver import CompiledModule, build
from loopwright.driver.case import Case
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Program
from loopwright.schedule import create_schedule
from loopwright.schedule.trace import Step

_TIMED_SECONDS = 0.06  # for each candidate
_SHORTEST_BATCH = 0.002
_FEWEST_BATCHES = 3


class _Worker:
    def __init__(self, folder: Path, target: str) -> None:
        self._folder, self._target = folder, target
        self._program = Program.from_json((folder / PROGRAM_FILE).read_text())
        self._modules: dict[int, CompiledModule] = {}

    @cached_property
    def _case(self) -> Case:
        return Case.load(self._program, self._folder / CASE_FILE)

    def build(self, slot: int, trace: list[Step]) -> None:
        self._modules.pop(slot, None)
        schedule = create_schedule([tensor.op for tensor in self._program.outputs]).replay(trace)
        self._modules[slot] = build(schedule, self._program.args, self._target)

    def check(self, slot: int) -> float:
        """Runs a candidate once on poisoned outputs, and returns how long that took."""
        self._case.poison()
        start = time.perf_counter()
        self._modules[slot](*self._case.arguments)
        elapsed = time.perf_counter() - start
        if problem := self._case.mismatch():
            raise LoopwrightError(f"wrong answer: {problem}")
        return elapsed

    def time(self, slot: int, cutoff: float) -> float:
        """Seconds per call. Noise only ever adds time, so this is the lower quartile of batches."""
        module, arrays = self._modules[slot], self._case.arguments
        times = [module.time_evaluator(number=1)(*arrays).min]
        if times[0] > cutoff:
            return times[0]
        number = int(_SHORTEST_BATCH / times[0]) + 1
        repeat = max(int(_TIMED_SECONDS / (number * times[0])), _FEWEST_BATCHES)
        times += module.time_evaluator(number=number, repeat=repeat)(*arrays).results
        return sorted(times)[len(times) // 4]


def main(folder: str, target: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing else can print into the answers
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:  # a kernel that hangs has released the GIL, so this still runs
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    worker = _Worker(Path(folder), target)
    while True:
        method, *args = json.loads(requests.get())
        answer: dict[str, Any]
        try:
            answer = {"value": getattr(worker, method)(*args)}
        except Exception as error:
            answer = {"error": str(error) if isinstance(error, LoopwrightError) else repr(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The process that builds and times candidates, so that one that crashes takes nothing with it.

It is started as `python -m loopwright.autotune.worker TARGET`, and answers each line of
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
from functools import lru_cache
from typing import Any

from loopwright.autotune.parcel import Parcel
from loopwright.autotune.recipe import Recipe
from loopwright.driver import CompiledModule, build
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Program
from loopwright.schedule import create_schedule

_TIMED_SECONDS = 0.06  # for each candidate
_SHORTEST_BATCH = 0.002
_FEWEST_BATCHES = 3
_PARCELS_KEPT = 4


class _Worker:
    def __init__(self, target: str) -> None:
        self._target = target
        self._parcel = lru_cache(_PARCELS_KEPT)(Parcel)
        self._built: dict[int, tuple[CompiledModule, Parcel]] = {}

    def prepare(self, folder: str, seed: int) -> None:
        self._parcel(folder).evaluate(seed)

    def build(self, folder: str, slot: int, fields: list[Any]) -> None:
        self._built.pop(slot, None)
        parcel, recipe = self._parcel(folder), Recipe(*fields)
        if recipe.error:
            raise LoopwrightError(recipe.error)
        if recipe.program is None:
            schedule, args = recipe.schedule(parcel.program), parcel.program.args
        else:
            text, count, outputs = recipe.program
            args = Program.from_json(text).args
            schedule = create_schedule([args[n] for n in outputs]).replay(recipe.trace)  # type: ignore[misc]
            args = args[:count]
        self._built[slot] = build(schedule, args, self._target), parcel

    def check(self, slot: int) -> float:
        """Runs a candidate once on poisoned outputs, and returns how long that took."""
        module, parcel = self._built[slot]
        parcel.case.poison()
        start = time.perf_counter()
        module(*parcel.case.arguments)
        elapsed = time.perf_counter() - start
        if problem := parcel.case.mismatch():
            raise LoopwrightError(f"wrong answer: {problem}")
        return elapsed

    def time(self, slot: int, cutoff: float) -> float:
        """Seconds per call. Noise only ever adds time, so this is the lower quartile of batches."""
        module, arrays = self._built[slot][0], self._built[slot][1].case.arguments
        times = [module.time_evaluator(number=1)(*arrays).min]
        if times[0] > max(cutoff, _SHORTEST_BATCH):
            return times[0]
        number = int(_SHORTEST_BATCH / times[0]) + 1
        times = (
            list(module.time_evaluator(number=number, repeat=2)(*arrays).results)
            if number > 1
            else times
        )
        if min(times) > cutoff:
            return min(times)
        repeat = max(int(_TIMED_SECONDS / (number * times[0])), _FEWEST_BATCHES)
        times += module.time_evaluator(number=number, repeat=repeat)(*arrays).results
        return sorted(times)[len(times) // 4]


def main(target: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing else can print into the answers
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:  # a kernel that hangs has released the GIL, so this still runs
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    worker = _Worker(target)
    while True:
        method, *args = json.loads(requests.get())
        answer: dict[str, Any]
        try:
            answer = {"value": getattr(worker, method)(*args)}
        except Exception as error:
            text = str(error) if isinstance(error, LoopwrightError) else repr(error)
            answer = {"error": f"did not build: {text}" if method == "build" else text}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The process that builds and times candidates, so that one that crashes takes nothing with it.

It is started as `python -m loopwright.autotune.worker TARGET`, and answers each line of
JSON on its standard input with one on its standard output. It exits when its input closes, which
also happens if the tuner is killed.
"""

from __future__ import annotations

import gc
import json
import os
import queue
import statistics
import sys
import threading
import time
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from loopwright.autotune.parcel import Parcel
from loopwright.autotune.picking import spilled_bytes
from loopwright.autotune.recipe import Recipe
from loopwright.driver import CompiledModule, build
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Program
from loopwright.runtime import cuda
from loopwright.schedule import create_schedule

_TIMED_SECONDS = 0.05  # for each candidate
_SHORTEST_BATCH = 0.002
_FEWEST_BATCHES = 3
_SLOW = 1.3  # times the best, from where two timings are enough
_PARCELS_KEPT = 8


class _Worker:
    def __init__(self, target: str) -> None:
        self._target = target
        self._parcel = lru_cache(_PARCELS_KEPT)(Parcel)
        self._yardsticks: WeakKeyDictionary[Parcel, tuple[_Stopwatch, float]] = WeakKeyDictionary()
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
        parcel.case.poison()  # loads it now, so that a run is only the candidate's time
        module = build(schedule, args, self._target)
        if spilled := spilled_bytes(module):
            raise LoopwrightError(f"its registers do not fit: each thread spills {spilled} bytes.")
        self._built[slot] = module, parcel

    def run(self, slot: int) -> float:
        """Runs a candidate once on poisoned outputs, and returns how long that took."""
        module, parcel = self._built[slot]
        parcel.case.poison()
        if module.target.gpu:
            return _run_on_gpu(module, parcel.case.arguments)
        start = time.perf_counter()
        module(*parcel.case.arguments)
        return time.perf_counter() - start

    def verify(self, slot: int) -> None:
        """Compares the outputs of the last run with the reference."""
        if problem := self._built[slot][1].case.mismatch():
            raise LoopwrightError(f"wrong answer: {problem}")

    def time(self, slot: int) -> float:
        """Seconds per call, from a few batches."""
        module, parcel = self._built[slot]
        return min(_Stopwatch(module, parcel).batches(_TIMED_SECONDS / 2))

    def score(self, slot: int) -> float:
        """Seconds per call, as they would be if the machine were quiet.

        A shared machine has slow spells that outlast a trial. So the candidate takes turns with the
        fastest one so far, and counts as that one's best time, scaled by how the two compare.
        """
        module, parcel = self._built[slot]
        watch = _Stopwatch(module, parcel)
        if parcel not in self._yardsticks:
            self._yardsticks[parcel] = watch, min(watch.batches(_TIMED_SECONDS))
            return self._yardsticks[parcel][1]
        rival, quiet = self._yardsticks[parcel]
        ratios, start = list[float](), time.perf_counter()
        while len(ratios) < _FEWEST_BATCHES or time.perf_counter() - start < _TIMED_SECONDS:
            ours, theirs = watch.batch(), rival.batch()
            ratios.append(ours / theirs)
            quiet = min(quiet, theirs)
            if min(ratios) > _SLOW and (len(ratios) > 1 or ours > _TIMED_SECONDS):
                break
        seconds = statistics.median(ratios) * quiet
        self._yardsticks[parcel] = (watch, seconds) if seconds < quiet else (rival, quiet)
        return seconds


def _run_on_gpu(module: CompiledModule, arguments: list[Any]) -> float:
    """The time leaves out the copies. A fault ruins the context, and so ends the worker."""
    try:
        return module.time_evaluator(number=1)(*arguments).min
    except LoopwrightError as error:
        try:
            cuda().sync()
        except LoopwrightError:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        raise


class _Stopwatch:
    def __init__(self, module: CompiledModule, parcel: Parcel) -> None:
        self._module, self._number = module, 1
        self._arguments = parcel.on_gpu if module.target.gpu else parcel.case.arguments

    def batch(self) -> float:
        """Seconds per call, over enough calls to be measured well."""
        timer = self._module.time_evaluator(
            number=self._number, min_repeat_ms=_SHORTEST_BATCH * 700
        )
        seconds = timer(*self._arguments).min
        self._number = int(_SHORTEST_BATCH / seconds) + 1
        return seconds

    def batches(self, seconds: float) -> list[float]:
        times, start = [self.batch()], time.perf_counter()
        while time.perf_counter() - start < seconds:
            times.append(self.batch())
        return times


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
    gc.freeze()  # or each collection during a build would go through all that was imported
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

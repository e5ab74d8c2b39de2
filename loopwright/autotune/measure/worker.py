"""The process that builds and times candidates, so that one that crashes takes nothing with it.

It is started as `python -m loopwright.autotune.measure.worker TARGET`, and answers each line of
JSON on its standard input with one on its standard output. It exits when its input closes, which
also happens if the tuner is killed.
"""

from __future__ import annotations

import gc
import itertools
import json
import math
import os
import queue
import sys
import threading
import time
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.measure.task_bundle import Parcel
from loopwright.autotune.search.picking import spilled_bytes
from loopwright.driver import CompiledModule, build
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Program
from loopwright.runtime import cuda
from loopwright.schedule import create_schedule

_TIMED_SECONDS = 0.05  # for each candidate
_SHORTEST_BATCH = 0.002
_FEWEST_BATCHES = 3
_SLOW = 1.3  # times the best, from where two timings are enough
_QUIET = 1.05  # times its own best, up to which the yardstick shows that the machine is quiet
_LONGEST_WAIT = 4 * _TIMED_SECONDS  # for a quiet moment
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
        module = build(schedule, args, self._target)
        if spilled := spilled_bytes(module):
            raise LoopwrightError(f"its registers do not fit: each thread spills {spilled} bytes.")
        self._built[slot] = module, parcel

    def set_up(self, slot: int) -> None:
        """Does what a run needs and is not the candidate's time, such as making a CUDA context."""
        module, parcel = self._built[slot]
        parcel.case.poison()
        if module.target.gpu:
            for copy, array in parcel.outputs_on_gpu():
                copy.copyfrom(array)

    def run(self, slot: int) -> float:
        """Runs a candidate once, and returns how long that took."""
        module, parcel = self._built[slot]
        if module.target.gpu:
            return _run_on_gpu(module, parcel.on_gpu)
        start = time.perf_counter()
        module(*parcel.case.arguments)
        return time.perf_counter() - start

    def verify(self, slot: int) -> None:
        """Compares the outputs of the last run with the reference."""
        module, parcel = self._built[slot]
        if module.target.gpu:
            for copy, array in parcel.outputs_on_gpu():
                array[...] = copy.numpy()
        if problem := parcel.case.mismatch():
            raise LoopwrightError(f"wrong answer: {problem}")

    def time(self, slot: int) -> float:
        """Seconds per call, from a few batches."""
        module, parcel = self._built[slot]
        return min(_Stopwatch(module, parcel).batches(_TIMED_SECONDS / 2))

    def score(self, slot: int) -> float:
        """Seconds per call, in the candidate's fastest batch.

        A shared machine has slow spells that outlast a trial. So the candidate takes turns with the
        fastest one so far, the yardstick. If it beats that in a slow spell, it is timed for longer.
        """
        module, parcel = self._built[slot]
        watch = _Stopwatch(module, parcel)
        if parcel not in self._yardsticks:
            self._yardsticks[parcel] = watch, min(watch.batches(_TIMED_SECONDS))
            return self._yardsticks[parcel][1]
        rival, record = self._yardsticks[parcel]
        ours, theirs, start = math.inf, math.inf, time.perf_counter()
        for count in itertools.count(1):
            ours, theirs = min(ours, watch.batch()), min(theirs, rival.batch())
            if ours > _SLOW * theirs and (count > 1 or ours > _TIMED_SECONDS):
                break
            is_held_back = theirs > _QUIET * record and record < ours < theirs
            enough = _LONGEST_WAIT if is_held_back else _TIMED_SECONDS
            if count >= _FEWEST_BATCHES and time.perf_counter() - start >= enough:
                break
        record = min(record, theirs)
        self._yardsticks[parcel] = (watch, ours) if ours < record else (rival, record)
        return ours


def _run_on_gpu(module: CompiledModule, arguments: list[Any]) -> float:
    """A fault ruins the context, and so ends the worker."""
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

"""Builds, checks and times candidates inside a worker process, where a crash harms nothing else."""

from __future__ import annotations

import math
import os
import sys
import time
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.formatting import error_text
from loopwright.autotune.measure.task_bundle import SavedBundle
from loopwright.driver import CompiledModule, build
from loopwright.errors import LoopwrightError
from loopwright.runtime import cuda

_SHORTEST_BATCH = 0.0005  # seconds
_FINAL_SECONDS = 0.008  # for each finalist, in each round
# After each turn, a candidate is timed again only if it is within this factor of the baseline.
_STILL_IN = (1.2, 1.05, 1.0, 0.99, 0.99, 0.99)
_BUNDLES_KEPT = 8


class TrialWorker:
    """The service in each of the tuner's workers. It keeps built candidates in numbered slots."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._bundle = lru_cache(_BUNDLES_KEPT)(SavedBundle)
        self._baselines = WeakKeyDictionary[SavedBundle, tuple[_Stopwatch, float]]()
        self._built: dict[int, tuple[CompiledModule, SavedBundle]] = {}

    def prepare(self, path: str, seed: int) -> None:
        self._bundle(path).evaluate(seed)

    def build(self, path: str, slot: int, fields: list[Any]) -> None:
        """Builds the recipe with these `fields` into `slot`, for the task bundle at `path`."""
        self._built.pop(slot, None)
        try:
            bundle = self._bundle(path)
            module = build(*Recipe(*fields).instantiate(bundle.program), self._target)
            if size := spilled_bytes(module):
                raise LoopwrightError(f"its registers do not fit: each thread spills {size} bytes.")
        except Exception as error:
            raise LoopwrightError(f"did not build: {error_text(error)}") from error
        self._built[slot] = module, bundle

    def set_up(self, slot: int) -> None:
        """Fills the outputs with wrong values, and creates any CUDA context before the timing."""
        module, bundle = self._built[slot]
        bundle.case.poison()
        if module.target.gpu:
            for n in bundle.case.outputs:
                bundle.on_gpu[n].copyfrom(bundle.case.arguments[n])

    def run(self, slot: int) -> float:
        """Runs a candidate once, and returns how long that took."""
        module, bundle = self._built[slot]
        if module.target.gpu:
            return _run_on_gpu(module, bundle.on_gpu)
        start = time.perf_counter()
        module(*bundle.case.arguments)
        return time.perf_counter() - start

    def verify(self, slot: int) -> None:
        """Compares the outputs of the last run with the reference."""
        module, bundle = self._built[slot]
        if module.target.gpu:
            for n in bundle.case.outputs:
                bundle.case.arguments[n][...] = bundle.on_gpu[n].numpy()
        if problem := bundle.case.mismatch():
            raise LoopwrightError(f"wrong answer: {problem}")

    def time(self, slot: int) -> float:
        """Returns the seconds per call in the fastest of a few batches."""
        return _Stopwatch(*self._built[slot]).fastest(_FINAL_SECONDS)

    def score(self, slot: int) -> tuple[float, float]:
        """Returns the seconds per call in the candidate's fastest batch, and the slowdown then.

        A shared machine has slow spells that outlast a trial. So the candidate takes turns with the
        baseline, the fastest one so far. The slowdown is the baseline's time over its best.
        """
        module, bundle = self._built[slot]
        watch = _Stopwatch(module, bundle)
        if bundle not in self._baselines:
            self._baselines[bundle] = watch, watch.fastest(2 * _FINAL_SECONDS)
            return self._baselines[bundle][1], 1
        baseline, record = self._baselines[bundle]
        ours = theirs = math.inf
        for factor in _STILL_IN:
            ours, theirs = min(ours, watch.batch()), min(theirs, baseline.batch())
            if ours > factor * theirs:
                break
        record = min(record, theirs)
        self._baselines[bundle] = (watch, ours) if ours < record else (baseline, record)
        return ours, theirs / record


def spilled_bytes(module: CompiledModule) -> int:
    """Returns the bytes of registers that the module's GPU kernels spill in each thread."""
    return sum(x.spilled_bytes for code in module.imported_modules for x in code.usage.values())


def _run_on_gpu(module: CompiledModule, arguments: list[Any]) -> float:
    """Times one call. A fault ruins the CUDA context, so the worker then exits."""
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
    def __init__(self, module: CompiledModule, bundle: SavedBundle) -> None:
        self._module, self._number = module, 1
        self._arguments = bundle.on_gpu if module.target.gpu else bundle.case.arguments

    def batch(self) -> float:
        """Returns the seconds per call, over enough calls to be measured well."""
        shortest_ms = _SHORTEST_BATCH * 700
        timer = self._module.time_evaluator(number=self._number, min_repeat_ms=shortest_ms)
        seconds = timer(*self._arguments).min
        self._number = int(_SHORTEST_BATCH / seconds) + 1
        return seconds

    def fastest(self, seconds: float) -> float:
        times, start = [self.batch()], time.perf_counter()
        while time.perf_counter() - start < seconds:
            times.append(self.batch())
        return min(times)

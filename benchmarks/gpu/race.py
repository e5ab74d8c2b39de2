"""The process of one row. It compiles, waits for its turn, checks the results and times them.

It answers in lines of JSON, each with more facts for `report.Outcome`. Its turn is a line of input.
"""

import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from functools import partial

import torch

import loopwright as lw
from benchmarks.gpu import arrays, timing
from benchmarks.gpu.report import COMPILED, EAGER, FAILED, MEASURED, OURS, READY, WRONG
from benchmarks.gpu.rows import ROWS, Model

_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2, "tf32": 2e-2}
_SPARE_SECONDS = 5  # between giving up on `torch.compile` and the row's deadline


class _OutOfTime(BaseException):
    """Not an `Exception`, which PyTorch's compiler would catch and carry on from."""


class Race:
    def __init__(self, row, place, tell):
        self._row, self._place, self._tell = row, place, tell
        self._calls, self._notes = {}, []

    def prepare(self, until, tuning):
        """Other rows do this at the same time, so none of our kernels runs yet."""
        row, place = self._row, self._place
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        versions = f"PyTorch {torch.__version__}, Loopwright {lw.__version__}"
        self._tell(machine=f"{place.describe()}; {versions}", stage=f"compiling with {OURS}")
        problem = row.problem(place.device, "cuda", tuning)
        seconds = {OURS: problem.compile_seconds}
        self._tell(compile_seconds=seconds, stage="computing the answer in float64")
        self._expected = problem.exact(*problem.inputs)
        given = list(map(place.for_loopwright, problem.inputs))
        if isinstance(row, Model):
            self._output, self._calls[OURS] = None, partial(problem.ours.run, given)
        else:
            dtype = problem.inputs[0].dtype
            poison = self._expected.new_full(self._expected.shape, torch.nan, dtype=dtype)
            self._output = place.for_loopwright(poison)
            self._calls[OURS] = partial(problem.ours, *given, self._output)

        torch.backends.cudnn.allow_tf32 = row.tf32
        self._enter(EAGER, lambda: problem.peer, problem.inputs, until)
        compiled = partial(torch.compile, problem.peer, backend=place.backend)
        if took := self._enter(COMPILED, compiled, problem.inputs, until):
            seconds[COMPILED] = took
        torch.cuda.empty_cache()
        self._tell(compile_seconds=seconds, state=READY, stage="waiting for its turn")

    def run(self, rounds):
        row, place = self._row, self._place
        self._tell(stage="checking")
        for name in [x for x in self._calls if x != OURS]:
            error = _error(self._calls[name](), self._expected)
            if not error <= _TOLERANCES["tf32" if row.tf32 else row.dtype]:
                self._leave_out(name, f"its error is {error:.0e}")
        self._tell(stage=f"in the first call of {OURS}")
        returned = self._calls[OURS]()
        lw.cuda().sync()
        got = place.for_torch(returned[0] if self._output is None else self._output)
        error, tolerance = _error(got, self._expected), _TOLERANCES[row.dtype]
        if not error <= tolerance:
            self._tell(state=WRONG, cause=f"the error is {error:.0e}, and may be {tolerance:.0e}")
        elif len(self._calls) == 1:
            self._tell(state=FAILED, cause="no peer is left", error=error)
        else:
            self._tell(stage="timing", error=error)
            self._tell(state=MEASURED, times=timing.medians(self._calls, rounds, place.keep_busy))

    def _enter(self, name, make, inputs, until):
        """Adds a peer, and returns the seconds up to the end of its first call, if that works."""
        self._tell(stage=f"in the first call of {name}")
        start = time.perf_counter()
        try:
            with _alarm(until - _SPARE_SECONDS):
                call = partial(make(), *inputs)
                call()
        except (Exception, _OutOfTime) as error:
            self._leave_out(name, _explained(error))
            return None
        self._calls[name] = call
        return time.perf_counter() - start

    def _leave_out(self, name, reason):
        self._calls.pop(name, None)
        self._notes.append(f"{name} is left out: {reason}")
        self._tell(notes=self._notes)


def _error(got, expected):
    """The worse of two: the largest error finds a stray element, and the norm many small ones."""
    if got.shape != expected.shape:
        raise ValueError(f"the result has shape {[*got.shape]}, and not {[*expected.shape]}")
    wrong = got.double() - expected
    return (wrong.abs().max() / expected.abs().max()).maximum(wrong.norm() / expected.norm()).item()


@contextmanager
def _alarm(until):
    def ring(*_):
        raise _OutOfTime

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, max(until - time.monotonic(), 1))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _explained(error):
    """One line for the report. The traceback goes to the row's log."""
    traceback.print_exception(error)
    if isinstance(error, _OutOfTime):
        return "it ran out of time"
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def main(name, rehearse, rounds, tuning, until):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    faulthandler.enable()

    def tell(**facts):
        print(json.dumps(facts), file=answers, flush=True)

    row = ROWS[name]
    race = (
        Race(row.shrunk(), arrays.Rehearsed(), tell)
        if rehearse
        else Race(row, arrays.Shared(), tell)
    )
    try:
        race.prepare(until, tuning)
        if sys.stdin.readline():
            race.run(rounds)
    except Exception as error:
        tell(state=FAILED, cause=_explained(error))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

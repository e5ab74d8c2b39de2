"""Times calls that queue work on the default stream of the first GPU."""

import math
import statistics
import time
from ctypes import byref, c_float, c_void_p

import loopwright as lw
from loopwright import libcuda
from loopwright.runtime import streams

_FEWEST_ROUNDS = 3
_ENOUGH_SECONDS = 2  # after that, a slow row does without its remaining rounds
_CALLING_SECONDS = 0.02  # of a batch of calls from Python
# A batch between events is short, as the driver blocks once about a thousand launches are queued.
_QUEUED_SECONDS, _MOST_QUEUED = 1e-3, 20
_LONGEST_HOLD = 0.25
_EVENT_RESOLUTION = 0.5e-6


def medians(calls, rounds, keep_busy, from_python=True):
    """For each name, the seconds of its `kernel` and of its `call`, and whether it `waits`.

    `keep_busy(seconds)` queues work that lasts so long. The contenders take turns.
    """
    with streams.on_device(0):
        timers = {name: _Timer(call, keep_busy) for name, call in calls.items()}
        samples, start = {name: [] for name in calls}, time.perf_counter()
        for done in range(rounds):
            if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _ENOUGH_SECONDS:
                break
            for name, timer in timers.items():
                samples[name].append(
                    timer.by_events() | (timer.from_python() if from_python else {})
                )
    return {
        name: {key: statistics.median_low(x[key] for x in own) for key in own[0]}
        for name, own in samples.items()
    }


class _Timer:
    def __init__(self, call, keep_busy):
        self._call, self._keep_busy = call, keep_busy
        self._events = [c_void_p(libcuda.fetch(c_void_p, "cuEventCreate", 0)) for _ in range(3)]
        self._queueing, self._whole = self._batch(1)
        if self._whole < _CALLING_SECONDS:  # a short call is slower after any other work
            self._queueing, self._whole = min(self._batch(1) for _ in range(3))

    def from_python(self):
        """Calls in a row and one wait, so the slower of Python and the GPU sets the pace."""
        count = math.ceil(_CALLING_SECONDS / self._whole)
        return {"call": self._batch(count)[1] / count}

    def by_events(self):
        """The GPU is held up while the calls are queued, so it then runs them with no gaps.

        If the hold ended first, the call `waits` for the GPU, and some of Python's time counts.
        """
        count = min(max(int(_QUEUED_SECONDS / self._whole), 1), _MOST_QUEUED)
        held, start, end = self._events
        began = time.perf_counter()
        libcuda.call("cuEventRecord", held, None)
        self._keep_busy(min(2e-3 + 3 * count * self._queueing, _LONGEST_HOLD))
        libcuda.call("cuEventRecord", start, None)
        for _ in range(count):
            self._call()
        libcuda.call("cuEventRecord", end, None)
        queueing = time.perf_counter() - began
        lw.cuda().sync()
        return {"kernel": _between(start, end) / count, "waits": queueing > _between(held, start)}

    def _batch(self, count):
        """The seconds until the calls have returned, and until their work is done."""
        call, gpu = self._call, lw.cuda()
        gpu.sync()
        start = time.perf_counter()
        for _ in range(count):
            call()
        returned = time.perf_counter()
        gpu.sync()
        return returned - start, time.perf_counter() - start


def _between(start, end):
    milliseconds = c_float()
    libcuda.call("cuEventElapsedTime_v2", byref(milliseconds), start, end)
    return max(milliseconds.value / 1e3, _EVENT_RESOLUTION)

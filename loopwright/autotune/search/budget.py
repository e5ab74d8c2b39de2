"""Divides a budget of time or trials among jobs, and then runs each job's finals.

The *finals* time the best few schedules again, side by side, so that noise does not pick the
winner.
"""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Sequence

from loopwright.autotune.database.records import Record, TaskInfo
from loopwright.autotune.measure.executor import Executor
from loopwright.autotune.search.job import Job
from loopwright.errors import LoopwrightError

_FIRST_TRIES = 4  # trials that a job with no result gets one at a time, even past the limit on them
_GRACE = 5.0  # seconds that first trials get from any budget, to start the workers and to build
_SHORTEST_TRIAL = 0.1  # seconds
_FINALISTS = 6
_FINALS_SHARE = 0.1  # of the time
_LONGEST_FINALS = 10.0  # seconds, for each job

OnProgress = Callable[[float, int, TaskInfo, float | None], None]
"""Takes the fraction of the budget spent, the number of trials, a task and its best time."""


class Budget:
    """A limit on time, on trials, or on both. The clock starts when it is made."""

    def __init__(self, seconds: float | None, trials: int | None) -> None:
        self._start = time.monotonic()
        if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds > 0):
            raise LoopwrightError(f"seconds must be a positive number or None, got {seconds!r}.")
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials > 0):
            raise LoopwrightError(f"trials must be a positive integer or None, got {trials!r}.")
        if trials is None and seconds in (None, math.inf):
            raise LoopwrightError("tuning needs a limit: give seconds=, trials= or both.")
        self._seconds: float = seconds or math.inf
        self._trials: float = trials or math.inf
        self._end: float = self._start + self._seconds

    def spend(self, jobs: Sequence[Job], executor: Executor, show: OnProgress) -> list[Record]:
        """Tunes the jobs, and returns the winner of each.

        A job in which no trial finished in time gets the model's pick, as a record with no time.
        """
        longest_finals = _LONGEST_FINALS * len(jobs)
        reserve = min(_FINALS_SHARE * self._seconds, longest_finals)
        if not self._search(jobs, executor, show, self._end - reserve):
            now = time.monotonic()
            self._end = min(self._end, now + min((now - self._start) / 4, longest_finals))
        winners = []
        for n, job in enumerate(jobs):
            now = time.monotonic()
            winners.append(_finals(job, executor, now + (self._end - now) / (len(jobs) - n)))
        show(1, sum(len(job.records) for job in jobs), jobs[-1].about, winners[-1].seconds)
        return winners

    def _search(
        self, jobs: Sequence[Job], executor: Executor, show: OnProgress, until: float
    ) -> bool:
        """Gives trials to the job with the most to gain. Returns whether the time ran out."""
        made = 0
        while open_jobs := [job for job in jobs if not job.is_exhausted]:
            began, left = time.monotonic(), self._trials - made
            tries = _FIRST_TRIES if left > 0 else 1
            unsolved = [x for x in open_jobs if x.attempts < tries and x.best == math.inf]
            is_slow = any(job.cut_short for job in jobs)
            last = self._end if is_slow else max(self._end, self._start + _GRACE)
            if unsolved and began + _SHORTEST_TRIAL < last:
                job, count = min(unsolved, key=lambda x: x.attempts), 1
                deadline = last if len(unsolved) == 1 else (began + last) / 2
            elif left <= 0 or began + _SHORTEST_TRIAL > until:
                return left > 0
            else:
                job, deadline = max(open_jobs, key=Job.expected_gain), (until + self._end) / 2
                count = int(min(left, _batch_size(job, executor.width, until - began)))
            executor.prepare(job.bundle, deadline)
            trials = job.next_trials(count)
            outcomes = executor.measure(job.bundle, trials, deadline)
            for trial, outcome in zip(trials, outcomes, strict=True):
                if outcome is None:
                    job.cut_short += 1
                else:
                    job.record(trial, *outcome)
                    made += 1
                spent = max((time.monotonic() - self._start) / self._seconds, made / self._trials)
                show(spent, made, job.about, job.best if job.best < math.inf else None)
            job.spent += time.monotonic() - began
        return False


def _batch_size(job: Job, width: int, seconds: float) -> float:
    """Returns how many trials fit in `seconds`, judging by the job's trials so far."""
    fitting = seconds * len(job.records) / job.spent if job.records else width // 4
    return min(width, max(fitting, 2))


def _finals(job: Job, executor: Executor, until: float) -> Record:
    """Times a job's best schedules again, logs the winner, and returns it."""
    if job.best < math.inf and (left := until - time.monotonic()) > 0:
        each = job.spent / max(len(job.records), 1) + _SHORTEST_TRIAL + 8 * job.best
        fewest = 1 + (left > each)  # two build side by side, and one of them is the model's pick
        finalists = job.finalists(int(min(max(left / (1.5 * each), fewest), _FINALISTS)))
        recipes = [job.space.portable(x.recipe) for x in finalists]
        outcomes = executor.compare(job.bundle, recipes, until)
        results = [
            record._replace(about=job.about, seconds=seconds, error=error, is_winner=False)
            for record, (seconds, error, _) in zip(finalists, outcomes, strict=True)
        ]
        for failed in (record for record in results if record.error):
            job.keep(failed)
        if len(timed := [record for record in results if record.seconds]) > 1:
            job.keep(winner := min(timed, key=lambda x: x.seconds or 0).as_winner(job.exact))
            return winner
    for record in job.finalists(1):  # there was no contest, so the log's order stands
        return record
    return job.unmeasured()

"""Spends one budget on several jobs: trials where they gain the most, and then the finals."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Sequence

from loopwright.autotune.executor import Executor
from loopwright.autotune.job import Job
from loopwright.autotune.progress import Report
from loopwright.autotune.records import Record
from loopwright.errors import LoopwrightError

_FINALISTS = 6
_FINALS_SHARE = 0.13  # of the time
_LONGEST_FINALS = 10.0  # seconds, for each job


class Budget:
    """The clock starts when it is made."""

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

    def spend(self, jobs: Sequence[Job], executor: Executor, report: Report) -> list[Record]:
        """Returns the winner of each job. One that has no result yet may overrun the budget."""
        reserve = min(_FINALS_SHARE * self._seconds, _LONGEST_FINALS * len(jobs))
        if not self._search(jobs, executor, report, self._end - reserve):
            now = time.monotonic()
            self._end = min(
                self._end, now + min((now - self._start) / 4, _LONGEST_FINALS * len(jobs))
            )
        winners = []
        for n, job in enumerate(jobs):
            now = time.monotonic()
            winners.append(_finals(job, executor, now + (self._end - now) / (len(jobs) - n)))
        report(1, sum(len(job.made) for job in jobs), jobs[-1].about, winners[-1].seconds)
        return winners

    def _search(
        self, jobs: Sequence[Job], executor: Executor, report: Report, until: float
    ) -> bool:
        """Returns whether it was the time that ran out."""
        made = 0
        while open_jobs := [job for job in jobs if not job.is_exhausted]:
            began = time.monotonic()
            untried = [job for job in open_jobs if not job.made and job.best == math.inf]
            if not untried and (made >= self._trials or began + 0.1 > until):
                return made < self._trials
            job = untried[0] if untried else max(open_jobs, key=Job.promise)
            fair = (self._trials - made) / max(len(untried), 1)
            # A job's first trials say how long one takes, and so how many more there is time for.
            fitting = (
                (until - began) * len(job.made) / job.spent if job.made else executor.width // 4
            )
            executor.prepare(job)
            trials = job.next_trials(int(min(executor.width, max(fair, 1), max(fitting, 2))))
            deadline = math.inf if job.best == math.inf else (until + self._end) / 2
            outcomes = executor.measure(job, trials, deadline)
            for trial, outcome in zip(trials, outcomes, strict=True):
                if outcome is not None:
                    job.record(trial, *outcome)
                    made += 1
                spent = max((time.monotonic() - self._start) / self._seconds, made / self._trials)
                report(spent, made, job.about, job.best if job.best < math.inf else None)
            job.spent += time.monotonic() - began
        return False


def _finals(job: Job, executor: Executor, until: float) -> Record:
    """Times the best schedules again, in turn, so that noise does not pick the winner."""
    if job.best == math.inf:
        raise job.failure()
    each = job.spent / max(len(job.made), 1) + 0.1 + 8 * job.best
    finalists = job.finalists(
        int(min(max((until - time.monotonic()) / (1.5 * each), 1), _FINALISTS))
    )
    outcomes = executor.compare(job, [job.space.portable(x.recipe) for x in finalists], until)
    results = [
        record._replace(about=job.about, seconds=seconds, error=error, is_winner=not error)
        for record, (seconds, error) in zip(finalists, outcomes, strict=True)
    ]
    for failed in (record for record in results if record.error):
        job.failures.append(failed.error or "")
        job.keep(failed)
    timed = sorted((x for x in results if x.seconds), key=lambda record: record.seconds or 0)
    if len(timed) > 1:
        job.keep(timed[0])
        return timed[0]
    for record in job.finalists(1):  # there was no contest, so the log's order stands
        return record
    raise job.failure()

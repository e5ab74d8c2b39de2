"""The tuning loop: propose, measure, record, learn; then time the finalists against each other."""

from __future__ import annotations

import json
import math
import numbers
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from loopwright.autotune.cost_model import CostModel
from loopwright.autotune.executor import LocalExecutor, Outcome
from loopwright.autotune.machine import Machine
from loopwright.autotune.picking import replayed, task_of
from loopwright.autotune.progress import Report, progress_bar
from loopwright.autotune.records import Log, LogPath, Record, ranked
from loopwright.autotune.result import TuningResult
from loopwright.autotune.search import analytic_picks, evolve
from loopwright.autotune.space import FEATURES_VERSION, Candidate, Space
from loopwright.driver import lower
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Argument, Program
from loopwright.schedule.trace import Step
from loopwright.target import Target

_ANALYTIC_TRIALS = 6  # before the learned model has its say
_ROUND = 6  # trials between two fits of the model
_PARENTS = 6
_FINALISTS = 6
_FINALS_SHARE = 0.14  # of the time budget
_LONGEST_FINALS = 10.0
_MOST_BORROWED = 1000  # records of other workloads that the model learns from


def tune(
    args: Sequence[Argument],
    target: Target | str | None = None,
    seconds: float | None = 30,
    trials: int | None = None,
    log: LogPath = None,
    seed: int = 0,
    progress: bool = True,
) -> TuningResult:
    """Searches for the fastest schedule of the program that computes the outputs among `args`.

    It stops after `seconds` or after `trials`, whichever comes first, or when no schedule is left.
    Each trial is appended to `log`, where `lw.compile` and later runs find it. With no `log`, that
    is a file in the cache folder.
    """
    start = time.monotonic()
    _require_budget(seconds, trials)
    space = Space(Program(args), Machine.of(target))
    _require_measurable(space)
    job = _Job(space, Log(log), seed, start, seconds or math.inf, trials or math.inf)
    name = ", ".join(tensor.name for tensor in space.program.outputs)
    with progress_bar(name, space.flops, progress) as report:
        with LocalExecutor(space.program, space.machine, seed) as executor:
            job.search(executor, report)
            winner = job.finals(executor)
        report(1, len(job.made), winner.seconds)
    assert winner.seconds
    return TuningResult(
        space.fresh_schedule().replay(winner.trace),
        list(args),
        space.machine.target,
        winner.seconds,
        space.flops / winner.seconds / 1e9,
        len(job.made),
        tuple(record.error for record in job.made if record.error),
    )


class _Job:
    def __init__(
        self, space: Space, log: Log, seed: int, start: float, seconds: float, trials: float
    ) -> None:
        self._space, self._log, self._seed = space, log, seed
        self._start, self._seconds, self._trials = start, seconds, trials
        self._rng = random.Random(seed)
        self._task = task_of(space)
        self._picks = analytic_picks(space, self._rng)
        self._records = log.read()
        log.append()
        self.made: list[Record] = []
        self._measured: set[object] = set()  # plans, and traces as text
        for record in self._records:
            if record.task == self._task:
                self._measured.add(json.dumps(record.trace))

    def search(self, executor: LocalExecutor, report: Report) -> None:
        until = self._start + self._seconds - min(_FINALS_SHARE * self._seconds, _LONGEST_FINALS)
        proposals, batch_seconds = self._proposals(), 0.0
        while len(self.made) < self._trials:
            began = time.monotonic()
            if began + batch_seconds > until and (self.made or self._best() < math.inf):
                return
            batch = list(islice(proposals, int(min(executor.width, self._trials - len(self.made)))))
            if not batch:
                return
            outcomes = executor.measure(
                [trace for _, trace in batch], self._expected(), self._best()
            )
            for (candidate, trace), outcome in zip(batch, outcomes, strict=True):
                self._record(candidate, trace, outcome)
                elapsed = time.monotonic() - self._start
                spent = max(elapsed / self._seconds, len(self.made) / self._trials)
                report(spent, len(self.made), self._best() if self._ranked() else None)
            batch_seconds = time.monotonic() - began

    def finals(self, executor: LocalExecutor) -> Record:
        """Times the best schedules again, so that noise does not pick the winner."""
        ranking = self._ranked()
        fastest = sorted(ranking, key=lambda record: record.seconds or 0)
        champion = [record for record in ranking if record.is_winner][:1]
        distinct = {
            json.dumps(record.trace): record for record in (*champion, *ranking[:1], *fastest)
        }
        left = self._start + self._seconds - time.monotonic()
        count = int(min(max(left / (0.4 + 10 * self._best()), 1), _FINALISTS)) if ranking else 0
        finalists = [x for x, _ in islice(replayed(self._space, list(distinct.values())), count)]
        if len(finalists) > 1:
            until = time.monotonic() + min(
                left, _LONGEST_FINALS, (time.monotonic() - self._start) / 4
            )
            times = executor.compare([x.trace for x in finalists], self._expected(), until)
            timed = zip(finalists, times, strict=True)
            finalists = [x._replace(seconds=t, is_winner=True) for x, t in timed if t is not None]
            finalists.sort(key=lambda record: record.seconds or 0)
            self._log.append(*finalists[:1])
        if not finalists:
            errors = Counter(x.error for x in self._records if x.task == self._task and x.error)
            causes = "".join(f"\n  {count} x {error}" for error, count in errors.most_common(5))
            raise LoopwrightError(f"tuning found no schedule that works.{causes}")
        return finalists[0]

    def _proposals(self) -> Iterator[tuple[Candidate, list[Step]]]:
        for candidate in self._candidates():
            self._measured.add(candidate.plans)
            trace = self._space.schedule(candidate).trace.steps
            if (text := json.dumps(trace)) not in self._measured:
                self._measured.add(text)
                yield candidate, trace

    def _candidates(self) -> Iterator[Candidate]:
        yield from self._picks[:_ANALYTIC_TRIALS]
        space, rng = self._space, self._rng
        while space.knobs:
            width = len(self._picks[0].features)
            usable = [
                record
                for record in self._records
                if record.seconds and not record.is_winner and record.task[1:] == self._task[1:]
                if (record.features_version, len(record.features)) == (FEATURES_VERSION, width)
            ]
            own = [record for record in usable if record.task == self._task]
            others = [record for record in usable if record.task != self._task][-_MOST_BORROWED:]
            model = CostModel(own, others, rng.randrange(2**31))
            choices = (
                tuple(map(tuple, x.choice)) for x in sorted(own, key=lambda x: x.seconds or 0)
            )
            parents = [space.candidate(x) for x in islice(filter(space.holds, choices), _PARENTS)]
            ranking = evolve(space, [*parents, rng.choice(self._picks)], model, self._measured, rng)
            if not ranking:
                return
            # The model's favourites are much alike, so some trials go further down its list.
            favourites, rest = ranking[: _ROUND // 2], ranking[_ROUND // 2 : 10 * _ROUND]
            yield from favourites
            yield from rng.sample(rest, min(len(rest), _ROUND // 2))

    def _record(self, candidate: Candidate, trace: list[Step], outcome: Outcome) -> None:
        search = (FEATURES_VERSION, candidate.choice, candidate.estimate, candidate.features)
        record = Record(self._task, trace, outcome.seconds, outcome.error, False, *search)
        self._log.append(record)
        self._records.append(record)
        self.made.append(record)

    def _ranked(self) -> list[Record]:
        return ranked(self._records, self._task)

    def _best(self) -> float:
        return min((record.seconds or math.inf for record in self._ranked()), default=math.inf)

    def _expected(self) -> float:
        return self._picks[0].estimate if self._best() == math.inf else self._best()


def _require_budget(seconds: float | None, trials: int | None) -> None:
    if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise LoopwrightError(f"seconds must be a positive number or None, got {seconds!r}.")
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials > 0):
        raise LoopwrightError(f"trials must be a positive integer or None, got {trials!r}.")
    if trials is None and seconds in (None, math.inf):
        raise LoopwrightError("tuning needs a limit: give seconds=, trials= or both.")


def _require_measurable(space: Space) -> None:
    lower(space.fresh_schedule(), space.program.args)  # a bad program is one error, not many trials
    if not space.machine.target.runs_here:
        raise LoopwrightError(f'this CPU cannot run, and so cannot tune, "{space.machine.target}".')
    ops = (*space.program.operations, *(tensor.op for tensor in space.program.tensors))
    scalars = [
        *(x for op in ops for x in op.scalars),
        *set(space.program.args) - set(space.program.tensors),
    ]
    if scalars:
        raise LoopwrightError(
            f"cannot time a program that depends on {scalars[0].name}, whose value is not known.\n"
            "  Tune it with numbers in place of its variables, or use lw.compile."
        )

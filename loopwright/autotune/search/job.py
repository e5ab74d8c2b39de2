"""The search for one task: what to measure next, and the results so far."""

from __future__ import annotations

import json
import math
import random
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

from loopwright.autotune.analysis.sketch import Candidate
from loopwright.autotune.cost.learned import CostModel
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.database.records import Log, Prediction, Record, ranked
from loopwright.autotune.measure.executor import Trial
from loopwright.autotune.measure.pool import TIMED_OUT
from loopwright.autotune.measure.task_bundle import TaskBundle
from loopwright.autotune.search.evolution import Population, is_valid, random_choice, spread
from loopwright.autotune.search.space import Space
from loopwright.driver.inputs import Given
from loopwright.errors import LoopwrightError

Search = Literal["learned", "analytic", "random"]

_ROUND = 8  # trials between two fits of the model, at least
_PARENTS = 6
_RECENT = 16  # trials over which progress is judged
_HOPELESS = 4  # broken schedules, after which one that was never run is not offered
_DRAWS = 200  # random draws in a row that find nothing new, before a space counts as exhausted


@dataclass(eq=False)
class Job:
    """The search of one task's space: it proposes trials, and logs their outcomes."""

    space: Space
    inputs: Given
    weight: float | None  # how often the task is called; with None, only relative gains count
    log: Log
    history: list[Record]  # mirrors the log, and all the jobs of a run append to it
    seed: int
    search: Search
    exact: bool

    def __post_init__(self) -> None:
        self.task, self.about, self._round = self.space.task, self.space.about, _ROUND
        self.records: list[Record] = []  # the trials of this run
        self.failures: list[str] = []
        self.cut_short = 0  # trials that a deadline stopped, which leave no record
        self.spent = 0.0  # seconds
        self._rng = random.Random(self.seed)
        self.is_exhausted = False
        self._seen: set[Hashable] = {_text(x.recipe) for x in self.history if x.task == self.task}
        self._trials = self._proposals()
        self.bundle = TaskBundle(self.space.program, self.inputs, self.best)

    def ranked(self) -> list[Record]:
        return ranked(self.history, self.task, self.exact)

    @property
    def best(self) -> float:
        """The shortest time so far, which is infinite until something has worked."""
        return min((record.seconds or math.inf for record in self.ranked()), default=math.inf)

    @property
    def attempts(self) -> int:
        return len(self.records) + self.cut_short

    @cached_property
    def _picks(self) -> list[Candidate]:
        return self.space.picks(self._rng)

    def next_trials(self, count: int) -> list[Trial]:
        self._round = max(count, _ROUND)  # the model learns nothing in the middle of a batch
        trials = list(islice(self._trials, count))
        self.is_exhausted = len(trials) < count
        return trials

    def record(
        self, trial: Trial, seconds: float | None, error: str | None, slowdown: float = 1
    ) -> None:
        """Logs a trial's outcome. A run's first record also stores the program, for reports."""
        is_first = not self.records and trial.recipe.config is None
        about = self.about._replace(program=self.space.program.to_json(False) if is_first else None)
        recipe, prediction = trial.recipe.logged, trial.prediction._replace(slowdown=slowdown)
        self.records.append(Record(self.task, about, recipe, seconds, error, False, prediction))
        self.keep(self.records[-1])

    def keep(self, record: Record) -> None:
        self.log.append(record)
        self.history.append(record)
        self.bundle.best = self.best
        self.failures += [record.error] if record.error else []

    def expected_gain(self) -> float:
        """Returns the weighted time per call that one more second of tuning is likely to save.

        It is the rate of gain in the latest trials, plus an exploration bonus that fades.
        """
        count, best = len(self.records), self.best
        if not count or best == math.inf:
            return math.inf if count < _ROUND else 0
        earlier = [x.seconds for x in self.records[: max(count - _RECENT, 1)] if x.seconds]
        gain = (1 - best / min(earlier, default=best)) / _RECENT + 0.3 / count**1.5
        worth = 1 if self.weight is None else self.weight * best
        return float(worth * gain * count / self.spent)

    def finalists(self, count: int) -> list[Record]:
        """Returns the records to time again: the last winner, the model's pick, and the fastest.

        The pick may have been timed in a slow spell, and tuning must not end up behind it.
        """
        ranking = self.ranked()
        champion = [record for record in ranking if record.is_winner][:1]
        fastest = sorted(ranking, key=lambda record: record.steady_seconds)
        pick = [record for record in self.records[:1] if record in ranking]
        distinct = {_text(x.recipe): x for x in (*champion, *ranking[:1], *pick, *fastest)}
        return [x for x, _ in islice(self.space.replayed(list(distinct.values())), count)]

    def unmeasured(self) -> Record:
        """Returns the model's pick, for a job that had no time. One whose trials failed raises."""
        failed = [x for x in self.history if x.task == self.task and x.error]
        broken = {_text(x.recipe) for x in failed if not str(x.error).startswith(TIMED_OUT)}
        if not self.records or (self.cut_short and len(broken) < _HOPELESS):
            for recipe in map(self.space.recipe, self._picks):
                if not (recipe.winograd or recipe.error or _text(recipe) in broken):
                    return Record(self.task, self.about, recipe, None)
        errors = Counter(record.error for record in failed)
        causes = "".join(f"\n  {count} x {error}" for error, count in errors.most_common(5))
        raise LoopwrightError(f"tuning found no schedule of {self.about.name} that works.{causes}")

    def _proposals(self) -> Iterator[Trial]:
        """Yields the trials whose schedules have not been tried, in this run or in the log."""
        refused = 0
        for predicted, candidate in self._candidates():
            self._seen.add(candidate.identity)
            refused = 0 if self.space.carries_over(candidate, self._picks[0]) else refused + 1
            if refused > _DRAWS:
                return
            if refused:
                continue
            version, (choice, _, estimate, features) = self.space.features_version, candidate
            prediction = Prediction(version, choice, estimate, predicted, features)
            recipe = self.space.recipe(candidate)
            if (text := _text(recipe)) not in self._seen:
                self._seen.add(text)
                yield Trial(recipe, prediction)

    def _candidates(self) -> Iterator[tuple[float, Candidate]]:
        """Yields candidates and their predicted times: each sketch's pick, then evolved ones."""
        space, rng, picks = self.space, self._rng, self._picks
        if self.search != "random":
            sketches = dict.fromkeys(x.choice[0] for x in picks)
            firsts = (next(x for x in picks if x.choice[0] == sketch) for sketch in sketches)
            yield from ((x.estimate, x) for x in firsts)
            population = Population(space, typical := [*picks, *space.rivals()], rng)
        while self.search != "random":
            own, others = self._training_records(len(picks[0].features))
            training = (own, others) if self.search == "learned" else ((), ())
            model = CostModel(*training, typical)
            fastest = sorted(own, key=lambda record: record.steady_seconds)
            choices = (tuple(map(tuple, record.prediction.choice)) for record in fastest)
            best = islice((choice for choice in choices if is_valid(space, choice)), _PARENTS)
            parents = [*map(space.candidate, best), rng.choice(picks)]
            if not (ranking := population.evolve(parents, model, self._seen)):
                break
            tried = [record.prediction.features for record in own] or [picks[0].features]
            yield from islice(spread(ranking, tried), self._round)
        misses = 0
        while misses < _DRAWS:
            candidate = space.candidate(random_choice(space, rng.choice(picks).choice, rng))
            misses = misses + 1 if candidate.identity in self._seen else 0
            if not misses:
                yield candidate.estimate, candidate

    def _training_records(self, width: int) -> tuple[Sequence[Record], Sequence[Record]]:
        """Returns this task's and other tasks' records that have `width` compatible features."""
        version = self.space.features_version
        usable = [
            record
            for record in self.history
            if record.seconds and not record.is_winner and record.task.machine == self.task.machine
            if (record.prediction.version, len(record.prediction.features)) == (version, width)
        ]
        others = [record for record in usable if record.task != self.task and version]
        return [x for x in usable if x.task == self.task], others


def _text(recipe: Recipe) -> str:
    return json.dumps(recipe.logged)

"""The model that learns during a search: a Gaussian process over what the others got wrong.

It suits a few dozen trials, and needs only NumPy. Importing XGBoost can take two seconds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loopwright.autotune.analysis.sketch import Candidate
from loopwright.autotune.database.records import Record, Task

Floats = NDArray[np.float64]

_FEWEST_RECORDS = 4
_MOST_RECORDS = 150  # of the task, and as many of others
_NOISE = 0.15  # the variance of a trial, over that of the errors
_ACROSS_TASKS = 0.4  # the correlation between like changes to the schedules of two tasks
_LARGEST_ERROR = 1.0  # in the logarithm; a worse schedule teaches no more


class CostModel:
    """Predicts the seconds of candidates, by learning the log of measured over estimated time.

    Features count from those of each task's first pick, so a change that helped one of the `others`
    should help this task too. The `typical` candidates, which start with the pick, set their scale.
    """

    def __init__(
        self, own: Sequence[Record], others: Sequence[Record], typical: Sequence[Candidate]
    ) -> None:
        own = sorted(own, key=lambda record: record.steady_seconds)[:_MOST_RECORDS]
        records, self._origin = [*own, *others[-_MOST_RECORDS:]], np.array(typical[0].features)
        self._weights: Floats | None = None
        if len(records) < _FEWEST_RECORDS:
            return
        origins: dict[Task, object] = {x.task: x.prediction.features for x in reversed(others)}
        numbers = {task: n for n, task in enumerate(dict.fromkeys(x.task for x in records))}
        tasks = np.array([numbers[x.task] for x in records])
        points = np.array([x.prediction.features for x in records])
        points -= np.array([origins.get(x.task, self._origin) for x in records])
        known = np.vstack([points, self._centred(typical)])
        self._scale = np.maximum(known.std(0), 1e-3) * np.sqrt(max((known.std(0) > 1e-3).sum(), 1))
        self._points = points / self._scale

        # Each task's errors have a level of their own, which says nothing of its schedules' order.
        errors = np.log([x.steady_seconds / x.prediction.estimate for x in records])
        levels = np.array([np.median(errors[tasks == n]) for n in numbers.values()])
        errors = np.minimum(errors - levels[tasks], _LARGEST_ERROR)
        self._level = levels[0] if own else 0.0
        covariance = self._likeness(self._points) * np.where(
            tasks[:, None] == tasks, 1, _ACROSS_TASKS
        )
        weights = np.linalg.solve(covariance + _NOISE * np.eye(len(records)), errors)
        self._weights = weights * np.where(np.arange(len(records)) < len(own), 1, _ACROSS_TASKS)

    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        estimates = np.array([candidate.estimate for candidate in candidates])
        if self._weights is not None and candidates:
            likeness = self._likeness(self._centred(candidates) / self._scale)
            estimates *= np.exp(self._level + (likeness * self._weights).sum(1))
        return list(estimates)

    def _centred(self, candidates: Sequence[Candidate]) -> Floats:
        points: Floats = np.array([x.features for x in candidates]) - self._origin
        return points

    def _likeness(self, points: Floats) -> Floats:
        """The kernel. It avoids BLAS, whose threads would spin while the next trial is timed."""
        products = np.einsum("if,jf->ij", points, self._points)
        squares = (points**2).sum(1)[:, None] + (self._points**2).sum(1) - 2 * products
        likeness: Floats = np.exp(-np.sqrt(np.maximum(squares, 0)))
        return likeness

"""The model that learns during a search: XGBoost trees that correct what the others estimate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.autotune.analysis.sketch import Candidate
from loopwright.autotune.database.records import Record

_FEWEST_RECORDS = 6
_ROUNDS = 24
_SETTINGS = {
    "max_depth": 4,
    "eta": 0.2,
    "subsample": 0.8,
    "colsample_bylevel": 0.3,
    "min_child_weight": 0.5,
    "tree_method": "exact",
    "nthread": 1,  # idle OpenMP threads spin, and would disturb the next measurement
    "verbosity": 0,
}


class CostModel:
    """Predicts the seconds of candidates, by learning the log of measured over estimated time.

    With too few records it returns the estimates. The records of `others` tasks have less weight
    than the task's `own`.
    """

    def __init__(self, own: Sequence[Record], others: Sequence[Record], seed: int) -> None:
        self._trees: Any = None
        if len(own) + len(others) < _FEWEST_RECORDS:
            return
        import xgboost  # takes half a second, which only tuning should pay

        records = [*own, *others]
        seconds = np.array([record.steady_seconds for record in records], np.float64)
        errors = np.log(seconds / [record.prediction.estimate for record in records])
        # Each task's errors have a mean of their own, which says nothing of its schedules' order.
        tasks = np.unique([hash(record.task) for record in records], return_inverse=True)[1]
        means = np.bincount(tasks, errors) / np.bincount(tasks)
        errors, self._level = errors - means[tasks], means[tasks[0]] if own else 0
        # Being right about fast schedules matters most.
        weights, own_seconds = np.full(len(records), 0.2), seconds[: len(own)]
        weights[: len(own)] = (own_seconds.min(initial=np.inf) / own_seconds) ** 2 + 0.05
        features = np.array([record.prediction.features for record in records], np.float32)
        data = xgboost.DMatrix(features, label=errors, weight=weights, nthread=1)
        self._trees = xgboost.train({**_SETTINGS, "seed": seed}, data, _ROUNDS)

    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        estimates = np.array([candidate.estimate for candidate in candidates])
        if self._trees is not None and candidates:
            features = np.array([candidate.features for candidate in candidates], np.float32)
            estimates *= np.exp(self._level + self._trees.inplace_predict(features))
        return list(estimates)

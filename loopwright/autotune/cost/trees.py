"""Evaluates boosted trees with NumPy. Importing XGBoost would take longer than a compile."""

from __future__ import annotations

import json
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Trees(NamedTuple):
    """Complete binary trees of one depth, one in each row. Node n has children 2n+1 and 2n+2."""

    features: NDArray[np.uint8]  # that each inner node tests
    thresholds: NDArray[np.float32]  # a smaller value goes to the first child
    leaves: NDArray[np.float32]

    @staticmethod
    def of(booster: Any, depth: int) -> Trees:
        """Converts an XGBoost model, less its base score. A leaf that is too high is repeated."""
        dumps, inner = booster.get_dump(dump_format="json"), 2**depth - 1
        features = np.zeros((len(dumps), inner), np.uint8)
        thresholds = np.zeros(features.shape, np.float32)
        leaves = np.zeros((len(dumps), inner + 1), np.float32)
        pending = [(tree, 0, json.loads(text)) for tree, text in enumerate(dumps)]
        for tree, n, node in pending:
            if n >= inner:
                leaves[tree, n - inner] = node["leaf"]
                continue
            children = [node, node]
            if "split" in node:
                features[tree, n] = int(node["split"].removeprefix("f"))
                thresholds[tree, n] = node["split_condition"]
                children = sorted(node["children"], key=lambda x: x["nodeid"] != node["yes"])
            pending += [(tree, 2 * n + 1, children[0]), (tree, 2 * n + 2, children[1])]
        return Trees(features, thresholds, leaves)

    @staticmethod
    def load(file: BinaryIO) -> Trees:
        with np.load(file) as arrays:
            return Trees(**arrays)

    def save(self, file: BinaryIO) -> None:
        np.savez_compressed(file, **self._asdict())

    def __call__(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Returns the sum of the trees for each row of features."""
        given, (count, inner) = np.asarray(rows, np.float32), self.features.shape
        starts, firsts = np.arange(0, given.size, given.shape[1])[:, None], np.arange(count) * inner
        node = np.zeros((len(given), count), np.intp)
        for _ in range(inner.bit_length()):
            at = firsts + node
            is_second = given.take(starts + self.features.take(at)) >= self.thresholds.take(at)
            node += node + 1 + is_second
        total: NDArray[np.float64] = self.leaves[np.arange(count), node - inner].sum(1, np.float64)
        return total

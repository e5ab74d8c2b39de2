"""The learned model that ships with the package: trees that correct each stage's estimate on a CPU.

They predict the logarithm of a stage's time over its estimate. `tools/cost_model` trains them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import resources

import numpy as np

from loopwright.autotune.analysis.sketch import Stages
from loopwright.autotune.cost.trees import Trees
from loopwright.target import Target

FILE_NAME = "trees.npz"
MEASURED = {("znver3", 16), ("znver3", 32), ("znver5", 64)}  # CPUs and their vector bytes
TRUST_ELSEWHERE = 0.5  # the share of a correction that is trusted on any other CPU


def corrected(candidates: Sequence[Stages], target: Target) -> list[float]:
    """Returns the cycles of each candidate, from the estimates and features of its stages."""
    rows = [row for stages in candidates for _, row in stages if _is_known(row)]
    trust = 1 if (target.cpu.name, target.vector_bytes) in MEASURED else TRUST_ELSEWHERE
    factors = iter(np.exp(trust * trees()(rows)).tolist() if rows else ())
    return [sum(x * next(factors) if _is_known(row) else x for x, row in own) for own in candidates]


def _is_known(features: Sequence[float]) -> bool:
    """Whether a stage is of a kind that the trees were trained on, as its first feature says."""
    return bool(features) and not features[0]


@cache
def trees() -> Trees:
    with (resources.files(__package__) / FILE_NAME).open("rb") as file:
        return Trees.load(file)  # type: ignore[arg-type]

"""What the learned model adds: three searches with equal trials, over several seeds."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.suite import SUITE
from benchmarks.timing import median_seconds
from loopwright import autotune

SEARCHES = ("random", "analytic", "learned")
WORKLOADS = ("conv 256-64", "softmax", "transpose")
TRIALS, SEEDS = 30, 3
COLUMNS = ["workload", *SEARCHES]


def rows(rounds):
    """Each winner's speed as a share of the fastest of all, as the mean and range over seeds."""
    means = []
    for workload in (x for x in SUITE if x.name.startswith(WORKLOADS)):
        args, (inputs, _) = workload.program(), workload.arrays()
        out = np.empty(args[-1].shape, np.float32)
        kernels = {(x, seed): _tuned(args, x, seed) for seed in range(SEEDS) for x in SEARCHES}
        calls = {key: lambda f=f, arrays=(*inputs, out): f(*arrays) for key, f in kernels.items()}
        times = median_seconds(calls, rounds)
        shares = [[min(times.values()) / times[x, seed] for seed in range(SEEDS)] for x in SEARCHES]
        means.append(list(map(statistics.mean, shares)))
        yield [
            workload.name,
            *(f"{statistics.mean(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in shares),
        ]
    yield [
        "geometric mean",
        *(f"{statistics.geometric_mean(x):.2f}" for x in zip(*means, strict=True)),
    ]


def _tuned(args, search, seed):
    with tempfile.TemporaryDirectory() as folder:
        options = {"log": Path(folder) / "log", "seed": seed, "search": search, "progress": False}
        return autotune.tune(args, seconds=None, trials=TRIALS, **options).build()

"""What the learned model adds to a pick and to a search, and how many trials a search makes.

None of these programs is among the generated ones that the shipped model was trained on,
though most are of the same kinds.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks.suite import SUITE, conv, matmul
from benchmarks.timing import median_seconds
from benchmarks.unseen import UNSEEN
from benchmarks.workload import Workload
from loopwright import autotune, ops
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace
from loopwright.ir.program import Program

SEARCHES = {"analytic": 50, "learned": 15}  # trials
SEEDS = 3
COLUMNS = [
    "workload",
    *(f"{search} pick" for search in SEARCHES),
    *(f"{search}, {trials} trials" for search, trials in SEARCHES.items()),
]
RATE_COLUMNS = ["workload", "its µs", "trials a second"]

_FROM_THE_SUITE = ("conv 256-64", "softmax", "transpose")
_RATE_SECONDS = 10


def rows(words, rounds):
    """Each time over the best known, as the mean and the range over the seeds."""
    workloads, means = [*(x for x in SUITE if x.name.startswith(_FROM_THE_SUITE)), *UNSEEN], []
    for workload in (x for x in workloads if any(word in x.name for word in words)):
        args, (inputs, _) = workload.program(), workload.arrays()
        kernels = {(search, None): _picked(args, search) for search in SEARCHES}
        kernels |= {(x, n): _tuned(args, x, n).build() for n in range(SEEDS) for x in SEARCHES}
        arrays = *inputs, np.empty(args[-1].shape, np.float32)
        calls = {key: lambda f=f, arrays=arrays: f(*arrays) for key, f in kernels.items()}
        times = median_seconds(calls, rounds)
        seeds = [(x, [None]) for x in SEARCHES] + [(x, range(SEEDS)) for x in SEARCHES]
        cells = [[times[x, n] / min(times.values()) for n in own] for x, own in seeds]
        means.append(list(map(statistics.geometric_mean, cells)))
        ranges = (f" ({min(x):.2f} to {max(x):.2f})" * (len(x) > 1) for x in cells)
        yield [workload.name, *map("{:.2f}{}".format, means[-1], ranges)]
    overall = map(statistics.geometric_mean, zip(*means, strict=True))
    yield ["**geometric mean**", *(f"**{x:.3f}**" for x in overall)]


def rate_rows():
    """The trials of a whole run, with its start and its finals, over its seconds."""
    others = {"gelu 1000x1000": ops.gelu, "row sums 1000x1000": lambda x: ops.sum(x, 1)}
    others |= {"transpose 1000x1000": ops.transpose}
    for workload in (
        matmul(64, 64, 64),
        matmul(384, 384, 384),
        matmul(301, 299, 403),
        conv(256, 64, 56, 1),
        *(Workload(name, [(1000, 1000)], define, None, None) for name, define in others.items()),
    ):
        start = time.perf_counter()
        result = _tuned(workload.program(), "learned", 0, _RATE_SECONDS)
        rate = result.trials / (time.perf_counter() - start)
        yield [workload.name, f"{result.seconds * 1e6:,.0f}", f"{rate:.1f}"]


def _picked(args, search):
    space = RuleSpace(Program(args), Machine.of("llvm"), learned=search == "learned")
    return lw.build(space.schedule(space.picks(None)[0]), args)


def _tuned(args, search, seed, seconds=None):
    with tempfile.TemporaryDirectory() as folder:
        options = {"log": Path(folder) / "log", "seed": seed, "search": search, "progress": False}
        trials = None if seconds else SEARCHES[search]
        return autotune.tune(args, seconds=seconds, trials=trials, **options)

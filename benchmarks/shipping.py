"""What shipping costs: an exported library against the JIT, a warm build, and a cluster's tuner."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks.suite import SUITE
from benchmarks.timing import median_seconds
from loopwright import autotune
from loopwright.autotune.measure.executor import LocalExecutor, Outcome

COLUMNS = ["workload", "multi-variant library over JIT", "cold build, ms", "warm build, ms"]
ROWS = (
    "matmul 1024",
    "matmul 1000",
    "dense",
    "conv 128",
    "depthwise",
    "softmax",
    "attention",
    "blur",
)
MACHINES, TRIALS = 4, 600
BUILD = """
import time, loopwright as lw
from benchmarks.suite import SUITE
args, _ = SUITE[{}].program(), lw.compile
start = time.perf_counter()
lw.compile(args)
print(time.perf_counter() - start)
"""


def rows(rounds):
    portable = "llvm -mcpu=multi" if platform.machine() == "x86_64" else "llvm"
    for position, workload in enumerate(SUITE):
        if not workload.name.startswith(ROWS):
            continue
        args, (inputs, _) = workload.program(), workload.arrays()
        with tempfile.TemporaryDirectory() as folder:
            library, log = Path(folder) / "lib.so", Path(folder) / "none"
            lw.compile(args, portable, log=log).export_library(library)
            kernels = {"JIT": lw.compile(args, log=log), "library": lw.runtime.load_module(library)}
            cold, *warm = (_build_seconds(position, folder) for _ in range(6))
        out = kernels["JIT"](*inputs)
        np.testing.assert_allclose(kernels["library"](*inputs), out, 0, 1e-4 * abs(out).max())
        calls = {name: partial(kernel, *inputs, out) for name, kernel in kernels.items()}
        times = median_seconds(calls, 3 * rounds)
        speed = f"{times['JIT'] / times['library']:.2f}x"
        yield [workload.name, speed, f"{cold * 1e3:.0f}", f"{statistics.median(warm) * 1e3:.0f}"]


def _build_seconds(position, folder):
    """In a new process, so that only the disk is warm."""
    settings = os.environ | {"LOOPWRIGHT_CACHE_DIR": folder, "LOOPWRIGHT_CACHE_MB": "512"}
    return float(
        subprocess.check_output([sys.executable, "-c", BUILD.format(position)], env=settings)
    )


def coordinator_rows():
    """The whole tuner on a real cluster, whose machines answer at once with the estimate."""
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=MACHINES, **options) as cluster, Client(cluster) as client:
        client.run(_measure_nothing)
        for workload in (
            x for x in SUITE if x.name.startswith(("matmul 1024", "conv 128", "attention"))
        ):
            with tempfile.TemporaryDirectory() as folder:
                start, log = time.perf_counter(), Path(folder) / "log.jsonl"
                result = autotune.tune(
                    workload.program(),
                    None,
                    None,
                    TRIALS,
                    log,
                    0,
                    False,
                    exact=True,
                    cluster=client,
                )
                yield [workload.name, f"{result.trials / (time.perf_counter() - start):.0f}"]


def _measure_nothing():
    os.environ["LOOPWRIGHT_MACHINE"] = str(os.getpid())
    LocalExecutor.__enter__, LocalExecutor.__exit__ = lambda self: self, lambda *_: None
    LocalExecutor.measure = lambda _, job, trials, until: (
        Outcome(x.prediction.estimate) for x in trials
    )
    LocalExecutor.compare = lambda _, job, recipes, until: [Outcome(None)] * len(recipes)

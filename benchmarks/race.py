"""Races Loopwright, untuned and tuned, against its peers on one workload."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks.lazy import peers
from benchmarks.timing import median_seconds
from loopwright import autotune, te
from loopwright.ir.program import Program
from loopwright.te import fast_convolution
from tutorials.matmul import define, schedule_by_hand


def measure(workload, seconds, rounds, threads):
    """A dict of the fastest peer, the times in seconds, and what compiling and tuning took."""
    args = workload.program()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        kernels = {"untuned": lw.compile(args, log=Path(folder) / "none")}
        row = {"name": workload.name, "compile": time.perf_counter() - start}
        if seconds:
            tune = partial(autotune.tune, args, seconds=seconds, progress=False)
            result = tune(log=Path(folder) / "a")
            kernels["tuned"] = result.build()
            row |= {"trials": result.trials, "failures": result.failures}
            if fast_convolution.applies(Program(args).operations):
                kernels["inexact"] = tune(log=Path(folder) / "b", exact=False).build()
    ours, theirs = race(workload, kernels, rounds, threads)
    peer = min(theirs, key=theirs.get)
    return row | ours | {"peer": peer, "peer seconds": theirs[peer]}


def race(workload, kernels, rounds, threads, only=None):
    """The times of our kernels and of the peers, once all of them have given the right answer."""
    inputs, weights = workload.arrays()
    out = np.empty(workload.program()[-1].shape, np.float32)
    theirs = peers.contenders(workload, inputs, weights, out, threads)
    theirs = {name: call for name, call in theirs.items() if only in (None, name)}
    ours = {name: lambda kernel=kernel: kernel(*inputs, out) for name, kernel in kernels.items()}
    expected = peers.expected(workload, [*inputs, *weights], out.shape)
    for name, call in (theirs | ours).items():
        out.fill(np.nan)
        got = call()
        tolerance = 1e-4 * abs(expected).max()
        np.testing.assert_allclose(
            out if got is None else got, expected, 0, tolerance, err_msg=name
        )
    # A peer that is several times slower than another cannot be the fastest, and takes the time.
    first = median_seconds(theirs, 1)
    close = {name: call for name, call in theirs.items() if first[name] < 3 * min(first.values())}
    times = median_seconds(close | ours, rounds)
    return {name: times[name] for name in ours}, {name: times[name] for name in close}


def against_numpy(matmul, rounds, threads):
    """Matrix products that were not tuned, as rows of a label and a ratio."""
    args, symbolic = define(1024, 1024, 1024), define(*map(te.var, "mkn"))
    for label, sizes, kernel in (
        (
            "the tutorial's schedule, 1024x1024x1024",
            [1024] * 3,
            lw.build(schedule_by_hand(*args), args),
        ),
        ("symbolic sizes, at 1000x997x1021", [1000, 997, 1021], lw.compile(symbolic)),
    ):
        ours, theirs = race(matmul(*sizes), {label: kernel}, rounds, threads, only="NumPy")
        yield [label, f"{theirs['NumPy'] / ours[label]:.2f}x"]

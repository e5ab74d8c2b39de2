"""The matrix product rows: Loopwright untuned and tuned, against the fastest peer."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks import peers
from benchmarks.timing import median_seconds
from loopwright import autotune, te
from tutorials.matmul import define, schedule_by_hand

SHAPES = [  # [batch x] M x K x N
    "1024x1024x1024",
    "128x768x3072",
    "1000x997x1021",
    "256x16384x256",
    "64x64x64",
    "1x4096x4096",
    "12x128x64x128",
]
COLUMNS = ["shape", "fastest peer", "GFLOPS", "untuned", "tuned", "GFLOPS", "trials", "build"]


def row(shape, seconds, rounds, threads):
    sizes = [int(size) for size in shape.split("x")]
    args = define(*sizes) if len(sizes) == 3 else _batched(*sizes)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        untuned = lw.compile(args, log=log)
        result = autotune.tune(args, seconds=seconds, log=log, progress=False)
    start = time.perf_counter()
    tuned = result.build()
    build_seconds = time.perf_counter() - start

    ours, theirs = _race(sizes, {"untuned": untuned, "tuned": tuned}, rounds, threads)
    peer = min(theirs, key=theirs.get)
    gigaflops = 2 * math.prod(sizes) / 1e9
    return [
        shape,
        peer,
        f"{gigaflops / theirs[peer]:.0f}",
        f"{theirs[peer] / ours['untuned']:.2f}x",
        f"{theirs[peer] / ours['tuned']:.2f}x",
        f"{gigaflops / ours['tuned']:.0f}",
        result.trials,
        f"{build_seconds:.2f} s",
    ]


def against_numpy(rounds, threads):
    """Kernels that were not tuned, as rows of a label and a ratio."""
    args = define(1024, 1024, 1024)
    symbolic = define(*map(te.var, "mkn"))
    cases = [
        (
            "the tutorial's schedule, 1024x1024x1024",
            [1024] * 3,
            lw.build(schedule_by_hand(*args), args),
        ),
        ("symbolic sizes, at 1000x997x1021", [1000, 997, 1021], lw.compile(symbolic)),
    ]
    for label, sizes, kernel in cases:
        ours, theirs = _race(sizes, {label: kernel}, rounds, threads, only="NumPy")
        yield [label, f"{theirs['NumPy'] / ours[label]:.2f}x"]


def _batched(batch, rows, depth, columns):
    A = te.placeholder((batch, rows, depth), name="A")
    B = te.placeholder((batch, depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((batch, rows, columns), lambda b, i, j: te.sum(A[b, i, k] * B[b, k, j], axis=k))
    return A, B, C


def _race(sizes, kernels, rounds, threads, only=None):
    """The times of our kernels and of the peers, once all of them have given the right answer."""
    *batch, rows, depth, columns = sizes
    rng = np.random.default_rng(0)
    a = rng.standard_normal((*batch, rows, depth), np.float32)
    b = rng.standard_normal((*batch, depth, columns), np.float32)
    out = np.empty((*batch, rows, columns), np.float32)
    theirs = {x: f for x, f in peers.matmul(a, b, out, threads).items() if only in (None, x)}
    ours = {name: lambda kernel=kernel: kernel(a, b, out) for name, kernel in kernels.items()}
    expected = a.astype(np.float64) @ b
    for call in (theirs | ours).values():
        out.fill(np.nan)
        got = call()
        np.testing.assert_allclose(out if got is None else got, expected, atol=1e-4 * depth**0.5)
    times = median_seconds(theirs | ours, rounds)
    return {name: times[name] for name in ours}, {name: times[name] for name in theirs}

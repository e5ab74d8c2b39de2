"""Races the suite against PyTorch on a GPU, with TF32 off. Run nothing else meanwhile."""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks.suite import SUITE, matmul
from benchmarks.unseen import UNSEEN
from loopwright import autotune

LARGE = matmul(4096, 4096, 4096)
ROWS = [*SUITE, LARGE, replace(LARGE, name=f"{LARGE.name} float16", dtype="float16")]
CALLS = 20  # in each round


def median_seconds(calls, rounds, torch):
    """The GPU is kept busy while a round is queued, so that neither side's Python is timed."""
    times, filler = {name: [] for name in calls}, torch.ones(4096, 4096, device="cuda")
    for _ in range(rounds):
        for name, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(8):
                filler @ filler
            start.record()
            for _ in range(CALLS):
                call()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / 1e3 / CALLS)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def race(workload, seconds, rounds, torch):
    """The times of PyTorch and of our kernels, once all of them have given the right answer."""
    args = workload.program()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        kernels = {"untuned": lw.compile(args, "cuda", log=log)}
        if seconds:
            kernels["tuned"] = autotune.tune(args, "cuda", seconds, log=log, progress=False).build()
    inputs, weights = ([torch.from_numpy(x).cuda() for x in group] for group in workload.arrays())
    out = inputs[0].new_empty(tuple(map(int, args[-1].shape)))
    calls = {"PyTorch": partial(workload.torch, *inputs, *weights, out)}
    calls |= {name: partial(kernel, *inputs, out) for name, kernel in kernels.items()}
    expected = workload.torch(*(x.double() for x in (*inputs, *weights, out))).cpu().numpy()
    tolerance = (2e-3 if workload.dtype == "float16" else 1e-4) * abs(expected).max()
    for name, call in calls.items():
        out.fill_(np.nan)
        got = call()
        got = (out if got is None else got).cpu().numpy()
        np.testing.assert_allclose(got, expected, 0, tolerance, err_msg=name)
    return median_seconds(calls, rounds, torch)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], help="words in the names of the rows")
    parser.add_argument("--seconds", type=float, default=30, help="of tuning for each; 0 for none")
    parser.add_argument("--rounds", type=int, default=15, help="of timing for each row")
    options = parser.parse_args()

    import torch

    if not torch.cuda.is_available():
        parser.exit(1, "This needs an NVIDIA GPU, and a build of PyTorch for CUDA.\n")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Loopwright {lw.__version__}"
    )
    print("\n| workload | PyTorch, µs | untuned | tuned |\n|---|--:|--:|--:|")
    for workload in (x for x in ROWS + UNSEEN if any(word in x.name for word in options.rows)):
        times = race(workload, options.seconds, options.rounds, torch)
        peer = times["PyTorch"]
        ratios = (f"{peer / times[x]:.2f}x" if x in times else "" for x in ("untuned", "tuned"))
        print(f"| {workload.name} | {peer * 1e6:.1f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()

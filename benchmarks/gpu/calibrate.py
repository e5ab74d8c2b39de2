"""Fits the cost model for GPUs to timings on this machine's GPU. Run nothing else meanwhile.

    python -m benchmarks.gpu.calibrate --output loopwright/autotune/gpu/costs.json

It times a sample of each program's schedules. None of the programs is a row of the table, though
most are of the same kinds.
"""

import argparse
import json
import multiprocessing
import random
import statistics
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

import loopwright as lw
from benchmarks.gpu import arrays, rows, timing
from loopwright import ops, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.gpu.estimate import COSTS, GpuCosts
from loopwright.autotune.search.space import RuleSpace

_RIVALS = 1.5  # how much slower than the best a sampled schedule may be estimated
_PRIOR, _ABSOLUTE = 0.15, 0.4  # the weights of the old costs and of absolute times, against order


def _program(function, dtype, *shapes):
    return rows.Operator("", dtype, shapes, function, None)


def _channels_last(x, w):
    padded = ops.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    r, s, c = (te.reduce_axis((0, n)) for n in w.shape[:3])
    shape = (*x.shape[:3], w.shape[3])
    return te.compute(
        shape, lambda n, i, j, f: te.sum(padded[n, i + r, j + s, c] * w[r, s, c, f], axis=[r, s, c])
    )


PROGRAMS = [
    *(
        rows.matmul(*sizes, "float32")
        for sizes in ((3072, 1536, 2560), (4096, 1536, 384), (256, 2048, 512), (1000, 1001, 1003))
    ),
    *(
        rows.matmul(*sizes, "float16")
        for sizes in (
            *((5120, 3072, 3584), (3000, 1000, 5000), (1280, 768, 1280), (512, 4096, 512)),
            *((128, 4096, 4096), (4096, 384, 1536), (32, 8192, 8192), (1, 4096, 11008)),
        )
    ),
    rows.conv(128, 128, 28, 3, "float32"),
    rows.conv(128, 128, 28, 3, "float16"),
    rows.conv(3, 32, 192, 5, "float16", stride=2),
    rows.conv(96, 96, 112, 3, "float32", groups=96, batch=16),
    _program(_channels_last, "float32", (16, 28, 28, 128), (3, 3, 128, 128)),
    *(
        rows.attention(*sizes, "float16")
        for sizes in ((12, 3072, 64), (6, 12288, 64), (32, 2048, 128))
    ),
    rows.attention(16, 1024, 64, "float32"),
    _program(ops.attention, "float16", *[(384, 128, 32)] * 3),
    *(_program(ops.softmax, "float32", shape) for shape in ((65536, 128), (6000, 3072))),
    _program(ops.softmax, "float16", (512, 50000)),
    _program(ops.layer_norm, "float16", (16384, 1024)),
    _program(ops.rms_norm, "float32", (4096, 5120)),
    _program(partial(ops.sum, axis=0), "float32", (16384, 1024)),
    _program(partial(ops.sum, axis=1), "float16", (4096, 8192)),
    _program(partial(ops.sum, axis=1), "float16", (12, 3072, 64)),
    _program(ops.gelu, "float16", (8192, 4096)),
    _program(ops.transpose, "float32", (4096, 8192)),
    _program(ops.cumsum, "float32", (3 << 20,)),
    _program(partial(ops.cumsum, axis=1), "float32", (4096, 4096)),
    rows.histogram(1 << 24, 4096),
    rows.histogram(1 << 19, 64),
]


@cache
def space_of(number):
    row = PROGRAMS[number]
    given = [te.placeholder(shape, row.dtype) for shape in (*row.shapes, *row.weights)]
    return RuleSpace(te.Program([*given, row.ours(*given)]), Machine.of("cuda"))


def sample(number, count):
    """Returns the model's best picks, and then some of their neighbours."""
    space, rng = space_of(number), random.Random(0)
    picks = space.picks(rng)
    found = {x.identity: x.choice for x in picks[: count // 2]}
    for _ in range(50 * count):
        sketch, *groups = choice = rng.choice(list(found.values()))
        knobs = space.knobs(choice)[1:]
        changed = (
            tuple(
                rng.randrange(size) if rng.random() < 0.2 else n for n, size in zip(*x, strict=True)
            )
            for x in zip(groups, knobs, strict=True)
        )
        other = space.candidate((sketch, *changed))
        if len(found) < count and other.estimate < _RIVALS * picks[0].estimate:
            found.setdefault(other.identity, other.choice)
    return [(number, choice) for choice in found.values()]


def build(number, choice):
    space = space_of(number)
    pairs = zip(space.sketch(choice).groups, choice[1:], strict=True)
    launches = [launch for group, options in pairs for launch in group.launches(options)]
    candidate, args = space.candidate(choice), space.program.args
    module = lw.build(space.schedule(candidate), args, "cuda")
    return number, str(candidate.identity), launches, module, args[-1].shape


def measure(built):
    """Returns the launches and the seconds of each schedule, by program."""
    timings = {}
    for number, plan, launches, module, shape in built:
        row = PROGRAMS[number]
        if number not in timings:
            make = partial(row.draw, device="cuda", dtype=getattr(torch, row.dtype))
            given = [make(x) for x in (*row.shapes, *row.weights, shape)]
        times = timing.medians({plan: partial(module, *given)}, 3, arrays.Shared().keep_busy, False)
        timings.setdefault(number, []).append((launches, times[plan]["kernel"], plan))
    return timings


def estimates(samples, costs):
    machine = Machine.of("cuda -arch=sm_90")
    cycles = [sum(x.cycles(machine.target.gpu, costs) for x in own[0]) for own in samples]
    return np.array(cycles) / machine.cycles_per_second


def fit(timings):
    """Fits mostly the order of each program's schedules, and cares most for the fast ones."""

    def errors(logs):
        parts = [_PRIOR * (logs - np.log(COSTS))]
        for samples in timings:
            seconds = np.array([x[1] for x in samples])
            off = np.log(estimates(samples, GpuCosts(*np.exp(logs))) / seconds)
            weights = np.sqrt(seconds.min() / seconds)
            parts += [(off - np.average(off, weights=weights)) * weights, _ABSOLUTE * off * weights]
        return np.concatenate(parts)

    best = least_squares(errors, np.log(COSTS), loss="soft_l1", f_scale=0.1)
    return GpuCosts(*(float(f"{x:.3g}") for x in np.exp(best.x)))


def regret(timings, costs):
    """The geometric mean of the time of the model's pick, over the best time."""
    picked = (x[estimates(x, costs).argmin()][1] / min(y[1] for y in x) for x in timings)
    return statistics.geometric_mean(picked)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, required=True, help="for the costs")
    parser.add_argument("--timings", type=Path, help="a file to keep the timings in, as JSON")
    parser.add_argument("--count", type=int, default=14, help="schedules of each program")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool() as pool:
        samples = pool.map(partial(sample, count=options.count), range(len(PROGRAMS)), 1)
        built = pool.starmap(build, [job for jobs in samples for job in jobs], 1)
    timings = measure(built)
    if options.timings:
        options.timings.write_text(json.dumps(timings))
    costs = fit(timings := list(timings.values()))
    options.output.write_text(json.dumps(costs._asdict(), indent=2) + "\n")
    print(f"{len(built)} schedules. Regret: {regret(timings, COSTS):.3f} before, and ", end="")
    print(f"{regret(timings, costs):.3f} after.")


if __name__ == "__main__":
    main()

"""Races Loopwright, untuned and tuned, against the peers on each pipeline."""

import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks.lazy import pipeline_peers
from benchmarks.pipelines import MORE_ROWS, ROWS
from benchmarks.pipelines.row import listed
from benchmarks.tables import MOST_RATIO, capped_mean
from benchmarks.timing import median_seconds

COLUMNS = ["pipeline", "fastest peer", "its µs", "untuned", "tuned", "compile s", "trials"]
_KINDS = "untuned", "tuned"
_ROW_SECONDS = 5  # a row of slow kernels gets fewer rounds
_SLOW_SECONDS = 1  # a call this long is timed only once


def rows(words, seconds, rounds):
    """A line for each pipeline with one of `words` in its name, and the means after each list."""
    for listing, title in (
        (ROWS, "geometric mean"),
        (MORE_ROWS, "geometric mean of the second list"),
    ):
        chosen = [x for x in listing if any(word.lower() in x.name.lower() for word in words)]
        yield from _lines(chosen, title, seconds, rounds)


def _lines(chosen, title, seconds, rounds):
    ratios, built = {kind: [] for kind in _KINDS}, {}
    for row in chosen:
        try:
            args = row.program()
        except AttributeError as error:
            yield [row.name, f"missing: {error}", *[""] * (len(COLUMNS) - 2)]
            continue
        if row.define not in built:  # one kernel serves all the sizes of a symbolic program
            built[row.define] = _build(row, args, seconds)
        kernels, compile_seconds, trials = built[row.define]
        ours, theirs = _race(row, args, kernels, rounds)
        peer = min(theirs, key=theirs.get)
        for kind, own in ours.items():
            ratios[kind].append(theirs[peer] / own)
        shown = (_shown(ratios[kind][-1]) if kind in ours else "" for kind in _KINDS)
        yield [
            row.name,
            peer,
            f"{theirs[peer] * 1e6:,.0f}",
            *shown,
            f"{compile_seconds:.1f}",
            trials,
        ]
    means = (f"**{_shown(capped_mean(x))}**" if x else "" for x in ratios.values())
    if ratios["untuned"]:
        yield [f"**{title}**, no row above {MOST_RATIO}", "", "", *means, "", ""]


def _shown(ratio):
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def _build(row, args, seconds):
    """Our kernels by kind, the time to compile the untuned one, and the number of trials."""
    with tempfile.TemporaryDirectory() as folder:
        log, start = Path(folder) / "log", time.perf_counter()
        kernels = {"untuned": lw.compile(args, log=log)}
        compile_seconds = time.perf_counter() - start
        if not seconds:
            return kernels, compile_seconds, ""
        # Random offsets or a random triangle would be no sample of the real job.
        inputs = None if row.symbolic_rows else dict(zip(args, row.inputs(), strict=False))
        result = lw.autotune.tune(args, seconds=seconds, log=log, progress=False, inputs=inputs)
        failed = f", {len(result.failures)} failed" if result.failures else ""
        return kernels | {"tuned": result.build()}, compile_seconds, f"{result.trials}{failed}"


def _race(row, args, kernels, rounds):
    """The times of our kernels and of the peers, once all of them have given the right answer."""
    inputs = row.inputs()
    expected = row.expected(*inputs)

    def caller(kernel):
        pairs = zip(listed(expected), args[len(inputs) :], strict=True)
        outputs = [np.zeros(answer.shape, tensor.dtype) for answer, tensor in pairs]

        def call():
            kernel(*inputs, *outputs)
            return outputs

        return call

    ours = {kind: caller(kernel) for kind, kernel in kernels.items()}
    theirs = pipeline_peers.contenders(row.define.__name__, inputs)
    times = {}
    for name, call in (theirs | ours).items():
        start = time.perf_counter()
        got = call()
        times[name] = time.perf_counter() - start
        row.check(got, expected, name)
        if name in theirs or times[name] < _SLOW_SECONDS:  # a peer's first call may compile
            times[name] = timeit.timeit(call, number=1)

    # A peer that is several times slower than another cannot be the fastest, and takes the time.
    # One call is a rough guide, so only a wide margin spares a peer the first real timing.
    def within(factor, calls):
        best = min(times[name] for name in calls)
        return {name: call for name, call in calls.items() if times[name] < factor * best}

    theirs = {x: call for x, call in theirs.items() if times[x] < 0.05} | within(10, theirs)
    times |= median_seconds(theirs, 1)
    theirs = within(3, theirs)
    timed = theirs | {kind: call for kind, call in ours.items() if times[kind] < _SLOW_SECONDS}
    round_seconds = sum(max(3 * times[name], 0.1) for name in timed)
    times |= median_seconds(timed, min(rounds, max(5, int(_ROW_SECONDS / round_seconds))))
    return {kind: times[kind] for kind in ours}, {name: times[name] for name in theirs}

"""Compares random ONNX models with ONNX Runtime. The exit status is 1 if any case is wrong.

Runs with different seeds share no model, so each seed is a shard.
"""

import argparse
import faulthandler
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from tests.bridges.onnx_differential import judging
from tests.bridges.onnx_differential.judging import (
    BUILT,
    FELL_BACK,
    OBSTRUCTED,
    REFUSED_BY_THEM,
    REFUSED_BY_US,
    RIGHT,
    SETTLED,
    TRACED,
    WRONG,
)

BATCH = 300  # models for each worker, which is then replaced, since compiled code stays in memory


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="how many to compare, at least")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", type=int, help="replay only the model with this number")
    parser.add_argument("--only", default="", help="a regular expression for operators")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--numpy", action="store_true", help="evaluate the graphs; compile nothing")
    parser.add_argument(
        "--symbolic-every", type=int, default=20, help="compile one in this many symbolic graphs"
    )
    parser.add_argument("--verbose", action="store_true", help="print refusals and fallbacks too")
    chosen = parser.parse_args()
    if not any(re.search(chosen.only, name) for name in judging.NAMES):
        parser.error(f"no operator matches {chosen.only!r}")
    return chosen


def judged(chosen, number):
    np.set_printoptions(threshold=60, floatmode="unique")
    is_sampled = (number + number // len(judging.NAMES)) % chosen.symbolic_every == 0
    is_compiled = is_sampled and not chosen.numpy
    return number, list(judging.outcomes(chosen.seed, number, chosen.numpy, is_compiled))


def results(chosen):
    """Each model's number and outcomes, in order, with no end."""
    numbers = (n for n in itertools.count() if re.search(chosen.only, judging.name_of(n)))
    while True:
        pool = ProcessPoolExecutor(chosen.jobs, multiprocessing.get_context("fork"))
        try:
            batch = itertools.islice(numbers, BATCH * chosen.jobs)
            yield from pool.map(partial(judged, chosen), batch)
        finally:
            pool.shutdown(cancel_futures=True)


def main():
    chosen, counts, reasons = options(), Counter(), Counter()
    shown = [WRONG] + [REFUSED_BY_US, REFUSED_BY_THEM, FELL_BACK, OBSTRUCTED] * chosen.verbose
    is_replay = chosen.model is not None
    for number, outcomes in [judged(chosen, chosen.model)] if is_replay else results(chosen):
        counts.update(x.verdict for x in outcomes)
        reasons.update(x.detail for x in outcomes if x.verdict == SETTLED)
        for verdict, detail in (x for x in outcomes if x.verdict in shown):
            replay = f"--seed {chosen.seed} --model {number}"
            print(f"{verdict}: {judging.name_of(number)} ({replay}): {detail}\n", flush=True)
        if (cases := counts[RIGHT] + counts[SETTLED] + counts[WRONG]) >= chosen.cases:
            break
    for reason, count in reasons.most_common():
        print(f"{count:6,} settled: {reason}")
    print(
        f"{counts[BUILT]:,} models, {cases:,} cases: {counts[RIGHT]:,} agree with ONNX "
        f"Runtime, {counts[SETTLED]:,} settled by the specification, {counts[WRONG]:,} wrong.\n"
        f"Models that gave none: {counts[REFUSED_BY_THEM]:,} {REFUSED_BY_THEM}, "
        f"{counts[REFUSED_BY_US]:,} {REFUSED_BY_US}.\n"
        f"With symbolic sizes: {counts[TRACED]:,} {TRACED}, {counts[FELL_BACK]:,} {FELL_BACK}, "
        f"{counts[OBSTRUCTED]:,} {OBSTRUCTED}."
    )
    return counts[WRONG] > 0


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LOOPWRIGHT_CACHE_DIR"] = cache
        sys.exit(main())

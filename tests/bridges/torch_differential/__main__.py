"""The command line. Runs with different seeds are independent, so give each core a seed."""

import argparse
import contextlib
import gc
import itertools
import os
import sys
import tempfile
import time
import warnings
from collections import Counter

import torch

from loopwright.bridges.torch.converters.registry import CONVERTERS
from tests.bridges.torch_differential.calls import keys
from tests.bridges.torch_differential.interpreting import in_numpy
from tests.bridges.torch_differential.trials import trial

_SUMMARY = """\
{cases} cases, in {functions} functions that Loopwright compiled whole. Judged too, but not counted:
  {partial} that ran partly in PyTorch, and {eager} that ran wholly there
  {quirks} that differ by a quirk of eager's kernels
  {untraceable} that PyTorch's own tracing changes, whatever the back end
{resized} ran at a second size without compiling again. {wrong} wrong."""


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="how many to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--replay", nargs="+", metavar="KEY", help="run just these calls")
    parser.add_argument("--verbose", action="store_true", help="print a line for each call")
    parser.add_argument("--symbolic", action="store_true", help="compile with dynamic=True")
    parser.add_argument("--numpy", action="store_true", help="evaluate graphs, and compile none")
    arguments = parser.parse_args()

    counts, reached = Counter(), set()
    for key in itertools.takewhile(
        lambda _: counts["cases"] < arguments.cases,
        arguments.replay or keys(arguments.seed, arguments.only),
    ):
        with in_numpy() if arguments.numpy else contextlib.nullcontext():
            outcome = trial(key, arguments.symbolic)
        counts.update(outcome.counts, wrong=len(outcome.wrong))
        counts.update(functions=int(outcome.counts["cases"] > 0))
        reached |= outcome.converters
        if outcome.wrong:
            print(f"WRONG {outcome.call}", *outcome.wrong, sep="\n  ")
            flags = " --symbolic" * arguments.symbolic + " --numpy" * arguments.numpy
            print(f"  replay: {parser.prog}{flags} --replay {key}", flush=True)
        if arguments.verbose:
            print(key, dict(outcome.counts), f"{counts['cases']} cases so far", flush=True)
            print("".join(f"  {x}\n" for x in [*outcome.excused, *outcome.fallbacks]), end="")
        gc.collect()
        gc.freeze()  # or each collection walks through all of PyTorch again
    if not (arguments.only or arguments.replay):
        print("Converters not reached:", ", ".join(sorted(CONVERTERS.keys() - reached)) or "none")
    print(_SUMMARY.format_map(counts), f"It took {time.process_time():.0f} s of CPU.")
    return bool(counts["wrong"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("LOOPWRIGHT_CACHE_DIR", folder)
        sys.exit(main())

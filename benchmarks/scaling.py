"""How the time to compile grows with the number of stages."""

import gc
import time
from itertools import pairwise

import loopwright as lw
from loopwright import te

PLACES = ("at the root", "inlined", "in one loop", "each in the next")
COLUMNS = ["stages", "lower 200", "lower 2,000", "ratio", "build 200", "build 2,000", "ratio"]


def long_chain(count, place):
    """A schedule that adds 1 in each of `count` stages, and its arguments."""
    tensors = [te.placeholder((4, 16))]
    for _ in range(count):
        tensors.append(te.compute((4, 16), lambda i, j: tensors[-1][i, j] + 1))
    s, last = te.create_schedule(tensors[-1].op), tensors[-1]
    for tensor, reader in pairwise(tensors[1:]):
        if place == "inlined":
            s[tensor].compute_inline()
        elif place != "at the root":
            parent = last if place == "in one loop" else reader
            s[tensor].compute_at(s[parent], parent.op.axis[0])
    return s, [tensors[0], last]


def rows():
    for place in PLACES:
        row = [place]
        for step in (lw.lower, lw.build):
            short, long = (
                min(_seconds(step, count, place) for _ in range(3)) for count in (200, 2000)
            )
            row += [f"{short:.2f} s", f"{long:.2f} s", f"{long / short:.1f}"]
        yield row


def _seconds(step, count, place):
    s, args = long_chain(count, place)
    gc.collect()
    start = time.perf_counter()
    step(s, args)
    return time.perf_counter() - start

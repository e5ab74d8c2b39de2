"""Measures this machine's peak arithmetic rate, and the bandwidth of its last cache and memory."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from loopwright import te
from loopwright.autotune.analysis.machine import Machine
from loopwright.driver import build

_MOST_BYTES = 256 << 20


class Roof(NamedTuple):
    flops: float  # per second, in float32
    cache_bytes: float  # per second
    memory_bytes: float


@cache
def measured(threads: int) -> Roof:
    machine = Machine.of("llvm", threads)
    width, last = machine.target.vector_bytes // 4, machine.target.cpu.caches[-1]
    sizes = (last // 4, min(8 * last, _MOST_BYTES))
    cached, far = (4 * _terms_a_second(machine, 4 * width, size // 4) for size in sizes)
    return Roof(2 * _terms_a_second(machine, 12 * width, 0), cached, far)


def _terms_a_second(machine: Machine, width: int, elements: int) -> float:
    """Times a sum into `width` accumulators, and returns the terms that it adds in a second.

    The terms are the `elements` of an array, or products that stay in registers if that is 0.
    """
    parts = 4 * machine.threads
    steps = max(elements // (parts * width), 1) if elements else 1 << 15
    shape = (parts, steps, width) if elements else (steps,)
    A = te.placeholder(shape)
    k = te.reduce_axis((0, steps))
    Sums = te.compute(
        (parts, width),
        lambda p, j: te.sum(A[p, k, j] if elements else A[k] * A[j % (width // 12)], axis=k),
    )
    s = te.create_schedule(Sums)
    part, lane = Sums.op.axis
    s[Sums].reorder(part, k, lane)
    s[Sums].parallel(part)
    for piece in s[Sums].split(lane, 4 * machine.target.vector_bytes // 4):
        s[Sums].unroll(piece)
    s[Sums].vectorize(piece)
    kernel = build(s, [A, Sums], machine.target).with_threads(machine.threads)
    arrays = np.ones(shape, np.float32), np.empty((parts, width), np.float32)
    seconds = kernel.time_evaluator(repeat=8, number=1, min_repeat_ms=5)(*arrays).min
    return parts * steps * width / seconds

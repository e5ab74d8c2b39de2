"""What a call on device arrays costs before the GPU hears of it. It needs no GPU.

The stand-in driver of the tests checks each launch and drops it. Its own time is counted too.
"""

import os
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np

import loopwright as lw
from loopwright import te
from tests.cuda import stand_in
from tests.cuda.arrays import LikeCupy

CALLS = 5000


class Foreign:
    """Another library's array, less the time that it takes to describe itself."""

    def __init__(self, values):
        self.__cuda_array_interface__ = LikeCupy(values).__cuda_array_interface__


def microseconds(kernel, a, b, c):
    times = timeit.repeat(lambda: kernel(a, b, c), number=CALLS, repeat=15)
    return statistics.median(times) / CALLS * 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(stand_in.build(Path(folder)), LOOPWRIGHT_CACHE_DIR=folder)
        stand_in.load(Path(folder)).stand_in_idle(True)
        A, B = (te.placeholder((64, 64)) for _ in range(2))
        kernel = lw.compile([A, B, te.compute(A.shape, lambda *i: A[i] + B[i])], "cuda")
        kinds = {"`lw.nd`": lambda x: lw.nd.array(x, lw.cuda()), "CUDA array interface": Foreign}
        print("| three arrays of | a call |\n|---|--:|")
        for name, kind in kinds.items():
            arrays = [kind(np.ones(A.shape, "float32")) for _ in range(3)]
            print(f"| {name} | {microseconds(kernel, *arrays):.1f} µs |")


if __name__ == "__main__":
    main()

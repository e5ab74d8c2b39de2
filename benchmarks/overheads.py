"""What Loopwright costs apart from its kernels."""

import statistics
import subprocess
import sys
import timeit

import numpy as np

import loopwright as lw
from tutorials.matmul import define


def rows():
    yield ["a call from Python, over the kernel's own time", f"{_call_overhead() * 1e6:.2f} µs"]
    for statement in (
        "import loopwright",
        "from loopwright import te",
    ):
        yield [f"`{statement}`", f"{_import_seconds(statement) * 1e3:.0f} ms"]


def _call_overhead():
    kernel = lw.compile(define(4, 4, 4))
    a, b, c = (np.ones((4, 4), np.float32) for _ in range(3))
    calls = 20_000
    from_python = statistics.median(timeit.repeat(lambda: kernel(a, b, c), number=calls, repeat=15))
    return from_python / calls - kernel.time_evaluator(number=calls, repeat=15)(a, b, c).median


def _import_seconds(statement):
    code = (
        f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    )
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(15))
    return statistics.median(map(float, runs))

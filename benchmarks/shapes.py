"""Shapes far from the suite's, where an untuned pick is most likely to be bad."""

import numpy as np

from benchmarks.lazy import jnp, torch
from benchmarks.suite import conv, matmul
from benchmarks.workload import Workload
from loopwright import ops

SHAPES = [
    matmul(2, 3000, 3000),
    matmul(8, 1024, 4096),
    matmul(32, 4096, 1024),
    matmul(2000, 2000, 7),
    matmul(256, 16384, 256),
    matmul(4096, 64, 1024),
    matmul(4000, 8, 8, 8),
    conv(256, 256, 14, 3),
    conv(128, 256, 28, 3, stride=2),
    conv(32, 3, 128, 3),
    conv(96, 96, 112, 3, stride=2, groups=96),
    Workload(
        "running sum along rows 1000x2000",
        [(1000, 2000)],
        lambda x: ops.cumsum(x, 1),
        lambda x, out: torch.cumsum(x, 1, out=out),
        lambda x: jnp.cumsum(x, 1),
        lambda x, out: np.cumsum(x, 1, out=out),
    ),
]

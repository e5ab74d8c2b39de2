"""The pipelines as parallel loops in Numba, with a file for each family.

Inner loops run from 0 over rows, with the edges handled apart, since LLVM vectorizes neither a
clamped index nor one that Numba must test for being negative.
"""

from benchmarks.pipelines.peers.in_numba.filters import (
    demosaic,
    dilate,
    equalize,
    integral,
    median,
    recursive_blur,
)
from benchmarks.pipelines.peers.in_numba.images import (
    gaussian,
    harris,
    histogram,
    pyramid,
    resize,
    unsharp,
)
from benchmarks.pipelines.peers.in_numba.paths import floyd_warshall
from benchmarks.pipelines.peers.in_numba.products import alibi, triangular_product
from benchmarks.pipelines.peers.in_numba.selection import running_sum, top_k
from benchmarks.pipelines.peers.in_numba.sparse import csr_matrix, csr_vector, segment_sums
from benchmarks.pipelines.peers.in_numba.stencils import fdtd, heat, jacobi

__all__ = [
    "alibi",
    "csr_matrix",
    "csr_vector",
    "demosaic",
    "dilate",
    "equalize",
    "fdtd",
    "floyd_warshall",
    "gaussian",
    "harris",
    "heat",
    "histogram",
    "integral",
    "jacobi",
    "median",
    "pyramid",
    "recursive_blur",
    "resize",
    "running_sum",
    "segment_sums",
    "top_k",
    "triangular_product",
    "unsharp",
]

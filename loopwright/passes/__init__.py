"""Passes from loop IR to loop IR. Each takes a function and a target, and returns a function."""

from loopwright.passes.flatten import flatten
from loopwright.passes.partition import partition_loops
from loopwright.passes.simplify import unroll
from loopwright.passes.storage import plan_storage
from loopwright.passes.vectorize import vectorize
from loopwright.passes.widths import fit_vectors

__all__: list[str] = []

CPU_PASSES = (
    fit_vectors,
    partition_loops,  # before vectorizing, so the steady state needs no masks
    flatten,  # after partitioning, which reads guards off each dimension
    vectorize,  # after flattening, where fused loops turn out to be contiguous
    plan_storage,  # after vectorizing, which widens the buffers inside a vector loop
    unroll,  # last, so the passes above see small code
)

"""The passes that turn a schedule's loops into code that a back end can emit, and their order."""

from collections.abc import Callable, Sequence

from loopwright.errors import LoopwrightError
from loopwright.ir.pipeline import name_of
from loopwright.ir.stmt import Function
from loopwright.passes.gpu.atomics import select_atomics
from loopwright.passes.gpu.barriers import insert_barriers
from loopwright.passes.gpu.binding import bind_threads
from loopwright.passes.gpu.convergence import converge
from loopwright.passes.gpu.fragments import distribute_fragments
from loopwright.passes.gpu.index_checks import contain_checks
from loopwright.passes.gpu.legality import require_bindings
from loopwright.passes.gpu.pipelines import pipeline_fetches
from loopwright.passes.gpu.scan_loops import sink_scan_loops
from loopwright.passes.gpu.swizzling import swizzle
from loopwright.passes.gpu.virtual_threads import interleave_virtual_threads
from loopwright.passes.gpu.wide_accesses import widen_accesses
from loopwright.passes.legalize_fp16 import legalize_fp16
from loopwright.passes.math import expand_math
from loopwright.passes.narrowing import narrow_integers
from loopwright.passes.partition import partition_loops
from loopwright.passes.simplify import unroll
from loopwright.passes.storage import flatten, plan_storage
from loopwright.passes.tiles import pass_tiles_in_place
from loopwright.passes.transposes import transpose_tiles
from loopwright.passes.vector_widths import fit_vectors
from loopwright.passes.vectorize import vectorize
from loopwright.target import Target

__all__ = ["CPU_PASSES", "GPU_PASSES", "Pass", "insert"]

Pass = Callable[[Function, Target], Function]
"""A pass takes a function and a target, and returns a function that means the same."""

CPU_PASSES: tuple[Pass, ...] = (
    pass_tiles_in_place,  # first, while each copy is still one loop
    narrow_integers,  # before fitting vectors, whose lanes follow from the widest type
    fit_vectors,
    partition_loops,  # before vectorizing, so the steady state needs no masks
    pass_tiles_in_place,  # again, for the copies whose guards have gone
    flatten,  # after partitioning, which needs the index of each dimension
    legalize_fp16,
    expand_math,  # after legalize_fp16, so 16-bit floats use the float32 functions
    vectorize,  # after flattening, where fused loops turn out to be contiguous
    plan_storage,  # after vectorizing, which widens the buffers inside a vector loop
    unroll,  # late, so the passes above see small code
    transpose_tiles,  # after unrolling, which puts the rows of a tile side by side
)
"""The pipeline for a CPU, in order."""

GPU_PASSES: tuple[Pass, ...] = (
    require_bindings,
    interleave_virtual_threads,
    bind_threads,  # from here on, a kernel is the code of one thread
    sink_scan_loops,
    converge,
    distribute_fragments,
    pipeline_fetches,  # after converge, so that every thread reaches its barriers
    insert_barriers,
    swizzle,  # after the passes that look at the rows and columns of a tile
    flatten,
    legalize_fp16,
    expand_math,
    widen_accesses,  # after flattening, where fused loops turn out to be contiguous
    contain_checks,  # after the last simplification, which takes a checked index to be in range
    select_atomics,  # after contain_checks, which guards the store
    plan_storage,
)
"""The pipeline for a GPU, in order."""


def insert(
    step: Pass, after: str | None = None, passes: Sequence[Pass] = CPU_PASSES
) -> tuple[Pass, ...]:
    """Returns `passes` with `step` added, for `build(passes=...)`.

    The new pass goes after the one named `after`, or else first.
    """
    names = list(map(name_of, passes))
    if after is not None and after not in names:
        raise LoopwrightError(f"no pass is named {after!r}. The passes are: {', '.join(names)}.")
    position = 0 if after is None else names.index(after) + 1
    return (*passes[:position], step, *passes[position:])

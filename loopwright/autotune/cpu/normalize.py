"""Decides which stages a program has on a CPU. A rule that needs no search goes in `normalize`."""

from __future__ import annotations

from collections import Counter
from itertools import permutations

from loopwright.autotune.analysis import rewrites
from loopwright.autotune.analysis.access import accesses
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.mask import Mask
from loopwright.autotune.analysis.stage import ProgramAnalysis, case_axes
from loopwright.autotune.analysis.work import Sizes, weighted
from loopwright.autotune.cpu import prefix_scans, step_blocks
from loopwright.autotune.cpu.low_precision import decodes_weights, has_dot, narrow_products
from loopwright.ir.expr import Axis, Const, Load, are_same, as_int
from loopwright.ir.tensor import Compute, Placeholder, Scan
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.primitives import masking
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.scan_body import scans_of_stages

_CHEAP_REPEATS = 3  # how many times inlining may recompute each element of a cheap stage
_LONG_RANGE = 32  # terms
_WORTH_TRANSPOSING = 8  # elements along each side
_SPARSEST, _DENSEST = 0.02, 0.8  # the shares of the terms between which a mask pays
_FEW_OUTPUTS, _MANY_TERMS = 4096, 1 << 16  # the limits for splitting a reduction among threads


def normalize(s: Schedule, machine: Machine, sizes: Sizes, cheap: int) -> None:
    """Settles which stages exist: skips masked terms, narrows, hoists, inlines, merges, factors.

    Inlining counts a stage as cheap if it has at most `cheap` operations and loads.
    """
    for stage in rewrites.reductions_outside_scans(s):
        if _gains_from_skipping(stage, sizes):
            s.skip_masked(stage.tensors[0])
    kept = narrow_products(s, machine, sizes)
    rewrites.hoist_operands(s, sizes, lambda x: not decodes_weights(x, machine, sizes), kept)

    def should_inline(stage: Stage, evaluations: int, places: int) -> bool:
        is_free = stage not in kept
        return stage.is_inlined or (
            is_free and _should_inline(stage.op, evaluations, places, sizes, cheap)
        )

    rewrites.inline(s, sizes, should_inline)
    rewrites.merge_epilogues(s, sizes)
    rewrites.join_siblings(s)
    if scans := [x for x in s.stages if isinstance(x.op, Scan) and len(x.tensors) == 1]:
        program = ProgramAnalysis(s, machine, sizes)
        for scan in [x for x in scans if not prefix_scans.is_along_rows(x, program)]:
            _transpose_operands(s, scan, machine, sizes)
            _copy_pivots(s, scan, machine, sizes)
    for scan in [x for x in s.stages if step_blocks.suits(x, sizes)]:
        s.cache_write(scan.tensors[0], "local")
    for stage in rewrites.reductions_outside_scans(s) if machine.threads > 1 else ():
        if not has_dot(s, stage, machine):
            _factor(s, stage, machine, sizes)


def _gains_from_skipping(stage: Stage, sizes: Sizes) -> bool:
    """Whether a mask hides a good part of a long reduction, and not only a window's padding."""
    if not (long := [x for x in stage.op.reduce_axis if sizes(x.extent) >= _LONG_RANGE]):
        return False
    if (found := masking.skipping(stage, long)) is None or not found.is_likely:
        return False
    axes = (*found.seen.axis, *found.seen.reduce_axis)
    mask = Mask(found.seen.reduction, axes, [sizes(x.extent) for x in axes], sizes)
    is_ragged = any(
        isinstance(x, Axis) for k in stage.op.reduce_axis for x in (k.begin + k.extent).variables
    )
    # A short window that slides along a long row is best left as a range.
    return _SPARSEST * is_ragged < mask.density((1,) * len(axes)) < _DENSEST


def _reads(s: Schedule, stage: Stage) -> list[Load]:
    """Returns a stage's loads as `pack` sees them, with those of the stages inlined into it."""
    return list(loads(*Inliner(s.stages, of_scans=False)(stage.name, stage.op.body)))


def _transpose_operands(s: Schedule, scan: Stage, machine: Machine, sizes: Sizes) -> None:
    """Gives a scan along the rows of an operand a transposed copy, or each step would gather."""
    update, scans = s[scan.op.updates[0]], scans_of_stages(s.stages)
    axes = update.op.axis
    if update.op.reduce_axis or len(axes) - 1 not in AttachPoints(s).separate(scan):
        return
    steps, width = sizes(axes[0].extent), sizes(axes[-1].extent)
    fits = 4 * steps * machine.target.vector_bytes <= machine.capacities[1]
    if not fits or min(steps, width) < _WORTH_TRANSPOSING:
        return
    reads = _reads(s, update)
    counts = Counter(load.source for load in reads)
    for x in accesses(reads, axes, sizes):
        is_plain = not (x.irregular or x.is_gathered) and counts[x.tensor] == 1
        if is_plain and abs(x.strides[0]) == 1 < abs(x.strides[-1]) and s[x.tensor] not in scans:
            used = [axis for axis in axes if axis in x.loads[0].variables]
            s.pack(x.tensor, update.tensors[0], used)


def _copy_pivots(s: Schedule, scan: Stage, machine: Machine, sizes: Sizes) -> None:
    """Copies the slices of a large state that all of a step reads, such as a pivot's row.

    Each element then reads only its own old value, and lowering updates the state in place.
    """
    update, (state,) = s[scan.op.updates[0]], scan.op.states
    time, *axes = update.op.axis
    is_large = 2 * sizes.volume(axes) * state.type.bytes > machine.capacities[1]
    if update.op.reduce_axis or not is_large or scan in s.output_stages:
        return
    reads = [x for x in _reads(s, update) if x.source is state]
    others = [x for x in reads if not are_same(x.indices[1:], axes)]
    used = [frozenset(axes) & x.variables for x in others]
    are_slices = all(sizes.volume(x) * _LONG_RANGE <= sizes.volume(axes) for x in used)
    are_distinct = not any(a <= b for a, b in permutations(used, 2))  # so `pack` finds each
    if are_slices and are_distinct and not any(i.reads for x in others for i in x.indices):
        for own in used:
            s.pack(state, update.tensors[0], [time, *(x for x in axes if x in own)])


def _should_inline(op: Compute, evaluations: int, places: int, sizes: Sizes, cheap: int) -> bool:
    if op.reduction is not None or case_axes(op):
        return False
    repeats, reads = evaluations / sizes.volume(op.axis), list(loads(*op.body))
    if places == 1 and repeats <= rewrites.FREE_REPEATS:
        return True
    if all(isinstance(value, Load | Const) for value in op.body):
        views = accesses(reads, op.axis, sizes)
        keeps_rows = all(view.strides[-1:] in ((), (0,), (1,)) for view in views)
        return not any(view.irregular for view in views) and (places == 1 or keeps_rows)
    cost = sum(weighted(*op.body).values())
    return 0 < cost <= cheap and len(reads) <= cheap and repeats <= _CHEAP_REPEATS


def _streams_rows(s: Schedule, op: Compute, machine: Machine, sizes: Sizes) -> bool:
    """Whether a reduction goes once down a large matrix, of which threads would share each row.

    Such is a vector times a matrix. Whole rows for each thread stream faster. A constant is packed.
    """
    reads = accesses(loads(*op.body), op.reduce_axis, sizes)
    matrix = max(reads, key=lambda x: x.size, default=None)
    if not matrix or matrix.irregular or not isinstance(s[matrix.tensor].op, Placeholder):
        return False
    outputs, terms = sizes.volume(op.axis), sizes.volume(op.reduce_axis)
    row = outputs * matrix.tensor.type.bytes
    is_once = matrix.size == row * terms > machine.capacities[1] and terms >= 64 * machine.threads
    is_near = row <= machine.target.cpu.caches[0]  # each thread adds into a whole row
    return is_once and is_near and min(map(abs, matrix.strides)) >= outputs


def _factor(s: Schedule, stage: Stage, machine: Machine, sizes: Sizes) -> None:
    """Splits a long reduction among the threads, if it has too few outputs to keep them busy."""
    op = stage.op
    outputs, terms = sizes.volume(op.axis), sizes.volume(op.reduce_axis)
    own = {*op.axis, *op.reduce_axis}
    is_box = not any(x.extent.reads or x.extent.variables & own for x in op.reduce_axis)
    is_long = terms >= 64 * outputs and outputs * terms >= _MANY_TERMS and outputs <= _FEW_OUTPUTS
    if not is_box or op.reduction.combiner.is_float_product:
        return
    if not (is_long or _streams_rows(s, op, machine, sizes)):
        return
    counts = range(2 * machine.threads, 16 * machine.threads + 1, machine.threads)
    operands = accesses(loads(*op.body), op.reduce_axis, sizes)
    long = [n for n, axis in enumerate(op.reduce_axis) if sizes(axis.extent) >= counts[0]]
    if long:
        axis = op.reduce_axis[max(long, key=lambda n: sum(abs(x.strides[n]) for x in operands))]
        even = (count for count in counts if (as_int(axis.extent) or 1) % count == 0)
        parts, _ = stage.split(axis, nparts=next(even, counts[0]))
        s.rfactor(stage.tensors[0], parts)

"""Keeps the operands of products narrow, so that they are widened in registers or not at all.

Integers go to a dot-product intrinsic. Weights that meet floats are decoded in the inner loop: a
register tile uses each vector of them for several rows, and one row waits for memory anyway.
"""

from __future__ import annotations

from collections.abc import Collection

from loopwright.autotune.analysis import rewrites
from loopwright.autotune.analysis.dot import candidates, dot_of
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.work import Sizes, weighted
from loopwright.dtypes import FLOAT16
from loopwright.ir.expr import Apply, Cast, Expr, Load, Op
from loopwright.ir.ranges import is_integer_data
from loopwright.ir.tensor import Compute, Constant
from loopwright.ir.visit import loads, nodes
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives import dot_products
from loopwright.schedule.primitives.dot_products import reads_weights
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.scan_body import scans_of_stages
from loopwright.target.weights import FEW_WEIGHTS

_MOST_STAGES = 24  # that make up the terms of one product
_MOST_DECODING = 8  # operations for each weight
_FEW_ROWS, _FEW_COLUMNS, _FEW_TERMS = 4, 4, 8  # below which laying out the operands does not pay


def narrow_products(s: Schedule, machine: Machine, sizes: Sizes) -> set[Stage]:
    """Rewrites the products that have narrow operands. Returns the stages to leave as they are."""
    kept: set[Stage] = set()
    if not any(isinstance(x.op, Constant) or x.tensors[0].type.bits <= 16 for x in s.stages):
        return kept
    for stage in rewrites.reductions_outside_scans(s):
        parts = _parts_of_terms(s, stage)
        op = _expanded(s, stage, parts)
        intrinsic = _fastest(op, machine, sizes) if _pays(op, sizes) else None
        if not (is_dot := bool(intrinsic or dot_of(op, machine.target))):
            bodies = {x: _expanded(s, x, parts).body[0] for x in parts}
            decoders = [x for x in parts if decodes_weights(bodies[x], machine, sizes)]
            shifts = (x for x in parts if not bodies[x].reads and decoders)
            parts = [*decoders, *shifts]
        for part in parts:
            part.compute_inline()
        before = set(s.stages)
        if intrinsic:
            s.narrow(stage.tensors[0], intrinsic)
        kept |= {stage, *set(s.stages).difference(before)} if is_dot else set()
    return kept


def decodes_weights(value: Expr, machine: Machine, sizes: Sizes) -> bool:
    """Whether `value` cheaply widens or unpacks a large constant."""

    def is_large(x: Expr) -> bool:
        counts = (sizes.bytes(y.source) // y.type.bytes for y in loads(x) if reads_weights(y))
        is_slow = x.type is FLOAT16 and not machine.target.converts_float16
        return max(counts, default=0) >= FEW_WEIGHTS and not is_slow

    def grows(node: Expr) -> bool:
        is_widening = isinstance(node, Cast) and node.type.bits > node.value.type.bits
        return is_widening or (isinstance(node, Apply) and node.op is Op.SHR)

    is_cheap = sum(weighted(value).values()) <= _MOST_DECODING
    return is_cheap and any(grows(x) and is_large(x.operands[0]) for x in nodes(value))


def has_dot(s: Schedule, stage: Stage, machine: Machine) -> bool:
    return dot_of(_expanded(s, stage, ()), machine.target) is not None


def _parts_of_terms(s: Schedule, reduction: Stage) -> list[Stage]:
    """Returns the views, wide integers and work on weights that only the reduction reads."""
    found: list[Stage] = []
    fixed = {*s.output_stages, *s.updates, *scans_of_stages(s.stages)}
    inside = {s[x.source] for x in loads(*reduction.op.reduction.values)}  # type: ignore[index]
    for stage in reversed(s.stages):
        if stage not in inside or stage in fixed or len(found) == _MOST_STAGES:
            continue
        if not isinstance(stage.op, Compute) or stage.op.reduce_axis or len(stage.tensors) > 1:
            continue
        (value,) = stage.op.body
        is_wide = is_integer_data(value) and value.type.bits > 16
        is_part = is_wide or isinstance(value, Load) or reads_weights(value)
        if is_part and all(x is reduction or x in found for x in s.readers(stage)):
            found.append(stage)
            inside.update(stage.producers())
    return found


def _expanded(s: Schedule, stage: Stage, parts: Collection[Stage]) -> Compute:
    """Returns the stage's definition as it would be with `parts` inlined."""
    inline = Inliner(s.stages, of_scans=False, also=parts)
    return Compute(stage.name, stage.op.axis, tuple(inline(stage.name, stage.op.body)))


def _fastest(op: Compute, machine: Machine, sizes: Sizes) -> Intrinsic | None:
    """Returns the intrinsic that takes the least time for `op`, with the padding that it needs."""
    times = {}
    for intrinsic in candidates(machine.target):
        if found := dot_products.as_dot(op, intrinsic):
            steps = sizes.volume(found[1].reduce_axis) / intrinsic.terms
            if steps > 1:
                times[intrinsic] = steps * intrinsic.cost.slots / sizes.volume(intrinsic.axes[:1])
    return min(times, key=times.__getitem__, default=None)


def _pays(op: Compute, sizes: Sizes) -> bool:
    if (pair := dot_products.factors(op)) is None or not is_integer_data(pair[0]):
        return False
    rows, columns = (sizes.volume(set(op.axis) - x.variables) for x in reversed(pair))
    is_reused = rows >= _FEW_ROWS or reads_weights(pair[1])
    return is_reused and columns >= _FEW_COLUMNS and sizes.volume(op.reduce_axis) >= _FEW_TERMS

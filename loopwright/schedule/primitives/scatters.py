"""The rewrites that let threads share a scatter whose updates may collide.

`rfactor` divides the updates, and gives each part a private copy of the output. `shard` divides the
output, and has each part go through all the updates and skip those of the others. `atomic` lets the
updates come in any order.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import (
    ASSOCIATIVE,
    ZERO,
    Apply,
    Axis,
    Combiner,
    Expr,
    Load,
    Op,
    Reduce,
    as_int,
)
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Scatter, axes_over, reducing_axis, spatial_axis
from loopwright.ir.visit import substitute
from loopwright.schedule.primitives import relations
from loopwright.schedule.primitives.stage import Stage

_GAP_BYTES = 128  # between private copies: a cache line, and the one that is fetched with it


def identity_of(op: Scatter) -> Expr | None:
    """Returns the identity of the combiner, if it is known to be associative and commutative."""
    combined, dtype = op.combined, op.old.type
    if not isinstance(combined, Apply) or set(combined.operands) != {op.old, op.new}:
        return None
    return arith.identity(combined.op, dtype) if combined.op in ASSOCIATIVE else None


def can_be_atomic(op: Scatter) -> bool:
    is_product = isinstance(op.combined, Apply) and op.combined.op is Op.MUL
    return identity_of(op) is not None and not is_product and op.old.type.bits >= 32


def is_float_sum(op: Scatter) -> bool:
    """Whether the order of its updates changes only how they round."""
    return op.old.type.is_float and isinstance(op.combined, Apply) and op.combined.op is Op.ADD


def unordered(op: Scatter) -> Scatter:
    """Returns `op` with no axis marked as one whose updates collide."""
    axes = {x: Axis(INDEX, x.name, x.begin, x.extent, False) for x in op.axis}
    body, guards = (tuple(substitute(x, axes) for x in part) for part in (op.body, op.guards))
    return replace(op, axis=tuple(axes.values()), body=body, guards=guards)


def privatized(stage: Stage, loop: Axis, position: int) -> tuple[Scatter, Compute]:
    """Returns the scatter into a copy for each iteration of `loop`, and the total of the copies."""
    op: Scatter = stage.op
    if (identity := identity_of(op)) is None:
        what = "overwrites" if op.combined is op.new else f"combines by `{op.combined}`"
        stage.refuse(
            f"{stage.name} {what}, so its updates must be applied in order.",
            "Only a sum, a product, min, max, &, | and ^ can be factored. "
            f"s.shard({stage.name}, nparts) keeps the order.",
        )
    extents = relations.all_extents(stage.relations, {axis: axis.extent for axis in op.axis})
    order = [loop, *(x for x in stage.loops if x is not loop)]
    axes = {x: Axis(INDEX, x.name, ZERO, extents[x], x.reduces and x is not loop) for x in order}
    values, guards = relations.backward(stage.relations, axes, extents)
    point, scope = {axis: values[axis] for axis in op.axis}, Scope().over(list(axes.values()))

    value, *indices = (substitute(x, point) for x in op.body)
    indices.insert(position, axes[loop])
    guards = [*(simplify(x, scope) for x in guards), *(substitute(x, point) for x in op.guards)]
    (start,), name = op.starts, f"{stage.name}.rf"
    shape = _spaced([axis.extent for axis in start.axis], position, op.old.type.bytes)
    shape.insert(position, extents[loop])
    blank = Compute(name, axes_over(shape), (identity,))
    parts = tuple(axes.values()), (value, *indices), (blank,), op.old, op.new, op.combined
    partial = Scatter(name, *parts, guards=tuple(guards))

    across = reducing_axis(f"{loop.name}.v", extents[loop])
    copy = Load(partial.output(0), (*start.axis[:position], across, *start.axis[position:]))
    combiner = Combiner("combine", (op.old,), (op.new,), (op.combined,), (identity,))
    total = op.combine(arith.rounded(start.body[0]), Reduce.over(combiner, [across], [copy]))
    return partial, Compute(op.name, start.axis, (total,))


def _spaced(shape: list[Expr], position: int, element_bytes: int) -> list[Expr]:
    """Lengthens dimension `position`, so that no two copies of the output share a cache line."""
    if position == len(shape):
        return shape
    row = element_bytes * (as_int(arith.product(shape[position + 1 :])) or _GAP_BYTES)
    return [n + -(-_GAP_BYTES // row) if d == position else n for d, n in enumerate(shape)]


def sharded(op: Scatter, nparts: int, dimension: int) -> Scatter:
    """Returns `op` inside a new first axis, whose iterations each own a range of `dimension`."""
    extent, at = op.output(0).extents[dimension], op.body[1 + dimension]
    count, length = relations.split_extents(extent, nparts, sizes_inner=False)
    owner = spatial_axis("shard", count)
    is_own = (owner * length <= at) & (at < (owner + 1) * length)
    return replace(op, axis=(owner, *op.axis), guards=(*op.guards, is_own))

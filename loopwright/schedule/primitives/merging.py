"""The rewrites behind `merge` and `compute_with`, which join stages, and `hoist`, its opposite."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from loopwright.dtypes import INDEX
from loopwright.ir import arith, nodes, substitute
from loopwright.ir.expr import Axis, Expr, Load, Reduce, Select, are_same
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.masks import inequalities, restricted
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Tensor, spatial_axis
from loopwright.ir.visit import (
    is_check,
    loads,
    replace_nodes,
    rewrite,
    rewrite_loads,
    unconditional,
)
from loopwright.schedule.primitives.bounds_check import check_bounds
from loopwright.schedule.primitives.scan_body import scans_of_stages
from loopwright.schedule.primitives.stage import Stage


def obstacle_to_merging(producer: Stage, reader: Compute) -> str | None:
    """Returns the reason why `producer` cannot be merged into `reader`, or None if it can."""
    reads = [load for load in loads(*reader.body) if load.source in producer.tensors]
    if reader.reduction is not None:
        return f"{reader.name} has a reduction of its own"
    if len({load.indices for load in reads}) != 1:
        return f"{reader.name} must read {producer.name} at one place"
    if _masks_around(reader, producer) is None:
        return f"{reader.name} reads {producer.name} only under a condition"
    return None


def _masks_around(reader: Compute, producer: Stage) -> list[Expr] | None:
    """Returns the inequalities of indices under which `reader` reads `producer`.

    Returns None if it reads it only under some other kind of condition.
    """

    def reads(root: Expr) -> bool:
        return any(load.source in producer.tensors for load in loads(root))

    masks: list[Expr] = []
    roots = reader.body
    while True:
        certain = list(unconditional(*roots))
        if any(isinstance(x, Load) and x.source in producer.tensors for x in certain):
            return masks
        selects = (x for x in certain if isinstance(x, Select))
        arms = (
            arm for x in selects for arm in ((x.condition, x.then), (~x.condition, x.otherwise))
        )
        (condition, value), *others = (arm for arm in arms if reads(arm[1]))
        if others or (parts := inequalities(condition)) is None:
            return None
        masks, roots = masks + parts, (value,)


def merged(producer: Stage, reader: Compute) -> Compute:
    """Returns `reader`, with the reduction of `producer` in place of its load."""
    masks = _masks_around(reader, producer) or []

    def restrict(node: Expr) -> Expr:
        return restricted(node, masks) if isinstance(node, Reduce) else node

    def expand(load: Load) -> Expr:
        if load.source not in producer.tensors:
            return load
        value = producer.op.at(load.indices, producer.tensors.index(load.source))
        return arith.rounded(rewrite(value, restrict) if masks else value)

    return reader.mapped(lambda value: rewrite_loads(value, expand))


def obstacle_to_joining(stages: Sequence[Stage]) -> str | None:
    """Returns the reason why `stages` cannot be computed in the same loops, or None if they can."""
    if len(stages) < 2 or len(set(stages)) < len(stages):
        return "give two tensors or more, each from a stage of its own"
    first, scans = stages[0], scans_of_stages(stages[0].schedule.stages)
    for stage in stages:
        if stage.op.reduction is not None or stage in scans:
            return f"{stage.name} is a reduction, or in the body of a scan"
        if not are_same(stage.tensors[0].extents, first.tensors[0].extents):
            return f"{stage.name} and {first.name} differ in shape"
        if needed := [x for x in stage.upstream() if x is not stage and x in stages]:
            return f"{stage.name} depends on {needed[0].name}"
    return None


def joined(stages: Sequence[Stage]) -> Compute:
    """Returns one operation with the outputs of all `stages`."""
    axes = tuple(spatial_axis(axis.name, axis.extent) for axis in stages[0].op.axis)
    body = (x.op.at(axes, n) for x in stages for n in range(len(x.tensors)))
    return Compute(f"{stages[0].name}.joint", axes, tuple(body))


def hoisted(op: Compute, tensor: Tensor) -> tuple[Compute, Compute] | None:
    """Moves the largest part of `op` that depends only on a load of `tensor` to a new stage.

    Returns that stage and `op` rewritten to read it, or None if there is no such part.
    """
    axes = {*op.axis, *op.reduce_axis}
    roots = op.body if op.reduction is None else op.reduction.values
    certain = set(unconditional(*roots))
    for load in (x for x in loads(*roots) if x.source is tensor):
        around: set[Expr] = {load}
        parts = []
        for node in nodes(*roots):
            if not around.isdisjoint(node.operands) and node.variables & axes <= load.variables:
                around.add(node)
                parts += [node] if node.type is not INDEX else []
        for part in reversed(parts):
            if part not in certain and any(map(is_check, nodes(part))):
                continue  # its check could fail where the definition does not read
            if found := over_indices(op, part, load):
                return found[0], op.mapped(partial(replace_nodes, new={part: found[1]}))
    return None


def over_indices(op: Compute, value: Expr, load: Load) -> tuple[Compute, Load] | None:
    """Returns a stage for `value` that is indexed as `load` is, and the load that reads it.

    Returns None if `value` depends on the axes in any other way.
    """
    ranges = (*op.axis, *op.reduce_axis)
    if any(x.begin.variables or x.extent.reads or x.extent.variables & set(ranges) for x in ranges):
        return None
    point: dict[Expr, Expr] = {}
    axes, indices = [], []
    for n, index in enumerate(load.indices):
        form, others = Linear.of(index), load.indices[:n] + load.indices[n + 1 :]
        free = [
            x for x in ranges if form.stride(x) == 1 and not any(x in i.variables for i in others)
        ]
        from_zero = Linear.of(substitute(index, {x: x + x.begin for x in ranges}))
        low, high = least(from_zero, ranges, Scope()), greatest(from_zero, ranges, Scope())
        if free and low and high and not index.reads:
            axes.append(spatial_axis(f"ax{n}", (high - low + 1).expr()))
            indices.append((form - low).expr())
            point[free[0]] = axes[-1] + (low - form.without(free[0])).expr()
    body = simplify(substitute(value, point), Scope())
    if any(isinstance(var, Axis) for var in body.variables.difference(axes)):
        return None
    stage = Compute(f"{load.source.name}.hoisted", tuple(axes), (body,))
    return None if check_bounds(stage).checks else (stage, Load(stage.output(0), tuple(indices)))

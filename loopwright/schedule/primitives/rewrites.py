"""The rewrites behind `cache_write` and `pack`.

Each rewrites tensors to tensors and keeps every value. The result mentions only a stage's root
axes, those of its definition, and never its loops. So it stays correct whatever is done to the
loops afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Axis, Call, Expr, Load, Reduce, Select
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Loops, Scan, Tensor, copy_of, spatial_axis
from loopwright.ir.visit import is_check, loads, nodes, replace_nodes, substitute
from loopwright.schedule.primitives import relations
from loopwright.schedule.primitives.stage import Stage, names


def root_ranges(op: Loops) -> dict[Axis, tuple[Expr, Expr]]:
    """Maps each spatial and reduce axis of `op` to its begin and its extent."""
    ranges = {axis: (axis.begin, axis.extent) for axis in op.axis}
    if (node := op.reduction) is not None:
        ranges.update((axis, (begin, extent)) for axis, begin, extent in node.ranges)
    return ranges


def derived_axes(stage: Stage) -> tuple[dict[Axis, Expr], dict[Axis, Expr]]:
    """Returns the extent of every axis of a stage, and its value in terms of the root axes."""
    roots = root_ranges(stage.op)
    extents = relations.all_extents(stage.relations, {x: n for x, (_, n) in roots.items()})
    offsets = {axis: axis - begin for axis, (begin, _) in roots.items()}
    return extents, relations.forward(stage.relations, offsets, extents)


class Layout:
    """The axes of a new tensor that has one dimension for each of the given `loops` of a stage."""

    def __init__(self, stage: Stage, loops: Sequence[Axis], suffix: str = "") -> None:
        extents, values = derived_axes(stage)
        self.axes = tuple(spatial_axis(loop.name + suffix, extents[loop]) for loop in loops)
        self.indices = tuple(values[loop] for loop in loops)  # in terms of the root axes

        # `point` gives the root axes in terms of the new ones. They are in range where `is_valid`.
        known = dict(zip(loops, self.axes, strict=True))
        values, guards = relations.backward(stage.relations, known, extents)
        self.point: dict[Axis, Expr] = {}
        for axis, (begin, _) in root_ranges(stage.op).items():
            if axis in values:
                self.point[axis] = substitute(begin, self.point) + values[axis]
        self.scope = Scope().over(self.axes)
        self.is_valid = simplify(arith.all_of(guards), self.scope)


def write_through(stage: Stage, name: str) -> tuple[Compute, Compute]:
    """Returns the two operations of `cache_write`: the new computation, and the copy from it."""
    op: Compute = stage.op
    layout = Layout(stage, [loop for loop in stage.loops if not loop.reduces], ".c")
    point = {axis: layout.point[axis] for axis in op.axis}
    # The spare elements of a last tile must not read out of range.
    body = tuple(guard_reads(substitute(value, point), layout.is_valid) for value in op.body)
    cache = Compute(name, layout.axes, body)
    return cache, replace(op, body=tuple(Load(out, layout.indices) for out in cache.outputs))


def scan_and_copy(stage: Stage, name: str) -> tuple[Scan, Compute]:
    """Returns the two operations of `cache_write` on a scan."""
    scan: Scan = replace(stage.op, name=name, replaces=None)
    return scan, copy_of(scan.output(0), stage.name)


def guard_reads(root: Expr, condition: Expr) -> Expr:
    """Guards the loads in `root`, so that it reads no memory unless `condition` holds.

    A guarded part is zero elsewhere. A reduction is not guarded as a whole, but its operands are.
    """
    guard = partial(arith.guarded, [condition])
    done: dict[Expr, Expr] = {}
    for node in nodes(root):
        if isinstance(node, Reduce) or any(operand in done for operand in node.operands):
            operands = [done[x] if x in done else guard(x) if x.reads else x for x in node.operands]
            done[node] = node.with_operands(operands)
    return done[root] if root in done else guard(root)


def packed(
    stage: Stage, op: Loops, tensor: Tensor, axes: Sequence[Axis], hoist: bool
) -> tuple[Compute, Loops]:
    """Returns a copy of `tensor` that is indexed by `axes`, and `op` rewritten to read it."""
    roots = frozenset((*op.axis, *op.reduce_axis))
    _require_axes(stage, axes, roots)
    layout = Layout(stage, axes)
    for axis in layout.axes:
        if axis.extent.reads or axis.extent.variables & roots:
            stage.refuse(f"the extent of {axis.name} varies, so it cannot be a dimension.")
    known = {x for x, value in layout.point.items() if not (value.variables & roots or value.reads)}
    load = _determined_load(stage, op, tensor, roots - known)
    outside = postorder(op.body, lambda x: () if isinstance(x, Reduce) else x.operands)
    reducing = [axis for axis in axes if axis.reduces and isinstance(op, Compute)]
    if reducing and load in set(outside):
        stage.refuse(
            f"`{load}` is read outside the reduction, where {names(reducing)} has no value.",
            f"Leave out {names(reducing)}.",
        )
    part = _work_around(load, op, roots - known) if hoist else load
    element = substitute(part, layout.point)
    inside = arith.all_of(map(arith.in_bounds, loads(element)))
    inside = layout.is_valid & simplify(inside, layout.scope.assume(layout.is_valid))
    value = simplify(arith.guarded([inside], element), layout.scope)
    pack = Compute(f"{tensor.name}.packed", layout.axes, (value,))
    new = {part: Load(pack.output(0), layout.indices)}
    return pack, replace(op, body=tuple(replace_nodes(x, new) for x in op.body))


def _work_around(load: Load, op: Loops, unknown: frozenset[Axis]) -> Expr:
    """Returns the largest plain arithmetic on `load` that depends on none of the `unknown` axes."""
    around, plain = list[Expr]([load]), set[Expr]()
    for node in nodes(*op.body):
        is_plain = not (isinstance(node, Reduce | Select | Call) or is_check(node))
        is_plain &= not (isinstance(node, Load) and any(i.reads for i in node.indices))
        if is_plain and node.variables.isdisjoint(unknown) and plain.issuperset(node.operands):
            plain.add(node)
            if node.type is not INDEX and any(x is around[-1] for x in node.operands):
                around.append(node)
    return around[-1]


def _require_axes(stage: Stage, axes: Sequence[Axis], roots: frozenset[Axis]) -> None:
    if not isinstance(axes, list | tuple) or not all(isinstance(axis, Axis) for axis in axes):
        stage.refuse(f"expected a list of axes of {stage.name}, got {axes!r}.")
    own = roots.union(*(relation.new for relation in stage.relations))
    for position, axis in enumerate(axes):
        if axis not in own:
            stage.refuse(f"{axis.name} is not an axis of {stage.name}.")
        if any(other is axis for other in axes[:position]):
            stage.refuse(f"{axis.name} is given twice.")
    given = set(axes)
    for relation in stage.relations:
        if not given.isdisjoint(relation.old):
            if repeated := [axis for axis in relation.new if axis in set(axes)]:
                stage.refuse(f"{names(repeated)} is given along with an axis that it came from.")
            given.update(relation.new)


def _determined_load(stage: Stage, op: Loops, tensor: Tensor, unknown: frozenset[Axis]) -> Load:
    """Returns the one load of `tensor` that does not depend on the `unknown` axes."""
    candidates = [load for load in loads(*op.body) if load.source is tensor]
    if not candidates:
        stage.refuse(f"the loops of {stage.name} do not read {tensor.name}.")
    determined = [load for load in candidates if not load.variables & unknown]
    if not determined:
        load = candidates[0]
        missing = [
            x for x in (*stage.op.axis, *stage.op.reduce_axis) if x in load.variables & unknown
        ]
        stage.refuse(
            f"these axes do not determine {names(missing)}, which `{load}` depends on.",
            f"Give {names(missing)}, or every loop that it has become.",
        )
    if len(determined) > 1:
        stage.refuse(
            f"{stage.name} reads both `{determined[0]}` and `{determined[1]}`, "
            "and one pack serves one load.",
            "Use cache_read, which serves them all.",
        )
    if any(index.reads for index in determined[0].indices):
        stage.refuse(
            f"`{determined[0]}` is checked at run time, so it cannot be read ahead.",
            "Make that load a stage of its own, and pack the stage.",
        )
    return determined[0]

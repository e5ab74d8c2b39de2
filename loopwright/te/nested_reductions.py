"""Leaves at most one reduction in a stage, by hoisting the others to stages of their own.

`te.sum(A[i, k], k) / te.max(B[k], k)` becomes `S[i] / M[()]`. A new stage has only the axes that
its reduction uses, and repeats the conditions around it only if its loads need them.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.errors import LoopwrightError
from loopwright.ir import arith, nodes, substitute
from loopwright.ir.dag import Recursion, postorder, run
from loopwright.ir.expr import ZERO, Axis, AxisRange, Expr, Load, Reduce, Select
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.masks import restricted
from loopwright.ir.scope import Scope
from loopwright.ir.tensor import Compute, spatial_axis
from loopwright.ir.visit import extents_indexed_by, rebuild, replace_nodes, unconditional
from loopwright.schedule.primitives.bounds_check import check_bounds

_Path = tuple[AxisRange | Expr, ...]
"""The axes and the conditions around a subexpression, outermost first."""


def hoist_reductions(
    name: str, axes: Sequence[Axis], body: Sequence[Expr], keep: bool
) -> tuple[Expr, ...]:
    """Moves the reductions in `body` to new stages, and returns `body` with loads of those.

    With `keep`, the outermost reduction stays in `body` if there is only one.
    """
    hoister = _Hoister(name, body)
    path: _Path = tuple(AxisRange(axis, axis.begin, axis.extent) for axis in axes)
    found = hoister.outermost(body)
    reductions = {node.result(0) for node, _ in found}
    conditions = {around for _, around in found}
    if not keep or len(reductions) != 1 or (len(conditions) > 1 and () not in conditions):
        return tuple(run(hoister.hoist(value, path)) for value in body)
    around = () if () in conditions else conditions.pop()
    old = reductions.pop()
    new = restricted(run(hoister.hoist_inside(old, (*path, *around))), around)
    swaps = dict(zip(old.results, new.results, strict=True))
    return tuple(body if new is old else (replace_nodes(value, swaps) for value in body))


class _Hoister:
    def __init__(self, name: str, body: Sequence[Expr]) -> None:
        self._name = name
        self._holding: set[Expr] = set()  # the nodes with a reduction in them
        for node in nodes(*body):
            if isinstance(node, Reduce) or not self._holding.isdisjoint(node.operands):
                self._holding.add(node)
        self._done: dict[tuple[Expr, _Path], Expr] = {}
        self._stages: dict[tuple[Expr, _Path], Sequence[Expr]] = {}

    def outermost(self, body: Sequence[Expr]) -> list[tuple[Reduce, tuple[Expr, ...]]]:
        """Returns the reductions that are inside no other, each with the conditions around it."""

        def parts(item: tuple[Expr, tuple[Expr, ...]]) -> list[tuple[Expr, tuple[Expr, ...]]]:
            node, around = item
            if isinstance(node, Reduce) or node not in self._holding:
                return []
            tests: list[tuple[Expr, ...]] = [()] * len(node.operands)
            if isinstance(node, Select):
                tests[1:] = [(node.condition,), (~node.condition,)]
            return [(x, around + test) for x, test in zip(node.operands, tests, strict=True)]

        roots: list[tuple[Expr, tuple[Expr, ...]]] = [(value, ()) for value in body]
        items = postorder(roots, parts)
        return [(node, around) for node, around in items if isinstance(node, Reduce)]

    def hoist(self, node: Expr, path: _Path) -> Recursion[Expr]:
        """Returns `node` with a load in place of each reduction."""
        if node not in self._holding or (node, path) in self._done:
            return self._done.get((node, path), node)
        operands: list[Expr] = []
        if isinstance(node, Reduce):
            if (key := (node.result(0), path)) not in self._stages:
                self._stages[key] = self._stage((yield self.hoist_inside(key[0], path)), path)
            return self._stages[key][node.index]
        for operand in node.operands:
            around = path
            if isinstance(node, Select) and operands:
                around += (operands[0] if len(operands) == 1 else ~operands[0],)
            operands.append((yield self.hoist(operand, around)))
        self._done[node, path] = rebuild(node, operands)
        return self._done[node, path]

    def hoist_inside(self, node: Reduce, path: _Path) -> Recursion[Reduce]:
        begins, extents, values = [], [], []
        for axis, begin, extent in node.ranges:
            begins.append((yield self.hoist(begin, path)))
            extents.append((yield self.hoist(extent, path)))
            path += (AxisRange(axis, begins[-1], extents[-1]),)
        for value in node.values:
            values.append((yield self.hoist(value, path)))
        return node.with_operands([*begins, *extents, *values])

    def _stage(self, node: Reduce, path: _Path) -> Sequence[Expr]:
        """Makes a stage for a reduction, and returns the loads of its results."""
        op, indices = self._over(node, path)
        if check_bounds(op).checks:
            conditions: list[Expr] = []
            for step in path:
                if not isinstance(step, AxisRange):
                    conditions.append(step)
                elif _varies(step) and step.var in node.variables:
                    conditions.append(arith.in_range([step.var - step.begin], [step.extent]))
            op, indices = self._over(restricted(node, conditions), path)
        return [Load(output, indices) for output in op.outputs]

    def _over(self, node: Reduce, path: _Path) -> tuple[Compute, tuple[Expr, ...]]:
        """Returns a stage that computes `node` for all values of its free axes, and its indices."""
        boxes: list[AxisRange] = []
        point: dict[Expr, Expr] = {}
        axes, indices = [], []
        for step in {x.var: x for x in path if isinstance(x, AxisRange)}.values():
            step = _within_its_tensor(step, node)
            begin = Linear.of(substitute(step.begin, point))
            end = begin + Linear.of(substitute(step.extent, point))
            low, high = least(begin, boxes, Scope()), greatest(end, boxes, Scope())
            is_known = not (step.begin + step.extent).reads
            if is_known and low and high and not (low.expr() + high.expr()).variables & _axes(path):
                axis = spatial_axis(step.var.name, (high - low).expr())
                boxes.append(AxisRange(axis, ZERO, axis.extent))
                point[step.var] = low.expr() + axis
                if step.var in node.variables:
                    axes.append(axis)
                    indices.append(step.var - low.expr())
            elif step.var in node.variables:
                raise LoopwrightError(
                    f"in {self._name}, a {node.combiner.name} inside another reduction depends on "
                    f"{step.var.name}, whose range is read from data.\n"
                    "  Give the inner reduction a te.compute of its own, and read that."
                )
        body = tuple(substitute(result, point) for result in node.results)
        return Compute(f"{self._name}.{node.combiner.name}", tuple(axes), body), tuple(indices)


def _within_its_tensor(step: AxisRange, node: Reduce) -> AxisRange:
    """Replaces a data-dependent range by the whole dimension that `node` indexes with its axis."""
    is_data = (step.begin + step.extent).reads
    extents = extents_indexed_by(step.var, unconditional(*node.values)) if is_data else []
    return AxisRange(step.var, ZERO, extents[0]) if extents else step


def _axes(path: _Path) -> set[Axis]:
    return {step.var for step in path if isinstance(step, AxisRange)}


def _varies(step: AxisRange) -> bool:
    ends = step.begin + step.extent
    return ends.reads or any(isinstance(var, Axis) for var in ends.variables)

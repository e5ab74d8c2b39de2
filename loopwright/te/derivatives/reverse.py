"""Reverse mode, `te.gradient`. From the last stage back, each load adds to its tensor's adjoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir import Apply, Axis, Const, Expr, Load, Op, Select, Var, arith, substitute
from loopwright.ir.expr import COMPARISONS, ONE, ZERO, AxisRange, Reduce, Source, are_same
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.tensor import (
    Compute,
    Extern,
    Operation,
    Scan,
    Scatter,
    Tensor,
    all_inputs,
    axes_over,
)
from loopwright.ir.visit import combine, extents_indexed_by, loads, rewrite, unconditional
from loopwright.te import reductions
from loopwright.te.derivatives import stages
from loopwright.te.derivatives.batching import batched
from loopwright.te.derivatives.elementary import Path, adjoints, total, zero
from loopwright.te.derivatives.gathering import gathered
from loopwright.te.derivatives.recurrences import StepFunction, first_order
from loopwright.te.derivatives.repeatable import repeatable
from loopwright.te.derivatives.stages import stage
from loopwright.te.scans import Tensors
from loopwright.te.tensors import placeholder


def gradient(output: Tensors, inputs: Tensors, head: Tensors | None = None) -> list[Tensor]:
    """Returns a list of the gradients of `sum(output * head)`, one for each of `inputs`.

    `head` has the output's shape. If it has more dimensions in front, each result has them too.
    Without `head`, the results are Jacobians, whose shape is the output's followed by the input's.
    Several outputs need a list of heads. An input may be any tensor that the output is computed
    from.
    """
    outputs, sources = stages.listed(output, "the output"), stages.listed(inputs, "the inputs")
    heads = [] if head is None else stages.listed(head, "head")
    if len(outputs) == 1 and (not heads or heads[0].ndim > outputs[0].ndim):
        return _for_many_heads(outputs[0], sources, *heads[:1])
    stages.require_alike(heads, outputs, "head")
    reverse = _Reverse(sources)
    reverse.run(stages.upstream(outputs), outputs, heads)
    return stages.distinct([(reverse.of(x), _name(x)) for x in sources], heads)


def _for_many_heads(
    output: Tensor, sources: list[Tensor], head: Tensor | None = None
) -> list[Tensor]:
    if head is None and not output.ndim:
        return gradient(output, sources, stages.filled(output, 1, f"{output.name}.head"))
    count = output.ndim if head is None else head.ndim - output.ndim
    batch = axes_over((head or output).extents[:count])
    one = placeholder(head.shape[count:] if head else output.shape, (head or output).type, "head")

    def element(*index: Expr) -> Expr:
        if head is not None:
            return head(*batch, *index)
        is_own = arith.all_of(i.equal(j) for i, j in zip(batch, index, strict=True))
        return arith.guarded((is_own,), arith.const(1, output.type))

    return batched(gradient(output, sources, one), one, batch, element)


class _Domain:
    """A stage's iterations, padded to a box from 0. The conditions `path` exclude the padding."""

    def __init__(self, name: str, axes: Sequence[Axis], node: Reduce | None = None) -> None:
        self.axes: list[Axis] = []
        self.point: dict[Expr, Expr] = {}
        self.path: Path = ()
        ranges = [AxisRange(x, ZERO, x.extent) for x in axes]
        ranges += node.ranges if node is not None else ()
        for axis, start, extent in ranges:
            begin, end = (substitute(x, self.point) for x in (start, start + extent))
            if (bounds := self._bounds(begin, end)) is None:
                bounds, begin, end = _bounds_by_use(name, axis, node, begin, end)
            low, high = bounds
            self.axes.append(Axis(INDEX, axis.name, ZERO, Linear.of(high - low).expr(), True))
            self.point[axis] = value = self.axes[-1] + low
            if (begin + end).reads or not (begin + end).variables.isdisjoint(self.axes):
                self.path += ((begin <= value) & (value < end),)

    def _bounds(self, begin: Expr, end: Expr) -> tuple[Expr, Expr] | None:
        if begin.reads or end.reads:
            return None
        low = least(Linear.of(begin), self.axes, Scope())
        high = greatest(Linear.of(end), self.axes, Scope())
        return (low.expr(), high.expr()) if low and high else None


def _bounds_by_use(
    name: str, axis: Axis, node: Reduce | None, begin: Expr, end: Expr
) -> tuple[tuple[Expr, Expr], Expr, Expr]:
    """Bounds an axis whose range is read from data, by the dimensions that the axis indexes.

    Returns ((low, high), begin, end). If the terms index with the axis only under conditions, the
    range could be wider than those dimensions, so `begin` and `end` get run-time checks.
    """
    terms: Sequence[Expr] = () if node is None else node.values
    while len(terms) == 1 and isinstance(x := terms[0], Select) and isinstance(x.otherwise, Const):
        terms = (x.then,)  # as `where=` leaves it: a constant term adds to no gradient
    if certain := extents_indexed_by(axis, unconditional(*terms)):
        return (ZERO, certain[0]), begin, end
    if not (possible := extents_indexed_by(axis, loads(*terms))):
        raise LoopwrightError(
            f"the gradient of {name} needs a bound on {axis.name}, whose range is read from data.\n"
            "  Sum over a fixed range, with where=."
        )
    widest, has_terms = reduce(arith.maximum, dict.fromkeys(possible)), begin < end
    first, last = (Apply(Op.CHECKED, (x, widest)) for x in (begin, end - 1))
    return (ZERO, widest), arith.select(has_terms, first, 0), arith.select(has_terms, last + 1, 0)


class _Reverse:
    """Accumulates adjoints. A tensor is *live* if it depends on one of `sources`."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        self._sources, self._live = set(sources), set[Source](sources)
        self._axes: dict[Tensor, tuple[Axis, ...]] = {}
        self._terms: dict[Source, list[Expr]] = defaultdict(list)
        self._updates: dict[Source, list[tuple[Sequence[Axis], Sequence[Expr]]]] = defaultdict(list)
        self._adjoints: dict[Tensor, Tensor] = {}
        self._through: set[Operation] = set()  # the stages that are being differentiated

    def run(
        self, ops: Sequence[Operation], outputs: Sequence[Tensor], heads: Sequence[Tensor]
    ) -> None:
        self._through.update(ops)
        for op in ops:
            if any(x in self._live for x in all_inputs(op)):
                self._live.update(x for x in op.outputs if x.type.is_float)
        for output, head in zip(outputs, heads, strict=True):
            self._terms[output].append(head(*self._element(output)))
        for op in reversed(ops):
            own = [
                x for x in op.outputs if x in self._live and (self._terms[x] or self._updates[x])
            ]
            if own and isinstance(op, Scan):
                self._scan(op)
            elif own and isinstance(op, Scatter):
                self._scatter(op)
            elif own and isinstance(op, Extern) and not self._live.isdisjoint(op.inputs):
                stages.refuse_extern(op)
            elif own and isinstance(op, Compute):
                self._compute(op, {x.value_index: self.of(x) for x in own}, op.outputs)

    def of(self, tensor: Tensor) -> Tensor:
        """Returns the adjoint of `tensor`. Every reader must have added its terms already."""
        if tensor not in self._adjoints:
            axes, terms, name = self._element(tensor), self._terms[tensor], _name(tensor)
            value = total(terms) if terms else zero(tensor)
            is_copy = tensor not in self._sources and _is_whole(value, axes)
            adjoint = value.source if is_copy else stage(axes, value, name)  # type: ignore[attr-defined]
            for own, update in self._updates[tensor]:
                adjoint = stages.scattered(adjoint, own, update, reductions.sum, name)
            self._adjoints[tensor] = adjoint
        return self._adjoints[tensor]

    def _element(self, tensor: Any) -> tuple[Axis, ...]:
        if tensor not in self._axes:
            op = tensor.op
            self._axes[tensor] = op.axis if isinstance(op, Compute) else axes_over(tensor.extents)
        return self._axes[tensor]

    def _compute(self, op: Compute, heads: Mapping[int, Tensor], results: Sequence[Tensor]) -> None:
        seeds = {n: Load(head, op.axis) for n, head in heads.items()}
        if (node := op.reduction) is None:
            stored = {x: Load(y, op.axis) for x, y in zip(op.body, results, strict=True)}
            roots = [(op.body[n], g) for n, g in seeds.items()]
            self._backpropagate(_Domain(op.name, op.axis), roots, stored)
            return
        pure, rest = stages.split_reduction(op)
        if rest is not None:
            if any(x in self._live for x in pure.input_tensors):
                self._live.update(x for x in pure.outputs if x.type.is_float)
            self._compute(rest, heads, results)
            self.run([pure], [], [])
            return
        domain, kinds = _Domain(op.name, op.axis, node), node.combiner.plain_ops
        if None in kinds:
            combiner = node.combiner
            combined = combine(combiner, node.values, combiner.right)
            others = dict(zip(combiner.right, _other_terms(node), strict=True))
            self._backpropagate(domain, [(combined[n], g) for n, g in seeds.items()], {}, others)
            return
        for n, seed in seeds.items():
            term: Expr = node.values[n]
            if kinds[n] is not Op.ADD:
                wins, share = stages.winners(op, n)
                term = arith.select(wins, term, zero(term))
                seed = Load(stage(op.axis, share(seed), f"{op.name}.share"), op.axis)
            self._backpropagate(domain, [(term, seed)], {})

    def _scatter(self, op: Scatter) -> None:
        (start,), (value, *indices), head = op.starts, op.body, self.of(op.output(0))
        old, new = stages.scatter_weights(op)
        seed = old(head(*start.axis))
        self._backpropagate(_Domain(op.name, start.axis), [(start.body[0], seed)], {})
        self._backpropagate(_Domain(op.name, op.axis), [(value, new(head(*indices)))], {})

    def _scan(self, op: Scan) -> None:
        if (wider := first_order(op)) is not op:
            floats = [x for x in op.outputs if x.type.is_float]
            self.run(
                [wider], [wider.output(x.value_index) for x in floats], [*map(self.of, floats)]
            )
            return
        steps = StepFunction(op)
        heads = [self.of(op.outputs[n]) for n in steps.floats]
        ops = list(dict.fromkeys(steps.stages))
        inner = _Reverse(steps.before)
        inner.run(ops, steps.after, steps.placeholders)
        nothing = [stage(steps.axes(x, ONE), zero(x), f"{_name(x)}.last") for x in heads]
        carried = steps.as_scan(nothing, list(map(inner.of, steps.before)), heads)
        totals = []
        for n, head, later in zip(steps.floats, heads, carried, strict=True):
            u, *rest = axes = steps.axes(head)
            value = head(u + steps.first, *rest) + later(steps.count - 1 - u, *rest)
            totals.append(stage(axes, value, f"{head.name}.total"))
            t, *rest = (start := op.starts[n]).axis
            from_steps = arith.guarded([t.equal(steps.first - 1)], later(steps.count, *rest))
            seed = head(t, *rest) + from_steps
            self._backpropagate(_Domain(op.name, start.axis), [(start.body[0], seed)], {})
        self.run(ops, steps.after, totals)

    def _backpropagate(
        self,
        domain: _Domain,
        seeds: Sequence[tuple[Expr, Expr]],
        stored: Mapping[Expr, Expr],
        others: Mapping[Var, Expr] | None = None,
    ) -> None:
        """Propagates each (expression, adjoint) of `seeds` to the live tensors that it loads."""
        for load, path, adjoint in adjoints(seeds, lambda x: x.source in self._live, stored):
            while (inner := self._copied(load)) is not None:
                load, path = inner[0], path + inner[1]
            parts = (_with_others(x, others) if others else x for x in (*path, adjoint))
            *own, value = (substitute(x, domain.point) for x in parts)
            indices = tuple(substitute(x, domain.point) for x in load.indices)
            self._add(domain, Load(load.source, indices), (*domain.path, *own), value)

    def _copied(self, load: Load) -> tuple[Load, Path] | None:
        """Traces `load` through a stage that only pads or shifts, which then needs no adjoint.

        Returns the load of that stage's input and its conditions, or None for any other stage.
        """
        op = getattr(load.source, "op", None)
        if load.source in self._sources or op not in self._through or not isinstance(op, Compute):
            return None
        value = op.body[load.source.value_index]  # type: ignore[attr-defined]
        path: Path = ()
        match value:
            case Select(condition, then, Const()) if not condition.reads:
                value, path = then, (condition,)
        if not isinstance(value, Load) or any(
            not isinstance(atom, Axis) for x in value.indices for atom in Linear.of(x).terms
        ):
            return None
        point = dict(zip(op.axis, load.indices, strict=True))
        indices = tuple(substitute(x, point) for x in value.indices)
        return Load(value.source, indices), tuple(substitute(x, point) for x in path)

    def _add(self, domain: _Domain, load: Load, path: Path, value: Expr) -> None:
        """Adds `value` to the adjoint of what `load` reads, by a gather or else a scatter."""
        element, name = self._element(load.source), _name(load.source)
        if (whole := gathered(load, domain.axes, path, value, element, name)) is not None:
            self._terms[load.source].append(whole)
        else:
            places = (arith.guarded(path, x, ZERO) for x in load.indices)
            self._updates[load.source].append((domain.axes, (arith.guarded(path, value), *places)))


def _is_whole(value: Expr, axes: Sequence[Axis]) -> bool:
    """Whether `value` is just `T[axes]`, for a tensor T with the extents of `axes`."""
    parts = (*value.indices, *value.source.extents) if isinstance(value, Load) else (value,)
    return are_same(parts, (*axes, *(x.extent for x in axes)))


def _other_terms(node: Reduce) -> Sequence[Expr]:
    """Returns `node` reduced over every term but the current one. The cost is quadratic."""
    fresh: dict[Axis, Axis] = {}
    for axis, begin, extent in node.ranges:
        begin, extent = substitute(begin, fresh), substitute(extent, fresh)
        fresh[axis] = Axis(INDEX, axis.name, begin, extent, True)
    is_own = arith.all_of(old.equal(new) for old, new in fresh.items())
    pairs = zip(node.combiner.identity, node.values, strict=True)
    values = tuple(arith.select(is_own, unit, substitute(x, fresh)) for unit, x in pairs)
    return Reduce.over(node.combiner, list(fresh.values()), values).results


def _with_others(value: Expr, others: Mapping[Var, Expr]) -> Expr:
    """Substitutes `others`, the reduction of the other terms, into a combiner's derivative.

    Comparisons with them, as in an argmax, are made repeatable, so all terms agree on the winner.
    """

    def compared(node: Expr) -> Expr:
        is_test = isinstance(node, Apply) and node.op in COMPARISONS
        is_own = is_test and not node.variables.isdisjoint(others)
        return repeatable(substitute(node, others)) if is_own else node

    return substitute(rewrite(value, compared), others)


def _name(tensor: Source) -> str:
    return f"{tensor.name}.grad"

"""Forward mode, `te.jvp`. Each stage gets a tangent from those of the stages that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from loopwright.ir import arith
from loopwright.ir.expr import ONE, Combiner, Expr, Load, Op, Reduce, Source, Var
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
from loopwright.te import reductions
from loopwright.te.derivatives import stages
from loopwright.te.derivatives.elementary import tangents as tangents_of
from loopwright.te.derivatives.elementary import zero
from loopwright.te.derivatives.recurrences import StepFunction, first_order
from loopwright.te.derivatives.stages import stage
from loopwright.te.scans import Tensors


@overload
def jvp(output: Tensor, inputs: Tensors, tangents: Tensors) -> Tensor: ...
@overload
def jvp(output: Sequence[Tensor], inputs: Tensors, tangents: Tensors) -> list[Tensor]: ...
def jvp(output: Tensors, inputs: Tensors, tangents: Tensors) -> Tensor | list[Tensor]:
    """Returns the Jacobian-vector product: how `output` changes as `inputs` move along `tangents`.

    Given a list of outputs, it returns a list.
    """
    outputs, sources = stages.listed(output, "the output"), stages.listed(inputs, "the inputs")
    stages.require_alike(seeds := stages.listed(tangents, "the tangents"), sources, "tangent")
    forward = _Forward(dict(zip(sources, seeds, strict=True)))
    forward.run(stages.upstream(outputs))
    own = stages.distinct([(x, x.name) for x in map(forward.of, outputs)], seeds)
    return own if isinstance(output, list | tuple) else own[0]


class _Forward:
    def __init__(self, seeds: dict[Source, Tensor]) -> None:
        self._seeds, self._tangents = seeds, dict(seeds)

    def of(self, tensor: Tensor) -> Tensor:
        return self._tangents.get(tensor) or stages.filled(tensor, 0, _name(tensor))

    def run(self, ops: Sequence[Operation]) -> None:
        for op in ops:
            if not any(x in self._tangents for x in all_inputs(op)):
                continue
            for tensor, found in zip(op.outputs, self._stage(op), strict=True):
                if found is not None and (seed := self._seeds.get(tensor)):  # it is an input too
                    axes = axes_over(tensor.extents)
                    found = stage(axes, found(*axes) + seed(*axes), _name(tensor))
                if found is not None:
                    self._tangents[tensor] = found

    def _stage(self, op: Operation) -> Sequence[Tensor | None]:
        if isinstance(op, Scan):
            return self._scan(first_order(op))[: op.num_outputs]
        if isinstance(op, Scatter):
            return [self._scatter(op)] if op.output(0).type.is_float else [None]
        if isinstance(op, Extern):
            return stages.refuse_extern(op) if op.type.is_float else [None]
        assert isinstance(op, Compute)
        if op.reduction is None:
            values = self._expressions(op.body)
        else:
            pure, rest = stages.split_reduction(op)
            if rest is not None:
                self.run([pure])
                return self._stage(rest)
            values = self._reduction(op)
        pairs = zip(op.outputs, values, strict=True)
        return [None if x is None else stage(op.axis, x, _name(y)) for y, x in pairs]

    def _expressions(self, roots: Sequence[Expr]) -> list[Expr | None]:
        def of_leaf(node: Expr) -> Expr | None:
            is_moving = isinstance(node, Load) and node.source in self._tangents
            return Load(self._tangents[node.source], node.operands) if is_moving else None  # type: ignore[attr-defined]

        return tangents_of(roots, of_leaf)

    def _reduction(self, op: Compute) -> list[Expr | None]:
        node = op.reduction
        assert node is not None
        terms, kinds = self._expressions(node.values), node.combiner.plain_ops
        if None in kinds and any(t is not None for t in terms):
            return _on_dual_numbers(node, terms)
        found: list[Expr | None] = []
        for n, (term, kind) in enumerate(zip(terms, kinds, strict=True)):
            if term is None or kind is Op.ADD:
                found.append(None if term is None else stages.summed(node, term))
            else:
                wins, share = stages.winners(op, n)
                found.append(share(stages.summed(node, arith.select(wins, term, zero(term)))))
        return found

    def _scatter(self, op: Scatter) -> Tensor:
        (start,), name = op.starts, _name(op.output(0))
        given = self._expressions([start.body[0], op.body[0]])
        pairs = zip(stages.scatter_weights(op), given, strict=True)
        old, new = (zero(op.output(0)) if t is None else weigh(t) for weigh, t in pairs)
        base = stage(start.axis, old, f"{name}.start")
        return stages.scattered(base, op.axis, (new, *op.body[1:]), reductions.sum, name)

    def _scan(self, op: Scan) -> list[Tensor | None]:
        steps, found = StepFunction(op), list[Tensor | None]([None] * len(op.states))
        self._tangents.update(zip(steps.before, steps.placeholders, strict=True))
        self.run(list(dict.fromkeys(steps.stages)))
        starts = [
            self._stage(op.starts[n])[0] or self.of(op.starts[n].output(0)) for n in steps.floats
        ]
        inits = [
            stage(axes := steps.axes(x, ONE), x(steps.first - 1, *axes[1:]), f"{x.name}.last")
            for x in starts
        ]
        carried = steps.as_scan(inits, list(map(self.of, steps.after))) if inits else []
        for n, start, rows in zip(steps.floats, starts, carried, strict=True):
            t, *rest = axes = axes_over(op.outputs[n].extents)
            value = arith.select(t < steps.first, start(*axes), rows(t - steps.first + 1, *rest))
            found[n] = stage(axes, value, _name(op.outputs[n]))
        return found


def _on_dual_numbers(node: Reduce, terms: Sequence[Expr | None]) -> list[Expr | None]:
    """Differentiates a custom reducer, by reducing (value, tangent) pairs with its derivative."""
    old, floats = node.combiner, [n for n, x in enumerate(node.values) if x.type.is_float]
    left, right = ({x[n]: Var(x[n].type, "d") for n in floats} for x in (old.left, old.right))
    moved = tangents_of([old.results[n] for n in floats], {**left, **right}.get)  # type: ignore[arg-type]
    zeros = [zero(node.values[n]) for n in floats]

    def or_zero(values: Sequence[Expr | None]) -> list[Expr]:
        return [y if x is None else x for x, y in zip(values, zeros, strict=True)]

    combiner = Combiner(
        old.name,
        (*old.left, *left.values()),
        (*old.right, *right.values()),
        (*old.results, *or_zero(moved)),
        (*old.identity, *zeros),
    )
    values = (*node.values, *or_zero([terms[n] for n in floats]))
    dual = Reduce(combiner, node.axes, node.begins, node.extents, values, 0)
    return [
        dual.result(len(terms) + floats.index(n)) if n in floats else None
        for n in range(len(terms))
    ]


def _name(tensor: Tensor) -> str:
    return f"{tensor.name}.tangent"

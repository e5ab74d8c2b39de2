"""Substitutes inlined stages into the stages that read them."""

from __future__ import annotations

from collections.abc import Iterable

from loopwright.ir.expr import Expr, Load, Source
from loopwright.ir.linear import Linear
from loopwright.ir.visit import Recursion, rebuild, run, substitute
from loopwright.schedule.stage import Stage


class Inliner:
    """Expands from the reader down, so a chain of n inlined stages costs n steps, not n * n."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self._definitions: dict[Source, tuple[tuple[Expr, ...], Expr]] = {
            tensor: (stage.op.axis, value)
            for stage in stages
            if stage.is_inlined
            for tensor, value in zip(stage.tensors, stage.op.body, strict=True)
        }
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        return run(self._expand(expr)) if self._definitions else expr

    def _expand(self, node: Expr) -> Recursion[Expr]:
        if not node.reads or node in self._done:
            return self._done.get(node, node)
        operands = []
        for operand in node.operands:
            operands.append((yield self._expand(operand)))
        if isinstance(node, Load) and node.source in self._definitions:
            axes, value = self._definitions[node.source]
            # In normal form, the paths through a chain of stencils meet again: i + 1 - 1 is i.
            point = {axis: Linear.of(i).expr() for axis, i in zip(axes, operands, strict=True)}
            result: Expr = yield self._expand(substitute(value, point))
        else:
            result = rebuild(node, operands)
        self._done[node] = self._done[result] = result
        return result

"""Substitutes inlined stages into the stages that read them."""

from __future__ import annotations

from collections.abc import Container, Sequence

from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.dag import Recursion, run
from loopwright.ir.expr import Expr, Load, Source
from loopwright.ir.limits import MAX_NODES
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Scan
from loopwright.ir.visit import rebuild, substitute
from loopwright.schedule.primitives.scan_body import state_definition
from loopwright.schedule.primitives.stage import Stage


class Inliner:
    """Replaces the loads of inlined stages by their definitions.

    It expands from the reader down, so a chain of n inlined stages costs n steps, not n * n. With
    `of_scans`, it also replaces each state of a scan by the scan's earlier rows. The stages in
    `also` count as inlined.
    """

    def __init__(
        self, stages: Sequence[Stage], of_scans: bool = True, also: Container[Stage] = ()
    ) -> None:
        inlined = [(x.tensors, x.op) for x in stages if x.is_inlined or x in also]
        scans = (x.tensors[0].op for x in stages if of_scans and isinstance(x.op, Scan))
        inlined += (
            ((x,), state_definition(op, x))
            for op in scans
            if isinstance(op, Scan)
            for x in op.states
        )
        self._definitions: dict[Source, tuple[tuple[Expr, ...], Expr]] = {
            tensor: (op.axis, arith.rounded(value))
            for tensors, op in inlined
            for tensor, value in zip(tensors, op.body, strict=True)
        }
        self._done: dict[Expr, Expr] = {}

    def __call__(self, name: str, body: Sequence[Expr]) -> Sequence[Expr]:
        self._name, self._done = name, {}
        return [run(self._expand(value)) for value in body] if self._definitions else body

    def _expand(self, node: Expr) -> Recursion[Expr]:
        if not node.reads or node in self._done:
            return self._done.get(node, node)
        operands = []
        for operand in node.operands:
            operands.append((yield self._expand(operand)))
        if isinstance(node, Load) and node.source in self._definitions:
            axes, value = self._definitions[node.source]
            # Normalizing i + 1 - 1 to i lets a chain of stencils share its subexpressions.
            point = {axis: Linear.of(i).expr() for axis, i in zip(axes, operands, strict=True)}
            result: Expr = yield self._expand(substitute(value, point))
        else:
            result = rebuild(node, operands)
        self._done[node] = self._done[result] = result
        if len(self._done) > MAX_NODES:
            raise ScheduleError(
                f"inlining into {self._name} gives an expression of over {MAX_NODES:,} distinct "
                "parts, which is the limit.\n  Call compute_root on some of the inlined stages."
            )
        return result

"""Checks that each node of a graph has the type that its primitive gives."""

from __future__ import annotations

from loopwright.errors import InternalError, LoopwrightError
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import Node, type_of


def verify(graph: Dataflow) -> None:
    """Raises an error at the first node that is not well formed."""
    for node in graph.nodes:
        if not all(isinstance(x, Node) for x in node.operands):
            raise InternalError(f"an operand of {node} is not a node.")
        try:
            wanted = node.primitive.infer(*node.operands, **node.params)
        except (LoopwrightError, TypeError, LookupError) as error:
            raise InternalError(f"{node} does not fit its operands: {error}") from error
        if wanted != type_of(node):
            raise InternalError(f"{node} should have the type {wanted}.")

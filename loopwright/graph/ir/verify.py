"""Checks a graph: the type of each node, its regions, and that each size is known in time."""

from __future__ import annotations

import weakref
from collections.abc import Container

from loopwright.errors import InternalError, LoopwrightError
from loopwright.graph.ir.calls import SizedCall, defined_by, regions_of
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import size_sources
from loopwright.graph.ir.node import Node, type_of
from loopwright.ir.sizes import Symbol

_verified = weakref.WeakSet[Dataflow]()  # regions, which pass from graph to graph unchanged


def verify(graph: Dataflow) -> None:
    """Raises an error at the first node that is not well formed."""
    known = {*graph.outer, *(x for x in graph.sizes if not x.serial)}  # a run gives the named ones
    for node in graph.nodes:
        verify_node(node, known)
        known.update(defined_by(node))
        for region in (x for x in regions_of(node) if x not in _verified):
            try:
                verify(region)
            except InternalError as error:
                raise InternalError(f"in the region {region.name} of {node}: {error}") from error
            _verified.add(region)


def verify_node(node: Node, known: Container[Symbol]) -> None:
    """Checks one node, where the sizes in `known` have values, without the nodes of its regions."""
    if not all(isinstance(x, Node) for x in node.operands):
        raise InternalError(f"an operand of {node} is not a node.")
    try:
        wanted = node.primitive.infer(*node.operands, **node.params)
        if isinstance(call := node.params.get("call"), SizedCall):
            call.verify(node.operands)
    except (LoopwrightError, TypeError, LookupError) as error:
        raise InternalError(f"{node} does not fit its operands: {error}") from error
    if wanted != type_of(node):
        raise InternalError(f"{node} should have the type {wanted}.")
    own = defined_by(node)
    if early := [x for x in node.symbols if x not in known and x not in own]:
        raise InternalError(f"{node} uses the size {early[0]} before anything gives it.")
    if own and (hidden := [x for x in own if x not in size_sources(node.params["call"].types)]):
        raise InternalError(f"{node} finds the size {hidden[0]}, which is no extent of a result.")

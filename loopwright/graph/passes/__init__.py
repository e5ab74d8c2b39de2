"""Passes from graph to graph, which run before fusion. None changes a value.

To add a local rewrite, write a function of one node in `cleanup.py` and list it in `RULES` there.
To add a whole pass, give it a file here, as a function of a graph and a target, and list it in
`GRAPH_PASSES`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

from loopwright.graph.ir.dataflow import AnyGraph, Dataflow
from loopwright.graph.ir.node import Node
from loopwright.graph.ir.verify import verify
from loopwright.graph.ops.sizes import CHECK, requiring
from loopwright.graph.passes.cleanup import simplify
from loopwright.graph.passes.layouts import choose_layouts
from loopwright.graph.passes.outliers import split_outliers
from loopwright.graph.passes.widening import narrow_constants, widen_last
from loopwright.ir.pipeline import run_passes
from loopwright.target import Target

__all__: list[str] = []

GRAPH_PASSES: tuple[Callable[[Dataflow, Target], Dataflow], ...] = (
    simplify,  # first, so that whatever can be a constant is one
    choose_layouts,
    narrow_constants,  # after the layouts, which move constants about
    widen_last,
    split_outliers,  # last, when it is settled which axis has the channels
)


def optimize(graph: AnyGraph, target: Target | str | None) -> AnyGraph:
    """Runs `GRAPH_PASSES`, and verifies the graph after each."""
    # Passes keep only what outputs need, so whatever else must stay is an output while they run.
    inputs, roots = list(graph.inputs.values()), [*graph.outputs.values(), *graph.kept]
    done = without_checks(Dataflow(inputs, roots, graph.name, (), graph.outer))
    for step in run_passes(done, GRAPH_PASSES, Target(target), verify):
        done = step.result
    # A pass may remove the node that needed a condition, but the run must still fail without it.
    made = list(done.outputs.values())[: len(graph.outputs)]
    outputs = [*(requiring(x, graph.requirements) for x in made[:1]), *made[1:]]
    named = dict(zip(graph.outputs, outputs, strict=True))
    return graph.like(inputs, named, graph.name, done.kept)


def without_checks(graph: AnyGraph) -> AnyGraph:
    """Drops the nodes that only state conditions on sizes."""
    if all(x.primitive is not CHECK for x in graph.nodes):
        return graph
    made: dict[Node, Node] = {}
    for x in graph.nodes:
        own = tuple(made[y] for y in x.operands)
        is_same = all(map(operator.is_, own, x.operands))
        made[x] = own[0] if x.primitive is CHECK else x if is_same else replace(x, operands=own)
    named, kept = {key: made[x] for key, x in graph.outputs.items()}, [made[x] for x in graph.kept]
    return graph.like(list(graph.inputs.values()), named, graph.name, kept)

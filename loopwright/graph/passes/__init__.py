"""Passes from graph to graph. Each takes a graph and a target, as a pass over loops does."""

from __future__ import annotations

from collections.abc import Callable

from loopwright.graph.graph import Graph
from loopwright.graph.ir.verify import verify
from loopwright.graph.passes.cleanup import simplify
from loopwright.graph.passes.layouts import choose_layouts
from loopwright.ir.pipeline import run_passes
from loopwright.target import Target

__all__: list[str] = []

GRAPH_PASSES: tuple[Callable[[Graph, Target], Graph], ...] = (
    simplify,  # first, so that whatever can be a constant is one
    choose_layouts,
)


def optimize(graph: Graph, target: Target | str | None) -> Graph:
    for step in run_passes(graph, GRAPH_PASSES, Target(target), verify):
        graph = step.result
    return graph

"""Passes from graph to graph. Each takes a graph and a target, as a pass over loops does."""

from __future__ import annotations

from collections.abc import Callable

from loopwright.graph.ir.dataflow import AnyGraph, Dataflow
from loopwright.graph.ir.verify import verify
from loopwright.graph.passes.cleanup import simplify
from loopwright.graph.passes.layouts import choose_layouts
from loopwright.ir.pipeline import run_passes
from loopwright.target import Target

__all__: list[str] = []

GRAPH_PASSES: tuple[Callable[[Dataflow, Target], Dataflow], ...] = (
    simplify,  # first, so that whatever can be a constant is one
    choose_layouts,
)


def optimize(graph: AnyGraph, target: Target | str | None) -> AnyGraph:
    """Runs `GRAPH_PASSES`."""
    # Passes keep only what outputs need, so the effects are outputs while they run.
    inputs, roots = list(graph.inputs.values()), [*graph.outputs.values(), *graph.effects]
    done = Dataflow(inputs, roots, graph.name, ())
    for step in run_passes(done, GRAPH_PASSES, Target(target), verify):
        done = step.result
    named = dict(zip(graph.outputs, done.outputs.values(), strict=False))
    return type(graph)(inputs, named, graph.name, done.effects)

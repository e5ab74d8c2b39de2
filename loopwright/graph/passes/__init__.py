"""Passes from graph to graph, which run before fusion. None changes a value.

To add a local rewrite, write a function of one node in `cleanup.py` and list it in `RULES` there.
To add a whole pass, give it a file here, as a function of a graph and a target, and list it in
`GRAPH_PASSES`.
"""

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

"""Compiles the subgraphs of an ATen graph, and writes the Python function that joins them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from loopwright.bridges.torch import reporting
from loopwright.bridges.torch.layouts import Layout
from loopwright.bridges.torch.memory import to_constant
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.partitioning import Partitioning
from loopwright.bridges.torch.subgraphs import Subgraph
from loopwright.graph.ir.node import Array


def stitch(
    module: fx.GraphModule,
    meta: Mapping[fx.Node, Any],
    frozen: Mapping[fx.Node, torch.Tensor],
    options: Options,
) -> Callable[..., Any]:
    """Returns a function that does what `module` does. Its subgraphs share the time for tuning."""
    partitioning, constants = Partitioning(module.graph, meta), _constants(module, meta, frozen)
    native = [stage for stage in partitioning.stages if stage % 2 and partitioning.outputs(stage)]
    subgraphs = {stage: Subgraph(partitioning, stage, constants) for stage in native}
    operators = sum(len(x.converted) for x in subgraphs.values())
    outer = fx.Graph()
    made = {x: outer.placeholder(x.name) for x in module.graph.find_nodes(op="placeholder")}

    def value(node: fx.Node) -> Any:
        if partitioning.is_number(node):
            return meta[node]
        if node not in made:
            made[node] = outer.node_copy(node, value)
        return made[node]

    for stage, members in partitioning.stages.items():
        if stage % 2 == 0:
            for node in members:
                value(node)
        elif subgraph := subgraphs.get(stage):
            function = subgraph.compiled(
                options, options.tune * len(subgraph.converted) / operators
            )
            function.__name__ = function.__qualname__ = f"subgraph{stage // 2}"
            results = outer.call_function(function, tuple(map(value, subgraph.inputs)))
            for n, node in enumerate(subgraph.outputs):
                made[node] = outer.call_function(operator.getitem, (results, n))
    outer.node_copy(module.graph.output_node(), value)
    reporting.record(
        len(subgraphs),
        len({node for x in subgraphs.values() for node in x.converted}),
        [(node.target, reason) for node, reason in partitioning.reasons.items()],
    )
    joined: Callable[..., Any] = fx.GraphModule(module, outer).forward
    return joined


def _constants(
    module: fx.GraphModule, meta: Mapping[fx.Node, Any], frozen: Mapping[fx.Node, torch.Tensor]
) -> dict[fx.Node, Array]:
    """Returns the frozen weights, and the tensors that the traced code made from literals."""
    attributes = module.graph.find_nodes(op="get_attr")
    known = {x: operator.attrgetter(x.target)(module) for x in attributes} | dict(frozen)
    return {x: to_constant(own, meta[x]) for x, own in known.items() if isinstance(meta[x], Layout)}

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
from loopwright.bridges.torch.metadata import Metadata, Scalar
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.partitioning import Partitioning
from loopwright.bridges.torch.subgraphs import Subgraph
from loopwright.bridges.torch.symbols import evaluator
from loopwright.graph.ir.node import Array, is_symbolic
from loopwright.ir.sizes import Size


def stitch(
    module: fx.GraphModule,
    partitioning: Partitioning,
    frozen: Mapping[fx.Node, torch.Tensor],
    options: Options,
) -> Callable[..., Any]:
    """Returns a function that does what `module` does. Its subgraphs share the time for tuning."""
    meta, table = partitioning.meta, partitioning.meta.table
    constants = _constants(module, meta, frozen)
    native = [x for x in partitioning.stages if partitioning.device(x) and partitioning.outputs(x)]
    subgraphs = {stage: Subgraph(partitioning, stage, constants) for stage in native}
    operators = sum(len(x.converted) for x in subgraphs.values())
    outer = fx.Graph()
    made = {x: outer.placeholder(x.name) for x in module.graph.find_nodes(op="placeholder")}
    sizes = _call(outer, "read_sizes", table.reader(), *made.values()) if table.symbols else ()

    def value(node: fx.Node) -> Any:
        if isinstance(meta[node], int | float):
            return meta[node]
        if node not in made and isinstance(meta[node], Size):  # its tensor may never be stored
            made[node] = _call(outer, node.name, evaluator(meta[node], table.symbols), sizes)
        elif node not in made:
            made[node] = outer.node_copy(node, value)
        return made[node]

    def tensor(node: fx.Node) -> Any:
        if type(meta[node]) is not Scalar:
            return value(node)
        kind = {"dtype": meta[node].layout.torch_dtype, "device": "cpu"}
        return outer.call_function(torch.scalar_tensor, (value(node),), kind)

    for stage, members in partitioning.stages.items():
        if partitioning.device(stage) is None:
            for node in members:
                value(node)
        elif subgraph := subgraphs.get(stage):
            function = subgraph.compiled(
                options, options.tune * len(subgraph.converted) / operators
            )
            inputs = map(tensor, subgraph.inputs)
            results = _call(outer, f"subgraph{native.index(stage)}", function, sizes, *inputs)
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


def _call(graph: fx.Graph, name: str, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    function.__name__ = function.__qualname__ = name
    function.__module__ = __name__  # FX needs one, and a function from `eval` has none
    return graph.call_function(function, arguments)


def _constants(
    module: fx.GraphModule, meta: Metadata, frozen: Mapping[fx.Node, torch.Tensor]
) -> dict[fx.Node, Array]:
    """Returns the frozen weights, and the tensors that the traced code made from literals."""
    attributes = module.graph.find_nodes(op="get_attr")
    known = {x: operator.attrgetter(x.target)(module) for x in attributes} | dict(frozen)
    fixed = (x for x in known if isinstance(meta[x], Layout) and not is_symbolic(meta[x]))
    return {x: to_constant(known[x]) for x in fixed}

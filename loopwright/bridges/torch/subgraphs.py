"""Converts one stage of an ATen graph to a `Graph`, and compiles it to a function of tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from loopwright import graph as G
from loopwright.bridges.torch import reporting
from loopwright.bridges.torch.converters.registry import RuntimeCheck, convert
from loopwright.bridges.torch.layouts import Layout
from loopwright.bridges.torch.memory import Allocator, ArrayViewer, to_tensor
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.partitioning import Partitioning
from loopwright.graph.ir.node import Array
from loopwright.graph.ops.views import inverse


class Subgraph:
    """The `Graph` of one stage. Its inputs and outputs are in memory order, so none needs a copy.

    After the outputs, the graph returns a bool for each `RuntimeCheck`. If one is true, PyTorch
    redoes that run.
    """

    def __init__(
        self, partitioning: Partitioning, stage: int, constants: Mapping[fx.Node, Array]
    ) -> None:
        self._partitioning, self._constants = partitioning, constants
        self.outputs = partitioning.outputs(stage)
        self._values: dict[fx.Node, Any] = {}
        self._inputs: dict[fx.Node, G.Node] = {}
        self._checks: list[RuntimeCheck] = []
        self.converted: list[fx.Node] = []
        for node in partitioning.stages[stage]:
            self._values[node] = self._convert(node)
        meta = partitioning.meta
        stored = {x.name: G.transpose(self._values[x], meta[x].order) for x in self.outputs}
        stored |= {f"check {n}": x.has_failed for n, x in enumerate(self._checks)}
        read = set(G.Graph(list(self._inputs.values()), stored).nodes)
        self.inputs = [x for x, own in self._inputs.items() if own in read]
        self.graph = G.Graph([self._inputs[x] for x in self.inputs], stored)

    def _convert(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            results, position = node.args
            return self._value(results)[position]  # type: ignore[arg-type]
        self.converted.append(node)
        return convert(node, self._partitioning.meta, self._value, self._checks)

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._outside(node)
        return self._values[node]

    def _outside(self, node: fx.Node) -> Any:
        """Returns the value of a node from outside the stage, which may become a new input."""
        meta = self._partitioning.meta[node]
        if node in self._partitioning.inlined:
            return self._convert(node)
        if node in self._constants:
            return G.constant(self._constants[node])
        if not isinstance(meta, Layout):
            return meta
        self._inputs[node] = G.input(node.name, meta.stored_shape, meta.dtype)
        return G.transpose(self._inputs[node], inverse(meta.order))

    def compiled(self, options: Options, seconds: float) -> Any:
        """Tunes for `seconds`, and returns a function from the input tensors to the outputs."""
        meta, target, log = self._partitioning.meta, options.target, options.log
        if seconds:
            self.graph.tune(target, seconds, log, threads=options.threads, exact=options.exact)
        executable = self.graph.compile(target, log, threads=options.threads, exact=options.exact)
        as_arrays = ArrayViewer([meta[x] for x in self.inputs])
        allocators = [Allocator(meta[x]) for x in self.outputs]

        def subgraph(*tensors: torch.Tensor) -> list[torch.Tensor]:
            kept = list(tensors)
            results, arrays = zip(*map(operator.call, allocators), strict=True)
            failures = [np.empty((), bool) for _ in self._checks]
            executable.run_into(as_arrays(kept), [*arrays, *failures])
            if any(failures):
                failed = itertools.compress(self._checks, failures)
                reporting.record(0, 0, [(x.operator, x.reason) for x in failed])
                for result, own in zip(results, self._in_pytorch(kept), strict=True):
                    result.copy_(own)
            return list(map(Allocator.finished, allocators, results))

        return subgraph

    def _in_pytorch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the stage with PyTorch's eager operators, which may raise their own errors."""
        values: dict[fx.Node, Any] = dict(zip(self.inputs, tensors, strict=True))
        for node, own in self._values.items():  # each comes after its operands
            meta, target = self._partitioning.meta[node], node.target
            if node in self._constants or (node in self._inputs and node not in values):
                values[node] = to_tensor(self._constants.get(node), meta)
            elif self._partitioning.is_number(node):
                values[node] = own
            elif node not in values and callable(target):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.get)
                values[node] = target(*args, **kwargs)
        return [values[x] for x in self.outputs]

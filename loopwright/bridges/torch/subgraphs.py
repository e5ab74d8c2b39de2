"""One stage of a partition as a `Graph`, and that graph as a function of tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from loopwright import graph as G
from loopwright.bridges.torch.converters import Check, convert
from loopwright.bridges.torch.layouts import Layout
from loopwright.bridges.torch.memory import Allocator, Lender
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.partition import Partition
from loopwright.errors import LoopwrightError
from loopwright.graph.node import Array
from loopwright.graph.primitives.views import inverse


class BadValueError(LoopwrightError, RuntimeError):
    """An operand has a value for which eager PyTorch raises a `RuntimeError` too."""


class Subgraph:
    """Inputs and outputs have their axes in the order of memory, so none needs a copy.

    After the outputs, the graph has a bool for each check that its operators make.
    """

    def __init__(
        self,
        partition: Partition,
        members: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        constants: Mapping[fx.Node, Array],
    ) -> None:
        self._partition, self._constants, self.outputs = partition, constants, outputs
        self._values: dict[fx.Node, Any] = {}
        self._inputs: dict[fx.Node, G.Node] = {}
        self._checks: list[Check] = []
        self.converted: list[fx.Node] = []
        for node in members:
            self._values[node] = self._convert(node)
        held = partition.held
        stored = {x.name: G.transpose(self._values[x], held[x].order) for x in outputs}
        stored |= {f"check {n}": x.has_failed for n, x in enumerate(self._checks)}
        read = set(G.Graph(list(self._inputs.values()), stored).nodes)
        self.inputs = [x for x, own in self._inputs.items() if own in read]
        self.graph = G.Graph([self._inputs[x] for x in self.inputs], stored)

    def _convert(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            results, position = node.args
            return self._value(results)[position]  # type: ignore[arg-type]
        self.converted.append(node)
        return convert(node, self._partition.held, self._value, self._checks)

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._outside(node)
        return self._values[node]

    def _outside(self, node: fx.Node) -> Any:
        held = self._partition.held[node]
        if node in self._partition.repeated:
            return self._convert(node)
        if node in self._constants:
            return G.constant(self._constants[node])
        if not isinstance(held, Layout):
            return held
        self._inputs[node] = G.input(node.name, held.stored_shape, held.dtype)
        return G.transpose(self._inputs[node], inverse(held.order))

    def compiled(self, options: Options, seconds: float) -> Any:
        """A function from the input tensors to a list of the outputs, after `seconds` of tuning."""
        held, target, log = self._partition.held, options.target, options.log
        if seconds:
            self.graph.tune(target, seconds, log, threads=options.threads, exact=options.exact)
        executable = self.graph.compile(target, log, threads=options.threads, exact=options.exact)
        lend = Lender([held[x] for x in self.inputs])
        allocators = [Allocator(held[x]) for x in self.outputs]
        messages = [x.message for x in self._checks]

        def subgraph(*tensors: torch.Tensor) -> list[torch.Tensor]:
            kept = list(tensors)
            results, arrays = zip(*map(operator.call, allocators), strict=True)
            failures = [np.empty((), bool) for _ in messages]
            executable.run_into(lend(kept), [*arrays, *failures])
            if any(failures):
                raise BadValueError(next(itertools.compress(messages, failures)))
            return list(map(Allocator.finished, allocators, results))

        return subgraph

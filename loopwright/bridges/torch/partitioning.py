"""Cuts an ATen graph into the fewest subgraphs, and the operators that stay between them.

Stages take turns: one runs in PyTorch, then one compiles for each device, and so on. Each node gets
the earliest stage that its operands allow. A view, or a factory such as `zeros`, gets no stage and
is inlined wherever it is read. So no view leaves a subgraph, and PyTorch itself makes the strides
and aliases that it expects.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from loopwright import graph as G
from loopwright.bridges.torch.converters.registry import convert, is_random, is_view
from loopwright.bridges.torch.layouts import CPU
from loopwright.bridges.torch.metadata import Metadata
from loopwright.errors import LoopwrightError


class Partitioning:
    """The `stages` of a graph, its `inlined` nodes, and the `reasons` for each fallback."""

    def __init__(self, graph: fx.Graph, meta: Metadata) -> None:
        self.meta = meta
        self._stage_of: dict[fx.Node, int] = {}
        self.inlined: set[fx.Node] = set()
        self.reasons: dict[fx.Node, str] = {}
        earliest: dict[fx.Node, int] = {}
        last_effect = 0
        self._turns: list[torch.device | None] = [None, *_devices(graph)]
        for node in graph.nodes:
            stage = max((earliest.get(x, 0) for x in node.all_input_nodes), default=0)
            if meta.is_number(node) or node.op != "call_function" or self._is_already_checked(node):
                continue
            if node.target is operator.getitem:
                if node.args[0] in self.inlined:
                    self.inlined.add(node)
            elif reason := self._fallback_reason(node):
                self.reasons[node] = reason
                stage = self._next_turn(stage, None)
                if is_random(node.target) or node.is_impure():  # these keep their order
                    stage = last_effect = max(stage, last_effect)
            elif is_view(node.target) or all(map(meta.is_number, node.all_input_nodes)):
                self.inlined.add(node)
            else:
                stage = self._next_turn(stage, meta.device(node))
            earliest[node] = stage
            if node not in self.inlined:
                self._stage_of[node] = stage
        self.stages: dict[int, list[fx.Node]] = {n: [] for n in sorted({*self._stage_of.values()})}
        for node, stage in self._stage_of.items():
            self.stages[stage].append(node)

    def device(self, stage: int) -> torch.device | None:
        """Returns the device that a stage compiles for, or None if it runs in PyTorch."""
        return self._turns[stage % len(self._turns)]

    def _next_turn(self, stage: int, device: torch.device | None) -> int:
        return stage + (self._turns.index(device) - stage) % len(self._turns)

    def outputs(self, stage: int) -> list[fx.Node]:
        """Returns the nodes of a stage that are read after it, directly or through views."""

        def is_read_later(node: fx.Node) -> bool:
            return any(
                is_read_later(x) if x in self.inlined else self._stage_of.get(x, stage) != stage
                for x in node.users
            ) or any(x.op == "output" for x in node.users)

        return list(filter(is_read_later, self.stages[stage]))

    def _is_already_checked(self, node: fx.Node) -> bool:
        """Whether the node is an assertion that tracing has already shown to hold."""
        if str(node.target) == "aten._assert_scalar.default":
            return all(self.meta[x] is True for x in node.all_input_nodes)
        return str(node.target) == "aten._assert_tensor_metadata.default"

    def _fallback_reason(self, node: fx.Node) -> str | None:
        """Tries the node's converter on placeholders. Returns why it failed, or None."""

        def placeholder(operand: fx.Node) -> Any:
            if (layout := self.meta.layout(operand)) is None:
                return self.meta[operand]
            return G.input(operand.name, layout.shape, layout.dtype)

        try:
            convert(node, self.meta, placeholder, [])
        except LoopwrightError as error:
            return str(error).rstrip(".")
        return None


def _devices(graph: fx.Graph) -> list[torch.device]:
    """Lists the CPU, whose scalars a GPU may read, and then the other devices of a graph."""
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    return list(dict.fromkeys([CPU, *(x.device for x in values if isinstance(x, torch.Tensor))]))

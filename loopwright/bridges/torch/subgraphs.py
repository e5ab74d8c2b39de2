"""Converts one stage of an ATen graph to a `Graph`, and compiles it to a function of tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from loopwright import graph as G
from loopwright.bridges.torch import gpus, reporting
from loopwright.bridges.torch.converters.registry import RuntimeCheck, convert
from loopwright.bridges.torch.memory import Allocator, ArrayViewer, blocks_at, finished, to_tensor
from loopwright.bridges.torch.metadata import Scalar
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.partitioning import Partitioning
from loopwright.bridges.torch.symbols import RECENT_SIZES
from loopwright.graph.ir.node import Array
from loopwright.graph.ops.views import inverse
from loopwright.ir.sizes import Symbol, size_of, substitute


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
        self._device = partitioning.meta.device(self.outputs[0])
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
        meta = self._partitioning.meta
        # A scalar on the CPU may be a view of a tensor that a GPU cannot read.
        is_local = meta.device(node) == self._device
        if node in self._partitioning.inlined and (is_local or not node.all_input_nodes):
            return self._convert(node)
        if node in self._constants:
            return G.constant(self._constants[node])
        if (layout := meta.layout(node)) is None:
            return meta[node]
        self._inputs[node] = G.input(node.name, layout.stored_shape, layout.dtype)
        return G.transpose(self._inputs[node], inverse(layout.order))

    def compiled(self, options: Options, seconds: float) -> Any:
        """Returns a function of the symbols' values and the inputs. It tunes at the first sizes."""
        meta, target, log = self._partitioning.meta, options.target, options.log
        if is_on_gpu := gpus.is_gpu(self._device):
            target = gpus.target_for(self._device, target)
        if seconds:
            first = {
                x.name: meta.table.first_value(size_of(x)) for x in self.graph.optimized().sizes
            }
            shared: dict[str, Any] = {"threads": options.threads, "exact": options.exact}
            self.graph.tune(target, seconds, log, sizes=[first], **shared)
        executable = self.graph.compile(target, log, threads=options.threads, exact=options.exact)
        symbols, count = meta.table.symbols, len(self.inputs)
        layouts: list[Any] = [meta.layout(x) for x in (*self.inputs, *self.outputs)]
        if is_on_gpu:
            return gpus.caller(executable.bare(), layouts[:count], layouts[count:], symbols)
        blocks, as_arrays = blocks_at(layouts, symbols), ArrayViewer(count)
        allocators = [Allocator() for _ in self.outputs]

        @functools.lru_cache(RECENT_SIZES)
        def prepared(sizes: tuple[int, ...]) -> tuple[Any, ...]:
            made = blocks(sizes)
            return made[:count], made[count:], dict(zip(symbols, sizes, strict=True))

        def subgraph(sizes: tuple[int, ...], *tensors: torch.Tensor) -> list[torch.Tensor]:
            kept, (read, written, known) = list(tensors), prepared(sizes)
            results, arrays = zip(*map(operator.call, allocators, written), strict=True)
            failures = [np.empty((), bool) for _ in self._checks]
            executable.run_into(as_arrays(kept, read), [*arrays, *failures], known)
            if any(failures):
                failed = itertools.compress(self._checks, failures)
                reporting.record(0, 0, [(x.operator, x.reason) for x in failed])
                for result, own in zip(results, self._in_pytorch(kept, known), strict=True):
                    result.copy_(own)
            return list(map(finished, results, written))

        return subgraph

    def _in_pytorch(
        self, tensors: Sequence[torch.Tensor], sizes: Mapping[Symbol, int]
    ) -> list[torch.Tensor]:
        """Runs the stage with PyTorch's eager operators, which may raise their own errors."""
        meta = self._partitioning.meta
        values: dict[fx.Node, Any] = dict(zip(self.inputs, tensors, strict=True))
        for node, own in self._values.items():  # each comes after its operands
            if node in self._constants or (node in self._inputs and node not in values):
                layout = substitute(meta.layout(node), sizes)
                values[node] = to_tensor(self._constants.get(node), layout)
            if type(meta[node]) is Scalar:
                values[node] = values[node].item()
            elif meta.is_number(node):
                values[node] = substitute(own, sizes)
            elif node not in values and callable(target := node.target):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.get)
                values[node] = target(*args, **kwargs)
        return [values[x] for x in self.outputs]

"""Compiles an ATen graph on its first call, and again for each set of frozen weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from loopwright.bridges.torch.freezing import WeightGuard
from loopwright.bridges.torch.metadata import Metadata
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.partitioning import Partitioning
from loopwright.bridges.torch.stitching import stitch
from loopwright.bridges.torch.symbols import Forms, SymbolTable
from loopwright.graph.signature_cache import SignatureCache

_MAX_VERSIONS = 32  # instances of one class share a graph, and each has weights of its own


class _Version(NamedTuple):
    function: Callable[..., Any]
    guard: WeightGuard


class Specializer:
    """The callable that AOTAutograd gets for one ATen graph. One version serves all sizes.

    `weights` are the positions of the arguments to freeze.
    """

    def __init__(
        self, module: fx.GraphModule, options: Options, forms: Forms, weights: Sequence[int] = ()
    ) -> None:
        self._boxed_call = True  # asks AOTAutograd for the arguments in one list
        self._module, self._options, self._forms, self._weights = module, options, forms, weights
        self._versions = SignatureCache[_Version](_MAX_VERSIONS)
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        # This runs on every call, so it builds no list or closure that it can do without.
        weights = [arguments[n] for n in self._weights] if self._weights else ()
        version = self._versions.find(key := tuple(map(id, weights)) if weights else ())
        if version is None or (weights and not version.guard.holds(weights)):
            build = partial(self._compile, key, arguments, weights)
            version = self._versions.get(key, build, guard=lambda x: x.guard.holds(weights))
        return version.function(*arguments)

    def _compile(
        self, key: Hashable, arguments: Sequence[Any], weights: Sequence[torch.Tensor]
    ) -> _Version:
        graph, versions = self._module.graph, self._versions
        versions.discard(key)  # a version with this key has weights that have since been written
        guard = WeightGuard(weights, lambda _: versions.discard(key))
        placeholders = graph.find_nodes(op="placeholder")
        frozen = {placeholders[self._weights[n]]: weights[n] for n in guard.frozen}
        with self._lock:  # so that only the first version is tuned
            table = SymbolTable(graph, arguments, self._forms)
            partitioning = Partitioning(graph, Metadata(table))
            table.forget_arguments()  # or the function would keep them alive
            function = stitch(self._module, partitioning, frozen, self._options)
            self._options = replace(self._options, tune=0)
        return _Version(function, guard)

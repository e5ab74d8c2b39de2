"""Keeps a compiled function for each set of sizes, and of frozen weights, that a graph meets."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from loopwright.bridges.torch.freezing import WeightGuard
from loopwright.bridges.torch.layouts import infer_metadata, symbols
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.stitching import stitch

MAX_VERSIONS = 32


@dataclass(slots=True)
class _Version:
    function: Callable[..., Any]
    snapshot: WeightGuard
    last_use: int


class Specializer:
    """An ATen graph as AOTAutograd calls it. `weights` are the positions of arguments to freeze."""

    def __init__(
        self, module: fx.GraphModule, options: Options, weights: Sequence[int] = ()
    ) -> None:
        self._boxed_call = True  # asks for the arguments in one list
        self._module, self._options, self._weights = module, options, weights
        self._symbols = symbols(module.graph)
        self._versions: dict[Hashable, _Version] = {}
        self._seconds, self._clock, self._lock = options.tune, itertools.count(), threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = [source.read(arguments) for source in self._symbols.values()]
        weights = [arguments[n] for n in self._weights]
        version = self._versions.get(key := (*sizes, *map(id, weights)))
        if version is None or (weights and not version.snapshot.holds(weights)):
            with self._lock:
                version = self._compile(key, sizes, weights)
        version.last_use = next(self._clock)
        return version.function(*arguments)

    def _compile(
        self, key: Hashable, sizes: Sequence[Any], weights: Sequence[torch.Tensor]
    ) -> _Version:
        graph, versions = self._module.graph, self._versions
        if (version := versions.get(key)) and version.snapshot.holds(weights):
            return version  # another thread came first
        meta = infer_metadata(graph, dict(zip(self._symbols, sizes, strict=True)))
        snapshot = WeightGuard(weights, lambda _: versions.pop(key, None))
        placeholders = graph.find_nodes(op="placeholder")
        frozen = {placeholders[self._weights[n]]: weights[n] for n in snapshot.frozen}
        function = stitch(self._module, meta, frozen, self._options, self._seconds)
        self._seconds = 0
        versions[key] = version = _Version(function, snapshot, next(self._clock))
        if len(uses := {k: x.last_use for k, x in versions.copy().items()}) > MAX_VERSIONS:
            versions.pop(min(uses, key=uses.__getitem__), None)
        return version

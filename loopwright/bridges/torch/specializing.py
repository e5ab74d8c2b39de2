"""Keeps a compiled function for each set of sizes, and of frozen weights, that a graph meets."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from loopwright.bridges.torch.freezing import WeightGuard
from loopwright.bridges.torch.layouts import infer_metadata, symbols
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.stitching import stitch
from loopwright.graph.signature_cache import SignatureCache

MAX_VERSIONS = 32


class _Version(NamedTuple):
    function: Callable[..., Any]
    guard: WeightGuard


class Specializer:
    """The callable that AOTAutograd gets for one ATen graph. It compiles each version on first use.

    `weights` are the positions of the arguments to freeze.
    """

    def __init__(
        self, module: fx.GraphModule, options: Options, weights: Sequence[int] = ()
    ) -> None:
        self._boxed_call = True  # asks AOTAutograd for the arguments in one list
        self._module, self._options, self._weights = module, options, weights
        self._symbols = symbols(module.graph)
        self._versions = SignatureCache[_Version](MAX_VERSIONS)
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        # This runs on every call, so it builds no list or closure that it can do without.
        sizes = [x.read(arguments) for x in self._symbols.values()] if self._symbols else ()
        weights = [arguments[n] for n in self._weights] if self._weights else ()
        version = self._versions.find(key := (*sizes, *map(id, weights)))
        if version is None or (weights and not version.guard.holds(weights)):
            build = partial(self._compile, key, sizes, weights)
            version = self._versions.get(key, build, guard=lambda x: x.guard.holds(weights))
        return version.function(*arguments)

    def _compile(
        self, key: Hashable, sizes: Sequence[Any], weights: Sequence[torch.Tensor]
    ) -> _Version:
        graph, versions = self._module.graph, self._versions
        versions.discard(key)  # a version with this key has weights that have since been written
        meta = infer_metadata(graph, dict(zip(self._symbols, sizes, strict=True)))
        guard = WeightGuard(weights, lambda _: versions.discard(key))
        placeholders = graph.find_nodes(op="placeholder")
        frozen = {placeholders[self._weights[n]]: weights[n] for n in guard.frozen}
        with self._lock:  # so that only the first version is tuned
            function = stitch(self._module, meta, frozen, self._options)
            self._options = replace(self._options, tune=0)
        return _Version(function, guard)

"""Keeps a compiled function for each set of sizes, and of frozen weights, that a graph meets."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from loopwright.bridges.torch.layouts import describe, symbols
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.stitching import stitch

MAX_VERSIONS = 32
_MAX_CHANNELS = 1 << 14


@dataclass(slots=True)
class _Version:
    function: Callable[..., Any]
    stamp: Any  # of the frozen weights, when they were read
    watchers: Sequence[weakref.ref[torch.Tensor]]  # which drop it before a weight's id is reused
    last_use: int


class Specializer:
    """An ATen graph as AOTAutograd calls it. `weights` are the positions of arguments to freeze."""

    def __init__(
        self, module: fx.GraphModule, options: Options, weights: Sequence[int] = ()
    ) -> None:
        self._module, self._options, self._weights = module, options, weights
        self._boxed_call = True  # asks for the arguments in one list
        self._symbols = symbols(module.graph)
        self._versions: dict[Hashable, _Version] = {}
        self._seconds, self._clock, self._lock = options.tune, itertools.count(), threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = tuple([source.read(arguments) for source in self._symbols.values()])
        key, stamp = sizes, None
        if self._weights:
            weights = [arguments[n] for n in self._weights]
            key, stamp = (*sizes, *map(id, weights)), list(map(_stamp, weights))
        version = self._versions.get(key)
        if version is None or version.stamp != stamp:
            version = self._compile(arguments, sizes, key, stamp)
        version.last_use = next(self._clock)
        return version.function(*arguments)

    def _compile(
        self, arguments: Sequence[Any], sizes: Sequence[Any], key: Hashable, stamp: Any
    ) -> _Version:
        graph, versions = self._module.graph, self._versions
        with self._lock:
            if (version := versions.get(key)) and version.stamp == stamp:
                return version
            held = describe(graph, dict(zip(self._symbols, sizes, strict=True)))
            placeholders = graph.find_nodes(op="placeholder")
            weights = {placeholders[n]: arguments[n] for n in self._weights}
            frozen = {node: x for node, x in weights.items() if _stamp(x) is not None}
            function = stitch(self._module, held, frozen, self._options, self._seconds)
            self._seconds = 0
            watchers = [weakref.ref(x, lambda _: versions.pop(key, None)) for x in weights.values()]
            versions[key] = version = _Version(function, stamp, watchers, next(self._clock))
            if len(uses := {k: x.last_use for k, x in versions.copy().items()}) > MAX_VERSIONS:
                versions.pop(min(uses, key=uses.__getitem__), None)
            return version


def _stamp(x: torch.Tensor) -> Any:
    """What changes when a weight does, or None if there is no telling, and it cannot be frozen."""
    if x.is_inference() or not x.is_cpu or x.layout is not torch.strided:
        return None
    if type(x) is torch.Tensor and x.stride() == (1,) and x.numel() <= _MAX_CHANNELS:
        # Batch norm updates its running statistics without a change to their version.
        return ctypes.string_at(x.data_ptr(), x.nbytes)
    return x._version, x.data_ptr()

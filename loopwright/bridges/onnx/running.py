"""Runs a dynamic model, one partition at a time. Each is compiled on first use, and cached."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from loopwright.bridges.onnx.partitions import Partition, trace_partition
from loopwright.bridges.onnx.program import Body, Operation, RandomStream
from loopwright.bridges.onnx.tracing import Scope, apply
from loopwright.graph.compile.compiling import CompileOptions, compile_graph
from loopwright.graph.ir.node import Array
from loopwright.graph.runtime.executable import Executable
from loopwright.graph.signature_cache import SignatureCache

MAX_VERSIONS = 16
"""The versions kept of each partition. Each may hold its own packed copy of the weights."""

MAX_VALUE_VERSIONS, MAX_VALUE_VERSIONS_IN_A_LOOP = 4, 1
"""The versions for the same shapes that may be specialized on values. A value that changes more
often, such as a slice's offset, is not worth compiling for, so its operator then runs in NumPy."""


Calls = dict[Partition, tuple[list[Array], int]]
"""For each partition that computed something, its first inputs and how often it ran."""


class PartitionRunner:
    """Runs bodies, from any number of threads. With no `options`, it runs them in NumPy."""

    def __init__(self, options: CompileOptions | None = None) -> None:
        self._options, self._lock = options, threading.Lock()
        # The versions of each partition, by its first operation.
        self._caches = WeakKeyDictionary[Operation, SignatureCache[Partition]]()
        self._generators: dict[RandomStream, np.random.Generator] = {}

    @property
    def executables(self) -> Sequence[Executable]:
        """The executables that are in the cache now."""
        with self._lock:
            versions = [x for cache in self._caches.values() for x in cache.values()]
        return [x.executable for x in versions if x.executable]

    def run(
        self,
        body: Body,
        scope: Scope,
        calls: Calls | None = None,
        value_versions: int = MAX_VALUE_VERSIONS,
    ) -> tuple[Any, ...]:
        """Returns the outputs of `body`. `scope` holds its inputs, and is used up.

        The partitions that run are noted in `calls`.
        """
        position, allowed = 0, value_versions
        while position < len(body.operations):
            partition = self._version(body, position, scope, allowed)
            # Otherwise the next partition would specialize on the value that this one gave up on.
            allowed = 0 if partition.is_cut_short else value_versions
            if partition.stop > position:
                if calls is not None and partition.graph.outputs:
                    inputs = [scope[name] for name in partition.graph.inputs]
                    first, count = calls.get(partition, (inputs, 0))
                    calls[partition] = first, count + 1
                scope.update(partition.run(scope))
            else:
                operation = body.operations[position]
                inner = MAX_VALUE_VERSIONS_IN_A_LOOP if operation.host_only else value_versions
                enter = partial(self.run, calls=calls, value_versions=inner)
                scope.update(apply(operation, scope, enter, self._generator))
            position = max(partition.stop, position + 1)
            for name in [x for x in scope if body.last_reads.get(x, -1) < position]:
                del scope[name]
        return tuple(scope[output.name] for output in body.outputs)

    def _generator(self, stream: RandomStream) -> np.random.Generator:
        """Returns a node's generator. It is seeded once, so each run continues its sequence."""
        with self._lock:
            if stream not in self._generators:
                bits = None if stream.seed is None else int(np.float64(stream.seed).view(np.uint64))
                self._generators[stream] = np.random.default_rng(bits)
            return self._generators[stream]

    def _version(self, body: Body, start: int, scope: Scope, value_versions: int) -> Partition:
        """Returns the partition from `start` that suits `scope`, and compiles it if it is new."""
        if (cache := self._caches.get(first := body.operations[start])) is None:
            with self._lock:
                cache = self._caches.setdefault(first, SignatureCache(MAX_VERSIONS))

        def build() -> Partition:
            tried = sum(x.matches_types(scope) for x in cache.values())
            partition = trace_partition(body, start, scope, by_value=tried < value_versions)
            if self._options is None or not partition.graph.outputs:
                return partition
            return replace(partition, executable=compile_graph(partition.graph, self._options))

        # Only tracing tells which values a partition reads, so the guard does all the matching.
        return cache.get((), build, guard=lambda x: x.matches(scope))

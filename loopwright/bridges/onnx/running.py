"""Runs a dynamic model, one partition at a time. Each is compiled on first use, and cached."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from loopwright.bridges.onnx.partitions import Partition, trace_partition
from loopwright.bridges.onnx.program import Body, Operation, RandomStream
from loopwright.bridges.onnx.tracing import Scope, apply
from loopwright.graph import Graph
from loopwright.graph.ir.node import Array
from loopwright.graph.signature_cache import SignatureCache

MAX_VERSIONS = 16
"""The versions kept of each partition. Each may hold its own packed copy of the weights."""

MAX_VALUE_VERSIONS, MAX_VALUE_VERSIONS_IN_A_LOOP = 4, 1
"""The versions for the same shapes that may be specialized on values. A value that changes more
often, such as a slice's offset, is not worth compiling for, so its operator then runs in NumPy."""


class Runnable(Protocol):
    def run(self, inputs: Any) -> list[Any]: ...


_R = TypeVar("_R", bound=Runnable)

Observer = Callable[[Graph, Any, list[Array]], None]
"""Is called before each partition runs, with its graph, its executable and its inputs."""


class _Version(NamedTuple, Generic[_R]):
    partition: Partition
    prepared: _R | None  # None if it has nothing to compute


class PartitionRunner(Generic[_R]):
    """Runs bodies, from any number of threads. `prepare` makes an executable of a static graph."""

    def __init__(self, prepare: Callable[[Graph], _R]) -> None:
        self._prepare, self._lock = prepare, threading.Lock()
        # The versions of each partition, by its first operation.
        self._caches = WeakKeyDictionary[Operation, SignatureCache[_Version[_R]]]()
        self._generators: dict[RandomStream, np.random.Generator] = {}

    @property
    def prepared(self) -> Sequence[_R]:
        """The executables that are in the cache now."""
        with self._lock:
            versions = [x for cache in self._caches.values() for x in cache.values()]
        return [x.prepared for x in versions if x.prepared is not None]

    def run(
        self,
        body: Body,
        scope: Scope,
        observe: Observer | None = None,
        value_versions: int = MAX_VALUE_VERSIONS,
    ) -> tuple[Any, ...]:
        """Returns the outputs of `body`. `scope` holds its inputs, and is used up."""
        position, allowed = 0, value_versions
        while position < len(body.operations):
            partition, prepared = self._version(body, position, scope, allowed)
            # Otherwise the next partition would specialize on the value that this one gave up on.
            allowed = 0 if partition.is_cut_short else value_versions
            if partition.stop > position:
                compute = partial(_compute, partition.graph, prepared, observe)
                scope.update(partition.run(scope, compute))
            else:
                operation = body.operations[position]
                inner = MAX_VALUE_VERSIONS_IN_A_LOOP if operation.host_only else value_versions
                enter = partial(self.run, observe=observe, value_versions=inner)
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

    def _version(self, body: Body, start: int, scope: Scope, value_versions: int) -> _Version[_R]:
        """Returns the partition from `start` that suits `scope`, and prepares it if it is new."""
        if (cache := self._caches.get(first := body.operations[start])) is None:
            with self._lock:
                cache = self._caches.setdefault(first, SignatureCache(MAX_VERSIONS))

        def build() -> _Version[_R]:
            tried = sum(x.partition.matches_types(scope) for x in cache.values())
            partition = trace_partition(body, start, scope, by_value=tried < value_versions)
            graph = partition.graph
            return _Version(partition, self._prepare(graph) if graph.outputs else None)

        # Only tracing tells which values a partition reads, so the guard does all the matching.
        return cache.get((), build, guard=lambda x: x.partition.matches(scope))


def _compute(
    graph: Graph, prepared: Any, observe: Observer | None, inputs: list[Array]
) -> list[Any]:
    if observe is not None:
        observe(graph, prepared, inputs)
    outputs: list[Any] = prepared.run(inputs)
    return outputs

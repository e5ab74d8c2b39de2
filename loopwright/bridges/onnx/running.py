"""Runs a body as stretches, which it prepares on first use, and host steps between them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from loopwright.bridges.onnx.partitions import Partition, trace_partition
from loopwright.bridges.onnx.program import Body, RandomStream
from loopwright.bridges.onnx.tracing import Scope, apply
from loopwright.graph import Graph
from loopwright.graph.ir.node import Array

MAX_VERSIONS = 16
"""Stretches kept for each position. Each may hold its own packed copy of the weights."""

MAX_VALUE_VERSIONS, MAX_VALUE_VERSIONS_IN_A_LOOP = 4, 1
"""Values pinned for the same shapes. One that changes more often, such as the offset of a slice,
is not worth compiling for: the step that needs it runs on the host from then on."""


class Runnable(Protocol):
    def run(self, inputs: Any) -> list[Any]: ...


_R = TypeVar("_R", bound=Runnable)

Observer = Callable[[Graph, Any, list[Array]], None]
"""Is shown each graph before it runs, with what was prepared for it and its inputs."""


class _Entry(NamedTuple, Generic[_R]):
    stretch: Partition
    prepared: _R | None


class PartitionRunner(Generic[_R]):
    """Any number of threads may use it. A run keeps its values to itself, and only one prepares."""

    def __init__(self, prepare: Callable[[Graph], _R]) -> None:
        self._prepare, self._preparing, self._lock = prepare, threading.Lock(), threading.Lock()
        self._cache: WeakKeyDictionary[Body, dict[int, list[_Entry[_R]]]] = WeakKeyDictionary()
        self._generators: dict[RandomStream, np.random.Generator] = {}

    @property
    def prepared(self) -> Sequence[_R]:
        """What the cache holds now."""
        with self._lock:
            entries = [x for body in self._cache.values() for own in body.values() for x in own]
        return [x.prepared for x in entries if x.prepared is not None]

    def run(
        self,
        body: Body,
        scope: Scope,
        observe: Observer | None = None,
        pins: int = MAX_VALUE_VERSIONS,
    ) -> tuple[Any, ...]:
        position, allowed = 0, pins
        while position < len(body.operations):
            stretch, prepared = self._entry(body, position, scope, allowed)
            allowed = 0 if stretch.is_cut_short else pins  # or the next would pin the same value
            if stretch.stop > position:
                scope.update(
                    stretch.run(scope, partial(_compute, stretch.graph, prepared, observe))
                )
            else:
                operation = body.operations[position]
                inner = MAX_VALUE_VERSIONS_IN_A_LOOP if operation.obstacle else pins
                enter = partial(self.run, observe=observe, pins=inner)
                scope.update(apply(operation, scope, enter, self._generator))
            position = max(stretch.stop, position + 1)
            for name in [x for x in scope if body.last_reads.get(x, -1) < position]:
                del scope[name]
        return tuple(scope[output.name] for output in body.outputs)

    def _generator(self, stream: RandomStream) -> np.random.Generator:
        """It is seeded once, so each run and each iteration goes on from the last."""
        with self._lock:
            if stream not in self._generators:
                bits = None if stream.seed is None else int(np.float64(stream.seed).view(np.uint64))
                self._generators[stream] = np.random.default_rng(bits)
            return self._generators[stream]

    def _entry(self, body: Body, position: int, scope: Scope, pins: int) -> _Entry[_R]:
        with self._lock:
            entries = self._cache.setdefault(body, {}).setdefault(position, [])
        if found := self._look_up(entries, scope):
            return found
        with self._preparing:
            if found := self._look_up(entries, scope):
                return found
            with self._lock:
                tried = sum(x.stretch.has_forms_of(scope) for x in entries)
            stretch = trace_partition(body, position, scope, may_pin=tried < pins)
            entry = _Entry(stretch, self._prepare(stretch.graph) if stretch.graph.outputs else None)
            with self._lock:
                entries[:] = [entry, *entries[: MAX_VERSIONS - 1]]
            return entry

    def _look_up(self, entries: list[_Entry[_R]], scope: Scope) -> _Entry[_R] | None:
        """The entries stay in the order of their last use."""
        with self._lock:
            for n, entry in enumerate(entries):
                if entry.stretch.holds_for(scope):
                    entries.insert(0, entries.pop(n))
                    return entry
        return None


def _compute(
    graph: Graph, prepared: Any, observe: Observer | None, inputs: list[Array]
) -> list[Any]:
    if observe is not None:
        observe(graph, prepared, inputs)
    outputs: list[Any] = prepared.run(inputs)
    return outputs

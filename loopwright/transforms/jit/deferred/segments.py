"""Runs the segments that a function records, and compiles the ones that keep recurring."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.graph import Graph
from loopwright.graph.ir.node import INPUT, Kind, Node, Value, bind
from loopwright.graph.ir.replaying import upstream
from loopwright.graph.runtime.executable import Executable
from loopwright.graph.signature_cache import SignatureCache
from loopwright.numpy._core import devices
from loopwright.runtime.devices import Device
from loopwright.transforms.jit.budget import MAX_SLOW_RUNS, Budget, Cost, is_slower

_MAX_NODES = 100_000  # past this, a function forgets its nodes and segments
_MAX_LITERAL_SIZE = 1024  # a literal with more elements never becomes a constant

_RECORDING_SECONDS = 15e-6  # per operation or input; native code has to win this back
_SHORT_RUN_SECONDS = 0.01  # a shorter first run is timed again, as it was cold
MIN_ELEMENTS = 1 << 14  # per operation, for a segment without a tape to be worth compiling
_MIN_OPS_WITH_TAPE = 8  # the same threshold for a segment with a tape, in operations

# A call that starts a recording is penalized each time that the recording stays uncompiled. At the
# maximum, such calls are left to NumPy.
_MAX_PENALTY = 64
_NEW_PENALTY, _UNPROFITABLE_PENALTY = 1, 16


class _NativeCode(NamedTuple):
    executable: Executable
    inputs: list[int]
    constants: dict[int, bytes]  # the literals that it was compiled for

    def takes(self, values: Sequence[Any]) -> bool:
        return all(values[n].tobytes() == x for n, x in self.constants.items())


class SegmentKey(NamedTuple):
    roots: tuple[Node, ...]
    literals: tuple[int, ...] = ()  # positions among the inputs
    device: Device | None = None


class Segment:
    """The operations that are pending when Python needs a value, from inputs to `roots`.

    A *literal* is an input that came from a Python number or a shape. It is compiled in as a
    constant for as long as it has had the same value on every run.
    """

    def __init__(self, key: SegmentKey, values: Sequence[Any], has_tape: bool) -> None:
        self._roots, self._device, nodes = key.roots, key.device, upstream(key.roots)
        self._inputs = {x: position_of(x) for x in nodes if x.primitive is INPUT}
        self._steps = [x for x in nodes if x.primitive is not INPUT]
        short = (n for n in key.literals if values[n].size <= _MAX_LITERAL_SIZE)
        self._constants = {n: values[n] for n in set(self._inputs.values()).intersection(short)}
        self.native: _NativeCode | None = None
        self._numpy_seconds, self._slower_runs = math.inf, 0
        self._recording_seconds = _RECORDING_SECONDS * len(nodes)
        self.runs, self._is_compiling = 0, False

        self.cost = Cost()
        self.cost.has_derivative = has_tape
        for node in self._steps:
            self.cost.add(node)
        work = [x for x in self._steps if x.kind is not Kind.VIEW]
        elements = sum(max(y.size for y in (x, *x.operands)) for x in work)
        is_large = len(work) > 1 and elements >= MIN_ELEMENTS * len(work)
        self.is_unprofitable = not (is_large or (has_tape and len(work) >= _MIN_OPS_WITH_TAPE))

    @property
    def can_wait(self) -> bool:
        """Whether this segment is worth recording again until the budget allows compiling it."""
        return self.runs > 1 and (
            self.cost.has_derivative or self._numpy_seconds > 5 * self._recording_seconds
        )

    def graph(self, name: str) -> Graph:
        inputs = sorted(self._inputs, key=position_of)
        given = {x: self._constants.get(n, x) for x, n in self._inputs.items()}
        free = [x for x in inputs if position_of(x) not in self._constants]
        return Graph(free, self._evaluated(given), name, effects=())

    def run(self, values: Sequence[Any], owner: Segments) -> list[Any]:
        self.runs += 1
        if not ((native := self.native) and native.takes(values)):
            native = self._compiled(values, owner)
        if native is None:
            return self._timed_in_numpy(values, owner)
        executable, given = native.executable, [values[n] for n in native.inputs]
        if self._device is not None:
            return devices.run(executable, given, self._device)
        start = time.perf_counter()
        results = executable.run(given)
        self._note_time(time.perf_counter() - start)
        return results

    def in_numpy(self, values: Sequence[Any]) -> list[Any]:
        """Computes the roots in NumPy. Each result is row-major, and owns its memory."""
        given = {x: devices.on_host(values[n]) for x, n in self._inputs.items()}
        taken, results = set(map(id, given.values())), []
        for x in self._evaluated(given):
            assert isinstance(x, np.ndarray)
            is_own = x.flags.carray and x.flags.owndata and id(x) not in taken
            results.append(x if is_own else np.array(x, order="C"))
            taken.add(id(x))
        return results

    def _timed_in_numpy(self, values: Sequence[Any], owner: Segments) -> list[Any]:
        start = time.perf_counter()
        results = self.in_numpy(values)
        owner.budget.earn(took := time.perf_counter() - start)
        self._numpy_seconds = min(self._numpy_seconds, took)
        return results

    def _evaluated(self, given: dict[Node, Any]) -> list[Value]:
        """Computes the roots. It is a faster `dataflow.replay`, for sorted steps with no calls."""
        values = dict(given)
        reads = Counter(x for step in self._steps for x in step.operands) + Counter(self._roots)
        for step in self._steps:
            operands = map(values.__getitem__, step.operands)
            values[step] = bind(step.primitive, *operands, **step.params)
            for x in step.operands:
                reads[x] -= 1
                if not reads[x]:
                    del values[x]
        return [values[x] for x in self._roots]

    def _compiled(self, values: Sequence[Any], owner: Segments) -> _NativeCode | None:
        """Compiles for the current literals. Returns None if that is not worthwhile yet."""
        if self._is_compiling:  # in another thread
            return None
        self.native = None
        self._constants = {
            n: x for n, x in self._constants.items() if x.tobytes() == values[n].tobytes()
        }
        is_due = self.runs > 1 and not self.is_unprofitable and owner.budget.affords(self.cost)
        if not is_due and (self._device is None or self._slower_runs):  # a GPU compiles at once
            return None
        if self._device is None and self._numpy_seconds < _SHORT_RUN_SECONDS:
            self._timed_in_numpy(values, owner)
        self._is_compiling = True
        try:
            fixed, graph = self._constants, self.graph(owner.name)
            executable = owner.budget.compile(graph, self.cost, self._device is not None)
        finally:
            self._is_compiling = False
        if executable is None:
            self.is_unprofitable, self._slower_runs = True, 1
            return None
        free = list(map(position_of, graph.inputs.values()))
        constants = {n: x.tobytes() for n, x in fixed.items()}
        self.native = native = _NativeCode(executable, free, constants)
        return native if native.takes(values) else None

    def _note_time(self, seconds: float) -> None:
        if self.cost.has_derivative:  # a tape costs NumPy about as much time as recording
            is_slow = is_slower(seconds, self._numpy_seconds)
        else:
            is_slow = seconds + self._recording_seconds > self._numpy_seconds
        self._slower_runs = self._slower_runs + 1 if is_slow else 0
        if self._slower_runs >= MAX_SLOW_RUNS:
            self.native, self.is_unprofitable = None, True


def key_of(params: Mapping[str, Any]) -> Hashable:
    """Returns a hashable key for `params`. A pad `value` goes by its repr, because -0.0 == 0.0."""
    return repr(params) if "value" in params else tuple(params.values())


def position_of(input: Node) -> int:
    return int(input.params["name"].removeprefix("input"))


class Segments:
    """The segments of one jitted function.

    `nodes` interns every recorded node, so equal work has identical roots, which key the cache.
    """

    def __init__(self, name: str, budget: Budget) -> None:
        self.name, self.budget = name, budget
        self.nodes: dict[Hashable, Any] = {}
        self.abandoned: set[Hashable] = set()  # the calls that no longer start a recording
        self._segments = SignatureCache[Segment](_MAX_NODES)
        self._penalties: Counter[Hashable] = Counter()

    def run(self, key: SegmentKey, values: Any, start: Hashable, has_tape: bool) -> list[Any]:
        """Computes the segment `key` from the `values` of its inputs.

        `start` identifies the call that began the recording. A `start` whose segments keep running
        in NumPy is added to `abandoned`, and begins no more recordings.
        """
        if (segment := self._segments.find(key)) is None:
            segment = self._segments.add(key, Segment(key, values, has_tape))
        results = segment.run(values, self)
        if segment.native:
            self._penalties[start] = 0
        elif segment.is_unprofitable or not segment.can_wait:
            penalty = _UNPROFITABLE_PENALTY if segment.is_unprofitable else _NEW_PENALTY
            self._penalties[start] += penalty
            if self._penalties[start] >= _MAX_PENALTY:
                self.abandoned.add(start)
        if len(self.nodes) > _MAX_NODES:
            self.nodes, self._segments = {}, SignatureCache(_MAX_NODES)
        return results

    def graphs(self, or_the_largest: bool) -> list[Graph]:
        """Returns the compiled segments' graphs. If there are none, `or_the_largest` gives one."""
        found = self._segments.values()
        largest = sorted(found, key=lambda x: x.cost.seconds)[-1:] if or_the_largest else []
        return [x.graph(self.name) for x in [x for x in found if x.native] or largest]

"""The replayed tier: does all that a call would, with native code and none of its Python."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.graph import Graph
from loopwright.graph.runtime.executable import Executable
from loopwright.numpy._core import devices as _devices
from loopwright.numpy._core.arrays import BaseArray, assign, peek
from loopwright.numpy._core.devices import on_host
from loopwright.numpy._core.views import View
from loopwright.runtime.devices import Device
from loopwright.transforms.jit.budget import Budget, Cost
from loopwright.transforms.jit.deferred.segments import MAX_SLOW_RUNS, is_slower
from loopwright.transforms.jit.replayed.guards import Guards
from loopwright.transforms.jit.replayed.templates import Assignment, ReplayState, Template, view_of


class Write(NamedTuple):
    array: int  # its position among what the guards find
    views: tuple[View, ...]
    output: int


@dataclass(eq=False)
class Replay:
    """Nothing is changed until the graph has run, so Python can still take the call over."""

    guards: Guards
    graph: Graph
    cost: Cost
    device: Device | None
    inputs: Sequence[int]  # positions, as are the `arrays`, which also has those it does not read
    arrays: Sequence[int]
    checks: int  # how many outputs, at the end, have to be true
    writes: Sequence[Write]
    assignments: Sequence[Assignment]
    result: Template
    kept: Sequence[Any]  # what the guards know by its identity

    converted: frozenset[Template] = frozenset()
    first_call: int = 0
    is_repeated: bool = False
    python_seconds: float = math.inf
    blocker: str | None = None  # why it has been given up
    _executable: Executable | None = None
    _is_compiling: bool = False
    _slower_runs: int = 0

    def outputs(self, found: Sequence[Any], budget: Budget) -> Sequence[Any] | str:
        """Those of the graph, or else why Python has to make this call."""
        if self.blocker:
            return self.blocker
        if self.writes and self._writes_an_alias(found):
            return "It writes an array that shares memory with another."
        if not self.graph.outputs:
            return []
        if (executable := self._executable or self._compiled(budget)) is None:
            return self.blocker or "It is waiting for its turn to compile."
        given = [peek(found[n]) for n in self.inputs]
        start = time.perf_counter()
        try:
            if self.device is None:
                outputs = executable.run(given)
            else:
                outputs = _devices.run(executable, list(map(_as_value, given)), self.device)
        except Exception:  # Python will raise it as it should be, and at the right point
            return "Its last call raised an error."
        self._note_time(time.perf_counter() - start)
        is_valid = all(map(on_host, outputs[len(outputs) - self.checks :]))
        return outputs if is_valid else "Its last call raised an error."

    def finish(self, found: Sequence[Any], outputs: Sequence[Any]) -> Any:
        for position, views, n in self.writes:
            if isinstance(target := view_of(found[position], views), BaseArray):
                assign(target, outputs[n])
            else:
                target[...] = on_host(outputs[n])
        call = ReplayState(found, outputs, {}, self.converted)
        for put, holder, key, value in self.assignments:
            put(found[holder], key, value(call))
        return self.result(call)

    def _compiled(self, budget: Budget) -> Executable | None:
        if self._is_compiling or not budget.affords(self.cost):
            return None
        self._is_compiling = True
        try:
            self._executable = budget.compile(self.graph, self.cost, self.device is not None)
        finally:
            self._is_compiling = False
        if self._executable is None:
            self.blocker = "The compiler refuses its graph."
        return self._executable

    def _note_time(self, seconds: float) -> None:
        self._slower_runs = self._slower_runs + 1 if is_slower(seconds, self.python_seconds) else 0
        if self._slower_runs >= MAX_SLOW_RUNS:
            self.blocker, self._executable = "As one graph, it was slower than NumPy.", None

    def _writes_an_alias(self, found: Sequence[Any]) -> bool:
        """The graph takes its inputs to be apart."""
        written, values = {x.array for x in self.writes}, {n: peek(found[n]) for n in self.arrays}
        owned: dict[int | None, list[int]] = defaultdict(list)
        for n, value in values.items():
            if type(value) is np.ndarray:
                owned[_owner(value)].append(n)
            elif isinstance(found[n], BaseArray):  # on a GPU, only views of one cell share
                owned[id(found[n]._storage)].append(n)
        unknown = owned.pop(None, [])
        pairs = itertools.chain(
            *(itertools.combinations(x, 2) for x in (*owned.values(), unknown) if len(x) > 1),
            itertools.product(unknown, values.keys() - unknown),
        )
        return any(_may_share(values[n], values[m]) for n, m in pairs if {n, m} & written)


def _may_share(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (type(a) is not np.ndarray or np.may_share_memory(a, b))


def _owner(array: Any) -> int | None:
    """The identity of the array that owns the memory, if one does."""
    while type(base := array.base) in (np.ndarray, memoryview):
        array = base if type(base) is np.ndarray else base.obj
        if type(array) is not np.ndarray:
            return None
    return id(array) if base is None and array.flags.owndata else None


def _as_value(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, np.generic) else x

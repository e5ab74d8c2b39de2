"""Repeats the results and side effects of a call with native code, without running its Python."""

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
from loopwright.numpy._core import devices
from loopwright.numpy._core.access import assign, peek
from loopwright.numpy._core.arrays import BaseArray
from loopwright.numpy._core.views import View
from loopwright.runtime.devices import Device
from loopwright.transforms.jit.budget import MAX_SLOW_RUNS, Budget, Cost, is_slower
from loopwright.transforms.jit.replayed.guards import Guards
from loopwright.transforms.jit.replayed.templates import Assignment, ReplayState, Template, view_of


class Write(NamedTuple):
    """A write of a graph output into an array from outside the function."""

    array: int  # its position among what the guards find
    views: tuple[View, ...]
    output: int


@dataclass(eq=False)
class Replay:
    """The outcome of a successful dry run: guards, a graph, and the side effects to apply.

    Nothing is changed until the graph has run, so after an error Python can still make the call.
    """

    guards: Guards
    graph: Graph
    cost: Cost
    device: Device | None
    inputs: Sequence[int]  # the position of each graph input among what the guards find
    arrays: Sequence[int]  # the positions of all outside arrays, even those the graph does not read
    checks: int  # how many outputs, at the end, have to be true
    writes: Sequence[Write]
    assignments: Sequence[Assignment]
    result: Template
    kept: Sequence[Any]  # keeps alive the objects that are guarded by id

    converted: frozenset[Template] = frozenset()  # see `ReplayState`
    first_call: int = 0
    is_repeated: bool = False
    python_seconds: float = math.inf
    blocker: str | None = None  # why it has been given up
    _executable: Executable | None = None
    _is_compiling: bool = False
    _slower_runs: int = 0

    def outputs(self, found: Sequence[Any], budget: Budget) -> Sequence[Any] | str:
        """Runs the graph and returns its outputs, or else why Python must make the call."""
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
                outputs = devices.run(executable, given, self.device)
        except Exception:  # Python will raise the proper error, at the proper point
            return "Its last call raised an error."
        is_slow = is_slower(time.perf_counter() - start, self.python_seconds)
        self._slower_runs = self._slower_runs + 1 if is_slow else 0
        if self._slower_runs >= MAX_SLOW_RUNS:
            self.blocker, self._executable = "As one graph, it was slower than NumPy.", None
        is_valid = all(map(devices.on_host, outputs[len(outputs) - self.checks :]))
        return outputs if is_valid else "Its last call raised an error."

    def finish(self, found: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Applies the writes and assignments, and returns the function's result."""
        for position, views, n in self.writes:
            if isinstance(target := view_of(found[position], views), BaseArray):
                assign(target, outputs[n])
            else:
                target[...] = devices.on_host(outputs[n])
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

    def _writes_an_alias(self, found: Sequence[Any]) -> bool:
        """Whether a written array may overlap another one. The graph assumes that none does."""
        written, values = {x.array for x in self.writes}, {n: peek(found[n]) for n in self.arrays}
        owned: dict[int | None, list[int]] = defaultdict(list)
        for n, value in values.items():
            if type(value) is np.ndarray:
                owned[_owner(value)].append(n)
            elif isinstance(found[n], BaseArray):  # on a GPU, only views of one storage overlap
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
    """Returns the id of the array that owns the memory, or None if no array does."""
    while type(base := array.base) in (np.ndarray, memoryview):
        array = base if type(base) is np.ndarray else base.obj
        if type(array) is not np.ndarray:
            return None
    return id(array) if base is None and array.flags.owndata else None

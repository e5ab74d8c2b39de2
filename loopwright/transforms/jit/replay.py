"""The replayed tier: does all that a call would, with native code and none of its Python."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.executable import Executable
from loopwright.graph.graph import Graph
from loopwright.numpy import _devices
from loopwright.numpy._arrays import BaseArray, assign, peek
from loopwright.numpy._devices import on_host
from loopwright.numpy._views import View
from loopwright.runtime.devices import Device
from loopwright.transforms.jit.budget import Budget, Cost
from loopwright.transforms.jit.guards import Guards
from loopwright.transforms.jit.outcomes import Binding, Call, Template, view_of
from loopwright.transforms.jit.segments import CHANCES, is_slower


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
    bindings: Sequence[Binding]
    result: Template
    kept: Sequence[Any]  # what the guards know by its identity

    first_call: int = 0
    is_repeated: bool = False
    python_seconds: float = math.inf
    objection: str | None = None  # why it has been given up
    _executable: Executable | None = None
    _is_compiling: bool = False
    _slower_runs: int = 0

    def outputs(self, found: Sequence[Any], budget: Budget) -> Sequence[Any] | str:
        """Those of the graph, or else why Python has to make this call."""
        if self.objection:
            return self.objection
        if self.writes and self._writes_an_alias(found):
            return "it writes an array that shares memory with another."
        if not self.graph.outputs:
            return []
        if (executable := self._executable or self._compiled(budget)) is None:
            return self.objection or "it is waiting for its turn to compile."
        given = [peek(found[n]) for n in self.inputs]
        start = time.perf_counter()
        try:
            if self.device is None:
                outputs = executable.run(given)
            else:
                outputs = _devices.run(executable, list(map(_as_value, given)), self.device)
        except Exception:  # Python will raise it as it should be, and at the right point
            return "its last call raised an error."
        self._note_time(time.perf_counter() - start)
        is_valid = all(map(on_host, outputs[len(outputs) - self.checks :]))
        return outputs if is_valid else "its last call raised an error."

    def finish(self, found: Sequence[Any], outputs: Sequence[Any]) -> Any:
        for position, views, n in self.writes:
            if isinstance(target := view_of(found[position], views), BaseArray):
                assign(target, outputs[n])
            else:
                target[...] = on_host(outputs[n])
        call = Call(found, outputs, {})
        for put, holder, key, value in self.bindings:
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
            self.objection = "the compiler refuses its graph."
        return self._executable

    def _note_time(self, seconds: float) -> None:
        self._slower_runs = self._slower_runs + 1 if is_slower(seconds, self.python_seconds) else 0
        if self._slower_runs >= CHANCES:
            self.objection, self._executable = "as one graph, it was slower than NumPy.", None

    def _writes_an_alias(self, found: Sequence[Any]) -> bool:
        """The graph takes its inputs to be apart."""
        written = {x.array for x in self.writes}
        groups: dict[int | None, list[tuple[int, Any]]] = defaultdict(list)
        for n in self.arrays:
            value = peek(found[n])
            if type(value) is np.ndarray:
                groups[_owner(value)].append((n, value))
            elif isinstance(found[n], BaseArray):  # on a GPU, only views of one cell share
                groups[id(found[n]._cell)].append((n, None))
        unknown = groups.pop(None, [])
        return any(
            (n in written or m in written) and (a is None or b is None or np.may_share_memory(a, b))
            for group in (*groups.values(), [])
            if len(group) + len(unknown) > 1
            for place, (n, a) in enumerate(group or unknown)
            for m, b in (*(group or unknown)[:place], *(unknown if group else ()))
        )


def _owner(array: Any) -> int | None:
    """The identity of the array that owns the memory, if one does."""
    while type(base := array.base) in (np.ndarray, memoryview):
        array = base if type(base) is np.ndarray else base.obj
        if type(array) is not np.ndarray:
            return None
    return id(array) if base is None and array.flags.owndata else None


def _as_value(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, np.generic) else x

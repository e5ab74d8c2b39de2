"""An executable that keeps some outputs of each run as inputs for the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import Inputs, as_array, checked_inputs, in_order
from loopwright.graph.ir.node import Array, Shape, Type, type_of
from loopwright.graph.runtime.executable import Executable
from loopwright.graph.runtime.profile import Profile
from loopwright.ir.sizes import Symbol, symbols_in, value_at
from loopwright.runtime.transfers import through_host

_LEAST_ROOM = 64


class Slot(NamedTuple):
    """One array of the state. If it grows along an `axis`, the code appends to a buffer."""

    input: str
    output: str
    type: Type  # of the input
    axis: int | None = None
    grown: Shape = ()  # the shape of the output


class StatefulExecutable(Executable):
    """What `Graph.compile(state=...)` returns. Its `inputs` and `outputs` leave out the state.

    Runs take turns. `copy.copy` gives another with the same code and weights, and its own state.
    """

    def __init__(self, graph: Dataflow, inner: Executable, slots: Sequence[Slot]) -> None:
        vars(self).update(vars(inner))
        self._source, self._inner, self._slots = graph, inner, slots
        self._growing = {x.input: x for x in slots if x.axis is not None}
        inputs, outputs = {x.input for x in slots}, {x.output for x in slots}
        self.inputs = {key: type_of(x) for key, x in graph.inputs.items() if key not in inputs}
        self.outputs = {key: type_of(x) for key, x in graph.outputs.items() if key not in outputs}
        in_place = {x.output for x in self._growing.values()}
        self._returned = [x for x in inner.outputs if x not in in_place]
        self._lock = threading.Lock()
        self._arrays: dict[str, Array] = {}
        self._lengths: dict[Symbol, int] = {}  # how much of each buffer is in use

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state, by the names of the inputs. It is empty until the first run."""
        with self._lock:
            return {name: self._used(name).copy() for name in self._arrays}

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Starts again from `state`. By default it is zeros, and empty along a symbolic length."""
        arrays, sizes = list[Any](), dict[Symbol, Any]()
        if state:
            given = in_order(state, names := [x.input for x in self._slots])
            copies = [np.array(x, order="C") for x in map(as_array, given, names)]
            arrays, sizes = checked_inputs([self._source.inputs[x] for x in names], copies)
        with self._lock:
            self._arrays = dict(zip((x.input for x in self._slots), arrays, strict=False))
            self._lengths = {x: sizes.get(x, 0) for x in map(_length, self._growing.values())}

    def run(self, inputs: Inputs) -> list[Any]:
        """Returns the outputs, and moves the state on. A run that fails leaves it as it was."""
        if self._is_for_gpu:  # the state is on the host
            return through_host(self._step, in_order(inputs, list(self.inputs)))
        return self._step(inputs)

    def _step(self, inputs: Inputs) -> list[Any]:
        with self._lock:
            arrays, sizes = self._prepared(inputs)
            given = [arrays[name] for name in self._inner.inputs]
            results = dict(zip(self._returned, self._inner.run_at(given, sizes), strict=True))
            self._arrays = {x.input: results.get(x.output, arrays[x.input]) for x in self._slots}
            grown = ((_length(x), x.grown[x.axis or 0]) for x in self._growing.values())
            self._lengths = {symbol: value_at(n, sizes) for symbol, n in dict(grown).items()}
            return [results[name] for name in self.outputs]

    def profile(self, inputs: Inputs | None = None, runs: int = 10) -> Profile:
        """Times a run from the present state, which stays as it is."""
        with self._lock:
            arrays, sizes = self._prepared({} if inputs is None else inputs)
            return self._inner.profile_at([arrays[x] for x in self._inner.inputs], sizes, runs)

    def export_library(
        self, path: str | os.PathLike[str], cc: str | None = None, name: str | None = None
    ) -> None:
        """Exports the function, whose caller keeps the state. Caches are updated in place."""
        self._inner.export_library(path, cc, name)

    @property
    def graph(self) -> NoReturn:
        raise LoopwrightError(
            f"{self._source.name} has state, so it is not a function of its inputs."
        )

    def _prepared(self, inputs: Inputs) -> tuple[dict[str, Any], dict[Symbol, Any]]:
        """Returns every input of the code, with room in the buffers for this run, and the sizes."""
        held = {name: x for name, x in self._arrays.items() if name not in self._growing}
        arrays = dict(zip(self.inputs, in_order(inputs, list(self.inputs)), strict=True)) | held
        nodes = [self._source.inputs[name] for name in arrays]
        known = self._lengths if self._arrays else None
        _, sizes = checked_inputs(nodes, list(arrays.values()), known=known)
        for slot in (x for x in self._slots if x.input not in held):
            for symbol in symbols_in(slot.type.shape) if not self._arrays else ():
                sizes.setdefault(symbol, 0)
            arrays[slot.input] = self._with_room(slot, sizes)
        return arrays, sizes

    def _with_room(self, slot: Slot, sizes: dict[Symbol, Any]) -> Array:
        buffer, axis = self._arrays.get(slot.input), slot.axis
        if buffer is None:
            buffer = np.zeros([value_at(n, sizes) for n in slot.type.shape], slot.type.dtype)
        if axis is None or buffer.shape[axis] >= (needed := value_at(slot.grown[axis], sizes)):
            return buffer
        room = max(needed + needed // 2, _LEAST_ROOM)
        larger = np.zeros((*buffer.shape[:axis], room, *buffer.shape[axis + 1 :]), buffer.dtype)
        larger[(*map(slice, buffer.shape),)] = buffer
        return larger

    def _used(self, name: str) -> Array:
        if (slot := self._growing.get(name)) is None:
            return self._arrays[name]
        return self._arrays[name][
            (*[slice(None)] * (slot.axis or 0), slice(self._lengths[_length(slot)]))
        ]

    def __copy__(self) -> StatefulExecutable:
        (twin := StatefulExecutable(self._source, self._inner, self._slots)).reset(self.state)
        return twin

    def __reduce__(self) -> Any:
        pairs = {x.input: x.output for x in self._slots}
        return _unpickled, (self._source, {**self.options, "state": pairs}, self.state)


def _length(slot: Slot) -> Symbol:
    return slot.type.shape[slot.axis or 0].atom  # type: ignore[no-any-return]


def _unpickled(graph: Any, options: Mapping[str, Any], state: Mapping[str, Array]) -> Any:
    (executable := graph.compile(**options)).reset(state)
    return executable

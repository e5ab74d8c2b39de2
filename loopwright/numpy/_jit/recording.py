"""Calls a function with stand-ins for its leaves, and reads off what it did."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from loopwright.graph.derivatives.tracers import primal
from loopwright.graph.graph import upstream
from loopwright.graph.node import Array, Node, as_node
from loopwright.numpy import _scopes, random
from loopwright.numpy._arrays import NUMBERS, BaseArray, Cell, new_array, role_of, value_of
from loopwright.numpy._jit import frames
from loopwright.numpy._jit.frames import Frame, is_array, through_tuples
from loopwright.numpy._jit.paths import Effects, Leaf, Output, Template, Viewed, plain
from loopwright.numpy._jit.scalars import traceable
from loopwright.numpy._jit.trace import Trace
from loopwright.numpy._trees import flatten

BY_IDENTITY = "it keeps something under the id of an array"


class Recording:
    """Afterwards the frame is as it was, apart from lists that have grown. `effects` has the rest.

    `outputs` are the nodes that those need, and `rewritten` the slots in which it put new numbers.
    """

    def __init__(
        self, function: Callable[..., Any], frame: Frame, ignored: Collection[Any]
    ) -> None:
        self._counts = [(x, frames.read(x)) for x in ignored if isinstance(x, tuple)]
        self._logs = [(x, len(x)) for x in ignored if isinstance(x, list)]
        self.trace, self._frame = Trace(), frame
        self.outputs: list[Node] = []
        self.rewritten: dict[int, Template] = {}
        self.grown: list[Any] = []  # the lists that it added to, with no arrays
        self._positions: dict[int, Output | Leaf] = {}
        self._wholes: dict[int, Output | Leaf] = {}  # by the identity of their cells
        values = [plain(x) for x in frame.leaves]
        self.leaf_nodes = [self.trace.input(n, x) for n, x in enumerate(values)]
        before = [frames.read(slot) for slot in frame.slots]
        self._contents = {id(holder): list(holder) for holder in frame.holders}
        stream = _global_stream()
        try:
            with _scopes.entered(trace=self.trace):
                self._call(function, before)
        except BaseException:
            self.trace.settle_leaks()
            raise
        finally:
            for slot, old in zip(frame.slots, before, strict=True):
                if frames.read(slot) is not old and self._is_intact(slot[0]):
                    frames.write(slot, old)
        self.trace.close()
        if stream != _global_stream() and random._global._plain not in self.trace.rewind:
            self.trace.give_up("it draws from numpy.random, and not from loopwright.numpy.random")
        if self._has_leaks():
            gc.collect()  # a cycle of garbage is no leak
        if self._has_leaks():
            self.trace.give_up("it leaves an array in a place that a compiled call could not fill")
        self.trace.settle_leaks()

    def values(self) -> list[Array]:
        """The outputs by NumPy, for a trace that is not compiled."""
        return [np.array(self.trace.value(x)) for x in self.outputs]

    def undo(self) -> None:
        self.trace.rewind()
        for slot, count in self._counts:
            frames.write(slot, count)
        for log, length in (*self._logs, *((x, len(self._contents[id(x)])) for x in self.grown)):
            del log[length:]

    def only_counts(self, slot: int) -> bool:
        """Whether the integer in a slot depends only on itself, and nothing else depends on it."""
        place = self._frame.slots[slot]
        if type(frames.read(place)) is float or id(place[0]) in self._frame.objects:
            return False  # it is state, such as a rate that decays or an optimizer's steps
        own = {x.position for x in self.rewritten[slot].leaves if type(x) is Output}
        others = [x for n, x in enumerate(self.outputs) if n not in own]
        others += (*self.trace.guards, *self.trace.effects)
        numbers = {self.leaf_nodes[n] for n in self._frame.traced_numbers.get(slot, {}).values()}
        sources = {x for x in upstream(self.outputs[n] for n in own) if x in self.trace.inputs}
        return bool(numbers) and sources == numbers and numbers.isdisjoint(upstream(others))

    def _call(self, function: Callable[..., Any], before: list[Any]) -> None:
        frame = self._frame
        stand_ins = [
            new_array(x, role_of(y)) for x, y in zip(self.leaf_nodes, frame.leaves, strict=True)
        ]
        by_array = {id(x): y for x, y in zip(frame.leaves, stand_ins, strict=True) if is_array(x)}
        self._positions = {id(x): Leaf(n) for n, x in enumerate(stand_ins)}
        self._wholes = {id(x._cell): Leaf(n) for n, x in enumerate(stand_ins)}
        placed = [self._patched(n, old, by_array, stand_ins) for n, old in enumerate(before)]
        for slot, new, old in zip(frame.slots, placed, before, strict=True):
            if new is not old:
                frames.write(slot, new)
        result = function(*frame.arguments[0], **frame.arguments[1])

        firsts = [
            (n, x._cell, y) for n, (x, y) in enumerate(zip(stand_ins, self.leaf_nodes, strict=True))
        ]
        cells: list[tuple[int | Cell, Cell, Any]] = [*firsts]
        cells += ((cell, *shadow) for cell, shadow in self.trace.shadows.items())
        writes = [(key, self._output(x.value)) for key, x, first in cells if x.value is not first]
        bindings = []
        for n, (slot, new) in enumerate(zip(frame.slots, placed, strict=True)):
            if (now := frames.read(slot)) is not new and self._is_intact(slot[0]):
                bindings.append((n, self._template(now)))
                if type(before[n]) in NUMBERS:
                    self.rewritten[n] = bindings[-1][1]
        additions = []
        for n, holder in enumerate(frame.holders):
            old = self._contents[id(holder)]
            if isinstance(holder, dict):
                for key in _new_keys(holder, old):
                    template = self._template(holder.pop(key))
                    if type(leaf := self._positions.get(key)) is Leaf:
                        self.trace.give_up(BY_IDENTITY)
                        key = id(frame.leaves[leaf.position])
                    additions.append((n, key, template))
            elif len(holder) > len(old) and not any(map(is_array, flatten(holder)[0])):
                self.grown.append(holder)
            elif len(holder) != len(old):
                self.trace.give_up("it changes the length of a list that it does not make itself")
                originals = {id(new): old for new, old in zip(placed, before, strict=True)}
                holder[:] = [originals.get(id(x), x) for x in holder]
        self.effects = Effects(self._template(result), writes, bindings, additions)
        self.trace.shadows.clear()

    def _patched(self, slot: int, old: Any, by_array: dict[int, Any], stand_ins: list[Any]) -> Any:
        traced, turns = self._frame.traced_numbers.get(slot, {}), itertools.count()

        def stand_in(x: Any) -> Any:
            if type(x) in NUMBERS:
                return stand_ins[traced[turn]] if (turn := next(turns)) in traced else x
            if type(x) in (np.random.Generator, np.random.RandomState):
                return random.wrapping(x)
            return by_array.get(id(x), traceable(x))

        return through_tuples(stand_in, old)

    def _is_intact(self, holder: Any) -> bool:
        """The slots of a list that has changed its length no longer mean what they did."""
        is_same = not isinstance(holder, list) or len(holder) == len(self._contents[id(holder)])
        return is_same or any(holder is x for x in self.grown)

    def _template(self, tree: Any) -> Template:
        leaves, build = flatten(tree)
        return Template([self._described(x) for x in leaves], build)

    def _described(self, x: Any) -> Any:
        if id(x) in self._positions or not is_array(x) or issubclass(type(x), np.generic):
            return self._positions.get(id(x), x)
        is_view = isinstance(x, BaseArray) and bool(x._views)
        if is_view and id(x._cell) in self._wholes:
            return Viewed(self._wholes[id(x._cell)], x._views)
        self._positions[id(x)] = output = Output(self._output(value_of(x)), role_of(x))
        if isinstance(x, BaseArray) and not is_view:
            self._wholes[id(x._cell)] = output
        return output

    def _output(self, value: Any) -> int:
        self.outputs.append(as_node(primal(value)))
        return len(self.outputs) - 1

    def _has_leaks(self) -> bool:
        return any(isinstance(primal(cell.value), Node) for cell in self.trace.cells)


def _new_keys(holder: dict[Any, Any], old: list[Any]) -> list[Any]:
    """In the order in which they were added."""
    known = set(old)
    return [key for key in holder if key not in known]


def _global_stream() -> str:
    state = random._global._plain.get_state(legacy=False)
    return repr({**state, "state": [np.asarray(x).tobytes() for x in state["state"].values()]})

"""Calls a function with stand-ins for its leaves, and reads off what it did."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from loopwright.graph.derivatives.tracers import primal
from loopwright.graph.graph import upstream
from loopwright.graph.node import Array, Node, as_node
from loopwright.numpy import _scopes, random
from loopwright.numpy._arrays import NUMBERS, BaseArray, Cell, Role, role_of, standing_for, value_of
from loopwright.numpy._jit import slots
from loopwright.numpy._jit.frames import Frame, is_array
from loopwright.numpy._jit.paths import Effects, Leaf, Output, Template, Viewed, plain
from loopwright.numpy._jit.scalars import traceable
from loopwright.numpy._jit.slots import through_tuples
from loopwright.numpy._jit.tallies import Tally, WatchedLog, tally_of
from loopwright.numpy._jit.trace import Trace
from loopwright.numpy._trees import flatten

BY_IDENTITY = "it keeps something under the id of an array"


class RefusedLogError(Exception):
    """Code such as `json` takes only a true list, and may have met the stand-in of a log."""

    def __init__(self, logs: list[Tally]) -> None:
        self.logs = logs


class Recording:
    """Afterwards the frame is as it was, apart from lists that have grown. `effects` has the rest.

    `outputs` are the nodes that those need, and `rewritten` the slots in which it put new numbers.
    """

    def __init__(self, function: Callable[..., Any], frame: Frame) -> None:
        self.trace, self._frame = Trace(), frame
        self.outputs: list[Node] = []
        self.rewritten: list[int] = []
        self.read: list[Tally] = []  # those on which a result depends
        self.unread: list[Tally] = []  # those that it changes without reading them
        self._counts: dict[int, int] = {}  # the new value of each counter that `effects` skips
        self._grown: list[Any] = []  # the lists that it added to, with no arrays
        self._logs = {id(x.place): WatchedLog(cast(list[Any], x.place)) for x in frame.logs}
        self._used: set[Node] = set()  # the leaves that it hands on as they are
        self._positions: dict[int, Output | Leaf] = {}
        self._wholes: dict[int, Output | Leaf] = {}  # by the identity of their cells
        self.leaf_nodes = [self.trace.input(n, plain(x)) for n, x in enumerate(frame.leaves)]
        before = [slots.read(slot) for slot in frame.slots]
        self._keys = {n: set(x) for n, x in enumerate(frame.holders) if isinstance(x, dict)}
        lists = (*frame.holders, *(x.place for x in frame.logs))
        self._lengths = {id(x): len(x) for x in lists}
        stream = _global_stream()
        try:
            with _scopes.entered(trace=self.trace):
                self._call(function, before)
        except BaseException as error:
            self.trace.settle_leaks()
            if isinstance(error, TypeError) and frame.logs and not self.trace.performed:
                self._grown = [x for x in lists if isinstance(x, list)]
                self.undo()
                raise RefusedLogError(frame.logs) from error
            raise
        finally:
            for slot, old in zip(frame.slots, before, strict=True):
                if slots.read(slot) is not old and self._is_intact(slot[0]):
                    slots.write(slot, old)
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
        for log in self._grown:
            del log[self._lengths[id(log)] :]

    def count(self) -> None:
        """Does to the counters what compiled calls will skip."""
        for slot, value in self._counts.items():
            slots.write(self._frame.slots[slot], value)

    def _call(self, function: Callable[..., Any], before: list[Any]) -> None:
        frame = self._frame
        stand_ins = [*map(standing_for, frame.leaves, self.leaf_nodes)]
        pairs = zip(frame.leaves, stand_ins, strict=True)
        by_identity = {id(x): y for x, y in pairs if is_array(x)} | self._logs
        self._positions = {id(x): Leaf(n) for n, x in enumerate(stand_ins)}
        self._wholes = {id(x._cell): Leaf(n) for n, x in enumerate(stand_ins)}
        placed = [self._patched(n, old, by_identity, stand_ins) for n, old in enumerate(before)]
        for slot, new, old in zip(frame.slots, placed, before, strict=True):
            if new is not old:
                slots.write(slot, new)
        returned = function(*frame.arguments[0], **frame.arguments[1])

        writes = self._writes(stand_ins)
        self._note_lists({id(x): y for x, y in zip(placed, before, strict=True)})
        changes = {
            n: now
            for n, slot in enumerate(frame.slots)
            if (now := slots.read(slot)) is not placed[n] and self._is_intact(slot[0])
        }
        self.rewritten = [n for n in changes if type(before[n]) in NUMBERS]
        counted = {n: changes.pop(n) for n in self.rewritten if self._only_counts(n, changes[n])}
        bindings = [(n, self._template(now)) for n, now in changes.items()]
        additions, result = self._additions(), self._template(returned)
        self._note_counters(counted)
        self._note_logs()
        bindings += [(n, self._template(x)) for n, x in counted.items() if n not in self._counts]
        reshapes = [(n, x.shape) for n, x in enumerate(stand_ins) if x._views]
        skipped = [x for x in self.unread if x in (*frame.logs, *frame.counters.values())]
        self.effects = Effects(result, writes, bindings, additions, reshapes, skipped)
        self.trace.shadows.clear()

    def _writes(self, stand_ins: list[Any]) -> list[tuple[int | Cell, int]]:
        cells: list[tuple[int | Cell, Cell, Any]]
        cells = [(n, x._cell, self.leaf_nodes[n]) for n, x in enumerate(stand_ins)]
        cells += ((cell, *shadow) for cell, shadow in self.trace.shadows.items())
        return [(key, self._output(x.value)) for key, x, first in cells if x.value is not first]

    def _note_lists(self, originals: dict[int, Any]) -> None:
        for holder in self._frame.holders:
            if isinstance(holder, dict) or len(holder) == (length := self._lengths[id(holder)]):
                continue
            if len(holder) > length and not any(map(is_array, flatten(holder)[0])):
                self._grown.append(holder)
            else:
                self.trace.give_up("it changes the length of a list that it does not make itself")
                holder[:] = [originals.get(id(x), x) for x in holder]

    def _additions(self) -> list[tuple[int, Any, Template]]:
        """Takes the new keys out of dicts, in the order in which they were added."""
        additions = []
        for n, old in self._keys.items():
            holder = self._frame.holders[n]
            for key in [key for key in holder if key not in old]:
                template = self._template(holder.pop(key))
                if type(leaf := self._positions.get(key)) is Leaf:
                    self.trace.give_up(BY_IDENTITY)
                    key = id(self._frame.leaves[leaf.position])
                additions.append((n, key, template))
        return additions

    def _only_counts(self, slot: int, new: Any) -> bool:
        """Whether the new number in a slot is made of nothing but the old one."""
        if slot not in self._frame.traced_numbers or not isinstance(new, BaseArray):
            return False
        sources = {x for x in upstream([as_node(primal(value_of(new)))]) if x in self.trace.inputs}
        return role_of(new) is Role.NUMBER and sources == self._numbers_in(slot)

    def _numbers_in(self, slot: int) -> set[Node]:
        return {self.leaf_nodes[n] for n in self._frame.traced_numbers[slot].values()}

    def _note_counters(self, counted: dict[int, Any]) -> None:
        frame, trace = self._frame, self.trace
        used = {*self._used, *upstream([*self.outputs, *trace.guards, *trace.effects])}
        for slot in frame.traced_numbers:
            if not (slot in frame.counters or frame.may_count_traces(slot)):
                continue
            tally = tally_of(frame.slots[slot])
            if not used.isdisjoint(self._numbers_in(slot)):
                self.read.append(tally)
            elif slot in counted and frame.may_count_traces(slot) and not tally.is_read:
                self.unread.append(tally)
                if slot in frame.counters:
                    self._counts[slot] = trace.value(value_of(counted[slot])).item()

    def _note_logs(self) -> None:
        for tally in self._frame.logs:
            if self._logs[id(log := tally.place)].is_read:
                self.read.append(tally)
            if len(log) > self._lengths[id(log)]:
                self._grown.append(log)
        for tally in map(tally_of, self._grown):
            if tally.is_read or tally in self.read:
                self.read.append(tally)
                self.trace.give_up("it appends to a list that is also read")
            else:
                self.unread.append(tally)

    def _patched(
        self, slot: int, old: Any, by_identity: dict[int, Any], stand_ins: list[Any]
    ) -> Any:
        traced, turns = self._frame.traced_numbers.get(slot, {}), itertools.count()

        def stand_in(x: Any) -> Any:
            if type(x) in NUMBERS:
                return stand_ins[traced[turn]] if (turn := next(turns)) in traced else x
            if type(x) in (np.random.Generator, np.random.RandomState):
                return random.wrapping(x)
            return by_identity.get(id(x), traceable(x))

        return through_tuples(stand_in, old)

    def _is_intact(self, holder: Any) -> bool:
        """The slots of a list that has changed its length no longer mean what they did."""
        is_same = not isinstance(holder, list) or len(holder) == self._lengths[id(holder)]
        return is_same or any(holder is x for x in self._grown)

    def _template(self, tree: Any) -> Template:
        leaves, build = flatten(tree)
        return Template([self._described(x) for x in leaves], build)

    def _described(self, x: Any) -> Any:
        if type(leaf := self._positions.get(id(x))) is Leaf:
            self._used.add(self.leaf_nodes[leaf.position])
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


def _global_stream() -> str:
    state = random._global._plain.get_state(legacy=False)
    return repr({**state, "state": [np.asarray(x).tobytes() for x in state["state"].values()]})

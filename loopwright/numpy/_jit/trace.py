"""One run of a function on nodes. Of their values, it computes only those it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.derivatives.tracers import primal
from loopwright.graph.effects import has_effects
from loopwright.graph.node import Array, Node, as_node, bind, bind_call, type_of, valid_dtype
from loopwright.ir.visit import postorder
from loopwright.numpy._arrays import Cell, wrapped
from loopwright.numpy._devices import on_host
from loopwright.numpy._trees import flatten


class Draw(NamedTuple):
    """A use of random state, which each call repeats before the native code runs."""

    state: Any  # a BitGenerator or a RandomState, to rewind if the call takes another path
    function: Callable[[], Any]


Source = int | Cell | Array | Draw
"""Where each call finds an input: among the leaves of its frame, or in what was captured."""


class Trace:
    def __init__(self) -> None:
        self.cells: WeakSet[Cell] = WeakSet()  # those made during the trace
        self.inputs: dict[Node, Source] = {}
        self.draws: list[tuple[Draw, Node | None]] = []
        self.guards: dict[Node, Array] = {}
        self.shadows: dict[Cell, tuple[Cell, Any]] = {}  # of each older cell, and its first value
        self.effects: list[Node] = []  # calls that must run, in this order, even if unused
        self.performed = 0  # how many of those have run, because a value was asked for
        self.obstacle: str | None = None
        self.has_host_steps = False
        self.reshaped: WeakSet[Cell] = WeakSet()  # those that other strides might share or copy
        self.needs_strides = False  # whether it holds only for leaves with the same strides
        self.rewind = Rewinder()
        self._arrays: dict[int, tuple[Node, Array]] = {}
        self._values: dict[Any, Any] = {}
        self._is_closed = False

    def input(self, source: Source, value: Array) -> Node:
        node = G.input(f"input{len(self.inputs)}", value.shape, value.dtype)
        self.inputs[node], self._values[node] = source, value
        return node

    def own(self, cell: Cell) -> Cell:
        """An older cell is read and written through a shadow, whose value starts as an input."""
        if cell.trace is self:
            return cell
        if cell not in self.shadows:
            value = on_host(primal(cell.value))
            if not (isinstance(value, np.ndarray) and is_supported(value.dtype)):
                return cell
            self.shadows[cell] = Cell(node := self.input(cell, value)), node
        return self.shadows[cell][0]

    def captured(self, array: Array) -> Any:
        """A NumPy array is an input too, read afresh on each call."""
        if not (array.flags.writeable and is_supported(array.dtype)):
            return array
        if id(array) in self._arrays and not self._is_unchanged(*self._arrays[id(array)]):
            del self._arrays[id(array)]
        if id(array) not in self._arrays:
            node = self.input(array, array.copy())
            self._arrays[id(array)] = node, array
        return self._arrays[id(array)][0]

    def drawn(self, state: Any, function: Callable[[], Any]) -> Any:
        """The value of a use of random state, or None if it has none, as with seeding."""
        self.rewind.note(state)
        draw, value = Draw(state, function), function()
        node = None if value is None else self.input(draw, np.asarray(value))
        self.draws.append((draw, node))
        return node

    def hosted(self, call: Callable[..., Any], values: Sequence[Any], example: Any) -> list[Any]:
        """A list with the result of a NumPy call as a host step, or nothing if it cannot be one."""
        leaves, build = flatten(example)
        if not all(
            isinstance(x, np.ndarray | np.generic) and is_supported(x.dtype) for x in leaves
        ):
            return []

        def step(*arrays: Array) -> list[Any]:
            return flatten(call(*arrays))[0]

        step.__name__, self.has_host_steps = call.__name__, True
        found = G.host(step, [primal(x) for x in values], list(map(type_of, leaves)))
        results = found if isinstance(found, tuple) else [found]
        self._values.update(zip(results, map(np.asarray, leaves), strict=True))
        return [build(map(wrapped, results))]

    def guarded(self, node: Node) -> Array:
        """The value of a node, which from here on the path depends on."""
        self.guards[node] = value = np.broadcast_to(self.value(node), node.shape)
        return value

    def value(self, value: Any) -> Any:
        """What a value is in this call."""
        if not isinstance(value, Node):
            return value
        values = self._values
        for node in postorder([value], lambda x: () if x in values else x.operands):
            if has_effects(node):
                self.perform(until=node)
            if node in values:
                continue
            operands = [values[x] for x in node.operands]
            if (call := node.params.get("call")) is None:
                values[node] = bind(node.primitive, *operands, **node.params)
                continue
            if (call, node.operands) not in values:
                values[call, node.operands] = bind_call(node.primitive, call, operands)
            values[node] = values[call, node.operands][node.params["result"]]
        return values[value]

    def perform(self, until: Node | None = None) -> None:
        """Runs the effects up to one, or all of them: in order, and none of them twice."""
        while until not in self._values and self.performed < len(self.effects):
            if self.performed and self.effects[self.performed - 1] not in self._values:
                break
            node = self.effects[self.performed]
            operands = list(map(self.value, node.operands))
            self.performed += 1
            (self._values[node],) = node.params["call"](*operands)
        if until is not None and until not in self._values:
            raise LoopwrightError(f"{until.params['call']} failed, or follows a call that did.")

    def give_up(self, reason: str) -> None:
        """The call still ends as it should, but the trace will not be compiled."""
        self.obstacle = self.obstacle or reason

    def close(self) -> None:
        self._is_closed = True
        if self.effects and (self.guards or self.has_host_steps):  # such a path runs on a guess
            self.give_up("it communicates, and also branches on data or falls back to NumPy")
        for pair in self._arrays.values():
            self._is_unchanged(*pair)

    def settle_leaks(self) -> None:
        """Arrays that the function has left somewhere get their values."""
        if not self._is_closed:  # it has raised an error, but other ranks count on what came before
            self.perform()
        has_failed = self.performed and self.effects[self.performed - 1] not in self._values
        for cell in list(self.cells):
            cell.trace = None
            if isinstance(value := primal(cell.value), Node) and not has_failed:
                cell.value = np.array(self.value(as_node(value)))

    def _is_unchanged(self, node: Node, array: Array) -> bool:
        if not (is_same := array.tobytes() == self._values[node].tobytes()):
            self.give_up("it writes a plain NumPy array after it has used it")
        return bool(is_same)


class Rewinder:
    """Keeps random states as they were before their first use."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}

    def note(self, state: Any) -> None:
        if state not in self._states:
            is_legacy = isinstance(state, np.random.RandomState)
            self._states[state] = state.get_state(legacy=False) if is_legacy else state.state

    def __contains__(self, state: Any) -> bool:
        return state in self._states

    def __call__(self) -> None:
        for state, saved in self._states.items():
            if isinstance(state, np.random.RandomState):
                state.set_state(saved)
            else:
                state.state = saved


def is_supported(dtype: np.dtype[Any]) -> bool:
    try:
        return bool(valid_dtype(dtype) == dtype)
    except LoopwrightError:
        return False

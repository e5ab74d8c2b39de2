"""Calls with side effects, such as sending a message. Each runs once and in order, even if unused.

Data flow alone would lose such a call. So each is announced to every differentiation in progress,
whatever its operands, and to the graph that is being built. It has one result, and as a node it has
a serial number that gives its order.
"""

from __future__ import annotations

import copy
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from loopwright.graph.ir.node import HOST, INPUT, Node, Value, as_node, bind_call
from loopwright.graph.ir.tracers import Mode, Tracer, primal
from loopwright.ir.dag import postorder


class Listeners(NamedTuple):
    """The differentiations and the journal that must see each call with side effects."""

    modes: tuple[Mode, ...] = ()  # the differentiations in progress
    journal: list[Node] | None = None  # if set, calls are appended as nodes and do not run


_listeners: ContextVar[Listeners] = ContextVar("listeners", default=Listeners())  # noqa: B039
_serials = itertools.count()

# The calls that no graph has taken yet, each with the inputs that tell which graph it is for.
_unclaimed: dict[Node, frozenset[Node]] = {}
_lock = threading.Lock()

listeners = _listeners.get


@contextmanager
def listening(**changes: Any) -> Iterator[None]:
    """Replaces fields of the current `Listeners` within a block."""
    token = _listeners.set(listeners()._replace(**changes))
    try:
        yield
    finally:
        _listeners.reset(token)


def has_effects(node: Node) -> bool:
    return "call" in node.params and bool(node.params["call"].has_effects)


def in_turn(nodes: Iterable[Node]) -> list[Node]:
    """Returns the nodes that have side effects, in the order in which they were made."""
    return sorted(filter(has_effects, nodes), key=lambda x: x.params["call"].serial)


def perform(call: Any, operands: Sequence[Value]) -> Sequence[Value]:
    """Makes a call with side effects: at once on known values, else as a node for later."""
    modes = {x for x in listeners().modes if x.is_open}
    modes.update(x.mode for x in operands if type(x) is Tracer)
    if modes:
        mode = max(modes, key=lambda x: x.level)
        values, payloads = mode.unwrapped(operands)
        with listening(modes=tuple(modes - {mode})), deferring(values):
            return mode.wrap_results(call, payloads, values, perform(call, values))
    with deferring(operands):
        if (journal := listeners().journal) is None:
            return bind_call(HOST, call, operands)
        numbered = copy.copy(call)
        numbered.serial = next(_serials)
        journal.append(Node.of(HOST, list(map(as_node, operands)), {"call": numbered, "result": 0}))
        return journal[-1:]


@contextmanager
def deferring(values: Iterable[Value]) -> Iterator[None]:
    """Postpones the block's calls with side effects, if any of `values` is a graph node.

    The calls become nodes, which the next `Graph` over the same inputs takes by `claim`.
    """
    nodes = [x for x in map(primal, values) if isinstance(x, Node)]
    if listeners().journal is not None or not nodes:
        yield
        return
    with listening(journal=(journal := list[Node]())):
        yield
    if journal:
        inputs = _inputs(nodes)
        with _lock:
            _unclaimed.update(dict.fromkeys(journal, inputs))


def made_beside(nodes: Sequence[Node]) -> list[Node]:
    """Returns the calls recorded so far that will end up in the same graph as `nodes`."""
    if (journal := listeners().journal) is not None:
        return list(journal)
    inputs = _inputs(nodes) if _unclaimed else frozenset()
    with _lock:
        return [x for x, own in _unclaimed.items() if not own.isdisjoint(inputs)]


def claim(inputs: Iterable[Node]) -> list[Node]:
    """Removes and returns the recorded calls that belong to the graph with these inputs."""
    given = frozenset(inputs)
    with _lock:
        taken = [x for x, own in _unclaimed.items() if own and own <= given]
        for x in taken:
            del _unclaimed[x]
    return taken


def _inputs(nodes: Sequence[Node]) -> frozenset[Node]:
    return frozenset(x for x in postorder(nodes, lambda x: x.operands) if x.primitive is INPUT)

"""Records the array operations of one call while its Python runs, and computes them on demand."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.autodiff.modes import Entry, Tape, pulled_back
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.ir.node import Node, Primitive, Value, as_node, bind, bind_call, compact
from loopwright.graph.ir.replaying import upstream
from loopwright.graph.ir.tracers import Tracer, primal
from loopwright.graph.ops.views import BROADCAST
from loopwright.numpy._core import tracing
from loopwright.numpy._core.tracing import Deferred, Recorder, is_differentiating, to_numpy
from loopwright.transforms.jit.deferred.segments import Segment, SegmentKey, Segments, key_of
from loopwright.transforms.jit.range_checks import FALLIBLE, are_in_range

# A loop that never asks for a value is cut into segments, once they have this many operations.
_MAX_OPS, _MAX_OPS_WITH_TAPE = 48, 4096
_MAX_INPUT_BYTES = 1 << 28  # a segment is also cut at this size, as it keeps its inputs alive

_open: weakref.WeakSet[Recording] = weakref.WeakSet()


class Recording(Recorder):
    """The recorder of the deferred tier. Its pending operations form the next segment.

    Only one thread records. The lock is for other threads, which may use its arrays meanwhile.
    """

    def __init__(self, segments: Segments, derivative: Callable[..., Any]) -> None:
        super().__init__()
        self._segments, self._derivative, self._lock = segments, derivative, threading.RLock()
        self._cut_at: Hashable = None  # the call site of the last cut
        self._start: tuple[Hashable, int, bool] | None = None  # the call that began the recording
        self._clear()

    def _clear(self) -> None:
        self._nodes: dict[Hashable, Node] = self._segments.nodes
        self._pending: dict[Node, weakref.ref[Deferred]] = {}
        self._inputs: list[Deferred] = []
        self._input_nodes: dict[Deferred, Node] = {}
        self._literals: list[int] = []
        self._is_started = self._has_tape = False
        self._ops_left, self._bytes = _MAX_OPS, 0

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        _open.add(self)
        try:
            with tracing.updated_state(recorder=self):
                try:
                    return function(*args, **kwargs)
                finally:
                    self.flush()
        finally:
            self.thread = None
            _open.discard(self)

    def should_record(self, function: Hashable, size: int) -> bool:
        start = function, size.bit_length() // 2, is_differentiating()
        if (start in self._segments.abandoned and not self.device) or not self.is_deferring():
            return False
        if not self._is_started:
            self._start, self._is_started = start, True
        return True

    def is_recording(self) -> bool:
        return self._is_started and self.is_deferring()

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if primitive in FALLIBLE and not are_in_range(primitive, operands, params):
            if primitive is G.power.primitive:
                return np.power(*map(to_numpy, operands))  # type: ignore[no-any-return]
            return bind(primitive, *map(to_numpy, operands), **params)  # this raises NumPy's error
        if is_differentiating():
            self._has_tape, self._ops_left = True, _MAX_OPS_WITH_TAPE
        else:
            self._ops_left -= 1
            if self._ops_left < 0 or (self._bytes > _MAX_INPUT_BYTES and not self._has_tape):
                self._consider_a_cut()
        self._is_started = True
        return self._pending_as(self._node(primitive, tuple(map(self._operand, operands)), params))

    def record_backward(
        self, tape: Tape, outputs: list[Value], cotangents: list[Value], inputs: list[Tracer]
    ) -> list[Value] | None:
        is_recorded = any(type(primal(x)) is Deferred for x in outputs)
        if not (is_recorded and self.is_deferring() and _is_flat(tape, cotangents)):
            return None
        self._is_started = self._has_tape = True
        self._ops_left = _MAX_OPS_WITH_TAPE
        return list(map(self._pending_as, self._backward_nodes(tape, outputs, cotangents, inputs)))

    def _backward_nodes(
        self, tape: Tape, outputs: list[Value], cotangents: list[Value], inputs: list[Tracer]
    ) -> list[Node]:
        """Returns the cotangents of `inputs` as nodes, which are built once for equal tapes.

        That is safe because the derivative rules see only nodes, so they cannot depend on values.
        """
        positions, seeds = tape.unwrapped(outputs)[1], list(map(self._operand, cotangents))
        types = [(x.payload, x.shape, x.dtype) for x in inputs]
        key: list[Hashable] = [Tape, *positions, *seeds, *types]
        entries: list[Entry | None] = []
        for entry in tape.entries:
            if entry is None:
                key.append(None)
            else:
                rule, payloads, result, operands, params = entry
                if type(result) is Deferred and result.value is None and result.recorder is self:
                    node, nodes = result.node, result.node.operands
                else:
                    node, nodes = self._operand(result), tuple(map(self._operand, operands))
                    key += rule, nodes, key_of(params)
                key += node, *payloads
                entry = rule, payloads, node, nodes, params
            entries.append(entry)
        memo: dict[Hashable, Any] = self._nodes
        if (found := memo.get(whole := tuple(key))) is None:
            totals = pulled_back(entries, positions, seeds, is_last=True)
            values = (totals[x.payload] if x.payload in totals else zeros_like(x) for x in inputs)
            found = list(map(as_node, values))
            memo.update(dict.fromkeys(upstream(found)))  # so that they count towards its size limit
            found = memo.setdefault(whole, found)
        return found  # type: ignore[no-any-return]

    def derivative(self, of: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_deferring():
            return function(*args, **kwargs)
        self.flush()  # a replay reads only what is known
        return self._derivative(of, function, args, kwargs)

    def note_tape(self) -> None:
        if self._has_tape:  # so that each iteration of a training loop is the same segment
            self.flush()

    def _pending_as(self, node: Node) -> Value:
        if (found := self._pending.get(node)) and (made := found()) is not None:
            return made
        self._pending[node] = weakref.ref(made := Deferred(self, node))
        return made

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        """Runs a call at once. It is never deferred, since it may fail or have side effects."""
        results = bind_call(primitive, call, list(map(tracing.computed, operands)))
        return [Deferred(self, x.copy() if isinstance(x, np.ndarray) else x) for x in results]

    def compute(self, value: Deferred) -> None:
        if self.thread in (None, threading.get_ident()):
            self.flush()
        with self._lock:
            if value.value is None:  # the recording thread may be busy, so compute just this value
                inputs = [x.value for x in self._inputs]
                (value.value,) = Segment(SegmentKey((value.node,)), inputs, False).in_numpy(inputs)

    def flush(self) -> None:
        with self._lock:
            kept = (reference() for reference in self._pending.values())
            alive = [x for x in kept if x is not None and x.value is None]
            if alive:
                roots, values = tuple(x.node for x in alive), [x.value for x in self._inputs]
                key = SegmentKey(roots, tuple(self._literals), self.device)
                results = self._segments.run(key, values, self._start, self._has_tape)
                for x, result in zip(alive, results, strict=True):
                    x.value = result
            self._clear()

    def release(self, value: Deferred) -> None:
        with self._lock:  # otherwise native code could still be reading the old memory
            value.value, value.is_owned = value.value.copy("K"), False

    def _operand(self, x: Any) -> Node:
        if type(x) is Deferred and x.value is None and x.recorder is self:
            return x.node
        if not isinstance(x, Deferred):
            return self._literal(x)
        if (node := self._input_nodes.get(x)) is None:
            x.computed()
            getattr(x, "whole", x).recorder = self  # a writer must now take this recording's lock
            self._input_nodes[x] = node = self._input(x)
        return node

    def _literal(self, x: Any) -> Node:
        if type(x) is not np.ndarray:  # it is on a GPU
            return self._input(Deferred(self, x))
        small = compact(x).copy() if x.ndim else x.copy()
        self._literals.append(len(self._inputs))
        node = self._input(Deferred(self, small))
        is_whole = small.shape == x.shape
        return node if is_whole else self._node(BROADCAST, (node,), {"shape": x.shape})

    def _input(self, x: Deferred) -> Node:
        key = len(self._inputs), x.shape, x.dtype
        self._inputs.append(x)
        if (node := self._nodes.get(key)) is None:
            node = self._nodes.setdefault(key, G.input(f"input{key[0]}", x.shape, x.dtype))
        self._bytes += math.prod(x.shape) * x.dtype.itemsize
        return node

    def _node(
        self, primitive: Primitive, operands: tuple[Node, ...], params: Mapping[str, Any]
    ) -> Node:
        key = primitive, operands, key_of(params) if params else None
        if (node := self._nodes.get(key)) is None:
            node = self._nodes.setdefault(key, Node.of(primitive, operands, params))
        return node

    def _consider_a_cut(self) -> None:
        """Ends a long segment, always at one call site, so that a loop gives equal segments."""
        place = _call_site()
        is_overdue = self._ops_left < -8 * _MAX_OPS or self._bytes > _MAX_INPUT_BYTES
        if is_overdue or self._cut_at in (None, place):
            self._cut_at = place
            self.flush()


def _is_flat(tape: Tape, cotangents: Sequence[Value]) -> bool:
    """Whether the backward pass involves no outer differentiation and no call with its own rule."""
    return Tracer not in map(type, cotangents) and not any(
        entry and (entry[4] is None or type(entry[2]) is Tracer) for entry in tape.entries
    )


def _call_site() -> Hashable:
    """Identifies the running instruction, in every frame of the jitted call."""
    frame: FrameType | None = sys._getframe(2)
    place = []
    while frame is not None and frame.f_code is not Recording.call.__code__:
        place.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(place)


def _after_fork() -> None:
    """Replaces the locks of other threads' recordings, which a forked child could never take."""
    for recording in _open:
        if recording is not tracing.current_recorder():
            recording._lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)

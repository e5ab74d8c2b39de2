"""Runs a function on tracers in a sandbox, to prove that calls like this one can be replayed."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.graph import Graph
from loopwright.graph.ir.node import Kind, Node, Primitive, Value, compact, constant
from loopwright.graph.ir.replaying import upstream
from loopwright.graph.ir.tracers import primal
from loopwright.graph.nested import GraphCall
from loopwright.graph.ops.moves import SCATTER
from loopwright.graph.ops.pointwise import WHERE
from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import Storage, tracer_like
from loopwright.numpy._core.tracing import Deferred, Recorder, is_differentiating, updated_state
from loopwright.numpy._core.views import Taken, View, apply_views, shape_through
from loopwright.transforms.jit.budget import Budget, Cost
from loopwright.transforms.jit.range_checks import FALLIBLE, ranges_required
from loopwright.transforms.jit.replayed.guards import Origin
from loopwright.transforms.jit.replayed.proxies import Namespace
from loopwright.transforms.jit.replayed.replay import Replay, Write
from loopwright.transforms.jit.replayed.sandbox import Refused, Sandbox
from loopwright.transforms.jit.replayed.templates import TemplateBuilder

# In a graph, writing part of an array costs as much as writing all of it, so small writes are few.
_SMALL_SHARE = 8  # a write is small if it covers less than 1/8 of the array
_MAX_SMALL_WRITES, _MAX_SMALL_WRITES_WITH_TAPE = 16, 256
_MAX_CONSTANT_BYTES = 1 << 26
_MAX_TAPES = 8

# How many lines a dry run may execute. It must end even if the function waits for another thread.
_LINES, _LINES_PER_NODE = 20_000, 20


def dry_run(
    function: Any, args: Any, kwargs: dict[str, Any], name: str, budget: Budget
) -> Replay | str:
    """Returns the `Replay` of a call, or else a message with the line that prevents one."""
    run, debugger = _DryRun(function, args, kwargs, budget), sys.gettrace()
    try:
        sys.settrace(run.on_call)
        with updated_state(recorder=run), np.errstate(all="ignore"):
            replay = run.replay(name)
    except Refused:
        pass
    except Exception as error:  # the real call will show whether it is the function's own
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            Origin("", x.f_code.co_filename, n) for x, n in frames if type(x.f_globals) is not dict
        ]
        run.sandbox.note_refusal(f"raises {error!r} in a dry run", places[-1] if places else None)
    finally:
        sys.settrace(debugger)
        run.thread = None
    return run.sandbox.refusal or replay


class _DryRun(Recorder):
    """The recorder of a dry run. It builds one graph, and refuses if Python needs a value."""

    is_dry = True

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], budget: Budget) -> None:
        super().__init__()
        self.sandbox = Sandbox(function, args, kwargs, self._tracer_for)
        self._budget, self._cost = budget, Cost()
        self._inputs: dict[Node, int] = {}  # each input's position in `sandbox.found`
        self._tracers: dict[Storage, tuple[int, Any]] = {}
        self._written: dict[Storage, dict[str, tuple[View, ...]]] = {}
        self._checks: list[Node] = []  # what must be true, or NumPy would raise an error
        self._calls: list[Node] = []  # host calls, which run even if unused, since they may raise
        self._small_writes = self._constant_bytes = self._tapes = 0
        self._lines_left = _LINES

    def replay(self, name: str) -> Replay:
        sandbox = self.sandbox
        result = sandbox.call()
        if sandbox.asks_for_plain_arrays and sandbox.has_our_arrays:
            sandbox.refuse("tells NumPy's arrays from Loopwright's")
        builder = TemplateBuilder(sandbox, {x: n for x, (n, _) in self._tracers.items()})
        writes = []
        for storage, regions in self._written.items():
            for views in [()] if () in regions.values() else regions.values():
                output = builder.output(apply_views(views, primal(storage.value)))
                writes.append(Write(self._tracers[storage][0], views, output))
        if any(x._views for _, x in self._tracers.values()):
            sandbox.refuse("changes the shape of an array")
        assignments, template = builder.assignments(), builder.template(result)
        outputs = [*map(self._node, builder.values), *self._calls, *self._checks]
        used = set(upstream(outputs))
        inputs = [x for x in self._inputs if x in used]
        return Replay(
            sandbox.guards,
            Graph(inputs, outputs, name, effects=()),
            self._cost,
            self.device,
            [self._inputs[x] for x in inputs],
            list(self._inputs.values()),
            len(self._checks),
            writes,
            assignments,
            template,
            sandbox.pure,
        )

    def on_call(self, frame: FrameType, *_: object) -> Any:
        """Is the `sys.settrace` hook, which counts the lines of sandboxed code."""
        return self._on_line if type(frame.f_globals) is Namespace else None

    def _on_line(self, *_: object) -> Any:
        self._lines_left -= 1
        if self._lines_left < 0:
            self.sandbox.refuse("loops for long over values that are known")
        return self._on_line

    def _tracer_for(self, array: Any, position: int) -> Any:
        node = G.input(f"input{len(self._inputs)}", array.shape, array.dtype)
        made = tracer_like(array, Deferred(self, node))
        self._inputs[node], self._tracers[made._storage] = position, (position, made)
        return made

    def is_deferring(self) -> bool:
        if not super().is_deferring():
            self.sandbox.refuse("asks to hear of floating-point errors")
        return True

    def compute(self, value: Deferred) -> None:
        self.sandbox.refuse("needs the value of an array")

    def is_true(self, condition: Value) -> bool:
        """Assumes that a traced condition holds, and adds it to what each replay checks."""
        if not isinstance(condition, Deferred):
            return super().is_true(condition)
        self._checks.append(condition.node)
        return True

    def note_tape(self) -> None:
        self._tapes += 1
        if self._tapes > _MAX_TAPES:
            self.sandbox.refuse("takes derivatives in a loop, whose body is better compiled once")

    def note_fallback(self, name: str) -> None:
        self.sandbox.refuse(f"calls {name}, which falls back to NumPy")

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        node = Node.of(primitive, list(map(self._node, operands)), params)
        if primitive in FALLIBLE:
            for x, least, most in ranges_required(primitive, operands, params):
                is_in_range = G.bitwise_and(G.less_equal(least, x), G.less_equal(x, most))
                if not self.is_true(G.min(is_in_range)):
                    self.sandbox.refuse("has an index out of range")
        self._cost.add(node)
        self._lines_left += _LINES_PER_NODE
        self._cost.has_derivative |= is_differentiating()
        if not self._budget.affords(self._cost):
            self.sandbox.refuse("has done more by here than is worth compiling as one function")
        return Deferred(self, node)

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        if call.has_effects:
            self.sandbox.refuse(f"calls {call}, which has effects")
        if isinstance(call, GraphCall):
            return list(call.graph.evaluate(list(operands)))
        own = ({"call": call, "result": n} for n in range(len(call.types)))
        results: list[Any] = [self.record(primitive, operands, params) for params in own]
        self._calls += [x.node for x in results[:1] if primitive.kind is Kind.HOST]
        return results

    def note_write(self, storage: Storage, views: tuple[View, ...], new: Value) -> None:
        is_static = Taken not in map(type, views)
        size = math.prod(shape_through(views, storage.value.shape)) if is_static else 0
        self._small_writes += size * _SMALL_SHARE < storage.value.size
        limit = _MAX_SMALL_WRITES_WITH_TAPE if is_differentiating() else _MAX_SMALL_WRITES
        if self._small_writes > limit:
            self.sandbox.refuse("writes an array a little at a time")
        if storage not in self._tracers:
            return
        # Another thread may be writing the other elements, so only these may be stored.
        if not is_static or _is_masked_write(primal(new), primal(storage.value)):
            self.sandbox.refuse("writes an outside array through indices or a mask")
        array = peek(self.sandbox.found[self._tracers[storage][0]])
        if isinstance(array, np.ndarray) and not (array.flags.writeable and _has_no_overlap(array)):
            self.sandbox.refuse("writes an array that is read-only, or that overlaps itself")
        self._written.setdefault(storage, {})[repr(views)] = views

    def _node(self, x: Any) -> Node:
        if isinstance(x, Deferred):
            return x.node
        array = np.asarray(x)
        if array.flags.writeable and (small := compact(array)).size > 1:
            bits = small.view(f"u{small.itemsize}")
            if (bits == bits.flat[0]).all():  # such as zeros
                return constant(np.broadcast_to(small.flat[0], array.shape))
            self._constant_bytes += small.nbytes
            if self._constant_bytes > _MAX_CONSTANT_BYTES:
                self.sandbox.refuse("makes more constants than are worth keeping")
        return constant(array)


def _is_masked_write(new: Any, old: Any) -> bool:
    """Whether `new` is `old` with some elements replaced, as after a masked write."""
    if not isinstance(new, Deferred):
        return False
    last = _without_views(new.node)
    kept = map(_without_views, last.operands) if last.primitive in (WHERE, SCATTER) else ()
    return not isinstance(old, Deferred) or _without_views(old.node) in kept


def _without_views(node: Node) -> Node:
    while node.kind is Kind.VIEW:
        (node,) = node.operands
    return node


def _has_no_overlap(array: Any) -> bool:
    """Whether no two elements of `array` share memory."""
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return False
        reach += stride * (extent - 1)
    return True

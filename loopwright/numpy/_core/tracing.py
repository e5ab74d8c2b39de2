"""Values whose computation `lw.jit` puts off, and what the arrays need of whoever records them."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.autodiff.modes import Tape
from loopwright.graph.ir.effects import listening
from loopwright.graph.ir.node import Node, Primitive, Shape, Traced, Value, bind, bind_call
from loopwright.graph.ir.tracers import Mode, Tracer
from loopwright.numpy._core.devices import on_host
from loopwright.runtime.devices import current_gpu


class Borrow:
    """While it lasts, a tape may hold the arrays that were lent, so they are copied on writing."""

    is_over = False


class TraceState(NamedTuple):
    modes: tuple[Mode, ...] = ()  # the outermost first
    borrow: Borrow | None = None
    recorder: Recorder | None = None


_current: ContextVar[TraceState | None] = ContextVar("trace_state", default=None)
current_state = _current.get


def is_differentiating() -> bool:
    return (state := current_state()) is not None and bool(state.modes)


@contextmanager
def updated_state(**changes: Any) -> Iterator[None]:
    state = (current_state() or TraceState())._replace(**changes)
    token = _current.set(state)
    try:
        with listening(modes=state.modes):
            yield
    finally:
        _current.reset(token)


class Deferred(Traced):
    """It is *pending*, as a `node` of its recorder, until it has a `value`. That never changes."""

    __slots__ = ("__weakref__", "dtype", "is_owned", "node", "recorder", "shape", "value")

    node: Node

    def __init__(self, recorder: Recorder, shape: Shape, dtype: np.dtype[Any], value: Any) -> None:
        self.recorder, self.shape, self.dtype, self.value = recorder, shape, dtype, value
        self.is_owned = False  # whether an array has the memory of the value as its own

    def computed(self) -> Any:
        if self.value is None:
            self.recorder.compute(self)
        return self.value

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[int(params["result"])]
        if (recorder := current_recorder()) is None:
            return bind(primitive, *map(computed, operands), **params)
        return recorder.record(primitive, operands, params)

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        if (recorder := current_recorder()) is None:
            return list(bind_call(primitive, call, list(map(computed, operands))))
        return recorder.record_call(primitive, call, operands)


def computed(value: Any) -> Any:
    return value.computed() if isinstance(value, Deferred) else value


def _error_state_variable() -> ContextVar[Any]:
    """Where `np.errstate` keeps its settings. It is far quicker to read than `np.geterr`."""
    (context := Context()).run(np.seterr, all="ignore")
    (variable,) = context
    return variable


_error_state = _error_state_variable().get


def are_float_errors_watched() -> bool:
    """Whether the program has asked to hear of an overflow or the like, as only NumPy tells it."""
    if not {"ignore", "warn"}.issuperset(np.geterr().values()):
        return True
    return any(x[0] == "error" and x[2] is RuntimeWarning for x in warnings.filters)


class Recorder(ABC):
    """Takes down the array operations of one call, in the thread that makes it."""

    is_dry = False  # whether it has no values, so that writes are recorded as well

    def __init__(self) -> None:
        self.thread: int | None = get_ident()  # None once the call is over
        self.device = current_gpu()
        self._error_state, self._filters = _error_state(None), warnings.filters

    def is_deferring(self) -> bool:
        """Whether an operation may be put off here and now."""
        if _error_state(None) is not self._error_state and are_float_errors_watched():
            return False
        return (
            warnings.filters is self._filters  # a `catch_warnings` block replaces the list
            and (state := current_state()) is not None
            and state.recorder is self
            and self.thread == get_ident()
            and current_gpu() is self.device
        )

    @abstractmethod
    def should_record(self, function: Hashable, size: int) -> bool:
        """Whether to record a call whose operands are all known. `size` is that of the largest."""

    @abstractmethod
    def is_recording(self) -> bool:
        """Whether known operands should now be handed over as `Deferred` values."""

    @abstractmethod
    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value: ...

    @abstractmethod
    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]: ...

    @abstractmethod
    def compute(self, value: Deferred) -> None:
        """Gives a pending value its `value`. Any thread may ask."""

    @abstractmethod
    def flush(self) -> None:
        """Computes all that is pending."""

    @abstractmethod
    def release(self, value: Deferred) -> None:
        """Lets go of the memory of a known value, which is to be written. Any thread may ask."""

    def pull(
        self,
        tape: Tape,
        outputs: Sequence[Value],
        cotangents: Sequence[Value],
        inputs: Sequence[Tracer],
        is_last: bool,
    ) -> list[Value]:
        return tape.pull(outputs, cotangents, inputs, is_last)

    def is_true(self, condition: Value) -> bool:
        """Whether a bool without axes is true."""
        return bool(on_host(computed(condition)))

    def derivative(self, of: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a `function` that takes the gradient `of` another, inside no differentiation."""
        return function(*args, **kwargs)

    def note_tape(self) -> None:  # noqa: B027
        """Comes before a differentiation that is inside no other."""

    def note_write(self, storage: Any, views: tuple[Any, ...], new: Value) -> None:  # noqa: B027
        """Comes before a write that gives a cell a new value."""

    def note_fallback(self, name: str) -> None:  # noqa: B027
        """Comes before a call of a NumPy function that has no version of ours."""


def current_recorder() -> Recorder | None:
    """A context may be copied into another thread, or outlive the call."""
    if (state := current_state()) is None or (recorder := state.recorder) is None:
        return None
    return recorder if recorder.thread == get_ident() else None

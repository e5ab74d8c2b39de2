"""The thread's tracing state, and the interface through which `lw.jit` records array operations."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, ContextVar
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.autodiff.modes import Tape
from loopwright.graph.ir.effects import listening
from loopwright.graph.ir.node import Node, Primitive, Traced, Value, bind, bind_call
from loopwright.graph.ir.tracers import Mode, Tracer
from loopwright.numpy._core.devices import on_host
from loopwright.runtime.devices import current_gpu


class Borrow:
    """The period in which a tape may refer to array memory. A write during it copies first."""

    is_over = False


class TraceState(NamedTuple):
    """What is active in this thread: differentiations, and a recording by `lw.jit`."""

    modes: tuple[Mode, ...] = ()  # the open differentiations, outermost first
    borrow: Borrow | None = None
    recorder: Recorder | None = None
    is_staging: bool = False  # whether it is inside `vmap`, or the body of a loop or a branch


_current: ContextVar[TraceState | None] = ContextVar("trace_state", default=None)
current_state = _current.get


def is_differentiating() -> bool:
    return (state := current_state()) is not None and bool(state.modes)


def is_tracing() -> bool:
    """Whether the thread is inside a transformation or a dry run, where arrays have no memory."""
    return is_transforming() or bool((x := current_state()) and x.recorder and x.recorder.is_dry)


def is_transforming() -> bool:
    return (state := current_state()) is not None and bool(state.modes or state.is_staging)


def is_staging() -> bool:
    return (state := current_state()) is not None and state.is_staging


def staging() -> AbstractContextManager[None]:
    return updated_state(is_staging=True)


@contextmanager
def updated_state(**changes: Any) -> Iterator[None]:
    """Runs a `with` block with some fields of the `TraceState` replaced."""
    state = (current_state() or TraceState())._replace(**changes)
    token = _current.set(state)
    try:
        with listening(modes=state.modes):
            yield
    finally:
        _current.reset(token)


class Deferred(Traced):
    """A value in a `jit` recording, made from a graph node or from a known array.

    It is *pending* while it has only a `node`. Once `value` is set, its elements never change.
    """

    __slots__ = ("__weakref__", "dtype", "is_owned", "node", "recorder", "shape", "value")

    node: Node
    value: Any

    def __init__(self, recorder: Recorder, source: Any, is_owned: bool = False) -> None:
        self.recorder, self.shape, self.dtype = recorder, source.shape, source.dtype
        self.is_owned = is_owned  # whether some array uses the memory of `value` as its storage
        if type(source) is Node:
            self.node, self.value = source, None
        else:
            self.value = source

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


def to_numpy(value: Any) -> Any:
    """Returns a value as a NumPy array, computing it or fetching it from a GPU if need be."""
    value = on_host(computed(value))
    return np.asarray(value) if isinstance(value, Traced) else value  # which says why it has none


def _error_state_variable() -> ContextVar[Any]:
    """Finds the variable behind `np.errstate`, which is far faster to read than `np.geterr`."""
    (context := Context()).run(np.seterr, all="ignore")
    (variable,) = context
    return variable


_error_state = _error_state_variable().get


def are_float_errors_watched() -> bool:
    """Whether the user asked for floating-point errors to be reported. Only NumPy can do that."""
    if not {"ignore", "warn"}.issuperset(np.geterr().values()):
        return True
    # Each jitted call comes here, and a generator would cost a Python call for each filter.
    return ("error", RuntimeWarning) in map(itemgetter(0, 2), warnings.filters)


class Recorder(ABC):
    """Records the array operations of one jitted call. Each tier of `jit` has a subclass."""

    is_dry = False  # whether this is a dry run, which has no values and records writes too

    def __init__(self) -> None:
        self.thread: int | None = get_ident()  # None once the call is over
        self.device = current_gpu()
        self._error_state, self._filters = _error_state(None), warnings.filters

    def is_deferring(self) -> bool:
        """Whether operations may be deferred: thread, device and error settings are unchanged."""
        if _error_state(None) is not self._error_state and are_float_errors_watched():
            return False
        return (
            warnings.filters is self._filters  # a `catch_warnings` block replaces the list
            and (state := current_state()) is not None
            and state.recorder is self
            and self.thread == get_ident()
            and current_gpu() is self.device
        )

    def should_record(self, function: Hashable, size: int) -> bool:
        """Whether to record a call on known arrays, the largest of which has `size` elements."""
        return False

    def is_recording(self) -> bool:
        """Whether known operands should be wrapped as `Deferred` inputs now."""
        return False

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
        """Computes a pending value. Any thread may call this."""

    def flush(self) -> None:  # noqa: B027
        """Computes every pending value."""

    def release(self, value: Deferred) -> None:  # noqa: B027
        """Gives `value` a private copy of memory that is about to be written. It is thread-safe."""

    def record_backward(
        self, tape: Tape, outputs: list[Value], cotangents: list[Value], inputs: list[Tracer]
    ) -> list[Value] | None:
        """Returns the cotangents of `inputs`, or None to have `tape` run its backward pass."""
        return None

    def is_true(self, condition: Value) -> bool:
        """Whether a 0-d boolean value is true."""
        return bool(to_numpy(condition))

    def derivative(self, of: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls `function`, which is an outermost `grad(of)`. A subclass may replay it instead."""
        return function(*args, **kwargs)

    def note_tape(self) -> None:  # noqa: B027
        """Is called before an outermost differentiation starts."""

    def note_write(self, storage: Any, views: tuple[Any, ...], new: Value) -> None:  # noqa: B027
        """Is called before a write replaces the value of a `Storage`."""

    def note_fallback(self, name: str) -> None:  # noqa: B027
        """Is called before a NumPy function without an override runs."""


def current_recorder() -> Recorder | None:
    """Returns this thread's recorder, ignoring one inherited through a copied `Context`."""
    if (state := current_state()) is None or (recorder := state.recorder) is None:
        return None
    return recorder if recorder.thread == get_ident() else None

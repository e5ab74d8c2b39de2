"""What is under way in this thread: differentiations, and the recording of a call under `jit`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from loopwright.graph.ir.effects import listening
from loopwright.graph.ir.tracers import Mode


class Loan:
    """While it lasts, a tape may hold the arrays that were lent, so they are copied on writing."""

    is_over = False


class Scope(NamedTuple):
    modes: tuple[Mode, ...] = ()  # the outermost first
    loan: Loan | None = None
    recorder: Any = None  # a `Recorder`, which is built on this module


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current = _current.get


def is_differentiating() -> bool:
    return (scope := current()) is not None and bool(scope.modes)


@contextmanager
def entered(**changes: Any) -> Iterator[None]:
    scope = (current() or Scope())._replace(**changes)
    token = _current.set(scope)
    try:
        with listening(modes=scope.modes):
            yield
    finally:
        _current.reset(token)

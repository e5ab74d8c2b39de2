"""What is under way in this thread: differentiations, and a trace for `jit`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from loopwright.graph.derivatives.tracers import Mode
from loopwright.graph.effects import listening

if TYPE_CHECKING:
    from loopwright.numpy._jit.trace import Trace


class Loan:
    """While it lasts, a tape may hold the arrays that were lent, so they are copied on writing."""

    is_over = False


class Scope(NamedTuple):
    modes: tuple[Mode, ...] = ()  # the outermost first
    loan: Loan | None = None
    trace: Trace | None = None


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current = _current.get


def current_trace() -> Trace | None:
    return None if (scope := current()) is None else scope.trace


@contextmanager
def entered(**changes: Any) -> Iterator[None]:
    scope = (current() or Scope())._replace(**changes)
    journal = None if scope.trace is None else scope.trace.effects
    token = _current.set(scope)
    try:
        with listening(modes=scope.modes, journal=journal):
            yield
    finally:
        _current.reset(token)

"""The pass driver. A pass is a function, and a pipeline is a tuple of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from loopwright.errors import InternalError

Unit = TypeVar("Unit")
Context = TypeVar("Context")


def run_passes(
    unit: Unit,
    passes: Sequence[Callable[[Unit, Context], Unit]],
    context: Context,
    verify: Callable[[Unit], None],
) -> Unit:
    """Runs each pass on the result of the one before, and blames the first to leave bad IR."""
    for step in passes:
        unit = step(unit, context)
        try:
            verify(unit)
        except InternalError as error:
            raise InternalError(f"after the pass {step.__name__}: {error}") from None
    return unit

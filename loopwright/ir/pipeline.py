"""The pass driver. A pass is a function, and a pipeline is a tuple of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from loopwright.errors import InternalError, LoopwrightError

Unit = TypeVar("Unit")
Context = TypeVar("Context")


@dataclass(frozen=True)
class PassResult(Generic[Unit]):
    """The IR after one pass, and how long the pass took."""

    name: str
    seconds: float
    result: Unit


def run_passes(
    unit: Unit,
    passes: Sequence[Callable[[Unit, Context], Unit]],
    context: Context,
    verify: Callable[[Unit], None],
) -> Iterator[PassResult[Unit]]:
    """Runs the passes in order, and verifies after each, so that an error names the faulty pass."""
    kind = type(unit)
    for step in passes:
        start = time.perf_counter()
        unit = step(unit, context)
        seconds = time.perf_counter() - start
        if not isinstance(unit, kind):
            raise LoopwrightError(
                f"the pass {name_of(step)} must return a {kind.__name__}, got {unit!r}."
            )
        try:
            verify(unit)
        except InternalError as error:
            raise InternalError(f"after the pass {name_of(step)}: {error}") from None
        yield PassResult(name_of(step), seconds, unit)


def name_of(step: object) -> str:
    """Returns the name of a pass: that of its function, or of its class if it is an object."""
    return getattr(step, "__name__", type(step).__name__)

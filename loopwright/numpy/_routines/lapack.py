"""Wraps a LAPACK routine as a differentiable host call, given only its forward-mode rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.modes import Tape
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.ir.node import HOST, Shape, Type, Value, bind_call
from loopwright.graph.ops.calls import HostCall

Rule = Callable[..., Sequence[Any]]
"""`rule(tangent, matrix, *results)` returns the tangents of the results."""


@dataclass(frozen=True, eq=False, repr=False)
class Routine(HostCall):
    """A host call with a `rule` for tangents. Running that on a tape transposes it, for `vjp`."""

    rule: Rule

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        return self.rule(*tangents, *operands, *results)

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        tape = Tape()
        tangent = tape.input(zeros_like(operands[0]))
        outputs = self.rule(tangent, *operands, *results)
        tape.is_open = False
        return tape.pull(outputs, cotangents, [tangent], is_last=True)


def call(name: str, function: Any, rule: Rule, a: Value, *shapes: Shape) -> Sequence[Any]:
    """Applies `function` to the stack of matrices `a`. `shapes` are its results' for one matrix."""
    return bind_call(HOST, Routine(f"numpy.linalg.{name}", function, types(a, *shapes), rule), [a])


def types(a: Value, *shapes: Shape) -> tuple[Type, ...]:
    return tuple(Type((*a.shape[:-2], *shape), a.dtype) for shape in shapes)


def missing(what: str, way_out: str) -> Rule:
    """Returns a rule that raises an error, for a routine with no derivative."""

    def rule(*_: Any) -> Any:
        raise LoopwrightError(f"numpy.linalg.{what} has no derivative. {way_out}")

    return rule


def transposed(x: Any) -> Any:
    return G.moveaxis(x, -1, -2)

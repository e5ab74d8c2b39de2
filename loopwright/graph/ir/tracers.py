"""Tracers: values that carry a derivative through the primitives that are applied to them.

A tracer wraps an array, a node, or a tracer of an enclosing differentiation. Each differentiation
has a higher level than those around it, so nested ones never mix up their perturbations. After one
is closed, its tracers behave as the values that they wrap. `autodiff/modes.py` has the two modes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from loopwright.graph.ir.node import Primitive, Traced, Value, bind, bind_call, evaluate, is_float

next_level = itertools.count(1).__next__

Tangents = Sequence[Value | None]
"""A tangent or a cotangent for each of several values. None stands for zero."""


class Differentiable(Protocol):
    """A call that supplies its own derivatives."""

    has_effects: bool  # if so, its derivative runs even where it is zero

    def jvp(self, tangents: Tangents, operands: Sequence[Value], results: Tangents) -> Tangents: ...

    def vjp(
        self,
        cotangents: Tangents,
        operands: Sequence[Value],
        results: Tangents,
        wanted: Sequence[bool],
    ) -> Tangents: ...


class Tracer(Traced):
    """A `value` that `mode` differentiates. `payload` is its tangent, or its position on a tape."""

    __slots__ = ("dtype", "level", "mode", "payload", "shape", "value")

    def __init__(self, mode: Mode, value: Value, payload: Any) -> None:
        self.mode, self.value, self.payload = mode, value, payload
        self.shape, self.dtype, self.level = value.shape, value.dtype, mode.level

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[params["result"]]  # type: ignore[no-any-return]
        mode = self.mode
        values, payloads = mode.unwrapped(operands)
        if type(values[0]) is type(values[-1]) is np.ndarray and len(values) < 3:
            result: Value = evaluate(primitive, values, params)
        else:
            result = bind(primitive, *values, **params)
        if not mode.is_open or result.dtype.kind in "iub" or not (rule := mode.rules[primitive]):
            return result
        return Tracer(mode, result, mode.track(rule, payloads, result, values, params))

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        values, payloads = self.mode.unwrapped(operands)
        return self.mode.wrap_results(call, payloads, values, bind_call(primitive, call, values))


class Mode:
    """One differentiation in progress."""

    rules: ClassVar[Mapping[Primitive, Any]]  # None for a primitive whose derivative is zero

    def __init__(self) -> None:
        self.level, self.is_open = next_level(), True

    def unwrapped(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Returns the values and the payloads. What is not this mode's tracer has no payload."""
        values, payloads = [], []
        for x in operands:
            if type(x) is Tracer and x.mode is self:
                values.append(x.value)
                payloads.append(x.payload)
            else:
                values.append(x)
                payloads.append(None)
        return values, payloads

    def wrap_results(
        self,
        call: Differentiable,
        payloads: list[Any],
        operands: list[Value],
        results: Sequence[Value],
    ) -> list[Value]:
        """Makes tracers of the float results of a call that has been made."""
        if not self.is_open or not any(is_float(x.dtype) for x in results):
            return list(results)
        own = self.track_call(call, payloads, operands, results)
        return [
            x if payload is None or not is_float(x.dtype) else Tracer(self, x, payload)
            for x, payload in zip(results, own, strict=True)
        ]

    def track(
        self, rule: Any, payloads: list[Any], result: Value, operands: list[Value], params: Any
    ) -> Any:
        """Returns the payload for the result of a primitive."""
        raise NotImplementedError

    def track_call(
        self, call: Any, payloads: list[Any], operands: list[Value], results: Any
    ) -> Sequence[Any]:
        """Returns a payload for each result of a call."""
        raise NotImplementedError


def unwrap_closed(value: Value) -> Value:
    """Strips the tracers of differentiations that have ended."""
    while type(value) is Tracer and not value.mode.is_open:
        value = value.value
    return value


def primal(value: Value) -> Value:
    """Strips all tracers, so that no derivative flows through the value."""
    while type(value) is Tracer:
        value = value.value
    return value.constant() if isinstance(value, Traced) and value.level > 0 else value

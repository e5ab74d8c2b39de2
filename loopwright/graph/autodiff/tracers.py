"""Values that carry derivatives: a tape for reverse mode, and dual numbers for forward mode.

Each wraps a value of a lower level, which may be an array, a node or another tracer. A later
differentiation has a higher level, so nested ones never confuse their perturbations. Once one is
closed, its tracers act as their values.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.rules import RULES, STEPS, Tangents, zeros_like
from loopwright.graph.ir.node import Primitive, Traced, Value, bind, bind_call, evaluate, is_float

_levels = itertools.count(1)

Entry = tuple[Any, list[Any], Any, Sequence[Value], Any]
"""A rule, the operands' notes, the result, the operands and the parameters. A call has none."""


class Differentiable(Protocol):
    """A call with derivatives of its own. None stands for zero throughout."""

    has_effects: bool  # so that its derivative runs even where it is zero

    def jvp(self, tangents: Tangents, operands: Sequence[Value], results: Tangents) -> Tangents: ...

    def vjp(
        self,
        cotangents: Tangents,
        operands: Sequence[Value],
        results: Tangents,
        wanted: Sequence[bool],
    ) -> Tangents: ...


class Tracer(Traced):
    __slots__ = ("dtype", "level", "mode", "note", "shape", "value")

    def __init__(self, mode: Mode, value: Value, note: Any) -> None:
        self.mode, self.value, self.note = mode, value, note
        self.shape, self.dtype, self.level = value.shape, value.dtype, mode.level

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[params["result"]]  # type: ignore[no-any-return]
        mode = self.mode
        values, notes = mode.unwrapped(operands)
        if type(values[0]) is type(values[-1]) is np.ndarray and len(values) < 3:
            result: Value = evaluate(primitive, values, params)
        else:
            result = bind(primitive, *values, **params)
        if not mode.is_open or result.dtype.kind in "iub" or primitive in STEPS:
            return result
        if (rule := RULES.get(primitive)) is None:
            raise LoopwrightError(f"{primitive} has no derivative.")
        return Tracer(mode, result, mode.note(rule, notes, result, values, params))

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        values, notes = self.mode.unwrapped(operands)
        return self.mode.called(call, notes, values, bind_call(primitive, call, values))


class Mode:
    """One differentiation. It keeps a *note* on each value that depends on its inputs."""

    def __init__(self) -> None:
        self.level, self.is_open = next(_levels), True

    def unwrapped(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The value of each operand one level down, and its note or None."""
        values, notes = [], []
        for x in operands:
            if type(x) is Tracer and x.mode is self:
                values.append(x.value)
                notes.append(x.note)
            else:
                values.append(x)
                notes.append(None)
        return values, notes

    def called(
        self,
        call: Differentiable,
        notes: list[Any],
        operands: list[Value],
        results: Sequence[Value],
    ) -> list[Value]:
        """The `results` of a call, with its derivatives attached."""
        is_wanted = any(is_float(x.dtype) for x in results) and self.is_open
        own = self.notes(call, notes, operands, results) if is_wanted else [None] * len(results)
        return [
            x if note is None or not is_float(x.dtype) else Tracer(self, x, note)
            for x, note in zip(results, own, strict=True)
        ]

    def note(
        self, rule: Any, notes: list[Any], result: Value, operands: list[Value], params: Any
    ) -> Any:
        raise NotImplementedError

    def notes(
        self, call: Any, notes: list[Any], operands: list[Value], results: Any
    ) -> Sequence[Any]:
        raise NotImplementedError


class Forward(Mode):
    """The note on a value is its tangent."""

    def input(self, value: Value, tangent: Value) -> Tracer:
        return Tracer(self, value, tangent)

    def note(
        self, rule: Any, notes: list[Any], result: Value, operands: list[Value], params: Any
    ) -> Any:
        with np.errstate(all="ignore"):
            return rule.forward(notes, result, *operands, **params)

    def notes(
        self, call: Any, notes: list[Any], operands: list[Value], results: Any
    ) -> Sequence[Any]:
        return call.jvp(notes, operands, results)  # type: ignore[no-any-return]

    def close(self, outputs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The outputs one level down, and their tangents."""
        self.is_open = False
        values, notes = self.unwrapped(outputs)
        return values, [
            zeros_like(x) if t is None else t for x, t in zip(values, notes, strict=True)
        ]


class Tape(Mode):
    """The note on a value is its position. Each entry says how the value there was made."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry | None] = []

    def input(self, value: Value) -> Tracer:
        self.entries.append(None)
        return Tracer(self, value, len(self.entries) - 1)

    def note(
        self, rule: Any, notes: list[Any], result: Value, operands: list[Value], params: Any
    ) -> Any:
        self.entries.append((rule, notes, result, operands, params))
        return len(self.entries) - 1

    def notes(
        self, call: Any, notes: list[Any], operands: list[Value], results: Any
    ) -> Sequence[Any]:
        """The entry stands at the first result, where the cotangents of all are complete."""
        self.entries += [(call, notes, results, operands, None), *[None] * (len(results) - 1)]
        return range(len(self.entries) - len(results), len(self.entries))

    def pull(
        self,
        outputs: Sequence[Value],
        cotangents: Tangents,
        inputs: Sequence[Tracer],
        is_last: bool = False,
    ) -> list[Value]:
        """The cotangents of `inputs`. If this `is_last`, the tape frees its values as it goes."""
        totals = pulled_back(self.entries, self.unwrapped(outputs)[1], cotangents, is_last)
        return [totals[x.note] if x.note in totals else zeros_like(x) for x in inputs]


@np.errstate(all="ignore")
def pulled_back(
    entries: list[Entry | None], positions: Sequence[Any], cotangents: Tangents, is_last: bool
) -> Mapping[int, Value]:
    """The cotangent at each position of an input, from those at `positions`."""
    totals = _Totals()
    for position, g in zip(positions, cotangents, strict=True):
        totals.add(position, g)
    for position in reversed(range(len(entries))):
        if (entry := entries.pop() if is_last else entries[position]) is None:
            continue
        rule, notes, result, operands, params = entry
        if params is None:
            own = [totals.pop(position + n, None) for n in range(len(result))]
            if rule.has_effects or any(g is not None for g in own):
                terms = rule.vjp(own, operands, result, [x is not None for x in notes])
                for source, term in zip(notes, terms, strict=True):
                    totals.add(source, term)
        elif (g := totals.pop(position, None)) is None:
            continue
        elif rule.add_into and (total := totals.writable(notes[0], g, *operands)) is not None:
            rule.add_into(total, g, *operands, **params)
        else:
            for n, source in enumerate(notes):
                if source is not None:
                    totals.add(source, rule.backward(n, g, result, *operands, **params))
    return totals


class _Totals(dict[int, Any]):
    """The cotangent of each position so far. Arrays that were made here are added to in place."""

    def __init__(self) -> None:
        self._own: set[int] = set()

    def add(self, position: int | None, term: Any) -> None:
        if position is None or term is None:
            return
        if (total := self.get(position)) is None:
            self[position] = term
        elif position in self._own and type(term) is type(total) is np.ndarray:
            total += term
        else:
            self[position] = total + term
            self._own.add(position)

    def writable(self, position: int, g: Value, *operands: Value) -> Any:
        """The total of the first operand as an array to add into, or None if anything is traced."""
        total = self.get(position)
        if any(isinstance(x, Traced) for x in (total, g, *operands)):
            return None
        if position not in self._own or type(total) is not np.ndarray:
            self[position] = np.array(zeros_like(operands[0]) if total is None else total)
            self._own.add(position)
        return self[position]


def settled(value: Value) -> Value:
    """`value` without the tracers of differentiations that are over."""
    while type(value) is Tracer and not value.mode.is_open:
        value = value.value
    return value


def primal(value: Value) -> Value:
    """`value` without any derivative."""
    while type(value) is Tracer:
        value = value.value
    return value

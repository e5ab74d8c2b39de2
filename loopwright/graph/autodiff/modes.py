"""The two modes of differentiation: dual numbers for forward mode, and a tape for reverse mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.graph.autodiff.rules import RULES, or_zeros, zeros_like
from loopwright.graph.ir.node import Traced, Value
from loopwright.graph.ir.tracers import Mode, Tangents, Tracer

Entry = tuple[Any, list[Any], Any, Sequence[Value], Any]
"""One step of a tape: (rule, operands' positions, result, operands, parameters).

For a call, the call itself stands in for the rule, and the parameters are None.
"""


class Forward(Mode):
    """Forward mode. The payload of a tracer is its tangent."""

    rules = RULES

    def input(self, value: Value, tangent: Value) -> Tracer:
        return Tracer(self, value, tangent)

    def track(
        self, rule: Any, payloads: list[Any], result: Value, operands: list[Value], params: Any
    ) -> Any:
        with np.errstate(all="ignore"):
            return rule.forward(payloads, result, *operands, **params)

    def track_call(
        self, call: Any, payloads: list[Any], operands: list[Value], results: Any
    ) -> Sequence[Any]:
        return call.jvp(payloads, operands, results)  # type: ignore[no-any-return]

    def close(self, outputs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Ends the differentiation. Returns the values of `outputs`, and their tangents."""
        self.is_open = False
        values, payloads = self.unwrapped(outputs)
        return values, or_zeros(payloads, values)


class Tape(Mode):
    """Reverse mode. The payload of a tracer is the position of the entry that computed it."""

    rules = RULES

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry | None] = []

    def input(self, value: Value) -> Tracer:
        self.entries.append(None)
        return Tracer(self, value, len(self.entries) - 1)

    def track(
        self, rule: Any, payloads: list[Any], result: Value, operands: list[Value], params: Any
    ) -> Any:
        self.entries.append((rule, payloads, result, operands, params))
        return len(self.entries) - 1

    def track_call(
        self, call: Any, payloads: list[Any], operands: list[Value], results: Any
    ) -> Sequence[Any]:
        """Records a call at its first result's position, and returns a position for each result."""
        self.entries += [(call, payloads, results, operands, None), *[None] * (len(results) - 1)]
        return range(len(self.entries) - len(results), len(self.entries))

    def pull(
        self,
        outputs: Sequence[Value],
        cotangents: Tangents,
        inputs: Sequence[Tracer],
        is_last: bool = False,
    ) -> list[Value]:
        """Returns the cotangents of `inputs`. With `is_last`, the tape is freed as it is read."""
        totals = pulled_back(self.entries, self.unwrapped(outputs)[1], cotangents, is_last)
        return [totals[x.payload] if x.payload in totals else zeros_like(x) for x in inputs]


def run_backwards(
    linear: Callable[[list[Any]], Sequence[Any]], like: Sequence[Value], cotangents: Tangents
) -> list[Value]:
    """Applies the transpose of a linear function, whose arguments have the types of `like`."""
    tape = Tape()
    tangents = [tape.input(zeros_like(x)) for x in like]
    outputs = linear(tangents)
    tape.is_open = False
    return tape.pull(outputs, cotangents, tangents, is_last=True)


@np.errstate(all="ignore")
def pulled_back(
    entries: list[Entry | None], positions: Sequence[Any], cotangents: Tangents, is_last: bool
) -> Mapping[int, Value]:
    """Runs a tape back from `cotangents` at `positions`. Returns its inputs' cotangents."""
    totals = _Totals()
    for position, g in zip(positions, cotangents, strict=True):
        totals.add(position, g)
    for position in reversed(range(len(entries))):
        if (entry := entries.pop() if is_last else entries[position]) is None:
            continue
        rule, payloads, result, operands, params = entry
        if params is None:
            own = [totals.pop(position + n, None) for n in range(len(result))]
            if rule.has_effects or any(g is not None for g in own):
                terms = rule.vjp(own, operands, result, [x is not None for x in payloads])
                for source, term in zip(payloads, terms, strict=True):
                    totals.add(source, term)
        elif (g := totals.pop(position, None)) is None:
            continue
        elif rule.add_into and (total := totals.writable(payloads[0], g, *operands)) is not None:
            rule.add_into(total, g, *operands, **params)
        else:
            for n, source in enumerate(payloads):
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
        """Returns the cotangent at `position` to add to in place, or None if anything is traced."""
        total = self.get(position)
        if any(isinstance(x, Traced) for x in (total, g, *operands)):
            return None
        if position not in self._own or type(total) is not np.ndarray:
            self[position] = np.array(zeros_like(operands[0]) if total is None else total)
            self._own.add(position)
        return self[position]

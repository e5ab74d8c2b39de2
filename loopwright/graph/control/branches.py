"""`cond`, which runs one of two regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.control.derivatives import filled, floats, pulled, pushed, spread
from loopwright.graph.control.regions import (
    ControlCall,
    Runner,
    closed,
    flattened,
    passed_on,
    require_alike,
    shaped_like,
    trace,
)
from loopwright.graph.ir.node import CONTROL, Array, Node, Operand, Type, Value, as_value, type_of
from loopwright.graph.ir.tracers import Tangents
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.views import reshape
from loopwright.ir.sizes import Dim, Symbol, size_of, symbols_in

TRUTH = Type((), np.dtype(bool))


def cond(
    predicate: Operand,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Operand,
) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. Only that branch runs.

    Each returns a value or a list of them, and may read other nodes too. An extent in which the two
    differ becomes a size that depends on the data.
    """
    test, given = truth_of(predicate, "the predicate of cond"), list(map(as_value, operands))
    if isinstance(test, np.ndarray):
        return (if_true if test else if_false)(*given)
    results: list[Any] = []

    def branch(function: Callable[..., Any], *values: Value) -> list[Value]:
        results.append(function(*values))
        return flattened(results[-1])

    types = list(map(type_of, given))
    a, b = (trace(partial(branch, function), types) for function in (if_true, if_false))
    require_alike("the results of both branches", a.outputs, b.outputs)
    regions, captured = closed({"if_true": a, "if_false": b})
    found: dict[tuple[Dim, Dim], Symbol] = {}

    def joined(*pair: Any) -> Dim:
        if pair[0] == pair[1] and all(map(a.is_outer, symbols_in(pair))):
            return pair[0]  # type: ignore[no-any-return]
        return size_of(found.setdefault(pair, Symbol.fresh("extent")))

    pairs = zip(a.outputs, b.outputs, strict=True)
    call = Cond(
        types=tuple(Type(tuple(map(joined, x.shape, y.shape)), x.dtype) for x, y in pairs),
        defines=tuple(found.values()),
        sizes=passed_on(symbol for region in regions for symbol in region.sizes),
        regions=regions,
    )
    made = call.bound(CONTROL, [test, *given, *captured]) if call.types else ()
    return shaped_like(results[0], made)


def truth_of(x: Operand, what: str) -> Value:
    if (value := as_value(x)).size != 1:
        raise LoopwrightError(f"{what} must have one element, got {type_of(value)}.")
    return reshape(cast(value, "bool"), ())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cond(ControlCall):
    """Takes a bool and the inputs of its two regions, and runs the first region if it is true."""

    def run(self, arrays: Sequence[Array], runners: Sequence[Runner]) -> Sequence[Array]:
        return runners[0 if arrays[0] else 1](arrays[1:], dict(self.sizes))

    def verify(self, operands: Sequence[Node]) -> None:
        types = list(map(type_of, operands))
        if len(self.regions) != 2 or types[:1] != [TRUTH]:
            raise LoopwrightError(f"a cond needs two regions, and a {TRUTH} to choose by.")
        for region in self.regions:
            self.verify_region(region, types[1:])
            outputs = list(map(type_of, region.outputs.values()))
            self.require_types(f"the outputs of {region.name}", outputs, self.types, self.defines)

    def jvp(self, tangents: Tangents, operands: Sequence[Value], results: Any) -> Tangents:
        chosen, count = [t is not None for t in tangents[1:]], len(operands) - 1

        def branch(position: int, *values: Value) -> list[Value]:
            _, found = pushed(self, position, values[:count], chosen, values[count:])
            return list(compress(found, floats(self.types)))

        given = *operands[1:], *filled(tangents[1:], operands[1:], chosen)
        found = cond(operands[0], partial(branch, 0), partial(branch, 1), *given)
        return spread(found, floats(self.types), results)

    def vjp(
        self, cotangents: Tangents, operands: Sequence[Value], results: Any, wanted: Sequence[bool]
    ) -> Tangents:
        count = len(operands) - 1

        def branch(position: int, *values: Value) -> list[Value]:
            rest = iter(values[count:])
            heads = [None if g is None else next(rest) for g in cotangents]
            return pulled(self, position, values[:count], wanted[1:], heads)

        given = *operands[1:], *(g for g in cotangents if g is not None)
        found = cond(operands[0], partial(branch, 0), partial(branch, 1), *given)
        return spread(found, wanted, operands)

    def __repr__(self) -> str:
        return "cond"

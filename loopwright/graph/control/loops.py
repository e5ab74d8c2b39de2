"""`scan` and `while_loop`, which are two forms of one call that repeats a region."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.control.branches import TRUTH, truth_of
from loopwright.graph.control.derivatives import filled, floats, pulled, pushed, spread
from loopwright.graph.control.regions import (
    ControlCall,
    Runner,
    Trace,
    closed,
    flattened,
    passed_on,
    require_alike,
    shaped_like,
    trace,
)
from loopwright.graph.ir.inputs import size_sources
from loopwright.graph.ir.node import CONTROL, Array, Node, Type, Value, type_of, valid_shape
from loopwright.graph.ir.tracers import Tangents
from loopwright.graph.ops.pointwise import add
from loopwright.graph.ops.sizes import as_size
from loopwright.graph.ops.views import reshape
from loopwright.ir.sizes import Dim, Symbol, mismatch_error, size_of, substitute, symbols_in

Values = Sequence[Value]
Step = Callable[[Values, Values, Values], tuple[Values, Values]]
"""Maps the state, the rows of this step and the invariants to the next state and rows to stack."""


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Dim | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Repeats `state, y = f(state, x)` for each row x of `xs`. Returns the state and the stacked y.

    Each of those is a value, a list of values or None. Without `xs`, give the `length`.
    """
    scanned, stacked = flattened(xs), list[Any]()
    if not all(x.ndim for x in scanned) or (length is None and not scanned):
        raise LoopwrightError("scan needs values that have rows to go through, or else a length.")
    count, *others = [
        *valid_shape(() if length is None else length),
        *(x.shape[0] for x in scanned),
    ]
    if any(n != count for n in others):
        problem = f"the lengths of a scan differ: {', '.join(map(str, (count, *others)))}."
        raise mismatch_error(problem, ((count, n) for n in others))

    def step(state: Values, rows: Values, _: Values) -> tuple[Values, Values]:
        made = f(shaped_like(init, state), shaped_like(xs, rows))
        if not isinstance(made, list | tuple) or len(made) != 2:
            raise LoopwrightError(f"the function of a scan must return (state, y), got {made!r}.")
        stacked.append(made[1])
        return flattened(made[0]), flattened(made[1])

    state, ys = repeated(step, flattened(init), scanned, (), count, bool(reverse))
    return shaped_like(init, state), shaped_like(stacked[-1], ys)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Repeats `state = body(state)` while `condition(state)`, from `init`. Returns the last state.

    The state is a value or a list of values. An extent that the body changes becomes a size that
    depends on the data.
    """

    def with_test(state: Values) -> Values:
        return [truth_of(condition(shaped_like(init, state)), "a loop's condition"), *state]

    def step(state: Values, *_: Values) -> tuple[Values, Values]:
        made = flattened(body(shaped_like(init, state[1:])))
        require_alike("a loop's state before and after a step", state[1:], made)
        return with_test(made), ()

    return shaped_like(init, repeated(step, with_test(flattened(init)), (), (), None)[0][1:])


def repeated(
    step: Step,
    initial: Values,
    scanned: Values,
    invariants: Values,
    count: Dim | None,
    reverse: bool = False,
) -> tuple[Values, Values]:
    """Applies a `Loop`. Returns the last state, and the stacked rows."""
    body, varying = _stable_trace(step, initial, scanned, invariants)
    (region,), captured = closed({"body": body})
    rows = list(map(type_of, body.outputs[len(initial) :]))
    for x in rows:
        if changing := [n for n in symbols_in(x.shape) if n in varying or not body.is_outer(n)]:
            raise LoopwrightError(f"a loop cannot stack {x}, as {changing[0]} changes as it goes.")
    lasts = {x: Symbol.fresh(x.name) for x in varying}
    states = tuple(map(type_of, body.inputs[: len(initial)]))
    types = substitute(states, {x: size_of(last) for x, last in lasts.items()})
    call = Loop(
        types=(*types, *(Type((count, *x.shape), x.dtype) for x in rows)),
        defines=tuple(lasts.values()),
        sizes=passed_on([*(x for x in region.sizes if x not in varying), *symbols_in(count)]),
        regions=(region,),
        carried=len(initial),
        scanned=len(scanned),
        count=count,
        reverse=reverse,
    )
    made = call.bound(CONTROL, [*initial, *scanned, *invariants, *captured]) if call.types else ()
    return made[: len(initial)], made[len(initial) :]


def _stable_trace(
    step: Step, initial: Values, scanned: Values, invariants: Values
) -> tuple[Trace, list[Symbol]]:
    """Traces the body, with a new symbol for each extent of the state that a step changes."""
    states, varying = list(map(type_of, initial)), list[Symbol]()
    others = [*(Type(x.shape[1:], x.dtype) for x in scanned), *map(type_of, invariants)]

    def body(*inputs: Value) -> Values:
        state, rows = step(*_Operands.of(inputs, len(initial), len(scanned)))
        require_alike("a loop's state before and after a step", initial, state)
        return [*state, *rows]

    def widened(before: Any, after: Dim) -> Dim:
        if before == after or _is(before, varying):
            return before  # type: ignore[no-any-return]
        varying.append(Symbol.fresh("extent"))
        return size_of(varying[-1])

    while True:
        traced, before = trace(body, [*states, *others]), states
        pairs = zip(states, traced.outputs, strict=False)
        states = [Type(tuple(map(widened, x.shape, y.shape)), x.dtype) for x, y in pairs]
        if states == before:
            return traced, varying


def _is(extent: Dim, symbols: Sequence[Symbol]) -> bool:
    return getattr(extent, "atom", None) in symbols


class _Operands(NamedTuple):
    state: Any
    rows: Any
    invariants: Any

    @staticmethod
    def of(items: Sequence[Any], carried: int, scanned: int) -> _Operands:
        return _Operands(items[:carried], items[carried:][:scanned], items[carried + scanned :])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Loop(ControlCall):
    """Takes the first state, arrays to take a row from in each step, and invariants.

    Its region takes the same, and gives the next state and rows to stack. With no `count`, it has
    no rows of either kind, and goes on while the first value of the state is true.
    """

    carried: int
    scanned: int
    count: Dim | None  # in the region's symbols
    reverse: bool = False  # whether it takes and stacks the rows from the last one

    def parts(self, operands: Sequence[Any]) -> _Operands:
        return _Operands.of(operands, self.carried, self.scanned)

    @property
    def steps(self) -> Any:
        """`count` in the symbols of the graph around."""
        return substitute(self.count, dict(self.sizes))

    @property
    def options(self) -> Mapping[str, Any]:
        if self.count is None:
            return {"carried": self.carried}
        return {x: getattr(self, x) for x in ("carried", "scanned", "count", "reverse")}

    def verify(self, operands: Sequence[Node]) -> None:
        n, (state, scanned, invariants) = self.carried, self.parts(list(map(type_of, operands)))
        if len(self.regions) != 1 or (len(state), len(scanned)) != (n, self.scanned):
            raise LoopwrightError(f"a loop needs one region, and {n + self.scanned} operands.")
        if self.count is None and (state[:1] != [TRUTH] or scanned or len(self.types) != n):
            raise LoopwrightError(
                f"a while_loop gives only its state, which starts with a {TRUTH}."
            )
        if missing := [x for x in symbols_in(self.count) if x not in dict(self.sizes)]:
            raise LoopwrightError(f"the count uses the size {missing[0]}, and is not given it.")
        if any(x.shape[:1] != (self.steps,) for x in (*scanned, *self.types[n:])):
            raise LoopwrightError(f"what a scan goes through or stacks needs {self.steps} rows.")
        (body,), rows = self.regions, [Type(x.shape[1:], x.dtype) for x in scanned]
        before, after = (list(map(type_of, x.values())) for x in (body.inputs, body.outputs))
        varying = [x for x in size_sources(before[:n]) if x not in dict(self.sizes)]
        self.verify_region(body, [*state, *rows, *invariants], varying)
        self.require_types("the last states", before[:n], self.types[:n], varying)
        pairs = zip(before[:n], self.types, strict=False)
        lasts = [
            b for x, y in pairs for a, b in zip(x.shape, y.shape, strict=True) if _is(a, varying)
        ]
        if Counter(lasts) != Counter(map(size_of, self.defines)) or len(lasts) != len(varying):
            raise LoopwrightError("a loop must find one size for each extent that it changes.")
        made = [*self.types[:n], *(Type(x.shape[1:], x.dtype) for x in self.types[n:])]
        self.require_types(f"the outputs of {body.name}", after, made, self.defines)

    def run(self, arrays: Sequence[Array], runners: Sequence[Runner]) -> Sequence[Array]:
        (state, scanned, invariants), sizes = self.parts(arrays), dict(self.sizes)
        stacked = [np.empty(*x) for x in self.types[self.carried :]]
        steps: Iterable[int] = itertools.takewhile(lambda _: state[0], itertools.count())
        if self.count is not None:
            steps = range(self.steps)[:: -1 if self.reverse else 1]
        for n in steps:
            made = runners[0]([*state, *(x[n, ...] for x in scanned), *invariants], sizes)
            state = made[: self.carried]
            for whole, row in zip(stacked, made[self.carried :], strict=True):
                whole[n] = row
        return [*state, *stacked]

    def jvp(self, tangents: Tangents, operands: Values, results: Values) -> Tangents:
        """Runs one loop on the values and their tangents together."""
        chosen = self._moving([t is not None for t in tangents], operands)
        own, kept = self.parts(operands), floats(self.types)
        seeds = list(map(filled, self.parts(tangents), own, self.parts(chosen)))

        def step(*groups: Values) -> tuple[Values, Values]:
            values = [x for group, n in zip(groups, map(len, own), strict=True) for x in group[:n]]
            given = [x for group, n in zip(groups, map(len, own), strict=True) for x in group[n:]]
            outputs, found = pushed(self, 0, values, chosen, given)
            n = self.carried
            return [*outputs[:n], *compress(found[:n], kept)], list(compress(found[n:], kept[n:]))

        state, rows, invariants = ([*a, *b] for a, b in zip(own, seeds, strict=True))
        last, stacked = repeated(step, state, rows, invariants, self.steps, self.reverse)
        return spread([*last[self.carried :], *stacked], kept, results)

    def vjp(
        self, cotangents: Tangents, operands: Values, results: Any, wanted: Sequence[bool]
    ) -> Tangents:
        """Runs the loop again to keep each step's state, and then goes back through those."""
        if self.defines:
            raise LoopwrightError("a loop whose state changes its shape has no gradient.")
        (state, scanned, invariants), n = self.parts(operands), self.carried
        chosen, count = self._moving(wanted, operands), self._counted(operands)
        moving, rest = self.parts(chosen), [g for g in cotangents[n:] if g is not None]

        def forward(now: Values, rows: Values, fixed: Values) -> tuple[Values, Values]:
            return self.inlined(0, [*now, *rows, *fixed])[:n], now

        def backward(totals: Values, rows: Values, fixed: Values) -> tuple[Values, Values]:
            values, given = [*rows[: n + self.scanned], *fixed], iter(rows[n + self.scanned :])
            heads = [*spread(totals, moving.state, state)]
            heads += [None if g is None else next(given) for g in cotangents[n:]]
            found = pulled(self, 0, values, chosen, heads)
            before, of_rows, terms = _Operands.of(found, sum(moving.state), sum(moving.rows))
            return [*before, *map(add, totals[len(before) :], terms)], of_rows

        _, history = repeated(forward, state, scanned, invariants, count, self.reverse)
        sums = map(zeros_like, compress(invariants, moving.invariants))
        first, rows = [*filled(cotangents[:n], state, moving.state), *sums], [*history, *scanned]
        rows += (reshape(g, (count, *g.shape[1:])) for g in rest)
        totals, stacked = repeated(backward, first, rows, invariants, count, not self.reverse)
        cut = sum(moving.state)
        found = spread([*totals[:cut], *stacked, *totals[cut:]], chosen, operands)
        return [g if is_wanted else None for g, is_wanted in zip(found, wanted, strict=True)]

    def _moving(self, chosen: Sequence[bool], operands: Values) -> list[bool]:
        """Adds the floats of the state, which any step may make depend on the chosen operands."""
        return [*floats(operands[: self.carried]), *chosen[self.carried :]]

    def _counted(self, operands: Values) -> Any:
        """Returns the number of steps. A `while_loop` has to run to tell."""
        if self.count is not None:
            return self.steps
        state, _, invariants = self.parts(operands)

        def step(now: Values, _: Values, fixed: Values) -> tuple[Values, Values]:
            return [*self.inlined(0, [*now[:-1], *fixed]), add(now[-1], 1)], ()

        last, _ = repeated(step, [*state, np.zeros((), np.int64)], (), invariants, None)
        return as_size(last[-1], "steps")

    def __repr__(self) -> str:
        return "while_loop" if self.count is None else "scan"

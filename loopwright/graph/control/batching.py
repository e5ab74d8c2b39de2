"""Applies primitives to a batch of examples at once, by a rule for each. `lw.vmap` is made of this.

A `Batched` value has the shape of one example, and holds all of them along a first axis.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_letters
from typing import Any, NoReturn

from loopwright.errors import LoopwrightError
from loopwright.graph.control.branches import Cond, cond
from loopwright.graph.control.loops import Loop, Values, repeated
from loopwright.graph.ir.node import Kind, Primitive, Traced, Type, Value, bind, bind_call
from loopwright.graph.ir.tracers import next_level, primal
from loopwright.graph.ops import moves, reductions, views
from loopwright.graph.ops.derived import moveaxis
from loopwright.graph.ops.pointwise import where
from loopwright.graph.ops.products import PRODUCT, labels_of
from loopwright.graph.ops.sizes import CHECK, arange
from loopwright.graph.ops.sorting import ARGSORT
from loopwright.graph.ops.updates import UPDATE_SLICE

Flags = Sequence[bool]
"""Whether each of some values has the batch's axis."""


class Batch:
    """One mapping over `size` examples, in progress."""

    def __init__(self, size: int) -> None:
        self.size, self.level, self.is_open = size, next_level(), True

    def holds(self, x: Any) -> bool:
        return type(x) is Batched and x.batch is self

    def whole(self, x: Any, rank: int = 0) -> Value:
        """Returns all examples of `x`, each with `rank` axes or more."""
        shape = (*[1] * (rank - x.ndim), *x.shape)
        if self.holds(x):
            return views.reshape(x.value, (self.size, *shape))
        return views.broadcast_to(x, (self.size, *shape))

    def unwrapped(self, operands: Sequence[Any]) -> tuple[list[Value], list[bool]]:
        if not self.is_open:
            raise LoopwrightError("an array from inside vmap is used after it. Return it instead.")
        flags = list(map(self.holds, operands))
        return [x.value if own else x for x, own in zip(operands, flags, strict=True)], flags


class Batched(Traced):
    """A value that differs between the examples of a `batch`."""

    __slots__ = ("batch", "dtype", "level", "shape", "value")

    def __init__(self, batch: Batch, value: Value) -> None:
        self.batch, self.value, self.level = batch, value, batch.level
        self.shape, self.dtype = value.shape[1:], value.dtype

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[int(params["result"])]
        values, flags = self.batch.unwrapped(operands)
        primitive.infer(*operands, **params)  # so that an error has the shapes of one example
        if rule := _RULES.get(primitive) or _RULES.get(primitive.kind):
            return Batched(self.batch, rule(self.batch, primitive, *operands, **params))
        (result,) = _in_turn(lambda *x: [bind(primitive, *x, **params)], values, flags)
        return Batched(self.batch, result)

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        batch, (values, flags) = self.batch, self.batch.unwrapped(operands)
        if call.has_effects or getattr(call, "defines", ()):
            why = "has side effects" if call.has_effects else "finds a size in the data"
            raise LoopwrightError(f"vmap cannot map {call}, which {why}.")
        if isinstance(call, Cond):
            results = _cond(batch, call, values, flags)
        elif isinstance(call, Loop):
            results = (_while_loop if call.count is None else _scan)(batch, call, operands)
        elif hasattr(call, "batched"):
            results = call.batched(batch.size, flags).apply(values)
        elif getattr(call, "takes_stacks", False):
            types = tuple(Type((batch.size, *x.shape), x.dtype) for x in call.types)
            results = bind_call(
                primitive, replace(call, types=types), [*map(batch.whole, operands)]
            )
        else:
            results = _in_turn(lambda *x: bind_call(primitive, call, x), values, flags)
        return [Batched(batch, x) for x in results]

    def constant(self) -> Value:
        return Batched(self.batch, primal(self.value))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise LoopwrightError(
            "under vmap, this array has a value for each example, and Python needs a single one."
            "\n  Use np.where or lw.cond, and only functions that do not fall back to NumPy."
        )

    __bool__ = __array__


def mapped(function: Callable[..., Values], size: int, values: Values, flags: Flags) -> list[Value]:
    """Applies `function` to each example of the flagged `values`, and stacks each result."""
    batch = Batch(size)
    given = (Batched(batch, x) if own else x for x, own in zip(values, flags, strict=True))
    return list(map(batch.whole, function(*given)))


def _in_turn(function: Callable[..., Values], values: Values, flags: Flags) -> Values:
    """Maps what has no rule, such as a user's kernel, by a loop in the graph."""
    rows, shared = (
        [x for x, f in zip(values, flags, strict=True) if f is g] for g in (True, False)
    )

    def step(_: Values, own: Values, fixed: Values) -> tuple[Values, Values]:
        sources = iter(fixed), iter(own)
        return (), function(*(next(sources[is_own]) for is_own in flags))

    return repeated(step, (), rows, shared, rows[0].shape[0])[1]


def _cond(batch: Batch, call: Cond, values: Values, flags: Flags) -> Values:
    """Runs both branches if the examples may disagree."""

    def branch(n: int, *given: Value) -> Values:
        return mapped(lambda *x: call.inlined(n, x), batch.size, given, flags[1:])

    if not flags[0]:
        return cond(values[0], partial(branch, 0), partial(branch, 1), *values[1:])  # type: ignore[no-any-return]
    return list(map(partial(_chosen, values[0]), branch(0, *values[1:]), branch(1, *values[1:])))


def _scan(batch: Batch, call: Loop, operands: Values) -> Values:
    state, (rows, of_rows), (fixed, of_fixed) = _loop_operands(batch, call, operands)
    flags, n = [*[True] * len(state), *of_rows, *of_fixed], call.carried

    def step(*groups: Values) -> tuple[Values, Values]:
        given = [x for group in groups for x in group]
        made = mapped(lambda *x: call.inlined(0, x), batch.size, given, flags)
        return made[:n], made[n:]

    rows = [moveaxis(x, 0, 1) if own else x for x, own in zip(rows, of_rows, strict=True)]
    last, stacked = repeated(step, state, rows, fixed, call.steps, call.reverse)
    return [*last, *(moveaxis(x, 1, 0) for x in stacked)]


def _while_loop(batch: Batch, call: Loop, operands: Values) -> Values:
    """Goes on while any example does. One that has stopped repeats a step of one that has not."""
    state, _, (fixed, of_fixed) = _loop_operands(batch, call, operands)
    flags = [*[True] * len(state), *of_fixed]

    def step(now: Values, _: Values, shared: Values) -> tuple[Values, Values]:
        active = now[1]
        # Its own state might be out of range as an index.
        source = where(active, arange(batch.size), reductions.argmax(active))
        pairs = zip([*now[1:], *shared], flags, strict=True)
        given = [moves.gather(x, [source]) if own else x for x, own in pairs]
        made = mapped(lambda *x: call.inlined(0, x), batch.size, given, flags)
        kept = list(map(partial(_chosen, active), made, now[1:]))
        return [reductions.max(kept[0]), *kept], ()

    if not batch.size:
        return state  # type: ignore[no-any-return]
    return repeated(step, [reductions.max(state[0]), *state], (), fixed, None)[0][1:]


def _loop_operands(batch: Batch, call: Loop, operands: Values) -> tuple[Any, Any, Any]:
    state, rows, invariants = call.parts(operands)
    return list(map(batch.whole, state)), batch.unwrapped(rows), batch.unwrapped(invariants)


def _chosen(tests: Value, a: Value, b: Value) -> Value:
    return where(views.reshape(tests, (*tests.shape, *[1] * (a.ndim - 1))), a, b)


def _aligned(batch: Batch, operands: Values) -> list[Value]:
    """Returns values that broadcast as `operands` do, behind the batch's axis."""
    rank = max(x.ndim for x in operands)
    return [batch.whole(x, rank) if batch.holds(x) else x for x in operands]


def _elementwise(batch: Batch, primitive: Primitive, *operands: Value, **params: Any) -> Value:
    return bind(primitive, *_aligned(batch, operands), **params)


# Turns a parameter for one example into that for a batch of n.
_SHIFTED: dict[str, Callable[[int, Any], Any]] = {
    "axis": lambda n, axis: axis + 1,
    "axes": lambda n, axes: tuple(d + 1 for d in axes),
    "shape": lambda n, shape: (n, *shape),
    "spans": lambda n, spans: (views.Span(0, n), *spans),
    "starts": lambda n, starts: (0, *starts),
    "widths": lambda n, widths: ((0, 0), *widths),
    "windows": lambda n, windows: tuple(x._replace(axis=x.axis + 1) for x in windows),
}


def _shifted(batch: Batch, primitive: Primitive, *operands: Value, **params: Any) -> Value:
    """The rule of a primitive that leaves alone an axis that its parameters do not name."""
    moved = {name: _SHIFTED[name](batch.size, x) for name, x in params.items() if name in _SHIFTED}
    return bind(primitive, *map(batch.whole, operands), **params | moved)


def _product(batch: Batch, primitive: Primitive, a: Value, b: Value, subscripts: str) -> Value:
    (values, flags), (left, right, result) = batch.unwrapped((a, b)), labels_of(subscripts)
    own = next(x for x in ascii_letters if x not in subscripts)
    whole = f"{own * flags[0]}{left},{own * flags[1]}{right}->{own}{result}"
    return bind(primitive, *values, subscripts=whole)


def _with_examples(batch: Batch, indices: Values) -> list[Value]:
    """Returns indices that start with the example's."""
    return _aligned(batch, [Batched(batch, arange(batch.size)), *indices])


def _gather(batch: Batch, primitive: Primitive, x: Value, *indices: Value, axis: int) -> Value:
    if not any(map(batch.holds, indices)):
        return bind(primitive, batch.whole(x), *indices, axis=axis + 1)
    places = _with_examples(batch, indices)
    if batch.holds(x):
        found = bind(primitive, moveaxis(batch.whole(x), 0, axis), *places, axis=axis)
    else:
        found = bind(primitive, x, *places[1:], axis=axis)
    return moveaxis(found, axis, 0)


def _scatter(batch: Batch, primitive: Primitive, *operands: Value, axis: int, **rest: Any) -> Value:
    arrays, indices = map(batch.whole, operands[:2]), operands[2:]
    if not any(map(batch.holds, indices)):
        return bind(primitive, *arrays, *indices, axis=axis + 1, **rest)
    given = *(moveaxis(x, 0, axis) for x in arrays), *_with_examples(batch, indices)
    return moveaxis(bind(primitive, *given, axis=axis, **rest), axis, 0)


_RULES: dict[Primitive | Kind, Callable[..., Value]] = {
    Kind.ELEMENTWISE: _elementwise,
    Kind.REDUCTION: _shifted,
    **dict.fromkeys((views.RESHAPE, views.SLICE, views.WINDOWS, CHECK), _shifted),
    **dict.fromkeys((moves.PAD, moves.CONCATENATE, UPDATE_SLICE, ARGSORT), _shifted),
    **dict.fromkeys((reductions.CUMSUM, reductions.CUMPROD, reductions.OVERLAP_ADD), _shifted),
    views.TRANSPOSE: lambda batch, _, x, axes: views.transpose(
        x.value, (0, *(d + 1 for d in axes))
    ),
    views.BROADCAST: lambda batch, _, x, shape: views.broadcast_to(
        batch.whole(x, len(shape)), (batch.size, *shape)
    ),
    PRODUCT: _product,
    moves.GATHER: _gather,
    moves.SCATTER: _scatter,
}

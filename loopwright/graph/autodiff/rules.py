"""The derivative of each primitive, forwards and backwards.

Rules are written with the public operators, so they serve arrays, nodes and tracers alike, and
derivatives of derivatives come free. Where a function has a kink, both sides count equally.
Elementwise primitives get their rules from the table in `ir.functions`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Primitive, Shape, Value, bind, is_symbolic
from loopwright.graph.ir.tracers import Tangents
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops import reductions as r
from loopwright.graph.ops import views as v
from loopwright.graph.ops.derived import expand_dims, flip, full, sign, slice_along
from loopwright.graph.ops.moves import (
    CONCATENATE,
    GATHER,
    PAD,
    SCATTER,
    gather,
    pad,
    scatter,
    shifted,
)
from loopwright.graph.ops.pointwise import working
from loopwright.graph.ops.products import PRODUCT, labels_of
from loopwright.graph.ops.sizes import CHECK, arange
from loopwright.graph.ops.updates import UPDATE_SLICE, spans_of
from loopwright.ir.functions import Partial

_SHORT_SUM = 256


class Rule(NamedTuple):
    """A primitive's derivatives. Each function ends with `(result, *operands, **params)`."""

    forward: Callable[..., Any]  # (tangents, ...) gives the tangent of the result
    backward: Callable[..., Any]  # (n, g, ...) gives the cotangent of operand n
    add_into: Callable[..., None] | None = None  # (total, g, ...) adds that in place, in NumPy


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


def or_zeros(seeds: Tangents, values: Sequence[Value]) -> list[Value]:
    """Returns the tangents or cotangents of `values`, with zeros in place of None."""
    return [zeros_like(x) if seed is None else seed for seed, x in zip(seeds, values, strict=True)]


def _total(terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def _summed_to(g: Any, shape: Shape) -> Any:
    """Sums `g` over the axes along which an operand of `shape` was broadcast."""
    if g.shape == shape:
        return g
    axes = _broadcast_axes(g.shape, shape)
    # Eager code does this for every bias. NumPy adds row by row, so a long sum would drift.
    if type(g) is np.ndarray and g.itemsize > 2 and g.size <= _SHORT_SUM * math.prod(shape):
        return np.add.reduce(g, axes, keepdims=True).reshape(shape)
    return v.reshape(bind(r.SUM, g, axes=axes), shape)


def _spread_evenly(g: Value, x: Value, axes: tuple[int, ...]) -> Value:
    return v.broadcast_to(p.divide(g, math.prod(x.shape[d] for d in axes)), x.shape)


@functools.lru_cache(1024)
def _broadcast_axes(shape: Shape, old: Shape) -> tuple[int, ...]:
    added = len(shape) - len(old)
    return tuple(d for d, n in enumerate(shape) if d < added or old[d - added] != n)


# What the partial derivatives in `ir.functions` call.
_MATH = SimpleNamespace(
    **p.BY_NAME,
    where=p.where,
    times_sign=lambda g, x: g * sign(x),
    comparable=lambda a, b: (a, b),  # a multiply-add never spans two nodes
    known=lambda x: x if type(x) is np.ndarray else None,
)


def _pointwise(*partials: Partial | None) -> Rule:
    """Returns the rule of an elementwise primitive, given its partial by each operand."""

    def forward(tangents: Tangents, out: Value, *operands: Value, **_: Any) -> Value:
        pairs = ((f, t) for f, t in zip(partials, tangents, strict=True) if f and t is not None)
        total = _total(f(_MATH, t, out, *operands) for f, t in pairs)
        return v.broadcast_to(p.cast(total, out.dtype), out.shape)

    def backward(n: int, g: Value, out: Value, *operands: Value, **_: Any) -> Any:
        own = _summed_to(partials[n](_MATH, g, out, *operands), operands[n].shape)  # type: ignore[misc]
        return own if own.dtype == operands[n].dtype else p.cast(own, operands[n].dtype)

    return Rule(forward, backward)


def _linear(primitive: Primitive, transposed: Callable[..., Any]) -> Rule:
    """Returns the rule of a linear primitive. `transposed` takes `(g, *operands, **params)`."""
    return Rule(
        lambda tangents, out, x, *rest, **params: bind(primitive, tangents[0], *rest, **params),
        lambda n, g, out, *operands, **params: transposed(g, *operands, **params),
    )


def _weighted(weights: Callable[..., Any]) -> Rule:
    """Returns the rule of a reduction whose partial derivatives are `weights(result, x, axes)`."""
    return Rule(
        lambda tangents, out, x, axes: r.sum(tangents[0] * weights(out, x, axes), axes, True),
        lambda n, g, out, x, axes: g * weights(out, x, axes),
    )


def _ties(out: Value, x: Value, axes: Sequence[int]) -> Value:
    """Shares a weight of 1 among the elements that equal the maximum or minimum `out`.

    The comparison is exact: a multiply-add never spans two nodes, so `x` has the same bits twice.
    """
    wins = p.cast(p.equal(x, out), working(x.dtype))
    return p.cast(p.divide(wins, r.sum(wins, axes, True)), x.dtype)


def _others(out: Value, x: Value, axes: Sequence[int]) -> Value:
    """Returns for each element the product of the others. It never divides, as any may be zero."""
    order = [*(d for d in range(x.ndim) if d not in axes), *axes]
    moved = v.transpose(x, order)
    rows = v.reshape(moved, (out.size, math.prod(x.shape[d] for d in axes)))
    before, after = (r.cumprod(shifted(y, 1, 1, 1), 1) for y in (rows, flip(rows, 1)))
    return v.transpose(v.reshape(p.multiply(before, flip(after, 1)), moved.shape), v.inverse(order))


def _recurrence(a: Any, b: Any, axis: int) -> Any:
    """Solves y[i] = a[i] * y[i - 1] + b[i] by recursive doubling, in log2(n) steps."""
    if is_symbolic(a.shape[axis]):
        raise LoopwrightError(f"cumprod has no derivative along the symbolic size {a.shape[axis]}.")
    for reach in (1 << n for n in range(max(a.shape[axis] - 1, 0).bit_length())):
        earlier = slice_along(b, axis, 0, -reach)
        terms = p.multiply(slice_along(a, axis, reach, a.shape[axis]), earlier)
        b = b + pad(terms, [(reach * (d == axis), 0) for d in range(a.ndim)])
        a = a * shifted(a, axis, reach, 1)
    return b


def _cumprod_forward(tangents: Any, out: Value, x: Value, axis: int) -> Any:
    return _recurrence(x, tangents[0] * shifted(out, axis, 1, 1), axis)


def _cumprod_backward(n: int, g: Value, out: Value, x: Value, axis: int) -> Any:
    later = _recurrence(shifted(flip(x, axis), axis, 1, 1), flip(g, axis), axis)
    return p.multiply(flip(later, axis), shifted(out, axis, 1, 1))


def _unslice(g: Value, x: Value, spans: Sequence[v.Span]) -> Value:
    if g.size == 0:
        return zeros_like(x)
    widths = []
    for d, own in enumerate(spans):
        if own.length != 1 and own.step < 0:
            g, own = flip(g, d), v.Span(own.last, own.length, -own.step)
        if own.length != 1 and own.step > 1:
            gaps = [(0, (own.step - 1) * (n == d + 1)) for n in range(g.ndim + 1)]
            spaced = pad(expand_dims(g, d + 1), gaps)
            g = v.reshape(spaced, (*g.shape[:d], own.length * own.step, *g.shape[d + 1 :]))
        widths.append((own.start, x.shape[d] - own.start - g.shape[d]))
    return pad(g, widths)


def _add_into_slice(total: Array, g: Array, x: Array, spans: Sequence[v.Span]) -> None:
    total[v.as_slices(spans)] += g


def _add_into_gathered(total: Array, g: Array, x: Array, *indices: Array, axis: int) -> None:
    np.add.at(total, (*[slice(None)] * axis, *indices), g)  # type: ignore[arg-type]


def _concatenate_forward(tangents: Tangents, out: Value, *parts: Value, axis: int) -> Value:
    filled = or_zeros(tangents, parts)
    return bind(CONCATENATE, *filled, axis=axis)


def _concatenate_backward(n: int, g: Value, out: Value, *parts: Value, axis: int) -> Value:
    start = sum(x.shape[axis] for x in parts[:n])
    return v.sliced(g, [v.Span(start * (d == axis), x) for d, x in enumerate(parts[n].shape)])


def _product_forward(tangents: Tangents, out: Value, a: Value, b: Value, subscripts: str) -> Any:
    pairs = ((tangents[0], b), (a, tangents[1]))
    return _total(
        bind(PRODUCT, x, y, subscripts=subscripts)
        for x, y in pairs
        if x is not None and y is not None
    )


def _product_backward(n: int, g: Value, out: Value, a: Value, b: Value, subscripts: str) -> Value:
    operands = (a, g) if n else (g, b)
    return bind(PRODUCT, *operands, subscripts=_adjoint_subscripts(subscripts)[n])


@functools.lru_cache(1024)
def _adjoint_subscripts(subscripts: str) -> tuple[str, str]:
    left, right, result = labels_of(subscripts)
    return f"{result},{right}->{left}", f"{left},{result}->{right}"


def _scatter_weights(
    out: Value, x: Value, new: Value, *indices: Value, axis: int, combine: str | None
) -> tuple[Any, Any]:
    """Returns the derivatives by the old elements and by the updates, as numbers or bool masks."""
    if combine == "add":
        return True, True
    if combine == "multiply":
        raise LoopwrightError("a scatter that multiplies has no derivative.")
    if combine is None:  # only the last update of each place counts
        extents, after = x.shape[axis : axis + len(indices)], x.ndim - axis - len(indices)
        places = new.shape[axis : new.ndim - after]
        turns = v.reshape(arange(math.prod(places)), places)
        last = scatter(full(extents, -1), indices, turns)
        masks = p.equal(last, -1), p.equal(gather(last, indices), turns)
        kept, won = (v.reshape(mask, (*mask.shape, *[1] * after)) for mask in masks)
        return kept, won
    pairs = (x, out), (new, gather(out, indices, axis))
    kept, won = (p.cast(p.equal(*pair), working(x.dtype)) for pair in pairs)
    ties = scatter(kept, indices, won, axis, "add")
    shares = p.divide(kept, ties), p.divide(won, gather(ties, indices, axis))
    return p.cast(shares[0], x.dtype), p.cast(shares[1], x.dtype)


def _scaled(g: Value, weight: Any) -> Value:
    if weight is True:
        return g
    return p.where(weight, g, 0) if weight.dtype.kind == "b" else p.multiply(g, weight)


def _scatter_forward(tangents: Tangents, out: Value, *operands: Value, **params: Any) -> Value:
    triples = zip(tangents, operands, _scatter_weights(out, *operands, **params), strict=False)
    old, new = (zeros_like(x) if t is None else _scaled(t, weight) for t, x, weight in triples)
    return scatter(old, operands[2:], new, params["axis"], "add")


def _scatter_backward(n: int, g: Value, out: Value, *operands: Value, **params: Any) -> Value:
    own = gather(g, operands[2:], params["axis"]) if n else g
    return _scaled(own, _scatter_weights(out, *operands, **params)[n])


def _update_forward(tangents: Tangents, out: Value, *operands: Value, starts: Any) -> Value:
    return bind(UPDATE_SLICE, *or_zeros(tangents, operands), starts=starts)


def _update_backward(n: int, g: Value, out: Value, x: Value, new: Value, starts: Any) -> Value:
    if n:
        return v.sliced(g, spans_of(new, starts))
    return bind(UPDATE_SLICE, g, zeros_like(new), starts=starts)


class _Rules(dict[Primitive, Rule | None]):
    def __missing__(self, primitive: Primitive) -> NoReturn:
        raise LoopwrightError(f"{primitive} has no derivative.")


RULES = _Rules()
"""None marks a step function, whose derivative is zero wherever it has one."""

RULES |= {
    **{
        f.primitive: _pointwise(*f.function.partials) if f.function.partials else None
        for f in p.BY_NAME.values()
    },
    p.CAST: _pointwise(lambda xp, g, out, x: g),
    p.WHERE: _pointwise(
        None,
        lambda xp, g, out, c, a, b: p.where(c, g, 0),
        lambda xp, g, out, c, a, b: p.where(c, 0, g),
    ),
    CHECK: _linear(CHECK, lambda g, x, conditions: bind(CHECK, g, conditions=conditions)),
    v.RESHAPE: _linear(v.RESHAPE, lambda g, x, shape: v.reshape(g, x.shape)),
    v.TRANSPOSE: _linear(v.TRANSPOSE, lambda g, x, axes: v.transpose(g, v.inverse(axes))),
    v.BROADCAST: _linear(v.BROADCAST, lambda g, x, shape: _summed_to(g, x.shape)),
    v.SLICE: _linear(v.SLICE, _unslice)._replace(add_into=_add_into_slice),
    v.WINDOWS: _linear(
        v.WINDOWS, lambda g, x, windows: bind(r.OVERLAP_ADD, g, windows=windows, shape=x.shape)
    ),
    r.OVERLAP_ADD: _linear(
        r.OVERLAP_ADD, lambda g, x, windows, shape: bind(v.WINDOWS, g, windows=windows)
    ),
    PAD: Rule(
        lambda tangents, out, x, widths, value: pad(tangents[0], widths),
        lambda n, g, out, x, widths, value: pad(g, [(-a, -b) for a, b in widths]),
    ),
    CONCATENATE: Rule(_concatenate_forward, _concatenate_backward),
    GATHER: _linear(
        GATHER, lambda g, x, *indices, axis: scatter(zeros_like(x), indices, g, axis, "add")
    )._replace(add_into=_add_into_gathered),
    SCATTER: Rule(_scatter_forward, _scatter_backward),
    UPDATE_SLICE: Rule(_update_forward, _update_backward),
    r.SUM: _linear(r.SUM, lambda g, x, axes: v.broadcast_to(g, x.shape)),
    r.CENTER: _linear(r.CENTER, _spread_evenly),
    r.PROD: _weighted(_others),
    r.MAX: _weighted(_ties),
    r.MIN: _weighted(_ties),
    r.CUMSUM: _linear(r.CUMSUM, lambda g, x, axis: flip(r.cumsum(flip(g, axis), axis), axis)),
    r.CUMPROD: Rule(_cumprod_forward, _cumprod_backward),
    PRODUCT: Rule(_product_forward, _product_backward),
}

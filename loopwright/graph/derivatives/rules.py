"""The derivative of each primitive, forwards and backwards.

Rules are written with the public builders, so they serve arrays, nodes and other tracers alike, and
derivatives of derivatives come free. Where a function has a kink, both sides count equally.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.composites.arithmetic import cumprod, sign
from loopwright.graph.composites.shapes import expand_dims, flip, full, pad, slice_along
from loopwright.graph.node import Array, Primitive, Shape, Value, bind
from loopwright.graph.primitives import pointwise as p
from loopwright.graph.primitives import reductions as r
from loopwright.graph.primitives import views as v
from loopwright.graph.primitives.moves import CONCATENATE, GATHER, PAD, SCATTER, gather, scatter
from loopwright.graph.primitives.products import PRODUCT, labels_of

Tangents = Sequence[Value | None]
"""One for each operand, where None stands for zero."""


class Rule(NamedTuple):
    """Both functions then take the result, the operands, and the parameters by name."""

    forward: Callable[..., Any]  # from the tangents to that of the result
    backward: Callable[..., Any]  # from an operand's position and the result's cotangent to its own
    add_into: Callable[..., None] | None = None  # in NumPy: (total, g, ...) touches only g's places


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


def _total(terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def _summed_to(g: Any, shape: Shape) -> Any:
    """Undoes broadcasting."""
    if g.shape == shape:
        return g
    axes = _broadcast_axes(g.shape, shape)
    if type(g) is np.ndarray and g.itemsize > 2:  # eager code does this for every bias
        return np.add.reduce(g, axes, keepdims=True).reshape(shape)
    return v.reshape(bind(r.SUM, g, axes=axes), shape)


@functools.lru_cache(1024)
def _broadcast_axes(shape: Shape, old: Shape) -> tuple[int, ...]:
    added = len(shape) - len(old)
    return tuple(d for d, n in enumerate(shape) if d < added or old[d - added] != n)


def _pointwise(*partials: Callable[..., Any] | None) -> Rule:
    """Each partial takes (g, result, *operands), and gives g times that derivative."""

    def forward(tangents: Tangents, out: Value, *operands: Value, **_: Any) -> Value:
        pairs = ((f, t) for f, t in zip(partials, tangents, strict=True) if f and t is not None)
        total = _total(f(t, out, *operands) for f, t in pairs)
        return v.broadcast_to(p.cast(total, out.dtype), out.shape)

    def backward(n: int, g: Value, out: Value, *operands: Value, **_: Any) -> Any:
        own = _summed_to(partials[n](g, out, *operands), operands[n].shape)  # type: ignore[misc]
        return own if own.dtype == operands[n].dtype else p.cast(own, operands[n].dtype)

    return Rule(forward, backward)


def _same(g: Value, *_: Value) -> Value:
    return g


def _share(g: Any, wins: Any, a: Value, b: Value) -> Value:
    return p.where(wins, g, p.where(p.equal(a, b), g * 0.5, 0))


def _by_base(g: Any, out: Value, a: Any, b: Any) -> Any:
    """x ** 0 is flat, even at 0."""
    if type(b) is np.ndarray and not b.ndim and b == 2:
        return g * b * a
    return g * b * a ** p.where(p.equal(b, 0), 1, b - 1)


def _linear(primitive: Primitive, transposed: Callable[..., Any]) -> Rule:
    """For one that is linear in its first operand. `transposed` takes (g, *operands, **params)."""
    return Rule(
        lambda tangents, out, x, *rest, **params: bind(primitive, tangents[0], *rest, **params),
        lambda n, g, out, *operands, **params: transposed(g, *operands, **params),
    )


def _weighted(weights: Callable[..., Any]) -> Rule:
    """For a reduction whose derivative by each element is `weights(result, x, axes)`."""
    return Rule(
        lambda tangents, out, x, axes: r.sum(tangents[0] * weights(out, x, axes), axes, True),
        lambda n, g, out, x, axes: g * weights(out, x, axes),
    )


def _ties(out: Value, x: Value, axes: Sequence[int]) -> Value:
    wins = p.cast(p.equal(x, out), x.dtype)
    return p.divide(wins, r.sum(wins, axes, True))


def _others(out: Value, x: Value, axes: Sequence[int]) -> Value:
    """The product of all the other elements. It divides by none, as any may be zero."""
    order = [*(d for d in range(x.ndim) if d not in axes), *axes]
    moved = v.transpose(x, order)
    rows = v.reshape(moved, (out.size, math.prod(x.shape[d] for d in axes)))
    before, after = (cumprod(pad(y, [(0, 0), (1, -1)], value=1)) for y in (rows, flip(rows, 1)))
    return v.transpose(v.reshape(p.multiply(before, flip(after, 1)), moved.shape), v.inverse(order))


def _unslice(g: Value, x: Value, ranges: Sequence[range]) -> Value:
    if not g.size:
        return zeros_like(x)
    widths = []
    for d, own in enumerate(ranges):
        if len(own) > 1 and own.step < 0:
            g, own = flip(g, d), own[::-1]
        if len(own) > 1 and own.step > 1:
            gaps = [(0, (own.step - 1) * (n == d + 1)) for n in range(g.ndim + 1)]
            spaced = pad(expand_dims(g, d + 1), gaps)
            g = v.reshape(spaced, (*g.shape[:d], len(own) * own.step, *g.shape[d + 1 :]))
        widths.append((own.start, x.shape[d] - own.start - g.shape[d]))
    return pad(g, widths)


def _add_into_slice(total: Array, g: Array, x: Array, ranges: Sequence[range]) -> None:
    total[v.as_slices(ranges)] += g


def _add_into_gathered(total: Array, g: Array, x: Array, *indices: Array, axis: int) -> None:
    np.add.at(total, (*[slice(None)] * axis, *indices), g)  # type: ignore[arg-type]


def _concatenate_forward(tangents: Tangents, out: Value, *parts: Value, axis: int) -> Value:
    filled = (zeros_like(x) if t is None else t for t, x in zip(tangents, parts, strict=True))
    return bind(CONCATENATE, *filled, axis=axis)


def _concatenate_backward(n: int, g: Value, out: Value, *parts: Value, axis: int) -> Value:
    start = sum(x.shape[axis] for x in parts[:n])
    return slice_along(g, axis, start, start + parts[n].shape[axis])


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
    """The derivative by each old element and by each update. A bool is a 0 that drops a term."""
    if combine == "add":
        return True, True
    if combine == "multiply":
        raise LoopwrightError("a scatter that multiplies has no derivative.")
    if combine is None:  # only the last update of each place counts
        extents, after = x.shape[axis : axis + len(indices)], x.ndim - axis - len(indices)
        places = new.shape[axis : new.ndim - after]
        turns = np.arange(math.prod(places)).reshape(places)
        last = scatter(full(extents, -1), indices, turns)
        masks = p.equal(last, -1), p.equal(gather(last, indices), turns)
        kept, won = (v.reshape(mask, (*mask.shape, *[1] * after)) for mask in masks)
        return kept, won
    kept, won = (
        p.cast(p.equal(*y), x.dtype) for y in ((x, out), (new, gather(out, indices, axis)))
    )
    ties = scatter(kept, indices, won, axis, "add")
    return p.divide(kept, ties), p.divide(won, gather(ties, indices, axis))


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


_PARTIALS: dict[p.Pointwise, tuple[Callable[..., Any], ...]] = {
    p.add: (_same, _same),
    p.subtract: (_same, lambda g, out, a, b: -g),
    p.multiply: (lambda g, out, a, b: g * b, lambda g, out, a, b: g * a),
    p.divide: (lambda g, out, a, b: g / b, lambda g, out, a, b: -g * out / b),
    p.mod: (_same, lambda g, out, a, b: -g * p.floor_divide(a, b)),
    p.fmod: (_same, lambda g, out, a, b: -g * p.round((a - out) / b)),
    p.power: (
        _by_base,
        lambda g, out, a, b: g * out * p.log(p.where(p.equal(a, 0), 1, a)),
    ),
    p.maximum: (
        lambda g, out, a, b: _share(g, a > b, a, b),
        lambda g, out, a, b: _share(g, b > a, a, b),
    ),
    p.minimum: (
        lambda g, out, a, b: _share(g, a < b, a, b),
        lambda g, out, a, b: _share(g, b < a, a, b),
    ),
    p.arctan2: (
        lambda g, out, y, x: g * x / (x * x + y * y),
        lambda g, out, y, x: -g * y / (x * x + y * y),
    ),
    p.copy: (_same,),
    p.negative: (lambda g, out, x: -g,),
    p.abs: (lambda g, out, x: g * sign(x),),
    p.sqrt: (lambda g, out, x: g * 0.5 / out,),
    p.exp: (lambda g, out, x: g * out,),
    p.expm1: (lambda g, out, x: g * p.exp(x),),
    p.log: (lambda g, out, x: g / x,),
    p.log1p: (lambda g, out, x: g / (1 + x),),
    p.tanh: (lambda g, out, x: g * (1 - out * out),),
    p.sigmoid: (lambda g, out, x: g * (out * (1 - out)),),
    p.erf: (lambda g, out, x: g * (2 / math.sqrt(math.pi)) * p.exp(-x * x),),
    p.sin: (lambda g, out, x: g * p.cos(x),),
    p.cos: (lambda g, out, x: -g * p.sin(x),),
}

RULES: dict[Primitive, Rule] = {
    **{function.primitive: _pointwise(*partials) for function, partials in _PARTIALS.items()},
    p.CAST: _pointwise(_same),
    p.WHERE: _pointwise(
        None, lambda g, out, c, a, b: p.where(c, g, 0), lambda g, out, c, a, b: p.where(c, 0, g)
    ),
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
    r.SUM: _linear(r.SUM, lambda g, x, axes: v.broadcast_to(g, x.shape)),
    r.PROD: _weighted(_others),
    r.MAX: _weighted(_ties),
    r.MIN: _weighted(_ties),
    r.CUMSUM: _linear(r.CUMSUM, lambda g, x, axis: flip(r.cumsum(flip(g, axis), axis), axis)),
    PRODUCT: Rule(_product_forward, _product_backward),
}

STEPS = frozenset(f.primitive for f in (p.floor, p.ceil, p.round, p.trunc, p.floor_divide))
"""Their derivative is zero wherever there is one, as is that of whatever gives integers."""

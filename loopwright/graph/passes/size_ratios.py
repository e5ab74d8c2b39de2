"""Works out the sizes that a model computes in floats, where rounding cannot change them.

    cast(ceil(cast(height, float32) / 7), int64)  ->  (height + 6) // 7

That holds while the numerators fit the float's precision, which becomes an assumption.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.graph.ir.node import CONSTANT, Array, Node, Primitive, Value, is_symbolic
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.moves import GATHER
from loopwright.graph.ops.sizes import of_sizes
from loopwright.graph.ops.views import reshape
from loopwright.graph.passes.size_arithmetic import MOST_DEPTH, MOST_ENTRIES, entries, moved
from loopwright.ir import sizes
from loopwright.ir.dag import postorder
from loopwright.ir.sizes import Condition, Dim

_FINEST = 1 << 16  # the largest denominator to work with. That of float32(0.6) is 2**23
_HEADROOM = 64  # how many times its likely value a numerator must be able to reach


@dataclass(frozen=True)
class _Ratio:
    """A float that stands for `top / bottom`, with a positive `bottom`."""

    top: Dim
    bottom: Dim = 1
    roundings: int = 0  # how often it was rounded. That happens only if the ratio is not whole
    needs: tuple[Condition, ...] = ()

    @property
    def is_whole(self) -> bool:
        return self.bottom == 1 and not self.roundings


def _sum(a: _Ratio, b: _Ratio) -> _Ratio | None:
    if (a.roundings and not b.is_whole) or (b.roundings and not a.is_whole):
        return None
    roundings = a.roundings + b.roundings
    top = a.top * b.bottom + b.top * a.bottom
    return _Ratio(top, a.bottom * b.bottom, roundings + bool(roundings))


def _negative(a: _Ratio) -> _Ratio:
    return _Ratio(-a.top, a.bottom, a.roundings)


def _product(a: _Ratio, b: _Ratio) -> _Ratio | None:
    return None if a.roundings or b.roundings else _Ratio(a.top * b.top, a.bottom * b.bottom)


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio | None:
    if a.roundings or b.roundings or sizes.estimate(b.top) < 1:
        return None
    top, bottom, is_positive = a.top * b.bottom, a.bottom * b.top, b.top > 0
    needs = (is_positive,) if isinstance(is_positive, Condition) else ()
    if (whole := sizes.divided(top, bottom)) is not None:
        return _Ratio(whole, needs=needs)
    is_exact = isinstance(bottom, int) and bottom.bit_count() == 1
    return _Ratio(top, bottom, int(not is_exact), needs)


def _truncated(a: _Ratio) -> _Ratio:
    return _Ratio(sizes.maximum(a.top, 0) // a.bottom - sizes.maximum(-a.top, 0) // a.bottom)


def _on_wholes(function: Callable[[Dim, Dim], Dim]) -> Callable[..., _Ratio | None]:
    return lambda a, b: _Ratio(function(a.top, b.top)) if a.is_whole and b.is_whole else None


_RULES: Mapping[Primitive, Callable[..., _Ratio | None]] = {
    p.add.primitive: _sum,
    p.subtract.primitive: lambda a, b: _sum(a, _negative(b)),
    p.negative.primitive: _negative,
    p.multiply.primitive: _product,
    p.divide.primitive: _quotient,
    p.floor.primitive: lambda a: _Ratio(a.top // a.bottom),
    p.ceil.primitive: lambda a: _Ratio((a.top + a.bottom - 1) // a.bottom),
    p.trunc.primitive: _truncated,
    p.minimum.primitive: _on_wholes(sizes.minimum),
    p.maximum.primitive: _on_wholes(sizes.maximum),
    p.CAST: lambda a: None if a.roundings else a,
}


def rounded_sizes(x: Value, assume: Callable[[Condition], None]) -> Value:
    """Returns `x` as a node of sizes if it casts such floats to integers, and else as it is."""
    if not isinstance(x, Node) or x.primitive is not p.CAST or x.dtype not in (np.int32, np.int64):
        return x
    if not _is_small_float(x.operands[0]):
        return x
    ratios = _ratios(x.operands[0]).ravel().tolist()
    if None in ratios:
        return x
    wholes = [_truncated(own).top for own in ratios]
    if any(abs(sizes.estimate(n)) > np.iinfo(x.dtype).max for n in wholes):
        return x
    for condition in (condition for own in ratios for condition in own.needs):
        assume(condition)
    return p.cast(reshape(of_sizes(wholes), x.shape), x.dtype)


def known_floats(x: Value) -> list[float | None]:
    """Returns the elements of a small array of floats, with None for those that a run decides."""
    if isinstance(x, np.ndarray):
        return x.ravel().tolist()
    if not isinstance(x, Node) or not _is_small_float(x):
        return [None] * x.size
    return [
        own.top / own.bottom
        if own and not (own.roundings or own.needs or is_symbolic((own.top, own.bottom)))
        else None
        for own in _ratios(x).ravel().tolist()
    ]


def _is_small_float(x: Node) -> bool:
    is_wide = x.dtype in (np.float32, np.float64)
    return is_wide and not is_symbolic(x.shape) and x.size <= MOST_ENTRIES


def _ratios(x: Node) -> Array:
    """Returns a ratio or None for each element."""
    found: dict[Node, Array] = {}

    def operands(node: Node) -> tuple[Node, ...]:
        floats = node.operands[:1] if node.primitive is GATHER else node.operands
        is_open = node.depth > x.depth - MOST_DEPTH and all(map(_is_small_float, floats))
        return floats if is_open else ()

    for node in postorder([x], operands):
        made = _ratios_of(node, [found[y] for y in operands(node)])
        found[node] = (
            np.full(node.shape, None, object) if made is None else np.asarray(made, object)
        )
    return found[x]


def _ratios_of(node: Node, operands: list[Array]) -> Any:
    def constant(value: float) -> _Ratio | None:
        return _Ratio(*value.as_integer_ratio()) if math.isfinite(value) else None

    def applied(*given: _Ratio | None) -> _Ratio | None:
        if any(x is None or (isinstance(x.bottom, int) and x.bottom > _FINEST) for x in given):
            return None
        return _bounded(_RULES[node.primitive](*given), given, node.dtype)

    if node.primitive is CONSTANT:
        return np.frompyfunc(constant, 1, 1)(node.params["array"].astype(object))
    if node.primitive is p.CAST and node.operands[0].dtype.kind == "i":
        convert = lambda n: None if n is None else _bounded(_Ratio(n), (), node.dtype)  # noqa: E731
        return np.frompyfunc(convert, 1, 1)(entries(node.operands[0]))
    if operands and node.primitive in _RULES:
        return np.frompyfunc(applied, len(operands), 1)(*operands)
    return moved(node, operands) if operands else None


def _bounded(made: _Ratio | None, given: Any, dtype: np.dtype[Any]) -> _Ratio | None:
    """Adds what the operands need, and that the numerator fits. None if it is unlikely to.

    A ratio that is not whole is at least `1 / bottom` from any integer. Its rounding errors must
    add up to less than that, so each further rounding halves the limit.
    """
    if made is None:
        return None
    limit = (2 << np.finfo(dtype).nmant) >> made.roundings
    if abs(sizes.estimate(made.top)) * (_HEADROOM if is_symbolic(made.top) else 1) > limit:
        return None
    fits = (x for x in (made.top <= limit, made.top >= -limit) if isinstance(x, Condition))
    needs = (*(x for own in given for x in own.needs), *made.needs, *fits)
    return _Ratio(made.top, made.bottom, made.roundings, tuple(dict.fromkeys(needs)))

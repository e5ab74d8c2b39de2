"""Works out the small integer arrays that a model computes from its shapes, as sizes.

    concatenate([take(shape, 0) * 2, [-1]])  ->  [2 * batch, -1]

An array of *entries* has an int or a `Size` for each element, or None where data decides it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.graph.ir.node import CONSTANT, Array, Node, Primitive, Value
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.moves import CONCATENATE, GATHER
from loopwright.graph.ops.reductions import PROD, SUM
from loopwright.graph.ops.sizes import SIZES, as_size, of_sizes
from loopwright.graph.ops.views import BROADCAST, RESHAPE, SLICE, TRANSPOSE, reshape
from loopwright.ir import sizes
from loopwright.ir.dag import postorder
from loopwright.ir.sizes import Condition, Dim

MOST_ENTRIES = 64
MOST_DEPTH = 16  # nodes to look back through. Results are folded as they come, so few are needed
_FARTHEST = 1 << 40  # data may say "to the end" with the largest int64, which no size can be
_MOVES = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, CONCATENATE)


def _decided(truth: Condition | bool) -> int | None:
    return None if isinstance(truth, Condition) else int(truth)


def _fmod(a: Dim, b: Dim) -> Dim | None:
    """The remainder with the sign of `a`."""
    if b == 0 or not sizes.is_nonnegative(b):
        return None
    return sizes.maximum(a, 0) % b - sizes.maximum(-a, 0) % b


def _on_bools(function: Callable[..., int]) -> Callable[..., int | None]:
    return lambda *bits: function(*bits) if all(x in (0, 1) for x in bits) else None


_ARITHMETIC: Mapping[Primitive, Callable[..., Dim | None]] = {
    p.add.primitive: operator.add,
    p.subtract.primitive: operator.sub,
    p.multiply.primitive: operator.mul,
    p.negative.primitive: operator.neg,
    p.abs.primitive: abs,
    p.floor_divide.primitive: sizes.floor_divide,
    p.mod.primitive: lambda a, b: None if b == 0 else a % b,
    p.fmod.primitive: _fmod,
    p.minimum.primitive: sizes.minimum,
    p.maximum.primitive: sizes.maximum,
    p.equal.primitive: lambda a, b: _decided(sizes.equal(a, b)),
    p.less.primitive: lambda a, b: _decided(a < b),
    p.less_equal.primitive: lambda a, b: _decided(a <= b),
    p.bitwise_and.primitive: _on_bools(operator.and_),
    p.bitwise_or.primitive: _on_bools(operator.or_),
}


def is_small_integer(x: Value) -> bool:
    """Whether `x` is an array of the kind that shapes are computed in."""
    is_wide = x.dtype.kind == "b" or (x.dtype.kind == "i" and x.dtype.itemsize >= 4)
    return is_wide and all(type(n) is int for n in x.shape) and x.size <= MOST_ENTRIES


def entries(x: Value) -> Array:
    """Returns the entries of a value of a fixed shape, as an array of objects."""
    if not isinstance(x, Node):
        return np.asarray(x).astype(object) if isinstance(x, np.ndarray) else _unknown(x)
    found: dict[Node, Array] = {}

    def operands(node: Node) -> tuple[Node, ...]:
        is_open = node.depth > x.depth - MOST_DEPTH and is_small_integer(node)
        return node.operands if is_open and all(map(is_small_integer, node.operands)) else ()

    for node in postorder([x], operands):
        is_leaf = len(operands(node)) < len(node.operands) or not is_small_integer(node)
        made = None if is_leaf else _entries_of(node, [found[y] for y in node.operands])
        found[node] = _unknown(node) if made is None else np.asarray(made, object)
    return found[x]


def folded(x: Value) -> Value:
    """Returns `x` as a constant or as one node of sizes, if it is a formula of sizes alone."""
    if not isinstance(x, Node) or not is_small_integer(x) or _is_folded(x):
        return x
    known = entries(x).ravel().tolist()
    if None in known:
        return x
    return p.cast(reshape(of_sizes(known), x.shape), x.dtype)


def read_sizes(x: Node, name: str, is_signed: bool = False) -> list[Dim]:
    """Returns a size for each integer of `x`: its entry, or else a new one that a run reads.

    Unless `is_signed`, a negative number in the data fails the run. `name` is for new sizes.
    """

    def read(value: Value) -> Dim:
        if not is_signed:
            return as_size(value, name)
        near = p.minimum(p.maximum(value, -_FARTHEST), _FARTHEST)
        return as_size(p.maximum(near, 0), name) - as_size(p.maximum(-near, 0), name)

    flat, known = reshape(p.cast(x, "int64"), -1), entries(x).ravel().tolist()
    return [read(flat[n]) if own is None else own for n, own in enumerate(known)]


def moved(node: Node, operands: list[Array]) -> Array | None:
    """Applies a node that only rearranges elements to arrays of objects. Any other gives None."""
    if node.primitive is GATHER:
        indices = [x.params["array"] for x in node.operands[1:] if x.primitive is CONSTANT]
        if len(indices) == len(node.operands) - 1:
            return _boxed(GATHER.evaluate(operands[0], *indices, **node.params))
    if node.primitive not in _MOVES or node.symbols:
        return None
    return _boxed(node.primitive.evaluate(*operands, **node.params))


def _is_folded(x: Node) -> bool:
    for primitive in (p.CAST, RESHAPE):
        x = x.operands[0] if x.primitive is primitive else x
    return x.primitive in (SIZES, CONSTANT)


def _unknown(x: Value) -> Array:
    return np.full(x.shape, None, object)


def _entries_of(node: Node, operands: list[Array]) -> Any:
    primitive, params = node.primitive, node.params
    if primitive is CONSTANT:
        return params["array"].astype(np.int64).astype(object)
    if primitive is SIZES:
        return np.fromiter(params["values"], object)
    if primitive in _MOVES or primitive is GATHER:
        return moved(node, operands)
    if primitive in (SUM, PROD) and None not in operands[0].ravel().tolist():
        reduce = np.sum if primitive is SUM else np.prod
        return _elementwise(lambda x: x, node, reduce(operands[0], params["axes"], keepdims=True))
    if primitive is p.WHERE:
        return _boxed(np.frompyfunc(lambda c, a, b: {0: b, 1: a}.get(c), 3, 1)(*operands))
    if primitive is p.CAST and node.dtype.kind == "b":
        return _elementwise(lambda x: _negated(_decided(sizes.equal(x, 0))), node, *operands)
    if primitive is p.CAST:
        return _elementwise(lambda x: x, node, *operands)
    if primitive is p.invert.primitive and node.dtype.kind == "b":
        return _elementwise(_negated, node, *operands)
    return (
        _elementwise(_ARITHMETIC[primitive], node, *operands) if primitive in _ARITHMETIC else None
    )


def _negated(bit: int | None) -> int | None:
    return None if bit is None else 1 - bit


def _elementwise(function: Callable[..., Any], node: Node, *operands: Array) -> Array:
    """Applies `function` to known entries. A number that would wrap around counts as unknown."""
    limit = 1 << 8 * node.dtype.itemsize - 1

    def entry(*given: Any) -> Any:
        made = None if None in given else function(*given)
        numbers = () if made is None else sizes.polynomial(made).values()
        return made if all(-limit <= n < limit for n in numbers) else None

    return _boxed(np.frompyfunc(entry, len(operands), 1)(*operands))


def _boxed(x: Any) -> Array:
    """NumPy gives the one element of a result that has no dimensions bare."""
    return x if isinstance(x, np.ndarray) else np.full((), x, object)

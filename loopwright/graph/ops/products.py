"""The one primitive for sums of products, and `einsum` and `matmul`, which come down to it."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from loopwright import ops
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Kind, Primitive, Shape, Type, Value, bind
from loopwright.graph.ops import reductions
from loopwright.graph.ops.moves import gather
from loopwright.graph.ops.pointwise import multiply, unified
from loopwright.graph.ops.views import reshape, transpose
from loopwright.ops._subscripts import parse

Labels = Sequence[Hashable]


def contract(a: Value, left: Labels, b: Value, right: Labels, result: Labels) -> Value:
    """The product, summed over the labels that are not in `result`. Each is in two of the three."""
    letters = dict(zip(dict.fromkeys([*left, *right]), string.ascii_letters, strict=False))
    first, second, last = ("".join(letters[x] for x in labels) for labels in (left, right, result))
    return bind(PRODUCT, a, b, subscripts=f"{first},{second}->{last}")


def labels_of(subscripts: str) -> list[str]:
    """Those of both operands and of the result."""
    return subscripts.replace("->", ",").split(",")


def _infer(a: Value, b: Value, subscripts: str) -> Type:
    left, right, result = labels_of(subscripts)
    extents = dict(zip(left + right, a.shape + b.shape, strict=True))
    if a.dtype != b.dtype or a.dtype.kind == "b" or a.shape != tuple(extents[x] for x in left):
        raise LoopwrightError(
            f"cannot multiply {a.dtype.name} of shape {a.shape} by {b.dtype.name} of shape "
            f"{b.shape} as {subscripts}."
        )
    return Type(tuple(extents[x] for x in result), a.dtype)


@lru_cache(4096)
def _as_matmul(subscripts: str, first: Shape, second: Shape) -> tuple[Any, ...]:
    """How to transpose and reshape each operand to a stack of matrices, and the result back."""
    left, right, result = labels_of(subscripts)
    extents = dict(zip(left + right, first + second, strict=True))
    batch = [x for x in result if x in left and x in right]
    rows, columns = ([x for x in result if x not in other] for other in (right, left))
    depth, made = [x for x in left if x not in result], [*batch, *rows, *columns]

    def stacked(labels: str, *groups: list[str]) -> tuple[list[int], list[int]]:
        order = [labels.index(x) for group in (batch, *groups) for x in group]
        return order, [math.prod(extents[x] for x in own) for own in (batch, *groups)[not batch :]]

    back = [extents[x] for x in made], [made.index(x) for x in result]
    return *stacked(left, rows, depth), *stacked(right, depth, columns), *back


# A matrix product and its two adjoints, with whether each operand is transposed.
_PLAIN = {"ab,bc->ac": (False, False), "ac,bc->ab": (False, True), "ab,ac->bc": (True, False)}


def _evaluate(a: Array, b: Array, subscripts: str) -> Any:
    if a.dtype.kind == "b":
        _infer(a, b, subscripts)
    if a.itemsize > 2 and (turns := _PLAIN.get(subscripts)):
        return (a.T if turns[0] else a) @ (b.T if turns[1] else b)
    left, first, right, second, shape, order = _as_matmul(subscripts, a.shape, b.shape)
    x, y = a.transpose(left).reshape(first), b.transpose(right).reshape(second)
    if a.itemsize == 2:
        wide = reductions.working(a.dtype)
        return (x.astype(wide) @ y.astype(wide)).astype(a.dtype).reshape(shape).transpose(order)
    return (x @ y).reshape(shape).transpose(order)


PRODUCT = Primitive(
    "product",
    Kind.CONTRACTION,
    _infer,
    _evaluate,
    lambda a, b, subscripts: ops.einsum(subscripts, a, b),
)


def matmul(a: Any, b: Any) -> Value:
    """`a @ b`: leading dimensions broadcast, and a vector gives the result no dimension."""
    x, y = unified((a, b))
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise LoopwrightError(f"cannot multiply matrices of the shapes {x.shape} and {y.shape}.")
    if x.ndim == y.ndim == 2:
        return bind(PRODUCT, x, y, subscripts="ab,bc->ac")
    rows, columns = "i" * (x.ndim > 1), "j" * (y.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", x, y)


class _Term(NamedTuple):
    value: Value
    labels: Labels


def einsum(subscripts: str, *operands: Any) -> Value:
    """NumPy's `einsum`. Three operands or more are contracted in pairs, in a cheap order."""
    values = unified(operands)
    inputs, output = parse(subscripts, values)
    extents: dict[Hashable, int] = {}
    for value, labels in zip(values, inputs, strict=True):
        for label, extent in zip(labels, value.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                shapes = " and ".join(str(x.shape) for x in values)
                raise LoopwrightError(f"the shapes {shapes} do not fit {subscripts!r}.")
    terms = [_plain(_Term(*pair), extents) for pair in zip(values, inputs, strict=True)]

    def kept(*group: int) -> list[Hashable]:
        needed = {*output, *(x for n, t in enumerate(terms) if n not in group for x in t.labels)}
        return [x for x in dict.fromkeys(x for n in group for x in terms[n].labels) if x in needed]

    for n, term in enumerate(terms):
        if alone := [d for d, x in enumerate(term.labels) if x not in kept(n)]:
            terms[n] = _Term(reductions.sum(term.value, alone), kept(n))
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(extents[x] for x in kept(*pair)))
        result = kept(i, j) if len(terms) > 2 else output
        terms[i] = _multiplied(terms[i], terms[j], result)
        del terms[j]
    return transpose(terms[0].value, [terms[0].labels.index(x) for x in output])


def _plain(term: _Term, extents: dict[Hashable, int]) -> _Term:
    """The term without the axes that it broadcasts along, and with each label once."""
    own = [(x, n) for x, n in zip(term.labels, term.value.shape, strict=True) if n == extents[x]]
    value, labels = reshape(term.value, [n for _, n in own]), [x for x, _ in own]
    if len(distinct := list(dict.fromkeys(labels))) == len(labels):
        return _Term(value, labels)
    grid = np.ix_(*(np.arange(extents[x]) for x in distinct))
    return _Term(gather(value, [grid[distinct.index(x)] for x in labels]), distinct)


def _multiplied(a: _Term, b: _Term, result: Labels) -> _Term:
    def spread(value: Value, labels: Labels) -> Value:
        moved = transpose(value, [labels.index(x) for x in result if x in labels])
        return reshape(moved, [value.shape[labels.index(x)] if x in labels else 1 for x in result])

    is_sum = not {*a.labels, *b.labels} <= {*result}
    return _Term(contract(*a, *b, result) if is_sum else multiply(spread(*a), spread(*b)), result)

"""The one primitive for sums of products, which `matmul`, `einsum` and `conv` all become."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from loopwright import ops
from loopwright.graph.ir.node import Array, Kind, Primitive, Shape, Type, Value, bind
from loopwright.graph.ops import reductions
from loopwright.graph.ops.moves import gather
from loopwright.graph.ops.pointwise import multiply, working
from loopwright.graph.ops.sizes import positions
from loopwright.graph.ops.views import reshape, transpose
from loopwright.ir.sizes import mismatch_error
from loopwright.ops.definitions.namespace import Labels, Term


def contract(a: Value, left: Labels, b: Value, right: Labels, result: Labels) -> Value:
    """Multiplies, and sums over the labels not in `result`. Each label must occur twice or more."""
    letters = dict(zip(dict.fromkeys([*left, *right]), string.ascii_letters, strict=False))
    first, second, last = ("".join(letters[x] for x in labels) for labels in (left, right, result))
    return bind(PRODUCT, a, b, subscripts=f"{first},{second}->{last}")


def labels_of(subscripts: str) -> list[str]:
    """Returns the labels of both operands and of the result."""
    return subscripts.replace("->", ",").split(",")


def _infer(a: Value, b: Value, subscripts: str) -> Type:
    left, right, result = labels_of(subscripts)
    extents = dict(zip(left + right, a.shape + b.shape, strict=True))
    if a.dtype != b.dtype or a.dtype.kind == "b" or a.shape != tuple(extents[x] for x in left):
        raise mismatch_error(
            f"cannot multiply {a.dtype.name} of shape {a.shape} by {b.dtype.name} of shape "
            f"{b.shape} as {subscripts}.",
            zip(a.shape, (extents[x] for x in left), strict=True),
        )
    return Type(tuple(extents[x] for x in result), a.dtype)


@lru_cache(4096)
def _as_matmul(subscripts: str, first: Shape, second: Shape) -> tuple[Any, ...]:
    """Returns how to transpose and reshape each operand to a stack of matrices, and back."""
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
        wide = working(a.dtype)
        return (x.astype(wide) @ y.astype(wide)).astype(a.dtype).reshape(shape).transpose(order)
    return (x @ y).reshape(shape).transpose(order)


PRODUCT = Primitive(
    "product",
    Kind.CONTRACTION,
    _infer,
    _evaluate,
    lambda a, b, subscripts: ops.einsum(subscripts, a, b),
)


def contract_terms(terms: Sequence[Term], result: Labels) -> Value:
    """Implements `Namespace.contract`, with the simplest primitives that will do."""
    if len(terms) == 1:
        value, labels = _diagonal(terms[0])
        if summed := [d for d, x in enumerate(labels) if x not in result]:
            value, labels = reductions.sum(value, summed), [x for x in labels if x in result]
        return transpose(value, [labels.index(x) for x in result])

    def spread(value: Value, labels: Labels) -> Value:
        moved = transpose(value, [labels.index(x) for x in result if x in labels])
        return reshape(moved, [value.shape[labels.index(x)] if x in labels else 1 for x in result])

    a, b = terms
    is_sum = not {*a.labels, *b.labels} <= {*result}
    return contract(*a, *b, result) if is_sum else multiply(spread(*a), spread(*b))


def _diagonal(term: Term) -> Term:
    """Returns the term with each label once, as "ii->i" does."""
    extents = dict(zip(term.labels, term.value.shape, strict=True))
    if len(extents) == len(term.labels):
        return term
    grid = dict(zip(extents, positions(tuple(extents.values())), strict=True))
    return Term(gather(term.value, [grid[x] for x in term.labels]), list(extents))

"""Sums of products: `matmul`, `dense` and `einsum`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

from loopwright.ops.definitions.arguments import described, require_rank
from loopwright.ops.definitions.extents import broadcast, mismatch, require_broadcasts, same
from loopwright.ops.definitions.namespace import Array, Extent, Labels, Namespace, Term, Value
from loopwright.ops.definitions.subscripts import parse

_SYMBOLIC_SIZE = 128  # what a symbolic extent counts as, in the choice of an order


def matmul(xp: Namespace, a: Array, b: Array) -> Value:
    """`a @ b`: leading dimensions broadcast, and a vector gives the result no dimension."""
    require_rank(a, 1, "(..., rows, depth) or (depth,)")
    require_rank(b, 1, "(..., depth, columns) or (depth,)")
    require_inner(a, -1, b, -min(b.ndim, 2))
    broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return einsum(xp, f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


def dense(xp: Namespace, x: Array, weight: Array, bias: Array | None = None) -> Value:
    """`x @ weight.T + bias`, for `x` of shape (..., in) and `weight` of shape (out, in)."""
    require_rank(x, 1, "(..., in)")
    require_rank(weight, 2, "(out, in)", most=2)
    require_inner(x, -1, weight, -1)
    x, weight, *biases = xp.promote([x, weight] if bias is None else [x, weight, bias])
    batch = range(x.ndim - 1)
    total = xp.contract([Term(x, [*batch, "k"]), Term(weight, "jk")], [*batch, "j"])
    if biases:
        require_broadcasts(biases[0], total.shape)
        total = xp.add(total, xp.cast(biases[0], total.dtype))
    return xp.cast(total, x.dtype)


def require_inner(a: Array, left: int, b: Array, right: int) -> None:
    """Checks that the axes which a product sums over have one extent. They do not broadcast."""
    if not same(a.shape[left], b.shape[right]):
        problem = f"{described(a)} and {described(b)} differ in the dimension that is summed over"
        raise mismatch(problem, a.shape[left], b.shape[right])


def einsum(xp: Namespace, subscripts: str, *operands: Array) -> Value:
    """NumPy's `einsum`. Three operands or more are contracted in pairs, in a cheap order."""
    values = xp.promote(operands)
    inputs, output = parse(subscripts, values)
    extents = label_extents(given := list(map(Term, values, inputs)))
    terms, stages = [_without_broadcast_axes(xp, x, extents) for x in given], itertools.count()

    def size(labels: Labels) -> int:
        sizes = (extents[label] for label in labels)
        return math.prod(n if isinstance(n, int) else _SYMBOLIC_SIZE for n in sizes)

    def kept(*group: int) -> Labels:
        """Returns the labels of these terms that the output or another term still needs."""
        needed = {*output, *_labels(x for n, x in enumerate(terms) if n not in group)}
        return [label for label in _labels(terms[n] for n in group) if label in needed]

    def cost(pair: Sequence[int]) -> tuple[int, int]:
        """Returns how much the data grows if `pair` is contracted, and how much work that is."""
        growth = size(kept(*pair)) - sum(size(terms[n].labels) for n in pair)
        return growth, size(_labels(terms[n] for n in pair))

    def merge(*group: int) -> None:
        value = xp.contract([terms[n] for n in group], labels := kept(*group))
        terms[group[0]] = Term(xp.stage(value, str(next(stages))), labels)
        terms[:] = [x for n, x in enumerate(terms) if n not in group[1:]]

    # Diagonals, and sums over a label that only one operand has, come before any product.
    for n in range(len(terms)):
        if len(terms) > 1 and len(kept(n)) < len(terms[n].labels):
            merge(n)
    while len(terms) > 2:
        merge(*min(itertools.combinations(range(len(terms)), 2), key=cost))
    return xp.cast(xp.contract(terms, output), values[0].dtype)


def label_extents(terms: Sequence[Term]) -> dict[Hashable, Extent]:
    """Returns the extent of each label. 1 broadcasts between operands, but not within one."""
    extents: dict[Hashable, Extent] = {}
    for term in terms:
        own: dict[Hashable, Extent] = {}
        for label, size in zip(term.labels, term.value.shape, strict=True):
            if same(extents.get(label, 1), 1):
                extents[label] = size
            expected = own.setdefault(label, size if same(size, 1) else extents[label])
            if not same(size, expected):
                what = repr(label) if len(str(label)) == 1 else "'...'"
                problem = f"{described(term.value)} disagrees on the extent of {what}"
                raise mismatch(problem, size, expected)
    return extents


def _labels(terms: Iterable[Term]) -> Labels:
    return list(dict.fromkeys(label for term in terms for label in term.labels))


def _without_broadcast_axes(xp: Namespace, term: Term, extents: dict[Hashable, Extent]) -> Term:
    labels = [x for x, n in zip(term.labels, term.value.shape, strict=True) if same(n, extents[x])]
    return Term(xp.reshape(term.value, [extents[x] for x in labels]), labels)

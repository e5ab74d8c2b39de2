"""Sums of products: `matmul`, `dense` and `einsum`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopwright import te
from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor
from loopwright.ops._arguments import checked, described, require_rank
from loopwright.ops._extents import Extent, Index, at, broadcast, mismatch, require_broadcasts, same
from loopwright.ops._precision import common, working
from loopwright.ops._stages import over, stage
from loopwright.ops._subscripts import Labels, parse

_SYMBOLIC_SIZE = 128  # what a symbolic extent counts as, in the choice of an order


@checked
def matmul(a: Tensor, b: Tensor, *, name: str = "matmul") -> Tensor:
    """`a @ b`: leading dimensions broadcast, and a vector gives the result no dimension."""
    require_rank(a, 1, "(..., rows, depth) or (depth,)")
    require_rank(b, 1, "(..., depth, columns) or (depth,)")
    require_inner(a, -1, b, -min(b.ndim, 2))
    broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b, name=name)


@checked
def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, name: str = "dense") -> Tensor:
    """`x @ weight.T + bias`, for `x` of shape (..., in) and `weight` of shape (out, in)."""
    require_rank(x, 1, "(..., in)")
    require_rank(weight, 2, "(out, in)", most=2)
    require_inner(x, -1, weight, -1)
    shape, dtype = (*x.shape[:-1], weight.shape[0]), common(x, weight, bias)
    if bias is not None:
        require_broadcasts(bias, shape)
    k, wide = te.reduce_axis((0, x.shape[-1]), "k"), working(dtype)

    def element(i: Index) -> Expr:
        total: Expr = te.sum(x(*i[:-1], k).astype(wide) * weight(i[-1], k).astype(wide), axis=k)
        return (total if bias is None else total + at(bias, i).astype(wide)).astype(dtype)

    return stage(shape, element, name)


def require_inner(a: Tensor, left: int, b: Tensor, right: int) -> None:
    """The extents that a product sums over must match: they do not broadcast."""
    if not same(a.shape[left], b.shape[right]):
        raise LoopwrightError(
            f"{described(a)} and {described(b)} differ in the dimension that is summed over: "
            f"{mismatch(a.shape[left], b.shape[right])}"
        )


@checked
def einsum(subscripts: str, *operands: Tensor, name: str = "einsum") -> Tensor:
    """NumPy's `einsum`. Three operands or more are contracted in pairs, in a cheap order."""
    inputs, output = parse(subscripts, operands)
    terms = list(map(_Term, operands, inputs))
    dtype = common(*operands)
    network = _Network(_extents(terms), output, working(dtype))
    names = (f"{name}.{n}" for n in itertools.count())

    def merge(*group: _Term) -> None:
        labels = network.kept(group, terms)
        made = _Term(network.contract(group, labels, network.wide, next(names)), labels)
        terms[:] = [*(term for term in terms if term not in group), made]

    # A label that only one operand has is summed first, and so takes no part in any product.
    for term in terms[:] if len(terms) > 1 else ():
        if network.size(network.kept([term], terms)) < network.size(term.labels):
            merge(term)
    while len(terms) > 2:
        merge(*min(itertools.combinations(terms, 2), key=lambda pair: network.cost(pair, terms)))
    return network.contract(terms, output, dtype, name)


@dataclass(frozen=True, eq=False)
class _Term:
    tensor: Tensor
    labels: Labels


def _labels(terms: Iterable[_Term]) -> Labels:
    return tuple(dict.fromkeys(label for term in terms for label in term.labels))


def _extents(terms: Sequence[_Term]) -> dict[str, Extent]:
    """The extent of each label. An extent of 1 broadcasts between operands, but not within one."""
    extents: dict[str, Extent] = {}
    for term in terms:
        own: dict[str, Extent] = {}
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            if same(extents.get(label, 1), 1):
                extents[label] = size
            expected = own.setdefault(label, size if same(size, 1) else extents[label])
            if not same(size, expected):
                what = repr(label) if len(label) == 1 else "'...'"
                raise LoopwrightError(
                    f"{described(term.tensor)} disagrees on the extent of {what}: "
                    f"{mismatch(size, expected)}"
                )
    return extents


class _Network(NamedTuple):
    """What all the steps of one `einsum` share."""

    extents: dict[str, Extent]
    output: Labels
    wide: DType

    def size(self, labels: Labels) -> int:
        sizes = (self.extents[label] for label in set(labels))
        return math.prod(n if isinstance(n, int) else _SYMBOLIC_SIZE for n in sizes)

    def kept(self, group: Sequence[_Term], terms: Sequence[_Term]) -> Labels:
        """The labels of `group` that the output or another of `terms` still needs."""
        needed = {*self.output, *_labels(term for term in terms if term not in group)}
        return tuple(label for label in _labels(group) if label in needed)

    def cost(self, pair: Sequence[_Term], terms: Sequence[_Term]) -> tuple[int, int]:
        """How much the data grows if `pair` is contracted, and then how much work that is."""
        growth = self.size(self.kept(pair, terms)) - sum(self.size(term.labels) for term in pair)
        return growth, self.size(_labels(pair))

    def contract(self, group: Sequence[_Term], labels: Labels, dtype: DType, name: str) -> Tensor:
        """The product of `group`, summed over all but `labels`."""
        summed = {
            x: te.reduce_axis((0, self.extents[x]), x) for x in _labels(group) if x not in labels
        }

        def element(index: Index) -> Expr:
            point = dict(zip(labels, index, strict=True)) | summed
            factors = (at(t.tensor, [point[x] for x in t.labels]).astype(self.wide) for t in group)
            term = functools.reduce(operator.mul, factors)
            return over(te.sum, term, list(summed.values())).astype(dtype)

        return stage([self.extents[label] for label in labels], element, name)

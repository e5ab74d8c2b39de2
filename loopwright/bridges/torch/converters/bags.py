"""Converters for `embedding_bag`, which sums, averages or takes the maximum of rows of a table."""

from __future__ import annotations

import math
from typing import Any

from loopwright import graph as G
from loopwright.bridges.common.tensors import require
from loopwright.bridges.torch.converters.operands import no_negatives
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.ir.sizes import Dim

_SUM, _MEAN, _MAX = range(3)


class _Bags:
    """Assigns each index to its bag. `is_used` leaves out padding, and what follows the last bag.

    The backward pass does this again: on some paths, PyTorch's forward pass saves none of it.
    """

    def __init__(self, op: OpCall, index: Any, offsets: Any, count: Dim, padding: int) -> None:
        require(not op.is_on_gpu, "on a GPU, checking its offsets would wait")
        require(count != 0 and index.size != 0, "a tensor is empty")
        self._count, length = count, index.size
        starts = G.clip(G.cast(offsets, "int64"), 0, length)
        opened = G.scatter(G.full(length + 1, 0), [starts], 1, combine="add")
        owner: Any = G.cumsum(G.slice_along(opened, 0, 0, -1), 0) - 1
        self.owner = G.clip(owner, 0, count - 1)
        self.is_used = (owner < count) & G.not_equal(index, padding)
        self.sizes = self.reduced(G.cast(self.is_used, "int64"), 0, "add")

    def reduced(self, items: Any, start: Any, combine: str) -> Any:
        """Combines the used items of each bag. `start` must be the identity of `combine`."""
        totals = G.full((self._count, *items.shape[1:]), start, items.dtype)
        return G.scatter(totals, [self.owner], self.masked(items, start), 0, combine)

    def masked(self, items: Any, other: Any) -> Any:
        return G.where(_column(self.is_used) if items.ndim > 1 else self.is_used, items, other)

    def spread(self, per_bag: Any) -> Any:
        return G.take(per_bag, self.owner, 0)

    def averaged(self, per_bag: Any) -> Any:
        return G.divide(per_bag, G.cast(_column(G.maximum(self.sizes, 1)), per_bag.dtype))

    def unless_empty(self, per_bag: Any) -> Any:
        return G.where(_column(self.sizes > 0), per_bag, 0)

    def winners(self, rows: Any) -> Any:
        """Returns the position of each first maximum. As in PyTorch, only a leading NaN wins."""
        last = rows.shape[0] - 1
        turns = G.arange(rows.shape[0])
        ranks = G.where(G.isnan(rows), -math.inf, rows)
        is_peak = G.equal(ranks, self.spread(self.reduced(ranks, -math.inf, "maximum")))
        peak = self.reduced(G.where(is_peak, _column(turns), last), last, "minimum")
        first = self.reduced(turns, last, "minimum")
        return G.where(G.isnan(G.take(rows, first, 0)), _column(first), peak)


def _column(x: Any) -> Any:
    return G.expand_dims(x, -1)


def _rows(op: OpCall, table: Any, index: Any) -> Any:
    return op.promote(G.take(table, no_negatives(index, table.shape[0]), 0))


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(op: OpCall, table: Any, index: Any, offsets: Any, *rest: Any) -> Any:
    """Returns the bags, the bag of each index, their sizes, and the index of each maximum."""
    _by_frequency, mode, _is_sparse, weights, _has_last_offset, padding = rest
    bags, rows = _Bags(op, index, offsets, op.shape[0], padding), _rows(op, table, index)
    is_misplaced = G.where(G.equal(G.arange(offsets.size), 0), G.not_equal(offsets, 0), False)
    op.fall_back_if(is_misplaced | G.greater(offsets, index.size), "an offset was out of range")
    _, owner, sizes, chosen = (G.full(x.shape, 0, x.dtype) for x in op.results)
    if mode == _MAX:
        winners = bags.winners(rows)
        result = bags.unless_empty(G.gather(rows, G.along_axis(winners, 0)))
        chosen = bags.unless_empty(G.take(index, winners, 0))
    else:
        terms = rows if weights is None else rows * _column(op.promote(weights))
        result = bags.reduced(terms, 0, "add")
        result = bags.averaged(result) if mode == _MEAN else result
    sizes = G.pad(bags.sizes, [(0, sizes.size - bags.sizes.size)])
    return op.as_results(result, owner if owner.size == 0 else bags.owner, sizes, chosen)


@converts("_embedding_bag_backward")
def _table_gradient(op: OpCall, gradient: Any, index: Any, offsets: Any, *rest: Any) -> Any:
    _owner, _sizes, chosen, _rows, by_frequency, mode, is_sparse, weights, padding = rest
    require(not is_sparse, "its result is sparse")
    require(not by_frequency, "scale_grad_by_freq is not supported")
    bags, gradient = _Bags(op, index, offsets, gradient.shape[0], padding), op.promote(gradient)
    zeros = G.full(op.shape, 0, gradient.dtype)
    if mode == _MAX:
        places = G.along_axis(bags.unless_empty(chosen), 0)
        return op.as_results(G.scatter(zeros, places, bags.unless_empty(gradient), 0, "add"))
    terms = bags.spread(bags.averaged(gradient) if mode == _MEAN else gradient)
    terms = terms if weights is None else terms * _column(op.promote(weights))
    return op.as_results(G.scatter(zeros, [index], bags.masked(terms, 0), 0, "add"))


@converts("_embedding_bag_per_sample_weights_backward")
def _weights_gradient(
    op: OpCall, gradient: Any, table: Any, index: Any, offsets: Any, *rest: Any
) -> Any:
    _owner, _mode, padding = rest
    bags = _Bags(op, index, offsets, gradient.shape[0], padding)
    products = G.sum(bags.spread(op.promote(gradient)) * _rows(op, table, index), 1)
    return op.as_results(bags.masked(products, 0))

"""Converters for operators that read and write through tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import gather_by_repeating, require, scatter
from loopwright.bridges.torch.converters.operands import at_least_1d, no_negatives
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.graph.ir.node import is_symbolic
from loopwright.graph.ops.views import inverse, with_shape

# The graph's names for the reductions of `scatter_reduce`. Those of `scatter` are the graph's.
_COMBINERS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


@converts("embedding")
def _embedding(op: OpCall, table: Any, index: Any, *_: Any) -> Any:
    return G.take(table, no_negatives(index, table.shape[0]), 0)


@converts("embedding_dense_backward")
def _embedding_backward(
    op: OpCall, gradient: Any, index: Any, rows: int, padding: int, by_frequency: bool
) -> Any:
    terms = op.promote(gradient)
    if by_frequency:
        counts = G.scatter(G.full((rows, 1), 0, terms.dtype), [index], 1, combine="add")
        terms = terms / G.take(counts, index, 0)
    if padding != -1:
        terms = G.where(G.expand_dims(G.equal(index, padding), -1), 0, terms)
    return op.as_results(G.scatter(G.full(op.shape, 0, terms.dtype), [index], terms, 0, "add"))


@converts("index_select")
def _index_select(op: OpCall, x: Any, dim: int, index: Any) -> Any:
    x = at_least_1d(x)
    return op.as_results(G.take(x, no_negatives(index, x.shape[dim]), dim))


def _along(x: Any, dim: int, index: Any) -> list[Any]:
    return G.along_axis(no_negatives(at_least_1d(index), x.shape[dim]), dim)


@converts("gather")
def _gather(op: OpCall, x: Any, dim: int, index: Any, sparse_grad: bool) -> Any:
    x = at_least_1d(x)
    return op.as_results(G.gather(x, _along(x, dim, index)))


@converts("scatter.src scatter.value scatter.value_reduce")
def _scatter(op: OpCall, x: Any, dim: int, index: Any, new: Any, reduce: str | None = None) -> Any:
    """Scatters `new` into `x`. PyTorch lets `new` be larger than `index`, so it is cut to fit."""
    x = at_least_1d(x)
    if getattr(new, "ndim", 0):
        new = with_shape(new, at_least_1d(index).shape)
    return op.as_results(scatter(x, _along(x, dim, index), new, reduce))


@converts("scatter_reduce.two")
def _scatter_reduce(
    op: OpCall, x: Any, dim: int, index: Any, new: Any, reduce: str, include_self: bool
) -> Any:
    require(reduce in _COMBINERS, f"the reduction {reduce!r} is not supported")
    if not include_self:
        is_idempotent = reduce in ("amax", "amin")
        x = _scatter(op, x, dim, index, new if is_idempotent else int(reduce == "prod"))
    return _scatter(op, x, dim, index, new, _COMBINERS[reduce])


converts("scatter_add")(partial(_scatter, reduce="add"))


def _adjacent(x: Any, indices: Sequence[Any]) -> tuple[list[int], list[Any], int]:
    """Returns (permutation, index tensors, first indexed axis) for advanced indexing of `x`.

    If the indexed axes are not adjacent, the permutation moves them to the front, as NumPy does.
    """
    axes = [d for d, index in enumerate(indices) if index is not None]
    given = [indices[d] for d in axes]
    require(not any(map(_is_mask, given)), "the number of elements that a mask picks varies")
    if axes[-1] - axes[0] == len(axes) - 1:
        return list(range(x.ndim)), given, axes[0]
    return [*axes, *(d for d in range(x.ndim) if d not in axes)], given, 0


def _is_mask(index: Any) -> bool:
    return index.dtype in (np.bool_, np.uint8)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(op: OpCall, x: Any, indices: Sequence[Any]) -> Any:
    order, given, start = _adjacent(x, indices)
    x = G.transpose(x, order)
    is_fixed = not is_symbolic(x.shape[start : start + len(given)])
    repeated = gather_by_repeating(x, given, start) if is_fixed else None
    return G.gather(x, given, start) if repeated is None else repeated


@converts("index_put")
def _index_put(op: OpCall, x: Any, indices: Sequence[Any], new: Any, accumulate: bool) -> Any:
    *before, last = indices
    new = G.cast(new, x.dtype)
    if last is not None and _is_mask(last) and all(i is None for i in before) and new.size == 1:
        mask = G.reshape(last, (*last.shape, *[1] * (x.ndim - len(before) - last.ndim)))
        value = G.reshape(new, ())
        return G.where(mask, G.add(x, value) if accumulate else value, x)
    order, given, start = _adjacent(x, indices)
    rank = x.ndim - len(given) + max(index.ndim for index in given)
    new = G.reshape(new, new.shape[max(new.ndim - rank, 0) :])  # the axes dropped have extent 1
    written = scatter(G.transpose(x, order), given, new, "add" if accumulate else None, start)
    return G.transpose(written, inverse(order))

"""Converters for reductions, cumulative sums and products, and TopK."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, real, wide
from loopwright.bridges.onnx.converters.operands import extent, ints, number
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import Node, Primitive
from loopwright.graph.ops.moves import shifted
from loopwright.graph.ops.pointwise import CAST
from loopwright.graph.ops.reductions import MAX, SUM
from loopwright.ops.definitions.arguments import one_axis

_Formula = Callable[..., Tensor]

_REDUCTIONS: dict[str, _Formula] = {
    "ReduceL1": lambda x, *how: G.sum(G.abs(x), *how),
    "ReduceL2": lambda x, *how: G.sqrt(G.sum(real(x) * real(x), *how)),
    "ReduceLogSum": lambda x, *how: G.log(G.sum(real(x), *how)),
    "ReduceLogSumExp": lambda x, *how: G.logsumexp(real(x), *how),
    "ReduceMax": G.max,
    "ReduceMean": lambda x, *how: G.mean(real(x), *how),
    "ReduceMin": G.min,
    "ReduceProd": G.prod,
    "ReduceSum": G.sum,
    "ReduceSumSquare": lambda x, *how: G.sum(x * x, *how),
}


def _reduce(
    formula: _Formula,
    x: Tensor,
    axes: Tensor = None,
    *,
    keepdims: bool,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    chosen = ints(axes) or ([] if noop_with_empty_axes else None)
    return G.cast(formula(wide(x), chosen, bool(keepdims)), x.dtype)


def _find(
    find: _Formula, x: Tensor, *, axis: int, keepdims: bool, select_last_index: bool = False
) -> Tensor:
    if not select_last_index:
        return find(x, axis, keepdims)
    return G.subtract(x.shape[axis] - 1, find(G.flip(x, axis), axis, keepdims))


for _name, _formula in _REDUCTIONS.items():
    converts(_name)(partial(_reduce, _formula))
converts("ArgMax")(partial(_find, G.argmax))
converts("ArgMin")(partial(_find, G.argmin))


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns two terms that add up to `log(sum(exp(x)))`: the maximum, and the rest.

    The rest uses `log1p`, since adding the maximum's own exp(0) would round away a term of 1e-8.
    """
    peak = G.max(x, axes, True)
    is_peak = G.equal(x, peak)
    powers = G.exp(G.where(G.bitwise_and(is_peak, G.isinf(peak)), 0, x - peak))
    others = G.sum(G.subtract(powers, G.cast(is_peak, x.dtype)), axes, True)
    ties = G.maximum(G.sum(G.cast(is_peak, x.dtype), axes, True) - 1, 0)
    return peak, G.log1p(G.add(others, ties))


@converts("Log")
def log(x: Tensor) -> Tensor:
    """Recognizes `log(sum(exp(y - max(y))))`, and computes it as precisely as LogSoftmax does."""

    def operand(node: Any, primitive: Primitive, n: int = 0) -> Any:
        return node.operands[n] if isinstance(node, Node) and node.primitive is primitive else None

    def uncast(node: Any) -> Any:
        inner = operand(node, CAST)
        return inner if inner is not None and inner.dtype in (x.dtype, wide(x).dtype) else node

    gaps = operand(uncast(operand(total := uncast(x), SUM)), G.exp.primitive)
    peak = uncast(operand(gaps, G.subtract.primitive, 1))
    if (y := uncast(operand(peak, MAX))) is None or y is not uncast(gaps.operands[0]):
        return G.log(x)
    if peak.params["axes"] != total.params["axes"]:
        return G.log(x)
    return G.cast(G.add(*log_sum_exp(wide(gaps), total.params["axes"])), x.dtype)


def _running(
    function: _Formula, identity: int, x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool
) -> Tensor:
    d = one_axis(number(axis), x.ndim)
    flipped = [d] * reverse
    return G.flip(function(shifted(G.flip(x, flipped), d, exclusive, identity), d), flipped)


converts("CumSum")(partial(_running, G.cumsum, 0))
converts("CumProd")(partial(_running, G.cumprod, 1))


@converts("TopK")
def top_k(x: Tensor, k: Tensor, *, axis: int, largest: bool = True, sorted: bool = True) -> Tensor:
    """Returns the top `k` values and their indices. They are sorted even with `sorted=0`."""
    return G.top_k(x, extent(k, "k"), axis, largest)

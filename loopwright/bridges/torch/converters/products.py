"""Converters for matrix products and attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import (
    attention_scale,
    group_heads,
    linear,
    require,
    scaled,
    wide,
)
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.graph.ir.node import is_symbolic
from loopwright.graph.ops.derived import attention_scores, softmax_average
from loopwright.graph.ops.pointwise import working
from loopwright.graph.ops.sizes import positions

_BLOCK = 512  # keys, as in PyTorch's kernel


converts("mm bmm mv dot")(lambda op, a, b: G.matmul(a, b))


@converts("addmm baddbmm")
def _biased_product(op: OpCall, bias: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    """Computes `alpha * (a @ b) + beta * bias`. A `beta` of 0 ignores even a NaN in the bias."""
    product = scaled(wide(G.matmul(a, b)), alpha)
    return op.as_results(product if beta == 0 else product + scaled(wide(bias), beta))


@converts("_int_mm")
def _integer_product(op: OpCall, a: Any, b: Any) -> Any:
    return G.matmul(G.cast(a, "int32"), G.cast(b, "int32"))


@converts("_weight_int8pack_mm")
def _product_with_int8_weights(op: OpCall, x: Any, weights: Any, scales: Any) -> Any:
    """Computes `(x @ weights.T) * scales`. Like PyTorch, it rounds a 16-bit result only once."""
    columns = G.transpose(G.cast(weights, working(x.dtype)))
    return op.as_results(G.matmul(wide(x), columns) * wide(scales))


class _Attention:
    """What the forward and backward passes share. Inputs are (batch, heads, rows, depth)."""

    def __init__(
        self, q: Any, k: Any, v: Any, dropout: float, is_causal: bool, attn_mask: Any, scale: Any
    ) -> None:
        require(not dropout, "it is random")
        self._heads, self._groups, self.is_causal = q.shape[1], k.shape[1], is_causal
        self.q, self.k, self.v = map(self.grouped, (q, k, v))
        self.scale = attention_scale(self.q.shape[-1], self.q.dtype) if scale is None else scale
        self._mask = attn_mask
        if attn_mask is not None:
            self._mask = self.grouped(G.expand_dims(attn_mask, range(4 - attn_mask.ndim)))

    def grouped(self, x: Any) -> Any:
        return group_heads(wide(x), self._heads, self._groups)

    def blocks(self) -> Iterator[tuple[range | None, range | None, Any]]:
        """Yields each block of queries, the keys that it reads, and their scores.

        Like PyTorch's kernel, causal attention never reads a block of keys that is all hidden. That
        saves up to half of the work, and keeps a NaN among their values out of the result.

        Symbolic lengths make one block, for which None stands for all the queries or keys.
        """
        if is_symbolic((self.q.shape[-2], self.k.shape[-2])):
            operands = self.q, self.k, self._mask
            yield None, None, attention_scores(*operands, self.scale, self.is_causal)
            return
        queries, keys = range(self.q.shape[-2]), range(self.k.shape[-2])
        starts = range(0, min(len(queries), len(keys)), _BLOCK) if self.is_causal else ()
        for start, stop in itertools.pairwise([0, *starts[1:], len(queries)]):
            rows = queries[start:stop]
            columns = keys[: start + _BLOCK] if self.is_causal else keys
            yield rows, columns, self._scores(rows, columns)

    def _scores(self, rows: range, columns: range) -> Any:
        mask = self._mask
        for axis, part in ((-2, rows), (-1, columns)):
            mask = mask if mask is None or mask.shape[axis] == 1 else _part(mask, part, axis)
        scores = attention_scores(_part(self.q, rows), _part(self.k, columns), mask, self.scale)
        if not self.is_causal:
            return scores
        return G.where(np.tri(len(rows), len(columns), rows.start, bool), scores, -math.inf)

    def per_key(self, weights: Any, rows: Any) -> Any:
        """Computes `weights.T @ rows`, summed over heads that share keys and padded to all keys."""
        shared = "" if self._heads == self._groups else "g"
        sums = G.einsum(f"bh{shared}qk,bh{shared}qd->bhkd", weights, rows)
        return G.pad(sums, [(0, 0), (0, 0), (0, self.k.shape[-2] - sums.shape[-2]), (0, 0)])


def _part(x: Any, places: range | None, axis: int = -2) -> Any:
    return x if places is None else G.slice_along(x, axis, places.start, places.stop)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(op: OpCall, *arguments: Any, **options: Any) -> Any:
    """Returns attention, and the log-sum-exp of each query's scores (0 if it sees no key)."""
    own = _Attention(*arguments, **options)
    attended, totals = [], []
    for _, columns, scores in own.blocks():
        attended.append(softmax_average(scores, _part(own.v, columns)))
        totals.append(G.logsumexp(scores, -1))
    total = G.concatenate(totals, -1)
    total = G.where(G.isinf(total), G.where(G.less(total, 0), 0, np.float32("nan")), total)
    return op.as_results(G.concatenate(attended, -2), total)


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    op: OpCall, gradient: Any, q: Any, k: Any, v: Any, *rest: Any, **options: Any
) -> Any:
    attended, total, *settings = rest
    own = _Attention(q, k, v, *settings, **options)
    gradient, total = own.grouped(gradient), own.grouped(G.expand_dims(total, -1))
    expected = G.sum(gradient * own.grouped(attended), -1, True)
    d_q, d_k, d_v = [], [], []
    for rows, columns, scores in own.blocks():
        weights, d_out = G.exp(scores - _part(total, rows)), _part(gradient, rows)
        if own.is_causal:  # or a row of NaN would reach the keys that it does not see
            queries, keys = positions(scores.shape[-2:])
            weights = G.where(keys <= queries + (rows.start if rows else 0), weights, 0)
        d_weights = G.matmul(d_out, G.moveaxis(_part(own.v, columns), -1, -2))
        d_scores = G.subtract(d_weights, _part(expected, rows)) * weights * own.scale
        d_q.append(G.matmul(d_scores, _part(own.k, columns)))
        d_k.append(own.per_key(d_scores, _part(own.q, rows)))
        d_v.append(own.per_key(weights, d_out))
    return op.as_results(G.concatenate(d_q, -2), *(reduce(G.add, x) for x in (d_k, d_v)))


@converts("_transformer_encoder_layer_fwd")
def _encoder_layer(
    op: OpCall,
    x: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Any:
    """Converts the fused operator that `nn.TransformerEncoderLayer` uses for inference."""
    *parameters, hidden, mask_type = rest
    first_norm, second_norm, up, down = (parameters[n : n + 2] for n in (0, 2, 4, 6))
    batch, length, _ = x.shape
    if hidden is not None and mask_type == 1:  # a mask of each sequence's keys
        hidden = G.reshape(hidden, (batch, 1, 1, length))
    mask = None if hidden is None else G.invert(G.cast(hidden, "bool"))

    def attend(x: Any) -> Any:
        mixed = G.reshape(linear(x, in_weight, in_bias), (batch, length, 3, heads, width // heads))
        q, k, v = (G.transpose(mixed[:, :, n], (0, 2, 1, 3)) for n in range(3))
        attended = G.transpose(G.attention(q, k, v, mask), (0, 2, 1, 3))
        return linear(G.reshape(attended, x.shape), out_weight, out_bias)

    def feed_forward(x: Any) -> Any:
        inner = linear(x, *up)
        return linear(G.gelu(inner) if use_gelu else G.relu(inner), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(G.layer_norm(x, weight, bias, eps=eps))
        else:
            x = G.layer_norm(x + block(x), weight, bias, eps=eps)
    return x

"""Converters for attention and rotary position embeddings."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import (
    Tensor,
    attention_scale,
    group_heads,
    require,
    require_shape,
    wide,
)
from loopwright.bridges.onnx.converters.operands import select
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.graph.ops.derived import softmax_average
from loopwright.graph.ops.views import with_shape
from loopwright.ir.sizes import Dim, equal


def split_heads(x: Tensor, heads: Any) -> Tensor:
    """Returns `x` as (batch, heads, sequence, depth). A 3-D `x` has its heads in the last axis."""
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads, f"an input of the shape {x.shape} needs its number of heads.")
    return G.transpose(G.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    """Turns (batch, heads, sequence, depth) into (batch, sequence, heads * depth)."""
    batch, heads, length, depth = x.shape
    return G.reshape(G.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def _like(x: Tensor, original: Tensor) -> Tensor:
    """Gives `x` the rank and dtype of `original`, which undoes `split_heads` and `wide`."""
    return G.cast(merge_heads(x) if original.ndim == 3 else x, original.dtype)


@converts("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    lengths: Tensor = None,
    *,
    is_causal: bool,
    softcap: float,
    qk_matmul_output_mode: Literal[0, 1, 2, 3],
    outputs: int,
    assume: Assume,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Tensor:
    q = wide(split_heads(query, q_num_heads))
    q = G.cast(q, "float64") if softmax_precision == 11 else q
    k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither.")
    require(past_key is None or lengths is None, "it cannot have both past and nonpad inputs.")
    require(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more.")
    offset: Any = 0
    if past_key is not None:
        offset = past_key.shape[2]
        k, v = G.concatenate([past_key, k], 2), G.concatenate([past_value, v], 2)
    (batch, heads, rows, depth), (_, groups, columns, _) = q.shape, k.shape
    keys, visible = G.arange(columns), list[Tensor]()
    is_filled: Tensor = np.array(True)
    if lengths is not None:
        ends = G.reshape(lengths, (-1, 1, 1, 1))
        offset, is_filled = G.subtract(ends, rows), G.less(keys, ends)
        visible.append(is_filled)
    queries = G.add(G.reshape(G.arange(rows), (rows, 1)), offset)
    if (ahead := 0 if is_causal else right_window_size) >= 0:
        visible.append(G.less_equal(keys, queries + ahead))
    if left_window_size >= 0:
        visible.append(G.less_equal(queries - left_window_size, keys))
    bias = _bias(mask, visible, columns, q.dtype)
    grouped = partial(group_heads, query_heads=heads, key_heads=groups)
    divides = equal(heads % groups, 0)
    require(divides is not False, f"{heads} query heads cannot share {groups} key heads.")
    assume(divides)
    factor = attention_scale(depth, q.dtype) if scale is None else scale
    grouped_q, grouped_k, grouped_v = (grouped(G.cast(x, q.dtype)) for x in (q, k, v))
    raw = G.multiply(G.matmul(grouped_q, G.moveaxis(grouped_k, -1, -2)), factor)
    capped = G.multiply(G.tanh(G.divide(raw, softcap)), softcap) if softcap else raw
    biased, sees_a_key = capped, np.array(True)
    if bias is not None:
        # NaN - inf is NaN, so the bias alone cannot hide the unused end of a cache, which may hold
        # anything. A query that sees no key must give zeros.
        biased = select(grouped(is_filled), G.add(capped, grouped(bias)), -math.inf)
        sees_a_key = grouped(G.not_equal(G.max(bias, -1, True), -math.inf))
    y = select(sees_a_key, softmax_average(biased, grouped_v), 0)
    y = _like(G.reshape(y, (batch, heads, rows, v.shape[3])), query)
    if outputs < 4:
        return (y, k, v)[:outputs]
    stages = raw, capped, biased, select(sees_a_key, G.softmax(biased), 0)
    scores = G.reshape(stages[qk_matmul_output_mode], (batch, heads, rows, columns))
    return (y, k, v, G.cast(scores, query.dtype))


def _bias(mask: Tensor, visible: list[Tensor], columns: Dim, dtype: object) -> Tensor:
    """Returns the sum of all masks, or None. A mask that is too short hides the keys past it."""
    terms = []
    if mask is not None:
        given = G.where(mask, 0, -math.inf) if mask.dtype.kind == "b" else mask
        widths = [
            (0, columns - n) if d == mask.ndim - 1 else (0, 0) for d, n in enumerate(mask.shape)
        ]
        terms.append(G.pad(G.cast(given, dtype), widths, value=-math.inf))
    if visible:
        terms.append(G.cast(G.where(reduce(G.bitwise_and, visible), 0, -math.inf), dtype))
    return reduce(G.add, terms) if terms else None


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor = None,
    *,
    interleaved: bool,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Tensor:
    whole = wide(split_heads(x, num_heads))
    outer, depth = whole.shape[:-1], rotary_embedding_dim or whole.shape[-1]
    problem = f"a cache of the shape {cos.shape} cannot rotate {depth} coordinates."
    require_shape((depth,), (2 * cos.shape[-1],), problem)
    rotated = with_shape(whole, (*outer, depth))
    pair = -1 if interleaved else -2  # the axis of the two coordinates that rotate together
    points = G.reshape(rotated, (*outer, *((depth // 2, 2) if interleaved else (2, depth // 2))))
    c, s = (
        G.expand_dims(wide(table if positions is None else G.take(table, positions, 0)), (1, pair))
        for table in (cos, sin)
    )
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], whole.dtype)
    y = G.reshape(points * c + G.flip(points, pair) * (s * signs), rotated.shape)
    return _like(G.concatenate([y, whole[..., depth:]], -1) if depth != whole.shape[3] else y, x)

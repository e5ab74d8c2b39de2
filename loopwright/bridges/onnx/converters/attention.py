"""Attention, and rotary position embeddings."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.converters.registry import Tensor, converts, require, select, wide
from loopwright.graph.composites.rows import softmax_average


def _with_heads(x: Tensor, heads: Any) -> Tensor:
    """`x` as (batch, heads, sequence, depth)."""
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads, f"an input of the shape {x.shape} needs its number of heads.")
    return G.transpose(G.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _like(x: Tensor, original: Tensor) -> Tensor:
    """Undoes `_with_heads` and `wide`."""
    if original.ndim == 3:
        x = G.reshape(G.transpose(x, (0, 2, 1, 3)), (*original.shape[:2], x.shape[1] * x.shape[3]))
    return G.cast(x, original.dtype)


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
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Tensor:
    q = wide(_with_heads(query, q_num_heads))
    q = G.cast(q, "float64") if softmax_precision == 11 else q
    k, v = _with_heads(key, kv_num_heads), _with_heads(value, kv_num_heads)
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither.")
    require(past_key is None or lengths is None, "it cannot have both past and nonpad inputs.")
    require(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more.")
    offset: Any = 0
    if past_key is not None:
        offset = past_key.shape[2]
        k, v = G.concatenate([past_key, k], 2), G.concatenate([past_value, v], 2)
    (batch, heads, rows, depth), (_, groups, columns, _) = q.shape, k.shape
    keys, visible = np.arange(columns), list[Tensor]()
    is_filled: Tensor = np.array(True)
    if lengths is not None:
        ends = G.reshape(lengths, (-1, 1, 1, 1))
        offset, is_filled = ends - rows, G.less(keys, ends)
        visible.append(is_filled)
    queries = np.arange(rows)[:, None] + offset
    if (ahead := 0 if is_causal else right_window_size) >= 0:
        visible.append(G.less_equal(keys, queries + ahead))
    if left_window_size >= 0:
        visible.append(G.less_equal(queries - left_window_size, keys))
    bias = _bias(mask, visible, columns, q.dtype)

    def grouped(x: Tensor) -> Tensor:
        """The heads that share a key get an axis of their own, which the key broadcasts along."""
        n, h, *rest = (1,) * (4 - x.ndim) + x.shape
        return (
            x if groups == heads else G.reshape(x, (n, min(h, groups), max(h // groups, 1), *rest))
        )

    require(heads % groups == 0, f"{heads} query heads cannot share {groups} key heads.")
    factor = max(depth, 1) ** -0.5 if scale is None else scale
    asked, keyed, held = (grouped(G.cast(x, q.dtype)) for x in (q, k, v))
    raw = G.multiply(G.matmul(asked, G.moveaxis(keyed, -1, -2)), factor)
    capped = G.multiply(G.tanh(G.divide(raw, softcap)), softcap) if softcap else raw
    biased, is_seeing = capped, np.array(True)
    if bias is not None:
        # Adding -inf hides no NaN. But the unused end of a cache may hold anything, and a query
        # that sees no key must give zeros.
        biased = select(grouped(is_filled), G.add(capped, grouped(bias)), -math.inf)
        is_seeing = grouped(G.not_equal(G.max(bias, -1, True), -math.inf))
    y = select(is_seeing, softmax_average(biased, held), 0)
    y = _like(G.reshape(y, (batch, heads, rows, v.shape[3])), query)
    if outputs < 4:
        return (y, k, v)[:outputs]
    stages = raw, capped, biased, select(is_seeing, G.softmax(biased), 0)
    scores = G.reshape(stages[qk_matmul_output_mode], (batch, heads, rows, columns))
    return (y, k, v, G.cast(scores, query.dtype))


def _bias(mask: Tensor, visible: list[Tensor], columns: int, dtype: object) -> Tensor:
    """What is added to the scores, or None. A short mask hides the keys past its end."""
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
    whole = wide(_with_heads(x, num_heads))
    turned = whole[..., : rotary_embedding_dim or None]
    *outer, depth = turned.shape
    pair = -1 if interleaved else -2  # the axis of the two coordinates that turn together
    points = G.reshape(turned, (*outer, *((depth // 2, 2) if interleaved else (2, depth // 2))))
    c, s = (
        G.expand_dims(wide(table if positions is None else G.take(table, positions)), (1, pair))
        for table in (cos, sin)
    )
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], whole.dtype)
    y = G.reshape(points * c + G.flip(points, pair) * (s * signs), turned.shape)
    return _like(G.concatenate([y, whole[..., depth:]], -1) if depth < whole.shape[3] else y, x)

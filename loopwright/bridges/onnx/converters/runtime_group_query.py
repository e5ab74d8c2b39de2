"""The converter for ONNX Runtime's GroupQueryAttention, which keeps a decoder's cache.

The operator writes each sequence's new keys after those that it has, which `seqlens_k` counts. So
the cache may grow with each call, or be a buffer with room to spare, and only the data says which.

A past of a symbolic length is assumed to be full, which makes the cache a concatenation that
`compile(state=...)` can keep. A past of a fixed length is written where the data says.
"""

from __future__ import annotations

from functools import partial
from typing import Literal

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, require, require_shape, wide
from loopwright.bridges.onnx.converters.attention import merge_heads, rotary_embedding, split_heads
from loopwright.bridges.onnx.converters.operands import extent, refuse_inputs
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.bridges.onnx.converters.runtime_attention import (
    check_bias,
    check_positions,
    standard_attention,
)
from loopwright.graph.ops.sizes import positions
from loopwright.ir.sizes import Dim, equal, maximum


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor = None,
    sin_cache: Tensor = None,
    position_ids: Tensor = None,
    attention_bias: Tensor = None,
    head_sink: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
    q_norm_weight: Tensor = None,
    k_norm_weight: Tensor = None,
    query_seqlens: Tensor = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    outputs: int,
    assume: Assume,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    qk_norm_epsilon: float = 1e-6,  # ONNX Runtime writes out this default, even with no norms
) -> Tensor:
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    refuse_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    require(outputs <= 3, "its output output_qk is unsupported.")
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither.")
    is_local = local_window_size != -1
    problem = f"local_window_size is {local_window_size}, and must be -1, or positive if causal."
    require(not is_local or (causal and local_window_size > 0), problem)

    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, _, rows, _ = q.shape
    ends = G.cast(G.reshape(seqlens_k, (batch, 1)), "int64") + 1
    total = G.cast(G.reshape(total_sequence_length, ()), "int64")
    # Only a first prompt may have padding on the right, so later tokens end where a sequence does.
    is_first = G.equal(total, rows)
    starts = G.where(is_first, 0, G.subtract(ends, rows))
    places = G.add(starts, G.arange(rows))

    if do_rotary:
        require(cos_cache is not None and sin_cache is not None, "do_rotary needs both caches.")
        angles = places if position_ids is None else _given_positions(position_ids, is_first, rows)
        rotate = partial(rotary_embedding, interleaved=rotary_interleaved)
        width = 2 * cos_cache.shape[-1]
        q, k = (rotate(x, cos_cache, sin_cache, angles, rotary_embedding_dim=width) for x in (q, k))

    held: Dim = 0 if past_key is None else past_key.shape[2]
    if is_growing := held == 0 or not isinstance(held, int):
        assume(equal(_gaps(starts, total, held, rows), 0))
        length = held + rows
    else:
        length = extent(total, "total_sequence_length")
        k, v = (_written(*pair, places, length) for pair in ((past_key, k), (past_value, v)))
    if attention_bias is not None:
        check_bias(attention_bias, rows, length)

    cache: list[Tensor] = [past_key, past_value]
    if not (is_growing and causal):  # else no token sees the padding, which comes after it
        if is_growing and past_key is not None:
            k, v = G.concatenate([cache[0], k], 2), G.concatenate([cache[1], v], 2)
        cache = [None, None, G.add(starts, rows) if causal else ends]
    has_sink = head_sink is not None or smooth_softmax == 1
    y, k, v, *scores = standard_attention(
        wide(q),
        k,
        v,
        attention_bias,
        *cache,
        is_causal=causal,
        left_window_size=local_window_size - 1 if is_local else -1,  # it counts the token itself
        scale=scale or None,
        softcap=softcap,
        qk_matmul_output_mode=2,
        outputs=3 + has_sink,
        assume=assume,
    )
    if has_sink:  # one more score, which takes its share of the softmax and has no value
        sink = 0 if head_sink is None else along(wide(head_sink), 1, 4)
        y = G.multiply(y, G.sigmoid(G.subtract(G.logsumexp(scores[0], -1, True), sink)))
    return G.cast(merge_heads(y), query.dtype), k, v


def _heads(query: Tensor, key: Tensor, value: Tensor, heads: int, groups: int) -> list[Tensor]:
    """Returns the operands with an axis of heads. Without a key, `query` holds all three."""
    require((key is None) == (value is None), "it needs both a key and a value, or neither.")
    require(query.ndim == 3, f"its query must have 3 axes, got the shape {query.shape}.")
    require(min(heads, groups) > 0, "num_heads and kv_num_heads must be positive.")
    counts, parts = (heads, groups, groups), [query, key, value]
    if key is None:
        parts = G.split(query, [n * (query.shape[2] // sum(counts)) for n in counts], 2)
    for x in parts[1:]:
        problem = f"each query needs one new key and value, got {query.shape} and {x.shape}."
        require_shape(x.shape[:-1], query.shape[:-1], problem)
    return list(map(split_heads, parts, counts))


def _given_positions(position_ids: Tensor, is_first: Tensor, rows: Dim) -> Tensor:
    """In a first prompt, all sequences count on from the first of the `position_ids`."""
    check_positions(position_ids, rows)
    return G.where(is_first, G.add(position_ids[0, 0], G.arange(rows)), position_ids)


def _gaps(starts: Tensor, total: Tensor, held: Dim, rows: Dim) -> Dim:
    """Counts the sequences whose new rows would not come last, right after all of the past."""
    is_apart = G.bitwise_or(G.not_equal(starts, held), G.not_equal(total, held + rows))
    return G.as_size(G.sum(G.cast(is_apart, "int64")), "sequences_that_do_not_fill_their_past")


def _written(past: Tensor, new: Tensor, places: Tensor, length: Dim) -> Tensor:
    """Puts each sequence's new rows at its `places`, in a cache that has at least `length` rows."""
    more = maximum(length - past.shape[2], 0)
    room = past if more == 0 else G.pad(past, [(0, 0), (0, 0), (0, more), (0, 0)])
    return G.scatter(room, [*positions(new.shape[:3])[:2], G.expand_dims(places, 1)], new)

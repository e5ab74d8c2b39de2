"""Converters for ONNX Runtime's Attention, MultiHeadAttention and RotaryEmbedding.

They bring their operands and masks into the form that the standard operators take.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape, wide
from loopwright.bridges.onnx.converters.attention import (
    attention,
    merge_heads,
    rotary_embedding,
    split_heads,
)
from loopwright.bridges.onnx.converters.operands import Ints, refuse_inputs
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.ir.sizes import Dim

# The standard converter, with the defaults of its schema.
standard_attention = partial(
    attention, is_causal=False, softcap=0.0, qk_matmul_output_mode=0, outputs=1
)


@dataclass(frozen=True)
class HeadAttributes:
    """The attributes that Attention, QAttention and MultiHeadAttention share."""

    num_heads: int = 0
    scale: float = 0.0  # 0 stands for 1 / sqrt(depth)
    unidirectional: bool = False
    mask_filter_value: float = -10000.0

    def split(self, x: Tensor) -> Tensor:
        require(self.num_heads > 0, "it needs a positive num_heads.")
        return split_heads(x, self.num_heads)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor, assume: Assume
    ) -> Tensor:
        """Takes (batch, heads, sequence, depth), where the queries belong to the last keys."""
        (batch, _, rows, _), columns = q.shape, k.shape[2]
        if bias is not None:
            check_bias(bias, rows, columns)
        if (is_kept := _kept_keys(mask, batch, rows, columns)) is not None:
            # The penalty is finite, so a query whose keys are all masked still attends to them.
            penalty = G.cast(G.where(is_kept, 0, self.mask_filter_value), "float32")
            bias = penalty if bias is None else G.add(wide(bias), penalty)
        if self.unidirectional:
            own = G.add(G.reshape(G.arange(rows), (rows, 1)), columns - rows)
            is_earlier = G.less_equal(G.arange(columns), own)
            bias = is_earlier if bias is None else G.where(is_earlier, bias, -math.inf)
        (y,) = standard_attention(q, k, v, bias, scale=self.scale or None, assume=assume)
        return merge_heads(y)


def check_bias(bias: Tensor, rows: Dim, columns: Dim) -> None:
    """Refuses a bias that is too short, which the standard converter would take for a mask."""
    problem = f"attention_bias has the shape {bias.shape}, for {rows} queries and {columns} keys."
    require_shape(bias.shape[2:], (rows, columns), problem)


def check_positions(position_ids: Tensor, rows: Dim) -> None:
    """Refuses one position for many tokens, which would broadcast."""
    problem = f"position_ids has the shape {position_ids.shape}, for {rows} tokens."
    require_shape(position_ids.shape[1:], (rows,), problem)


def _kept_keys(mask: Tensor, batch: Dim, rows: Dim, columns: Dim) -> Tensor:
    """Returns bools that broadcast to (batch, heads, rows, columns), or None to keep all keys."""
    if mask is None or mask.shape[1:] == (1,):  # one number for all keys changes no weight
        return None
    problem = (
        f"a mask of the shape {mask.shape} is unsupported. It may have the shape "
        f"({batch},), ({2 * batch},), ({batch}, {columns}) or ({batch}, {rows}, {columns})."
    )
    if mask.ndim != 1:
        wanted = (batch, columns) if mask.ndim == 2 else (batch, rows, columns)
        require_shape(mask.shape, wanted, problem)
        return G.expand_dims(G.greater(mask, 0), (1, 2) if mask.ndim == 2 else 1)
    keys, bounds = G.arange(columns), G.reshape(mask, (mask.size, 1, 1, 1))
    if mask.size == 2 * batch:
        ends, starts = G.split(bounds, [batch, batch])
        return G.bitwise_and(G.less_equal(starts, keys), G.less(keys, ends))
    require_shape(mask.shape, (batch,), problem)
    return G.less(keys, bounds)


@converts("com.microsoft.Attention")
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    mask_index: Tensor = None,
    past: Tensor = None,
    attention_bias: Tensor = None,
    past_sequence_length: Tensor = None,
    *,
    heads: HeadAttributes,
    assume: Assume,
    qkv_hidden_sizes: Ints = None,
    past_present_share_buffer: Literal[0] = 0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,  # it applies only with do_rotary
) -> Tensor:
    refuse_inputs(past_sequence_length=past_sequence_length)
    product = G.matmul(x, weights)
    packed = product if bias is None else G.add(product, bias)
    return self_attention(packed, mask_index, past, heads, assume, attention_bias, qkv_hidden_sizes)


def self_attention(
    packed: Tensor,
    mask: Tensor,
    past: Tensor,
    heads: HeadAttributes,
    assume: Assume,
    bias: Tensor = None,
    widths: Ints = None,
) -> Tensor:
    """Takes queries, keys and values side by side. The cache stacks the keys on the values."""
    require(packed.ndim == 3, f"its input must have 3 axes, and has {packed.ndim}.")
    q, k, v = map(heads.split, G.split(packed, widths or [packed.shape[2] // 3] * 3, 2))
    if past is None and k.shape != v.shape:
        return heads.attend(q, k, v, mask, bias, assume)
    present = G.stack([k, v])
    if past is not None:
        present = G.concatenate([past, present], 3)
        k, v = present[0], present[1]
    return heads.attend(q, k, v, mask, bias, assume), present


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor = None,
    value: Tensor = None,
    bias: Tensor = None,
    key_padding_mask: Tensor = None,
    attention_bias: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    past_sequence_length: Tensor = None,
    cache_indirection: Tensor = None,
    *,
    heads: HeadAttributes,
    outputs: int,
    assume: Assume,
) -> Tensor:
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    require(outputs <= 3, "its output qk is unsupported.")
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither.")
    parts = _unpacked(query, key, value)
    if bias is not None:
        require(value is not None, "its input bias is unsupported with packed keys and values.")
        width = query.shape[2]
        biases = G.split(bias, [width, width, bias.size - 2 * width])
        # Keys and values that have heads are a cache, which has had its bias already.
        parts = [G.add(x, b) if x.ndim == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = map(heads.split, parts)
    if heads.unidirectional:
        problem = f"with unidirectional=1, {q.shape[2]} queries cannot have {k.shape[2]} new keys."
        require_shape(k.shape[2:3], q.shape[2:3], problem)
    if past_key is not None:
        k, v = G.concatenate([past_key, k], 2), G.concatenate([past_value, v], 2)
    return heads.attend(q, k, v, key_padding_mask, attention_bias, assume), k, v


def _unpacked(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Takes apart a last operand of the shape (batch, sequence, heads, 2 or 3, depth)."""
    if value is not None:
        require(key is not None, "it has a value, but no key.")
        return [query, key, value]
    *separate, packed = [query] if key is None else [query, key]
    count = 3 - len(separate)
    problem = f"it has no value, and the shape {packed.shape} does not pack {count} operands."
    require(packed.ndim == 5 and packed.shape[3] == count, problem)
    return [*separate, *(G.transpose(packed[:, :, :, n], (0, 2, 1, 3)) for n in range(count))]


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding_from(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Tensor:
    """Takes a position for each token, or the position of the first for the whole batch."""
    require(scale == 1, f"scale must be 1, got {scale}.")
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads.")
    if position_ids.ndim < 2:
        first = G.reshape(position_ids, (1, 1))
        position_ids = G.add(first, G.arange(x.shape[-2]))
    check_positions(position_ids, x.shape[-2])
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        rotary_embedding_dim=rotary_embedding_dim,
        num_heads=num_heads or x.shape[-1] // (2 * cos_cache.shape[-1]),
    )

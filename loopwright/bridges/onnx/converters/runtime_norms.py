"""Converters for ONNX Runtime's normalizations, most of which take in the sum before them."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Literal

from onnx import TensorProto

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape, wide
from loopwright.bridges.onnx.converters.layers import layer_norm, rms_norm
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.ops.definitions.arguments import one_axis


@converts("SimplifiedLayerNormalization")  # ONNX Runtime puts it in the default domain
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    squares = G.mean(wide(x) * wide(x), range(one_axis(axis, x.ndim), x.ndim), True)
    return y, G.rsqrt(squares + epsilon)


def _total(*terms: Tensor) -> Tensor:
    """Adds the terms that are given, in float32 if they have 16 bits."""
    return reduce(G.add, (wide(x) for x in terms if x is not None))


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> Tensor:
    total = _total(x, skip, bias)
    y, mean, inverse_deviation = layer_norm(
        total, gamma, beta, axis=-1, epsilon=epsilon, stash_type=TensorProto.FLOAT
    )
    return G.cast(y, x.dtype), mean, inverse_deviation, G.cast(total, x.dtype)


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor = None, *, epsilon: float = 1e-12
) -> Tensor:
    total = _total(x, skip, bias)
    y, inverse_deviation = simplified_layer_norm(total, gamma, epsilon=epsilon)
    mean = G.full(inverse_deviation.shape, 0, inverse_deviation.dtype)
    return G.cast(y, x.dtype), mean, inverse_deviation, G.cast(total, x.dtype)


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    position_ids: Tensor = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,  # it only tells shape inference whether there is an index
) -> Tensor:
    tables: list[Tensor] = [words, positions, segments]
    ids = input_ids, position_ids, segment_ids
    return embedded(lambda n, rows: G.take(tables[n], rows, 0), ids, gamma, beta, mask, epsilon)


def embedded(
    look_up: Callable[[int, Tensor], Tensor],
    ids: tuple[Tensor, Tensor, Tensor],
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor,
    epsilon: float,
) -> Tensor:
    """Returns BERT's normalized embeddings, each sequence's length, and the embeddings' sum.

    `ids` index the words, the positions and the segments. `look_up(n, rows)` reads the nth table.
    """
    word_ids, position_ids, segment_ids = ids
    require(word_ids.ndim == 2, f"input_ids must have 2 axes, got the shape {word_ids.shape}.")
    for name, x in (("segment_ids", segment_ids), ("mask", mask)):
        if x is not None:
            problem = f"{name} has the shape {x.shape}, and input_ids {word_ids.shape}."
            require_shape(x.shape, word_ids.shape, problem)
    batch, length = word_ids.shape
    total = _total(
        look_up(0, word_ids),
        look_up(1, G.arange(length) if position_ids is None else position_ids),
        None if segment_ids is None else look_up(2, segment_ids),
    )
    lengths = G.full(batch, 0) if mask is None else G.sum(G.cast(G.equal(mask, 1), "int32"), 1)
    y = G.layer_norm(total, gamma, beta, -1, epsilon)
    return G.cast(y, gamma.dtype), G.cast(lengths, "int32"), G.cast(total, gamma.dtype)

"""Converters for weights of a few bits, where each block has its own scale and zero point.

The weights stay packed in words. A kernel unpacks them with shifts and masks, in its registers.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape, wide
from loopwright.bridges.onnx.converters.operands import refuse_inputs, static_value
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import Array, Node, is_float
from loopwright.graph.ops import block_products
from loopwright.ops.definitions.arguments import one_axis

FOUR_BITS = {"int4": 8, "uint4": 0}
"""ONNX's 4-bit integers, each with what must be added to make it unsigned."""


def dequantized_blocks(x: Array, scale: Tensor, zero: Tensor, axis: int, block: int) -> Tensor:
    """Returns `(x - zero) * scale` in float32, for 4-bit `x` whose `axis` is made of whole blocks.

    `scale` and `zero` have the rank of `x`, and one element for each block or for the whole axis.
    """
    shift = FOUR_BITS[x.dtype.name]
    steps = np.moveaxis((x.astype(np.int8) + shift).view(np.uint8), axis, -1)
    words = np.ascontiguousarray(steps[..., ::2] | steps[..., 1::2] << 4).view("<i4")
    zero = shift if zero is None else zero.astype(np.int8) + np.int8(shift)
    moved = (G.moveaxis(y, axis, -1) if _rank(y) else y for y in (scale, zero))
    return G.moveaxis(_decoded(G.constant(words), 4, block, *moved), -1, axis)


def _decoded(words: Tensor, bits: int, block: int, scales: Tensor, zeros: Tensor) -> Tensor:
    """Returns the float32 weights that rows of int32 `words` hold, the lowest bits first."""
    *outer, count = words.shape
    blocks = count * 32 // (bits * block)
    fields = G.reshape(words, (*outer, blocks, block * bits // 32, 1))
    steps = G.right_shift(fields, np.arange(0, 32, bits, dtype=np.int32)) & (1 << bits) - 1

    def per_block(x: Tensor, dtype: str) -> Tensor:
        if not _rank(x):
            return G.cast(x, dtype)
        own = G.reshape(x, (*x.shape, 1, 1))
        return G.cast(G.constant(own) if isinstance(own, np.ndarray) else own, dtype)

    if _rank(zeros) and is_float(zeros.dtype):
        centered = G.cast(steps, "float32") - per_block(zeros, "float32")
    else:
        centered = G.cast(steps - per_block(zeros, "int32"), "float32")
    return G.reshape(centered * per_block(scales, "float32"), (*outer, blocks * block))


def _unpacked(packed: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` fields in each row of bytes, as a byte each."""
    fields = G.right_shift(packed[..., None], np.arange(0, 8, bits, dtype=np.uint8))
    rows = G.reshape(G.bitwise_and(fields, (1 << bits) - 1), (*packed.shape[:-1], -1))
    return G.slice_along(rows, -1, 0, count)


def _rank(x: Tensor) -> int:
    return 0 if isinstance(x, int) else int(x.ndim)


def _require_blocks(block_size: int) -> None:
    is_valid = block_size >= 16 and block_size.bit_count() == 1
    require(is_valid, f"block_size must be a power of 2 from 16 on, got {block_size}.")


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    g_idx: Tensor = None,
    bias: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """With `accuracy_level` 4 and 4 bits, it rounds `a` to bytes and multiplies integers."""
    refuse_inputs(g_idx=g_idx)
    _require_blocks(block_size)
    blocks = -(-K // block_size)
    require(is_float(a.dtype) and a.ndim > 0, f"A must hold floats, got {a.dtype}{list(a.shape)}.")
    require_shape(a.shape[-1:], (K,), f"A has the shape {a.shape}, and K is {K}.")
    needed = N * blocks * block_size * bits // 8
    is_whole = b.dtype == np.uint8 and b.size == needed > 0
    require(is_whole, f"B must hold {needed} bytes, got {b.dtype}{list(b.shape)}.")
    require(scales.size == N * blocks, f"it needs {N} x {blocks} scales, got {scales.shape}.")
    scales = G.reshape(scales, (N, blocks))
    if zeros is None:
        zeros = np.array(1 << bits - 1, np.uint8)
    else:
        each = blocks if is_float(zeros.dtype) else -(-blocks * bits // 8)
        require(zeros.size == N * each, f"it needs {N} x {each} zero points, got {zeros.shape}.")
        zeros = G.reshape(zeros, (N, each))
        zeros = zeros if is_float(zeros.dtype) else _unpacked(zeros, bits, blocks)

    packed = np.ascontiguousarray(static_value(b)).reshape(N, -1)
    padding = [(0, 0)] * (a.ndim - 1) + [(0, blocks * block_size - K)]
    x = G.pad(wide(a), padding) if K % block_size else wide(a)
    if (accuracy_level, bits) == (4, 4) and block_size >= block_products.TERMS:
        parts = blocks, block_size // block_products.TERMS, block_products.TERMS
        steps = np.stack([packed & 15, packed >> 4], -1).reshape(N, *parts)
        rows = G.reshape(x, (x.size // x.shape[-1], *parts))
        y = block_products.block_product(rows, block_products.paired(steps), scales, zeros)
        y = G.reshape(y, (*a.shape[:-1], N))
    else:
        weights = _decoded(G.constant(packed.view("<i4")), bits, block_size, scales, zeros)
        y = G.matmul(x, G.transpose(weights))
    if bias is not None:
        require_shape(bias.shape, (N,), f"the bias must have the shape ({N},), got {bias.shape}.")
    return G.cast(y if bias is None else G.add(y, wide(bias)), a.dtype)


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Gathers packed rows, and decodes only those. An index out of range gives zeros."""
    _require_blocks(block_size)
    require(not isinstance(data, Node), "its data must be a constant.")
    g, q = one_axis(gather_axis, data.ndim), one_axis(quantize_axis, data.ndim)
    require(g != q, f"it cannot gather along axis {g}, which is also the quantized one.")
    zero: Any = 1 << bits - 1
    if (shift := FOUR_BITS.get(data.dtype.name)) is not None:
        length, bits = data.shape[q], 4
        steps = np.moveaxis((data.astype(np.int8) + shift).view(np.uint8), q, -1)
        steps = np.pad(steps, [(0, 0)] * (data.ndim - 1) + [(0, length % 2)])
        packed = steps[..., ::2] | steps[..., 1::2] << 4
        zero = (
            shift
            if zeros is None
            else np.moveaxis(static_value(zeros).astype(np.int8) + shift, q, -1)
        )
    else:
        require(data.dtype == np.uint8, f"its data cannot be of the type {data.dtype}.")
        require(q == data.ndim - 1, "data of bytes must be quantized along its last axis.")
        packed, length = data, data.shape[q] * 8 // bits
        zero = zero if zeros is None else _unpacked(zeros, bits, -(-length // block_size))
    blocks, scales_last = -(-length // block_size), G.moveaxis(scales, q, -1)
    for name, x in (("scales", scales_last), ("zero points", zero)):
        wanted = (*packed.shape[:-1], blocks)
        require(not _rank(x) or x.shape == wanted, f"its {name} do not fit {blocks} blocks.")
    spare = blocks * block_size * bits // 8 - packed.shape[-1]
    padded = np.pad(packed, [(0, 0)] * (data.ndim - 1) + [(0, spare)]) if spare else packed
    words, count = np.ascontiguousarray(padded).view("<i4"), data.shape[g]

    axis = g - (q < g)  # now that the quantized axis is the last
    is_inside = G.bitwise_and(G.less_equal(-count, indices), G.less(indices, count))
    safe = G.where(is_inside, indices, 0)
    rows = (G.take(x, safe, axis) if _rank(x) else x for x in (words, scales_last, zero))
    y = G.slice_along(_decoded(next(rows), bits, block_size, *rows), -1, 0, length)
    trailing = (1,) * (y.ndim - axis - indices.ndim)
    y = G.where(G.reshape(is_inside, (*indices.shape, *trailing)), y, 0)
    return G.cast(G.moveaxis(y, -1, q + (indices.ndim - 1) * (g < q)), scales.dtype)

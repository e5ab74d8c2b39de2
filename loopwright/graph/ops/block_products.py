"""The product of bytes with 4-bit weights, where each block of 32 terms has its own scales.

A block is summed in integers, so it is no plain product of two dequantized operands.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Kind, Primitive, Type, Value, bind, type_of
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops import reductions
from loopwright.graph.ops.views import broadcast_to, reshape
from loopwright.ir import Expr
from loopwright.schedule.intrinsics.dots import BLOCK

TERMS = 32
_WORDS, _HALVES, _BYTES = BLOCK


def paired(steps: Array) -> Array:
    """Packs integers in [0, 15], in rows of 32, as `block_product` takes them.

    Each 4 bytes hold 8 neighbours, the first four in their low halves. So one mask or shift gives
    the 4 terms that a dot-product instruction takes in a lane.
    """
    blocks = steps.reshape(*steps.shape[:-1], *BLOCK)
    return blocks[..., 0, :] | blocks[..., 1, :] << 4  # type: ignore[no-any-return]


def block_product(x: Value, weights: Value, scales: Value, zeros: Value) -> Value:
    """Rounds `x` to 8 bits, with a scale for each 32 terms, and multiplies it by the weights.

    Args:
        x: float32, of the shape (rows, blocks, parts, 32).
        weights: From `paired`, of the shape (columns, blocks, parts, 4, 4).
        scales: Of the shape (columns, blocks). A weight is (step - zero) * scale.
        zeros: Of that shape too, or one number.
    """
    x_scales = reductions.max(p.abs(x), -1, True) / 127
    steps = p.round(x * p.where(p.equal(x_scales, 0), 0, 1 / x_scales))
    rounded = p.cast(steps, "int8")
    means = p.cast(reductions.sum(p.cast(rounded, "int32"), -1), "float32") / TERMS
    if not zeros.ndim:  # then a row's share of the zero point is the same in every column
        means, zeros = means * p.cast(zeros, "float32"), broadcast_to(np.float32(1), scales.shape)
    x_scales = reshape(x_scales, x.shape[:-1])
    return bind(BLOCK_PRODUCT, rounded, weights, x_scales, scales, means, zeros)


def _infer(x: Value, weights: Value, *others: Value) -> Type:
    (rows, *blocks, _), columns = x.shape, weights.shape[0]
    by_row, by_column = (rows, *blocks), (columns, *blocks[:1])
    shapes = [(*by_row, TERMS), (columns, *blocks, _WORDS, _BYTES), *(by_row, by_column) * 2]
    is_typed = (x.dtype, weights.dtype, x.ndim) == (np.int8, np.uint8, 4)
    if not is_typed or [y.shape for y in (x, weights, *others)] != shapes:
        given = ", ".join(str(type_of(y)) for y in (x, weights, *others))
        raise LoopwrightError(f"these are not the operands of a block product: {given}.")
    return Type((rows, columns), np.dtype(np.float32))


def _evaluate(
    x: Array, weights: Array, x_scales: Array, scales: Array, means: Array, zeros: Array
) -> Any:
    steps = np.stack([weights & 15, weights >> 4], -2).reshape(*weights.shape[:-2], TERMS)
    scales = scales.astype(np.float32)[..., None]
    left, right = x * x_scales[..., None], steps * scales[..., None]
    offsets = np.einsum("mbp,nb->mn", means * x_scales, zeros * scales[..., 0], optimize=True)
    return (np.tensordot(left, right, ((1, 2, 3), (1, 2, 3))) - TERMS * offsets).astype(np.float32)


def _define(x: te.Tensor, weights: te.Tensor, *others: te.Tensor) -> te.Tensor:
    x_scales, scales, means, zeros = others
    extents = zip("bpghr", (*x.shape[1:3], *BLOCK), strict=True)
    b, part, g, h, r = axes = [te.reduce_axis((0, n), name) for name, n in extents]

    def element(i: Expr, j: Expr) -> Any:
        step = weights[j, b, part, g, r] >> (h * 4).astype("uint8") & 15
        term = x[i, b, part, (g * _HALVES + h) * _BYTES + r].astype("int32") * step.astype("int32")
        offset = means[i, b, part] * zeros[j, b].astype("float32")
        scale = x_scales[i, b, part] * scales[j, b].astype("float32")
        return te.sum((term.astype("float32") - offset) * scale, axis=axes)

    product: te.Tensor = te.compute((x.shape[0], weights.shape[0]), element, name="product")
    return product


BLOCK_PRODUCT = Primitive("block_product", Kind.CONTRACTION, _infer, _evaluate, _define)

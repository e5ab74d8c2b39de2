"""Generates varied programs, on which the cost models are fitted and trained.

Stored measurements name a program by its family and seed. A change to a family, or to an operator
that it uses, outdates them. So add a family rather than change one.
"""

from __future__ import annotations

from collections.abc import Callable

from loopwright.calibration.families import products, streams, windows
from loopwright.calibration.families.draw import Draw, Tensor
from loopwright.ir.program import Program
from loopwright.ir.tensor import Placeholder, operations

FAMILIES: dict[str, Callable[[Draw], Tensor]] = {
    "matmul": products.matmul,
    "dense": products.dense,
    "batched": products.batched,
    "skinny": products.skinny,
    "conv": windows.conv,
    "conv, channels last": windows.conv_channels_last,
    "depthwise": windows.depthwise,
    "conv gradient": windows.conv_gradient,
    "quantized": products.quantized,
    "distance": products.distance,
    "pooling": windows.pooling,
    "reduction": streams.reduction,
    "norm": streams.norm,
    "attention": products.attention,
    "elementwise": streams.elementwise,
    "permutation": streams.permutation,
    "stencil": windows.stencil,
    "contraction": products.contraction,
    "similarity": products.similarity,
    "two layers": products.two_layers,
    "other conv": windows.other_conv,
    "correlation": windows.correlation,
    "image norm": streams.image_norm,
    "rearrangement": streams.rearrangement,
    "transpose": streams.transpose,
    "short": products.short,
}


def generated(family: str, seed: int, scale: float = 1.0) -> Program:
    """Returns a program of a family. A `scale` below 1 leaves out the largest ones."""
    draw = Draw(f"{family} {seed}")
    draw.scale = scale
    output = FAMILIES[family](draw)
    inputs = (op.output(0) for op in operations([output.op]) if isinstance(op, Placeholder))
    return Program([*inputs, output])

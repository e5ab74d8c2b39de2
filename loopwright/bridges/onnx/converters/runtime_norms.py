"""Converters for ONNX Runtime's normalizations, most of which take in the sum before them."""

from __future__ import annotations

from loopwright.bridges.common.tensors import Tensor
from loopwright.bridges.onnx.converters.layers import rms_norm
from loopwright.bridges.onnx.converters.registry import converts


@converts("SimplifiedLayerNormalization")  # ONNX Runtime puts it in the default domain
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)

"""Applies `torch.autocast` to the fused operator that `nn.TransformerEncoderLayer` infers with.

In eager PyTorch, the products inside that operator are autocast, and its result is narrow. Tracing
never looks inside, so without this the layer would compute and return float32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

_ENCODER_LAYER = torch._transformer_encoder_layer_fwd
# The positions of the input, and of the weights and biases of the four products. Norms stay wide.
_CAST_ARGUMENTS = (0, 3, 4, 5, 6, 14, 15, 16, 17)


def autocast_fused_layers(module: fx.GraphModule) -> None:
    """Replaces each fused layer in Dynamo's graph with one that casts if autocast is on."""
    calls = module.graph.find_nodes(op="call_function", target=_ENCODER_LAYER)
    if positional := [x for x in calls if len(x.args) > max(_CAST_ARGUMENTS)]:
        for node in positional:
            node.target = _encoder_layer
        module.recompile()


def _encoder_layer(*arguments: Any, **options: Any) -> torch.Tensor:
    """Runs during tracing, so it also sees an autocast block inside the compiled function."""
    x, given = arguments[0], list(arguments)
    if x.is_cpu and x.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        for n in _CAST_ARGUMENTS:
            given[n] = given[n].to(torch.get_autocast_dtype("cpu"))
    return _ENCODER_LAYER(*given, **options)

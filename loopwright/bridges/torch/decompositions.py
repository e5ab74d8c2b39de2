"""Which ATen operators PyTorch takes apart before the converters see them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from loopwright.bridges.torch.converters import CONVERTERS, is_random

aten = torch.ops.aten

_BEYOND_CORE = (
    aten.addmv,
    aten.dist,
    aten.grid_sampler_2d,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_trilinear3d,
)


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """An operator with a converter stays whole. So does a random one, to draw what eager draws."""
    core: Any = core_aten_decompositions()
    known = dict(core.items()) | get_decompositions(_BEYOND_CORE)
    kept = {op: rule for op, rule in known.items() if not (str(op) in CONVERTERS or is_random(op))}
    return kept | {aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, rate: float, is_training: bool | None) -> Any:
    """The mask does not read `x`, so all masks are drawn first and the graph stays whole."""
    if not x.is_cpu or is_training is False or not 0 < rate < 1:
        return NotImplemented
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - rate)
    return x * mask * (1 / (1 - rate)), mask

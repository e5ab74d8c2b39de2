"""Chooses the ATen operators that PyTorch decomposes into simpler ones before conversion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.traceback import get_current_meta

from loopwright.bridges.torch.converters.registry import CONVERTERS, is_random
from loopwright.graph.ops.views import inverse

aten = torch.ops.aten

_MEAN = 1  # as the `reduction` of a loss

# These are decomposed in addition to PyTorch's core set.
_NON_CORE = (
    aten.addmv,
    aten.dist,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_trilinear3d,
)

# Their decompositions give other answers than eager PyTorch does, so they stay in PyTorch.
_INEXACT = (
    aten.binary_cross_entropy,  # takes probabilities outside [0, 1]
    aten.grid_sampler_2d,  # multiplies by 0 what lies outside, which makes an infinity NaN
    aten.linspace,  # rounds integers another way
    aten.logspace,
    aten.logit_backward,  # has the wrong sign at -0.0
)


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """Returns the rules by operator. Random operators, and those with a converter, stay whole."""
    core: Any = core_aten_decompositions()
    known: dict[Any, Any] = dict(core.items()) | get_decompositions(_NON_CORE)
    kept = {
        op: rule
        for op, rule in known.items()
        if not (str(op) in CONVERTERS or is_random(op) or op.overloadpacket in _INEXACT)
    }
    return kept | {
        aten.native_dropout.default: _dropout,
        aten.bernoulli.p: _bernoulli,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        aten.take.default: _take,
    }


def _smooth_l1_loss_backward(g: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    """Replaces PyTorch's rule, which goes through `sign` and so turns NaN into 0."""
    wide = torch.promote_types(g.dtype, torch.float32)
    gap = x.to(wide) - target.to(wide)
    slope = torch.where(gap <= -beta, -1, torch.where(gap >= beta, 1, gap / beta))
    return (g * slope / (x.numel() if reduction == _MEAN else 1)).to(g.dtype)


def _take(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Replaces PyTorch's rule, which needs the value of a 0-d index during tracing."""
    return x.reshape(-1)[index.reshape(-1)].reshape(index.shape)


def _dropout(x: torch.Tensor, rate: float, is_training: bool | None) -> Any:
    """Decomposes dropout. The mask is drawn without reading `x`, so as not to split the graph."""
    if not x.is_cpu or is_training is False:
        return NotImplemented
    if rate == 1:  # eager dropout then draws nothing
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - rate)
    return x * (mask.to(x.dtype) / (1 - rate)), mask


def _bernoulli(x: torch.Tensor, chance: float) -> Any:
    """Draws in memory order if the user's code called dropout or `bernoulli_`, as eager does.

    Tracing turns those into `bernoulli`, which draws in row-major order. Only the recorded source
    function tells them apart.
    """
    sources = get_current_meta().get("source_fn_stack") or [("", "")]
    name = str(getattr(sources[-1][1], "__name__", sources[-1][1]))
    order = x.dim_order()
    if not x.is_cpu or name.partition(".")[0] == "bernoulli" or list(order) == sorted(order):
        return NotImplemented
    return aten.bernoulli.p(x.permute(order), chance).permute(inverse(order))

"""Converters for reductions. They ignore `keepdim`, since `as_results` reshapes the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from loopwright import graph as G
from loopwright.bridges.common.tensors import wide
from loopwright.bridges.torch.converters.operands import at_least_1d, axes_of, to_dtype
from loopwright.bridges.torch.converters.registry import OpCall, converts


def _reduce(
    reduction: Callable[..., Any], op: OpCall, x: Any, dims: Any = None, *_: Any, **__: Any
) -> Any:
    return op.as_results(reduction(to_dtype(x, op.dtype), axes_of(x, dims)))


def _position(find: Callable[..., Any], op: OpCall, x: Any, dim: int | None, keepdim: bool) -> Any:
    return op.as_results(find(G.reshape(x, x.size) if dim is None else at_least_1d(x), dim or 0))


def _extreme(
    reduction: Callable[..., Any], find: Callable[..., Any], op: OpCall, x: Any, dim: int, _: bool
) -> Any:
    return op.as_results(reduction(at_least_1d(x), dim), find(at_least_1d(x), dim))


converts("sum.dim_IntList")(functools.partial(_reduce, G.sum))
converts("prod prod.dim_int")(functools.partial(_reduce, G.prod))
converts("mean mean.dim")(functools.partial(_reduce, G.mean))
converts("max amax")(functools.partial(_reduce, G.max))
converts("min amin")(functools.partial(_reduce, G.min))
converts("logsumexp")(functools.partial(_reduce, G.logsumexp))
converts("argmax")(functools.partial(_position, G.argmax))
converts("argmin")(functools.partial(_position, G.argmin))
converts("max.dim")(functools.partial(_extreme, G.max, G.argmax))
converts("min.dim")(functools.partial(_extreme, G.min, G.argmin))


@converts("any any.dim any.dims")
def _any(op: OpCall, x: Any, dims: Any = None, keepdim: bool = False) -> Any:
    """Converts `any`, for which `dims=[]` means no axes. For other reductions it means all."""
    return op.as_results(G.max(G.cast(x, "bool"), [] if dims == [] else axes_of(x, dims)))


def _double(x: Any) -> Any:
    """Widens float32 to float64, in which eager PyTorch computes running sums and variances."""
    return G.cast(x, "float64") if x.dtype == "float32" else x


@converts("cumsum")
def _cumsum(op: OpCall, x: Any, dim: int, dtype: Any) -> Any:
    return op.as_results(G.cumsum(_double(at_least_1d(to_dtype(x, op.dtype))), dim))


def _moments(is_root: bool, op: OpCall, x: Any, dims: Any, correction: Any, keepdim: bool) -> Any:
    axes, x = axes_of(x, dims), _double(wide(x))
    spread = G.var(x, axes, ddof=1 if correction is None else correction)
    moments = G.sqrt(spread) if is_root else spread, G.mean(x, axes)
    return op.as_results(*moments[: len(op.results)])


converts("var.correction var_mean.correction")(functools.partial(_moments, False))
converts("std.correction std_mean.correction")(functools.partial(_moments, True))


@converts("linalg_vector_norm")
def _norm(op: OpCall, x: Any, order: float, dims: Any, keepdim: bool, dtype: Any) -> Any:
    sizes: Any = G.abs(wide(G.cast(x, op.dtype)))
    axes = axes_of(x, dims)
    if math.isinf(order):
        return op.as_results((G.max if order > 0 else G.min)(sizes, axes))
    if order in (0, 1):
        return op.as_results(G.sum(sizes if order else G.not_equal(sizes, 0), axes))
    if order == 2:
        return op.as_results(G.sqrt(G.sum(sizes * sizes, axes)))
    return op.as_results(G.power(G.sum(G.power(sizes, order), axes), 1 / order))

"""Converters for ONNX Runtime's activations, and the products that it fuses with one.

Each is taken apart again, and the graph compiler makes its own choice of what to fuse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape, scaled, wide
from loopwright.bridges.onnx.converters import elementwise
from loopwright.bridges.onnx.converters.layers import gemm
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.bridges.onnx.converters.windows import WindowAttributes, conv

# Each function, and the names of the numbers that it takes, in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (G.clip, ("min", "max")),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (elementwise.hard_swish, ()),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "Relu": (G.relu, ()),
    "ScaledTanh": (lambda x, alpha, beta: G.tanh(x * beta) * alpha, ("alpha", "beta")),
    "Selu": (lambda x, a, g: elementwise.selu(x, alpha=a, gamma=g), ("alpha", "gamma")),
    "Sigmoid": (G.sigmoid, ()),
    "Softplus": (G.softplus, ()),
    "Softsign": (elementwise.softsign, ()),
    "Tanh": (G.tanh, ()),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
}


def _activated(x: Tensor, activation: str, numbers: Sequence[float]) -> Tensor:
    listed = ", ".join(filter(None, _ACTIVATIONS))
    require(activation in _ACTIVATIONS, f"activation must be one of {listed}, got {activation!r}.")
    function, names = _ACTIVATIONS[activation]
    wanted = " and ".join(names) or "no numbers"
    require(len(numbers) == len(names), f"the activation {activation} takes {wanted}: {numbers}.")
    return function(x, *numbers)


def _biased_gelu(approximate: bool, x: Tensor, bias: Tensor = None) -> Tensor:
    return G.cast(G.gelu(x if bias is None else G.add(wide(x), wide(bias)), approximate), x.dtype)


converts("com.microsoft.Gelu")(lambda x: G.gelu(x))
converts("com.microsoft.BiasGelu")(lambda x, bias: _biased_gelu(False, x, bias))
converts("com.microsoft.FastGelu")(partial(_biased_gelu, True))


@converts("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return elementwise.swish(x, alpha=alpha)


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    def arranged(x: Tensor, rows_come_first: bool, is_transposed: bool) -> Tensor:
        x = G.moveaxis(x, 0, -2) if rows_come_first else x
        return G.moveaxis(x, -1, -2) if is_transposed and x.ndim > 1 else x

    y = G.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return G.cast(scaled(wide(y), alpha), a.dtype)


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, version=13)
    numbers = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return _activated(y, activation, numbers)


@converts("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    *,
    window: WindowAttributes,
    activation: str = "",
    activation_params: list[float] | None = None,
) -> Tensor:
    y = conv(x, weights, bias, window=window)
    if residual is not None:
        require_shape(residual.shape, y.shape, f"Z has the shape {residual.shape}, not {y.shape}.")
        y = G.add(y, residual)
    return _activated(y, activation, activation_params or [])

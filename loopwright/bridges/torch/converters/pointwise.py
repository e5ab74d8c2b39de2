"""Converters for elementwise operators, with PyTorch's type promotion."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loopwright import graph as G
from loopwright.bridges.common.tensors import UNARY, require
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.bridges.torch.layouts import DTYPES
from loopwright.graph.ir.node import is_float

_TORCH_DTYPES = {own: original for original, own in DTYPES.items()}


def _is_tensor(x: object) -> bool:
    return isinstance(x, G.Node | np.ndarray)


def _is_varying(x: object) -> bool:
    return isinstance(x, G.Node | G.Size)


def _promoted(formula: Callable[..., Any], op: OpCall, *operands: Any, **options: Any) -> Any:
    require(complex not in map(type, operands), "complex numbers are not supported")
    promoted = [op.promote(x) if _is_tensor(x) or _is_varying(x) else x for x in operands]
    options = {name: op.promote(x) if _is_varying(x) else x for name, x in options.items()}
    with np.errstate(all="ignore"):
        return G.cast(formula(*promoted, **options), op.dtype)


def promoting(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a formula that takes no `OpCall`, and gets its tensors already promoted."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        converts(names)(functools.partial(_promoted, formula))
        return formula

    return register


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


_FORMULAS: dict[str, Callable[..., Any]] = {
    **UNARY,
    "atan2": G.arctan2,
    "bitwise_and.Tensor bitwise_and.Scalar logical_and": G.bitwise_and,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": G.left_shift,
    "__lshift__.Tensor __lshift__.Scalar": G.left_shift,
    "bitwise_not logical_not": G.invert,
    "bitwise_or.Tensor bitwise_or.Scalar logical_or": G.bitwise_or,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": G.right_shift,
    "__rshift__.Tensor __rshift__.Scalar": G.right_shift,
    "bitwise_xor.Tensor bitwise_xor.Scalar logical_xor": G.bitwise_xor,
    "clamp clamp.Tensor hardtanh": G.clip,
    "exp2": G.exp2,
    "fmax": lambda a, b: G.where(G.isnan(a) | (b > a), b, a),
    "fmin": lambda a, b: G.where(G.isnan(a) | (b < a), b, a),
    "gelu": lambda x, approximate: G.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, slope: G.where(x > 0, x, x * slope),
    "log": G.log,
    "log10": G.log10,
    "log2": G.log2,
    "maximum": G.maximum,
    "minimum": G.minimum,
    "prims::fma": lambda a, b, c: a * b + c,
    "rsqrt": G.rsqrt,
    "silu": G.silu,
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: G.subtract(a, _scaled(b, alpha)),
    "trunc": lambda x: G.trunc(x) if is_float(x.dtype) else x,
}
for _names, _formula in _FORMULAS.items():
    promoting(_names)(_formula)


@promoting("add.Tensor add.Scalar")
def _add(a: Any, b: Any, alpha: Any = 1) -> Any:
    total = G.bitwise_or if a.dtype == bool and alpha == 1 else G.add
    return total(a, _scaled(b, alpha))


@promoting("mul.Tensor mul.Scalar")
def _multiply(a: Any, b: Any) -> Any:
    return (G.bitwise_and if a.dtype == bool else G.multiply)(a, b)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    ways: dict[str | None, Any] = {None: G.divide, "floor": G.floor_divide, "trunc": G.trunc_divide}
    return ways[rounding_mode](a, b)


def _remainder(a: Any, b: Any) -> Any:
    """Computes `G.mod`, except that a floating-point zero keeps the sign of `a`."""
    if not is_float(a.dtype):
        return G.mod(a, b)
    rest: Any = G.fmod(a, b)
    return G.where(G.not_equal(rest, 0) & G.not_equal(rest < 0, b < 0), G.add(rest, b), rest)


def _division(formula: Callable[..., Any], op: OpCall, a: Any, b: Any, **options: Any) -> Any:
    result = _promoted(formula, op, a, b, **options)
    # On a GPU, eager mode raises no error either.
    if not (is_float(op.dtype) or op.is_on_gpu) and result.size != 0:
        op.fall_back_if(G.equal(G.cast(b, op.dtype), 0), "an integer was divided by zero")
    return result


def _modulo(formula: Callable[..., Any], op: OpCall, a: Any, b: Any) -> Any:
    """Converts `fmod` or `remainder`. As eager does, it rounds `b` to a float result's dtype."""
    return _division(formula, op, a, G.cast(b, op.dtype) if is_float(op.dtype) else b)


converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")(
    functools.partial(_division, _divide)
)
converts("fmod.Tensor fmod.Scalar")(functools.partial(_modulo, G.fmod))
converts("remainder.Tensor remainder.Scalar")(functools.partial(_modulo, _remainder))


@promoting("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def _power(base: Any, exponent: Any) -> Any:
    if not _is_tensor(exponent) and abs(exponent) > 1 << 24 and is_float(base.dtype):
        base = G.cast(base, "float64")  # as a float32, an odd exponent would become even
    if _is_tensor(exponent) or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return G.power(base, exponent)
    if exponent < 0:
        return G.divide(1, _power(base, -exponent))
    return G.sqrt(base) if exponent == 0.5 else functools.reduce(G.multiply, [base] * int(exponent))


@promoting("sign")
def _sign(x: Any) -> Any:
    """Returns the sign of `x`. NaN gives 0, as in PyTorch and unlike `G.sign`."""
    return x if x.dtype == bool else G.subtract(G.cast(x > 0, x.dtype), G.cast(x < 0, x.dtype))


@promoting("elu")
def _elu(x: Any, alpha: float, scale: float, input_scale: float) -> Any:
    return G.where(x > 0, _scaled(x, scale), G.expm1(_scaled(x, input_scale)) * (alpha * scale))


@converts("where.self")
def _where(op: OpCall, condition: Any, a: Any, b: Any) -> Any:
    return G.where(condition, G.cast(a, op.dtype), G.cast(b, op.dtype))


converts("isnan")(lambda op, x: G.isnan(x))
converts("isinf")(lambda op, x: G.isinf(x) if is_float(x.dtype) else G.full(x.shape, False))


def _compare(test: Callable[..., Any], op: OpCall, a: Any, b: Any) -> Any:
    """Applies the comparison `test` in the dtype that PyTorch promotes `a` and `b` to."""

    def alike(x: Any) -> Any:
        if not _is_tensor(x):
            return 0 if type(x) is G.Size else x
        return torch.empty([1] * x.ndim, dtype=_TORCH_DTYPES[x.dtype], device="meta")

    common = torch.result_type(alike(a), alike(b))
    require(common in DTYPES, f"{common} is not supported")
    return test(G.cast(a, DTYPES[common]), G.cast(b, DTYPES[common]))


_TESTS: dict[str, Callable[..., Any]] = {
    "eq": G.equal,
    "ne": G.not_equal,
    "lt": G.less,
    "le": G.less_equal,
    "gt": G.greater,
    "ge": G.greater_equal,
}
for _name, _test in _TESTS.items():
    converts(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _test))

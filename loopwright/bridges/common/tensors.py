"""Small checks and tensor operations that the converters of both bridges use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Shape, broadcast_shapes, is_float, is_symbolic
from loopwright.graph.ops.pointwise import working
from loopwright.ir.sizes import Dim, maximum, mismatch_error

Tensor: TypeAlias = Any
"""A graph node, an array if the value is a constant, or None for an omitted optional input."""

# The functions of one operand that ONNX and PyTorch both have, by their names in lower case.
UNARY: dict[str, Callable[..., Tensor]] = {
    "abs": G.abs,
    "acos": G.arccos,
    "acosh": G.arccosh,
    "asin": G.arcsin,
    "asinh": G.arcsinh,
    "atan": G.arctan,
    "atanh": G.arctanh,
    "ceil": lambda x: G.ceil(x) if is_float(x.dtype) else x,
    "cos": G.cos,
    "cosh": G.cosh,
    "erf": lambda x: G.cast(G.erf(x), x.dtype),
    "exp": G.exp,
    "expm1": G.expm1,
    "floor": lambda x: G.floor(x) if is_float(x.dtype) else x,
    "log1p": G.log1p,
    "neg": G.negative,
    "reciprocal": lambda x: G.divide(1, x),
    "relu": G.relu,
    "round": lambda x: G.round(x) if is_float(x.dtype) else x,
    "sigmoid": G.sigmoid,
    "sin": G.sin,
    "sinh": G.sinh,
    "sqrt": G.sqrt,
    "tan": G.tan,
    "tanh": G.tanh,
}


def require(condition: object, reason: str) -> None:
    """Refuses an operator unless `condition` holds.

    The ONNX bridge then rejects the model, and the PyTorch bridge leaves the operator to PyTorch.
    """
    if not condition:
        raise LoopwrightError(reason)


def require_shape(shape: Shape, wanted: Shape, reason: str) -> None:
    """Like `require`, for two shapes. An importer can assume that symbolic extents are equal."""
    require(len(shape) == len(wanted), reason)
    if shape != wanted:
        raise mismatch_error(reason, zip(shape, wanted, strict=True))


def wide(x: Tensor) -> Tensor:
    """Casts a 16-bit float to float32, so that a formula rounds only once. Other dtypes stay."""
    return G.cast(x, working(x.dtype))


def real(x: Tensor, for_integers: str = "float64") -> Tensor:
    """Returns `x` as a float of 32 bits or more."""
    return wide(x) if is_float(x.dtype) else G.cast(x, for_integers)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Multiplies `x` by a number, in the dtype of `x`. A factor of 1 adds no node."""
    return x if factor == 1 else G.multiply(x, G.cast(factor, x.dtype))


def linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    """Returns `x @ weight.T + bias`, for a `weight` of the shape (out, in)."""
    product = G.matmul(x, G.transpose(weight))
    return product if bias is None else G.add(product, bias)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes a vector so that it broadcasts along one axis of a tensor with `rank` axes."""
    return G.reshape(x, [x.size if d == axis else 1 for d in range(rank)])


def attention_scale(depth: Dim, dtype: object) -> Tensor:
    """Returns the usual factor on attention's scores: a number, or a node for a symbolic depth."""
    least = maximum(depth, 1)
    return least**-0.5 if isinstance(least, int) else G.rsqrt(G.cast(least, dtype))


def group_heads(x: Tensor, query_heads: Dim, key_heads: Dim) -> Tensor:
    """Splits axis 1 into (key head, query head that shares it), for grouped-query attention.

    `x` has the heads of the queries or of the keys, or broadcasts to (batch, heads, rows, columns).
    """
    if query_heads == key_heads:
        return x
    batch, heads, *rest = (1,) * (4 - x.ndim) + x.shape
    if is_symbolic((heads, query_heads, key_heads)):
        if heads in (1, key_heads):
            return G.reshape(x, (batch, heads, 1, *rest))
        require_shape((heads,), (query_heads,), f"{x.shape} does not have {query_heads} heads.")
        return G.reshape(x, (batch, key_heads, heads // key_heads, *rest))
    return G.reshape(x, (batch, min(heads, key_heads), max(heads // key_heads, 1), *rest))


def scatter(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, combine: str | None, axis: int = 0
) -> Tensor:
    """Calls `graph.scatter`. For bools, adding means "or", and multiplying means "and"."""
    if combine and x.dtype.kind == "b":
        combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
    return G.scatter(x, indices, updates, axis, combine)


def gather_by_repeating(x: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor | None:
    """Returns `graph.gather(x, indices, axis)` as a broadcast, or None if it cannot be one.

    It can if the indices are constants such as [0, 0, 1, 1], as in nearest-neighbour upsampling.
    """
    if not all(isinstance(index, np.ndarray) and index.size for index in indices):
        return None
    shape = broadcast_shapes(*(index.shape for index in indices))
    extents = list(zip(shape, x.shape[axis:], strict=False))
    if len(shape) != len(indices) or is_symbolic(tuple(extents)):
        return None
    if any(not old or new % old for new, old in extents):
        return None
    grid = np.ix_(*(np.arange(new) // (new // old) for new, old in extents))
    if not all(np.all(a == b) for a, b in zip(indices, grid, strict=True)):
        return None
    for d, (new, old) in enumerate(extents, axis):
        x = G.repeat(x, new // old, d)
    return x

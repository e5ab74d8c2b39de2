"""Publishes the operators of `ops.definitions` on nodes. The graph holds only their primitives.

The functions at the end adapt a definition whose parameters differ between `graph` and `ops`.
"""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, ParamSpec, cast

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Operand, Value, as_value, bind, integers
from loopwright.graph.ops import pointwise, reductions, views
from loopwright.graph.ops.binding import PRIMITIVES, on_nodes
from loopwright.graph.ops.moves import gather
from loopwright.graph.ops.products import PRODUCT
from loopwright.ir.broadcasting import surely
from loopwright.ir.sizes import Dim, mismatch_error
from loopwright.ops.definitions import (
    convolution,
    elementwise,
    normalization,
    pooling,
    products,
    resizing,
    shapes,
)
from loopwright.ops.definitions import softmax as softmaxes
from loopwright.ops.definitions.arguments import Axes, one_axis
from loopwright.ops.definitions.windows import Padding, Sizes

__all__ = [
    "arccosh", "arcsinh", "arctanh", "attention", "avg_pool", "batch_norm", "clip", "conv",
    "conv_transpose", "einsum", "expand_dims", "flip", "full", "gelu", "greater", "greater_equal",
    "isinf", "isnan", "layer_norm", "log_softmax", "logsumexp", "matmul", "max_pool", "mean",
    "moveaxis", "pad", "relu", "repeat", "resize", "rms_norm", "rsqrt", "sign", "silu",
    "slice_along", "softmax", "softplus", "split", "squeeze", "stack", "take", "tile",
    "trunc_divide", "var",
]  # fmt: skip

_P = ParamSpec("_P")

greater = on_nodes(elementwise.greater)
greater_equal = on_nodes(elementwise.greater_equal)
isnan = on_nodes(elementwise.isnan)
isinf = on_nodes(elementwise.isinf)
sign = on_nodes(elementwise.sign)
trunc_divide = on_nodes(elementwise.trunc_divide)
relu = on_nodes(elementwise.relu)
silu = on_nodes(elementwise.silu)
gelu = on_nodes(elementwise.gelu)
softplus = on_nodes(elementwise.softplus)
rsqrt = on_nodes(elementwise.rsqrt)
arcsinh = on_nodes(elementwise.arcsinh)
arccosh = on_nodes(elementwise.arccosh)
arctanh = on_nodes(elementwise.arctanh)

expand_dims = on_nodes(shapes.expand_dims)
squeeze = on_nodes(shapes.squeeze)
moveaxis = on_nodes(shapes.moveaxis)
slice_along = on_nodes(shapes.slice_along)
flip = on_nodes(shapes.flip)
tile = on_nodes(shapes.tile)
repeat = on_nodes(shapes.repeat)

mean = on_nodes(normalization.mean)
var = on_nodes(normalization.var)
batch_norm = on_nodes(normalization.batch_norm)
softmax = on_nodes(softmaxes.softmax)
log_softmax = on_nodes(softmaxes.log_softmax)
logsumexp = on_nodes(softmaxes.logsumexp)
einsum = on_nodes(products.einsum)
attention_scores = on_nodes(softmaxes.attention_scores)
softmax_average = on_nodes(softmaxes.softmax_average)
resize = on_nodes(resizing.resize)
max_pool = on_nodes(pooling.max_pool)


def matmul(a: Operand, b: Operand) -> Value:
    """`a @ b`: leading dimensions broadcast, and a vector gives the result no dimension."""
    x, y = pointwise.unified((a, b))
    if x.ndim == y.ndim == 2 and x.shape[1] == y.shape[0]:  # eager code does this at every layer
        return bind(PRODUCT, x, y, subscripts="ab,bc->ac")
    return cast(Value, products.matmul(PRIMITIVES, x, y))


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """`minimum(maximum(x, low), high)`. Either bound may be None."""
    return _apply(elementwise.clip, x, low, high)


def full(shape: Dim | Sequence[Dim], value: Operand, dtype: object = None) -> Value:
    """`value` everywhere. It takes no memory."""
    return views.broadcast_to(value if dtype is None else pointwise.cast(value, dtype), shape)


def stack(values: Sequence[Operand], axis: int = 0) -> Value:
    """Joins values of one shape along a new axis."""
    return _apply(shapes.stack, list(map(as_value, values)), axis)


def split(x: Operand, sizes: Sequence[Dim], axis: int = 0) -> list[Value]:
    """Cuts `x` into parts of these sizes along `axis`."""
    value, lengths = as_value(x), integers(sizes, "the sizes")
    along, whole = one_axis(axis, value.ndim), [views.Span(0, n) for n in value.shape]
    if any(surely(n < 0) for n in lengths) or sum(lengths) != value.shape[along]:
        problem = f"the sizes {lengths} do not make up axis {axis} of {value.shape}."
        raise mismatch_error(problem, [(sum(lengths), value.shape[along])])
    spans = map(views.Span, itertools.accumulate(lengths, initial=0), lengths)
    return [views.sliced(value, [*whole[:along], x, *whole[along + 1 :]]) for x in spans]


def take(x: Operand, indices: Operand, axis: int | EllipsisType | None = ...) -> Value:
    """Gathers along `axis`, which is as for `argmax`. A negative index counts from the end."""
    value, along = reductions.axis_or_flat("take", as_value(x), axis)
    return gather(value, [indices], along)


def pad(
    x: Operand, widths: Sequence[Sequence[Dim]], mode: str = "constant", value: Operand = 0
) -> Value:
    """Adds a border, with a (before, after) pair of widths for each axis. A negative one crops.

    `mode` is "constant", for a border of the number `value`, or else NumPy's "edge", "reflect",
    "symmetric" or "wrap".
    """
    return _apply(shapes.pad, as_value(x), widths, mode, value)


def layer_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Value:
    """Standardizes along the last axis or a tuple of axes. `weight` and `bias` broadcast to `x`."""
    return _apply(normalization.layer_norm, x, weight, bias, _named("layer_norm", x, axis), eps)


def rms_norm(
    x: Operand, weight: Operand | None = None, axis: Axes = -1, eps: float = 1e-5
) -> Value:
    """Divides by the root mean square along the last axis, or a tuple of axes."""
    return _apply(normalization.rms_norm, x, weight, _named("rms_norm", x, axis), eps)


def _named(name: str, x: Operand, axis: Axes) -> Axes:
    """Refuses an int that could mean either that axis alone or, as in `ops`, all from it on."""
    rank = as_value(x).ndim
    if isinstance(axis, numbers.Integral) and (first := one_axis(int(axis), rank)) < rank - 1:
        raise LoopwrightError(
            f"graph.{name}: axis={axis} is ambiguous for {rank} dimensions.\n  Write "
            f"axis=({first},) for that axis alone, or axis={tuple(range(first, rank))} for all "
            "axes from it on."
        )
    return axis


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    scale: float | None = None,
    *,
    causal: bool = False,
) -> Value:
    """`softmax(q @ k.T * scale + mask) @ v`, as `ops.attention` describes, in the dtype of `q`."""
    (query,) = pointwise.unified([q], is_fractional=True)
    operands = (pointwise.cast(x, pointwise.working(query.dtype)) for x in (query, k, v))
    given = None if mask is None else as_value(mask)
    return pointwise.cast(_apply(softmaxes.attention, *operands, given, causal, scale), query.dtype)


def avg_pool(
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window. What `ceil_mode` adds past the padding never counts."""
    options = stride, padding, ceil_mode, count_include_pad
    return _apply(pooling.avg_pool, x, kernel_size, *options, dilation=dilation)


def _apply(definition: Callable[..., Any], *args: object, **kwargs: object) -> Value:
    return cast(Value, definition(PRIMITIVES, *args, **kwargs))


def _with_bias_cast(definition: Callable[_P, Any]) -> Callable[_P, Any]:
    """In a graph, a convolution's bias may have any shape of the right size, and never promotes."""

    @functools.wraps(definition)
    def apply(xp: Any, x: Value, weight: Value, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
        if bias is not None:
            dtype = pointwise.unified((x, weight))[0].dtype
            bias = views.reshape(pointwise.cast(bias, dtype), bias.size)
        return cast(Any, definition)(xp, x, weight, bias, *args, **kwargs)

    return cast(Any, apply)  # type: ignore[no-any-return]


conv = on_nodes(_with_bias_cast(convolution.conv))
conv_transpose = on_nodes(_with_bias_cast(convolution.conv_transpose))

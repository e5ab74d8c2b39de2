"""Common operators on `te` tensors, with the names and meanings of NumPy and PyTorch.

Each takes tensors, returns tensors, and leaves the schedule to its caller. This file only publishes
them. `definitions` has those that `graph` shares, and `tensors` the primitives below them.
"""

from __future__ import annotations

from collections.abc import Callable

from loopwright.ir import Tensor
from loopwright.ir.expr import Op
from loopwright.ops.definitions import (
    convolution,
    normalization,
    pooling,
    products,
    resizing,
    shapes,
)
from loopwright.ops.definitions import elementwise as formulas
from loopwright.ops.definitions import softmax as softmaxes
from loopwright.ops.definitions.namespace import Scalar
from loopwright.ops.tensors import elementwise as pointwise
from loopwright.ops.tensors import indexing, lazy, moves, reductions, sorting, views
from loopwright.ops.tensors.binding import TensorOperator, on_tensors

__all__ = [  # noqa: RUF022  the reference shows them in this order
    "elementwise", "add", "subtract", "multiply", "divide", "floor_divide", "mod", "power",
    "minimum", "maximum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "logical_and", "logical_or", "logical_xor", "logical_not", "negative", "abs", "exp", "log",
    "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "where", "clip", "cast", "relu",
    "leaky_relu", "silu", "gelu",
    "sum", "prod", "mean", "var", "min", "max", "any", "all", "argmax", "argmin", "cumsum",
    "sort", "argsort", "top_k", "resize",
    "matmul", "dense", "einsum", "conv", "conv1d", "conv2d", "conv3d", "conv_transpose",
    "max_pool", "avg_pool", "global_avg_pool", "softmax", "log_softmax", "attention",
    "layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm",
    "reshape", "flatten", "transpose", "squeeze", "expand_dims", "broadcast_to", "full",
    "strided_slice", "flip", "split", "take", "concatenate", "stack", "tile", "repeat", "pad",
]  # fmt: skip


def _unary(op: Op) -> TensorOperator[[Tensor | Scalar]]:
    return on_tensors(pointwise.function_of(op), units_at_zero=True)


def _binary(op: Op) -> TensorOperator[[Tensor | Scalar, Tensor | Scalar]]:
    return on_tensors(pointwise.function_of(op), units_at_zero=True)


add = _binary(Op.ADD)
subtract = _binary(Op.SUB)
multiply = _binary(Op.MUL)
divide = _binary(Op.DIV)
floor_divide = _binary(Op.FLOORDIV)
mod = _binary(Op.MOD)
power = _binary(Op.POWER)
minimum = _binary(Op.MIN)
maximum = _binary(Op.MAX)
equal = _binary(Op.EQ)
not_equal = _binary(Op.NE)
less = _binary(Op.LT)
less_equal = _binary(Op.LE)
negative = _unary(Op.NEG)
abs = _unary(Op.ABS)
exp = _unary(Op.EXP)
log = _unary(Op.LOG)
sqrt = _unary(Op.SQRT)
tanh = _unary(Op.TANH)
sigmoid = _unary(Op.SIGMOID)
erf = _unary(Op.ERF)
sin = _unary(Op.SIN)
cos = _unary(Op.COS)

elementwise = on_tensors(lazy.elementwise, units_at_zero=True)
logical_and = on_tensors(pointwise.logical_and, units_at_zero=True)
logical_or = on_tensors(pointwise.logical_or, units_at_zero=True)
logical_xor = on_tensors(pointwise.logical_xor, units_at_zero=True)
logical_not = on_tensors(pointwise.logical_not, units_at_zero=True)
where = on_tensors(pointwise.where, units_at_zero=True)
cast = on_tensors(pointwise.cast, units_at_zero=True)
greater = on_tensors(formulas.greater, units_at_zero=True)
greater_equal = on_tensors(formulas.greater_equal, units_at_zero=True)
clip = on_tensors(formulas.clip, units_at_zero=True)
rsqrt = on_tensors(formulas.rsqrt, units_at_zero=True)
relu = on_tensors(formulas.relu, units_at_zero=True)
leaky_relu = on_tensors(formulas.leaky_relu, units_at_zero=True)
silu = on_tensors(formulas.silu, units_at_zero=True)
gelu = on_tensors(formulas.gelu, units_at_zero=True)

sum = on_tensors(reductions.sum)
prod = on_tensors(reductions.prod)
min = on_tensors(reductions.min)
max = on_tensors(reductions.max)
any = on_tensors(reductions.any)
all = on_tensors(reductions.all)
argmax = on_tensors(reductions.argmax)
argmin = on_tensors(reductions.argmin)
cumsum = on_tensors(reductions.cumsum)
mean = on_tensors(normalization.mean)
var = on_tensors(normalization.var)
layer_norm = on_tensors(normalization.layer_norm)
rms_norm = on_tensors(normalization.rms_norm)
group_norm = on_tensors(normalization.group_norm)
instance_norm = on_tensors(normalization.instance_norm)
batch_norm = on_tensors(normalization.batch_norm)
softmax = on_tensors(softmaxes.softmax)
log_softmax = on_tensors(softmaxes.log_softmax)
attention = on_tensors(softmaxes.attention)

sort = on_tensors(sorting.sort)
argsort = on_tensors(sorting.argsort)
top_k: Callable[..., tuple[Tensor, Tensor]] = on_tensors(sorting.top_k)  # type: ignore[assignment]

matmul = on_tensors(products.matmul, units_at_zero=True)
einsum = on_tensors(products.einsum, units_at_zero=True)
dense = on_tensors(products.dense)
conv = on_tensors(convolution.conv)
conv1d = on_tensors(convolution.conv1d)
conv2d = on_tensors(convolution.conv2d)
conv3d = on_tensors(convolution.conv3d)
conv_transpose = on_tensors(convolution.conv_transpose)
max_pool = on_tensors(pooling.max_pool)
avg_pool = on_tensors(pooling.avg_pool)
global_avg_pool = on_tensors(pooling.global_avg_pool)
resize = on_tensors(resizing.resize)

reshape = on_tensors(views.reshape, units_at_zero=True)
broadcast_to = on_tensors(views.broadcast_to, units_at_zero=True)
flatten = on_tensors(shapes.flatten, units_at_zero=True)
squeeze = on_tensors(shapes.squeeze, units_at_zero=True)
expand_dims = on_tensors(shapes.expand_dims, units_at_zero=True)
transpose = on_tensors(views.transpose)
flip = on_tensors(shapes.flip)
take = on_tensors(shapes.take)
stack = on_tensors(shapes.stack)
tile = on_tensors(shapes.tile)
repeat = on_tensors(shapes.repeat)
pad = on_tensors(shapes.pad)
full = on_tensors(moves.full)
concatenate = on_tensors(moves.concatenate)
strided_slice = on_tensors(indexing.strided_slice)
split: Callable[..., tuple[Tensor, ...]] = on_tensors(indexing.split)  # type: ignore[assignment]

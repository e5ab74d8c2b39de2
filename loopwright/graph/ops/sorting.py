"""The primitive that finds the first positions in sorted order, and the operators made of it."""

from __future__ import annotations

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Kind, Operand, Primitive, Type, Value, as_value, bind
from loopwright.graph.ops.moves import along_axis, gather
from loopwright.ir.broadcasting import surely
from loopwright.ir.sizes import Dim, Size
from loopwright.ops.definitions.arguments import integer, one_axis
from loopwright.ops.tensors.lazy import store
from loopwright.ops.tensors.sorting import first_positions


def argsort(x: Operand, axis: int = -1, descending: bool = False) -> Value:
    """The int64 positions that sort `x` along `axis`. Equal elements keep their order."""
    value = as_value(x)
    along = one_axis(axis, value.ndim)
    return bind(ARGSORT, value, count=value.shape[along], axis=along, descending=bool(descending))


def sort(x: Operand, axis: int = -1, descending: bool = False) -> Value:
    """The elements in order along `axis`. NaN is greater than every number."""
    return gather(x, along_axis(argsort(x, axis, descending), axis))


def top_k(x: Operand, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` greatest or least elements along `axis`, best first, and their int64 positions."""
    value = as_value(x)
    along, count = one_axis(axis, value.ndim), k if type(k) is Size else integer(k, "k", 0)
    positions = bind(ARGSORT, value, count=count, axis=along, descending=bool(largest))
    return gather(value, along_axis(positions, along)), positions


def _infer(x: Value, count: int, axis: int, descending: bool) -> Type:
    if surely(count > x.shape[axis]):
        raise LoopwrightError(f"k is {count}, and the axis has {x.shape[axis]} elements.")
    return Type((*x.shape[:axis], count, *x.shape[axis + 1 :]), np.dtype(np.int64))


def _evaluate(x: Array, count: int, axis: int, descending: bool) -> Array:
    keys = x.astype(np.float32) if x.dtype.kind == "V" else x  # NumPy cannot sort bfloat16
    order = np.argsort(np.flip(keys, axis) if descending else keys, axis, kind="stable")
    if descending:
        order = x.shape[axis] - 1 - np.flip(order, axis)
    return order[(*[slice(None)] * axis, slice(count))]


def _define(x: te.Tensor, count: int, axis: int, descending: bool) -> te.Tensor:
    return store(first_positions(x, count, axis, descending, "argsort"), "argsort")


ARGSORT = Primitive(
    "argsort",
    Kind.OPAQUE,
    _infer,
    _evaluate,
    _define,
    takes_sizes=True,
    requires=lambda x, count, axis, descending: [count <= x.shape[axis]],
)

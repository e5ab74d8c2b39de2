"""Builders for tensors and their axes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loopwright import dtypes
from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Reduce, Select, as_int, sorted_variables
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute, Constant, Placeholder, Tensor, spatial_axis
from loopwright.ir.visit import nodes

MAX_RANK = 32
MAX_ELEMENTS = 2**56  # so that a size in bytes, and any address, fits in 64 bits

Extent = int | float | Expr
Shape = Sequence[Extent] | Extent


def placeholder(shape: Shape, dtype: object = "float32", name: str = "placeholder") -> Tensor:
    """A tensor that each call of the kernel passes in."""
    element = dtypes.parse("float32" if dtype is None else dtype)
    return Placeholder(_name(name), element, _extents(shape, name)).output(0)


def constant(array: ArrayLike, name: str = "constant") -> Tensor:
    """A tensor that is known at build time: a copy of `array`, which calls do not pass in.

    Stages that depend only on constants run once, during the build.
    """
    try:
        source = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise LoopwrightError(f"the value of {name} is not an array: {error}") from error
    data = np.array(source, dtypes.parse(source.dtype).numpy, order="C")
    data.flags.writeable = False
    _extents(data.shape, name)
    return Constant(_name(name), data).output(0)


def compute(shape: Shape, fcompute: Callable[..., Any], name: str = "compute") -> Any:
    """The tensor whose element at (i, j, ...) is `fcompute(i, j, ...)`.

    The axes take their names from the function's parameters.
    """
    extents = _extents(shape, _name(name))
    axes = tuple(map(spatial_axis, _axis_names(fcompute, len(extents), name), extents))
    value = arith.convert(fcompute(*axes))
    op = Compute(name, axes, (arith.cast(value, value.type.stored),))
    _require_own_axes(op)
    _require_one_reduction(op)
    return op.output(0)


def reduce_axis(dom: Sequence[Extent], name: str = "rv") -> Axis:
    """An axis to reduce over. `dom` is (begin, end), and the end is not included."""
    if not isinstance(dom, list | tuple) or len(dom) != 2:
        raise LoopwrightError(f"the range of {name} must be (begin, end), got {dom!r}.")
    begin, end = (_index(bound, f"each end of {name}") for bound in dom)
    extent = Linear.of(end - begin).expr()
    if (as_int(extent) or 0) < 0:
        raise LoopwrightError(f"the range of {name}, ({begin}, {end}), ends before it begins.")
    return Axis(INDEX, _name(name), begin, extent, True)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise LoopwrightError(f"a name must be a string, got {name!r}.")
    return name


def _index(value: object, what: str) -> Expr:
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return arith.to_index(int(value) if is_whole else value, what)  # type: ignore[call-overload]


def _extents(shape: Shape, name: str) -> tuple[Expr, ...]:
    listed = shape if isinstance(shape, list | tuple | np.ndarray) else (shape,)
    extents = tuple(_index(extent, f"each extent of {name}") for extent in listed)
    known = [size for size in map(as_int, extents) if size is not None]
    if len(extents) > MAX_RANK:
        problem = f"has {len(extents)} dimensions, and the limit is {MAX_RANK}"
    elif min(known, default=0) < 0:
        problem = "has a negative extent"
    elif math.prod(size or 1 for size in known) > MAX_ELEMENTS:
        problem = "has more than 2**56 elements"
    elif any(n.reads or any(isinstance(var, Axis) for var in n.variables) for n in extents):
        problem = "depends on an axis or on data"
    else:
        return tuple(Linear.of(extent).expr() for extent in extents)
    raise LoopwrightError(f"the shape of {name}, {tuple(listed)}, {problem}.")


def _axis_names(function: Callable[..., Any], rank: int, name: str) -> list[str]:
    try:
        signature = inspect.signature(function)
        signature.bind(*range(rank))
    except (TypeError, ValueError):
        raise LoopwrightError(
            f"{name} has {rank} dimensions, so it needs a function of {rank} indices."
        ) from None
    params = signature.parameters.values()
    named = [p.name for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[n] if n < len(named) else f"i{n}" for n in range(rank)]


def _require_own_axes(op: Compute) -> None:
    own = set(op.axis)
    for value in op.body:
        for var in sorted_variables(value):
            if isinstance(var, Axis) and var not in own:
                advice = f"\n  Reduce over it, as in te.sum(..., axis={var.name})." * var.reduces
                raise LoopwrightError(
                    f"{op.name} uses the axis {var.name}, which is not one of its own.{advice}"
                )


def _require_one_reduction(op: Compute) -> None:
    reducing: set[Expr] = set()
    for node in nodes(*op.body):
        inside = any(operand in reducing for operand in node.operands)
        is_second = isinstance(node, Reduce) and node is not op.reduction
        if is_second or (inside and isinstance(node, Select) and node.condition not in reducing):
            raise LoopwrightError(
                f"{op.name} holds several reductions, or one in a branch of if_then_else.\n"
                "  Give each reduction a te.compute of its own."
            )
        if inside or isinstance(node, Reduce):
            reducing.add(node)

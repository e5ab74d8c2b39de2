"""The functions that declare tensors and axes: `placeholder`, `constant`, `compute` and others."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from loopwright import dtypes
from loopwright.dtypes import INDEX, INT32
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Operand, Var, as_int, sorted_variables
from loopwright.ir.limits import MAX_ELEMENTS, MAX_NODES, MAX_RANK
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute, Constant, Placeholder, Tensor, spatial_axis
from loopwright.ir.visit import nodes
from loopwright.te.nested_reductions import hoist_reductions

Extent = int | float | Expr
Shape = Sequence[Extent] | Extent
_One = Callable[..., Operand]
_Several = Callable[..., Sequence[Operand]]
_Attrs = Mapping[str, Any] | None


def var(name: str = "n", dtype: object = "int32") -> Var:
    """Declares a symbolic size, which each call reads from its arrays, or a scalar argument."""
    element = dtypes.parse(dtype)
    return Var(INDEX if element is INT32 else element, valid_name(name))


def placeholder(shape: Shape, dtype: object = "float32", name: str = "placeholder") -> Tensor:
    """Declares an input: a tensor that each call of the kernel passes in."""
    element = dtypes.parse("float32" if dtype is None else dtype)
    return Placeholder(valid_name(name), element, _extents(shape, name)).output(0)


def constant(array: ArrayLike, name: str = "constant") -> Tensor:
    """Declares a tensor that holds a copy of `array`. It is built into the kernel.

    Stages that depend only on constants run once, during the build.
    """
    try:
        source = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise LoopwrightError(f"the value of {name} is not an array: {error}") from error
    data = np.array(source, dtypes.parse(source.dtype).numpy, order="C")
    data.flags.writeable = False
    _extents(data.shape, name)
    return Constant(valid_name(name), data).output(0)


@overload
def compute(
    shape: Shape, fcompute: _One, name: str = ..., tag: str = ..., attrs: _Attrs = ...
) -> Tensor: ...
@overload
def compute(
    shape: Shape, fcompute: _Several, name: str = ..., tag: str = ..., attrs: _Attrs = ...
) -> tuple[Tensor, ...]: ...
def compute(
    shape: Shape,
    fcompute: Callable[..., Operand | Sequence[Operand]],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Defines the tensor whose element at (i, j, ...) is `fcompute(i, j, ...)`.

    If `fcompute` returns a tuple, the result is a tuple of tensors. The axes are named after its
    parameters. A stage holds one reduction, so any others, nested ones included, become stages of
    their own.
    """
    if not isinstance(attrs, Mapping | None):
        raise LoopwrightError(f"the attrs of {name} must be a dict, got {attrs!r}.")
    axes = axes_for(shape, fcompute, name)
    given = fcompute(*axes)
    values = map(arith.convert, given if isinstance(given, list | tuple) and given else [given])
    body = checked_body(name, axes, [arith.cast(x, x.type.stored) for x in values], keep=True)
    outputs = Compute(name, axes, body, tag=tag, attrs=dict(attrs or {})).outputs
    return outputs if len(outputs) > 1 else outputs[0]


def reduce_axis(dom: Sequence[Extent], name: str = "rv") -> Axis:
    """Declares an axis to reduce over. `dom` is (begin, end), and the end is not included."""
    if not isinstance(dom, list | tuple) or len(dom) != 2:
        raise LoopwrightError(f"the range of {name} must be (begin, end), got {dom!r}.")
    begin, end = (_index(bound, f"each end of {name}") for bound in dom)
    extent = Linear.of(end - begin).expr()
    if (as_int(extent) or 0) < 0:
        raise LoopwrightError(f"the range of {name}, ({begin}, {end}), ends before it begins.")
    return Axis(INDEX, valid_name(name), begin, extent, True)


def valid_name(name: object) -> str:
    """Returns `name`, or raises if it is not a string."""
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
    elif any(n.reads or any(isinstance(x, Axis) for x in n.variables) for n in extents):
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


def axes_for(shape: Shape, function: Callable[..., Any], name: str) -> tuple[Axis, ...]:
    """Returns new axes over `shape`, named after the parameters of `function`."""
    extents = _extents(shape, valid_name(name))
    return tuple(map(spatial_axis, _axis_names(function, len(extents), name), extents))


def checked_body(
    name: str, axes: Sequence[Axis], body: Sequence[Expr], keep: bool
) -> tuple[Expr, ...]:
    """Checks a stage's body for size and foreign axes, then applies `hoist_reductions` to it."""
    if next(islice(nodes(*body), MAX_NODES, None), None) is not None:
        raise LoopwrightError(
            f"the expression of {name} has over {MAX_NODES:,} distinct parts, which is the limit.\n"
            "  Write a long sum with te.sum, or make parts of it stages of their own."
        )
    own = set(axes)
    for value in body:
        for used in sorted_variables(value):
            if isinstance(used, Axis) and used not in own:
                advice = f"\n  Reduce over it, as in te.sum(..., axis={used.name})." * used.reduces
                raise LoopwrightError(
                    f"{name} uses the axis {used.name}, which is not one of its own.{advice}"
                )
    return hoist_reductions(name, axes, body, keep)

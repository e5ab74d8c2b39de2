"""Helpers with which converters check their operands, and read the values of constant ones."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require_shape
from loopwright.bridges.onnx.files import numpy_type
from loopwright.bridges.onnx.program import NotStatic
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Node, integers, is_symbolic, valid_dtype
from loopwright.graph.ir.replaying import replay
from loopwright.graph.ops.widening import constants_of
from loopwright.graph.passes.size_arithmetic import read_sizes
from loopwright.ir.sizes import Dim

Ints: TypeAlias = list[int] | None


def static_value(x: Tensor) -> Array:
    """Returns the value of an operand such as a shape, or raises `NotStatic` for a node."""
    if isinstance(x, Node) and x.size == 0 and not is_symbolic(x.shape):
        return np.empty(x.shape, x.dtype)
    if isinstance(x, Node) and constants_of(x):
        return np.asarray(replay([x], {})[0])
    if isinstance(x, Node):
        raise NotStatic("needs the value of an operand that is only known at run time")
    return np.asarray(x)


def ints(x: Tensor) -> list[int]:
    """Returns an attribute or a constant operand as a list. An omitted one gives an empty list."""
    return [] if x is None else list(integers(static_value(x).ravel(), "an operand"))


def number(x: Tensor) -> Any:
    """Returns the only element of a constant operand, as a Python number."""
    if static_value(x).size != 1:
        raise LoopwrightError(f"expected one number, got a tensor of the shape {x.shape}.")
    return static_value(x).item()


def extents(x: Tensor, name: str = "size", is_signed: bool = False) -> list[Dim]:
    """Like `ints`, for an operand that may hold sizes, or data from which a run reads them."""
    if not isinstance(x, Node):
        return list(ints(x))
    if is_symbolic(x.shape):
        raise NotStatic("needs an operand whose length is only known at run time")
    return read_sizes(x, name, is_signed)


def extent(x: Tensor, name: str = "size") -> Dim:
    """Returns the only element of an attribute or an operand, as `extents` does."""
    shape = getattr(x, "shape", ())
    problem = f"expected one number, got a tensor of the shape {shape}."
    require_shape(shape, (1,) * len(shape), problem)
    return extents(x, name)[0]


def refuse_inputs(**operands: Tensor) -> None:
    """Refuses any of these optional inputs that is given, by its name."""
    for name, x in operands.items():
        if x is not None:
            raise LoopwrightError(f"its input {name} is unsupported.")


def graph_type(dtype: int | np.dtype[Any], whose: str = "") -> np.dtype[Any]:
    """Returns the dtype for an ONNX element type or a dtype. Raises if graphs do not support it."""
    found = numpy_type(dtype) if isinstance(dtype, int) else dtype
    try:
        return valid_dtype(found)
    except LoopwrightError:
        name = "string" if found.kind == "O" else found.name
        raise LoopwrightError(f"the element type {name}{whose} is unsupported.") from None


def cast(x: Tensor, dtype: object) -> Tensor:
    """Calls `graph.cast`, but also takes weights of a type that only NumPy has, such as int4."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "fV" and x.itemsize == 1:
        x = x.astype(np.float32)
    return G.cast(x, dtype)


def select(condition: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """Calls `graph.where`, or just returns `x` if the condition is a constant that is all true."""
    is_always = isinstance(condition, np.ndarray) and condition.all()
    return x if is_always else G.where(condition, x, otherwise)

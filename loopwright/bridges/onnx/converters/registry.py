"""The table of converters, and what they have in common.

A converter takes a node's inputs in order and its attributes by name, so an attribute that a later
opset made an input needs no second converter. It returns a result, or a tuple of them. Its
signature says what it accepts: an attribute that is not there is refused, and so is a value outside
a `Literal` or a `bool`. It may also ask for `version`, for the number of `outputs`, and for a
`generator`, which starts from the attribute `seed`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.files import numpy_type
from loopwright.bridges.onnx.program import RandomStream
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Node, integers, valid_dtype
from loopwright.graph.ops.reductions import working

NEWEST_OPSET = 29
"""The converters were written against the operators up to this opset."""

Tensor: TypeAlias = Any
"""A node or an array, or None for an optional input that is left out."""
Ints: TypeAlias = list[int] | None
GetGenerator: TypeAlias = Callable[[], np.random.Generator]
"""Gives the node's generator. During a trace there is none, and it raises `NotStatic`."""

_F = TypeVar("_F", bound=Callable[..., Any])


class NotStatic(Exception):
    """A step cannot be traced. If `needed` is a node, it could be with the value of that."""

    def __init__(self, reason: str, needed: Node | None = None) -> None:
        super().__init__(reason)
        self.needed = needed


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    since: int = 1
    obstacle: str = ""  # why it is never traced, and runs only with arrays in hand

    @cached_property
    def parameters(self) -> Mapping[str, Any]:
        """The annotation of each."""
        found = inspect.signature(self.function, eval_str=True).parameters
        return {name: x.annotation for name, x in found.items()}

    def keywords(self, attributes: Mapping[str, Any], version: int, outputs: int) -> dict[str, Any]:
        for name, value in attributes.items():
            if name not in self.parameters:
                raise LoopwrightError(f"the attribute {name} of version {version} is unsupported.")
            hint = self.parameters[name]
            legal = (0, 1) if hint is bool else get_args(hint) * (get_origin(hint) is Literal)
            if legal and value not in legal:
                listed = ", ".join(map(str, legal))
                raise LoopwrightError(f"{name} must be one of {listed}, got {value!r}.")
        stream = RandomStream(attributes.get("seed"))
        context = {"version": version, "outputs": outputs, "generator": stream}
        return {**attributes, **{k: x for k, x in context.items() if k in self.parameters}}


CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, since: int = 1, obstacle: str = "") -> Callable[[_F], _F]:
    """Enters a converter for the versions of these operators from `since` on."""

    def enter(function: _F) -> _F:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, since, obstacle)))
        return function

    return enter


def static_value(x: Any) -> Array:
    """The value of an operand that decides a shape, or what is computed."""
    if isinstance(x, Node):
        raise NotStatic("needs the value of an operand that is only known at run time", x)
    return np.asarray(x)


def ints(x: Any) -> list[int]:
    """An attribute or a known operand as a list, which is empty if it is left out."""
    return [] if x is None else list(integers(static_value(x).ravel(), "an operand"))


def number(x: Any) -> Any:
    if static_value(x).size != 1:
        raise LoopwrightError(f"expected one number, got a tensor of the shape {x.shape}.")
    return static_value(x).item()


def on_host(reason: str, *operands: Tensor) -> None:
    """Makes a converter a host step, unless its operands are constants."""
    if any(isinstance(x, Node) for x in operands):
        raise NotStatic(reason)


def require(condition: object, message: str) -> None:
    if not condition:
        raise LoopwrightError(message)


def graph_type(dtype: int | np.dtype[Any], whose: str = "") -> np.dtype[Any]:
    """One of ONNX's element types, or a dtype, if a graph can compute in it."""
    found = numpy_type(dtype) if isinstance(dtype, int) else dtype
    try:
        return valid_dtype(found)
    except LoopwrightError:
        name = "string" if found.kind == "O" else found.name
        raise LoopwrightError(f"the element type {name}{whose} is unsupported.") from None


def cast(x: Tensor, dtype: object) -> Tensor:
    """As `graph.cast`, but weights may be of the types that only NumPy holds, such as int4."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "fV" and x.itemsize == 1:
        x = x.astype(np.float32)
    return G.cast(x, dtype)


def wide(x: Tensor) -> Tensor:
    """Halves as float32, so that a formula rounds once."""
    return G.cast(x, working(x.dtype))


def select(condition: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """As `graph.where`, but just `x` if the condition is known to hold everywhere."""
    is_sure = isinstance(condition, np.ndarray) and condition.all()
    return x if is_sure else G.where(condition, x, otherwise)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of `rank`."""
    return G.reshape(x, [x.size if d == axis else 1 for d in range(rank)])

"""How a converter is registered and called, and what converters share.

A converter takes an `OpCall` and then the arguments of the operator's schema, with defaults filled
in. It sees only values: strides and aliases are settled at the edges of a subgraph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import fx

from loopwright import graph as G
from loopwright.bridges.torch.layouts import DTYPES, Layout, Opaque
from loopwright.graph.ir.node import Node, Shape, Value, as_value, is_float, type_of
from loopwright.graph.ops.reductions import working

_Converter = TypeVar("_Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


class UnsupportedError(Exception):
    """The operator stays in PyTorch. The message says why."""


class RuntimeCheck(NamedTuple):
    """A run in which the scalar `has_failed` is true is left to PyTorch, for `reason`."""

    operator: Any
    has_failed: Value
    reason: str


class OpCall(NamedTuple):
    """One use of an operator, as PyTorch traced it. The properties are of its first result."""

    operator: Any
    operands: Sequence[Layout]
    results: Sequence[Layout]
    checks: list[RuntimeCheck]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.results[0].dtype

    def fall_back_if(self, is_rare: Any, reason: str) -> None:
        """As `require`, for values: PyTorch does any run in which any of `is_rare` is true."""
        has_failed = G.max(is_rare)
        if isinstance(has_failed, Node) or has_failed:
            self.checks.append(RuntimeCheck(self.operator, has_failed, reason))

    def promote(self, x: Any) -> Any:
        """`x` in the dtype that the result is computed in, which for a half is float32."""
        return None if x is None else G.cast(x, working(self.dtype))

    def as_results(self, *values: Any) -> Any:
        """Each result in its own dtype and shape, from as many elements."""
        made = [
            x if x is None or own is None else G.reshape(G.cast(x, own.dtype), own.shape)
            for x, own in zip(values, self.results, strict=True)
        ]
        return made[0] if len(made) == 1 else made


def converts(names: str) -> Callable[[_Converter], _Converter]:
    """Registers a converter for overloads such as "add.Tensor", "relu" or "prims::iota"."""

    def register(converter: _Converter) -> _Converter:
        for name in names.split():
            space, _, overload = name.rpartition("::")
            suffix = "" if "." in overload else ".default"
            CONVERTERS[f"{space or 'aten'}.{overload}{suffix}"] = converter
        return converter

    return register


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def is_view(operator: Any) -> bool:
    return bool(operator.is_view) or operator is torch.ops.aten._unsafe_view.default


def convert(
    node: fx.Node,
    meta: Mapping[fx.Node, Any],
    value_of: Callable[[fx.Node], Any],
    checks: list[RuntimeCheck],
) -> Any:
    """The value of a node, or a list of them, of the types that PyTorch expects.

    What must hold of the operands' values is added to `checks`.
    """
    operator: Any = node.target
    operands, expected = [meta[x] for x in node.all_input_nodes], meta[node]
    results = expected if type(expected) is tuple else (expected,)
    require(not isinstance(operator, torch._ops.HigherOrderOperator), "it holds a graph of its own")
    if opaque := [x for x in (*operands, *results) if isinstance(x, Opaque)]:
        raise UnsupportedError(opaque[0].reason)
    if (converter := CONVERTERS.get(str(operator))) is None:
        raise UnsupportedError("it is random" if is_random(operator) else "it has no converter")
    given, named = fx.node.map_arg((node.args, node.kwargs), value_of)
    positional, keywords = list(given), {}
    for argument in operator._schema.arguments[len(given) :]:
        value = named.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    made = converter(OpCall(operator, operands, results, checks), *positional, **keywords)
    if type(expected) is not tuple:
        return _checked(made, expected)
    read = {user.args[1] for user in node.users}
    return [_checked(x, results[n]) if n in read else None for n, x in enumerate(made)]


def _checked(made: Any, expected: Layout | None) -> Value | None:
    if expected is None:
        return None
    if made is None:
        raise UnsupportedError("a result is read that its converter does not give")
    if (got := type_of(value := as_value(made))) != (expected.shape, expected.dtype):
        raise UnsupportedError(f"its converter gives {got}, not {type_of(expected)}")
    return value


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def is_tensor(x: Any) -> bool:
    return isinstance(x, Node | np.ndarray)


def wide(x: Any) -> Any:
    """A half as a float32, and anything else as it is."""
    return G.cast(x, working(x.dtype)) if is_tensor(x) and is_float(x.dtype) else x


def converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """`x.to(dtype)`. A graph's cast of a float saturates. PyTorch's takes what the CPU gives for an
    integer of 32 or 64 bits, and wraps that into a narrower one: -1.0 is 255 as a uint8."""
    if not is_float(x.dtype) or dtype.kind not in "iu" or dtype == np.uint64:
        return G.cast(x, dtype)
    whole = torch.int32 if dtype.kind == "i" and dtype.itemsize <= 4 else torch.int64
    overflow = torch.tensor(math.inf, device="cpu").to(whole).item()
    fits = G.less(wide(x), float(torch.iinfo(whole).max + 1))
    return G.cast(G.where(fits, G.cast(x, DTYPES[whole]), overflow), dtype)


def axes_of(x: Any, dims: int | Sequence[int] | None) -> list[int]:
    """No dims at all stand for every axis. A scalar has none, though dim 0 or -1 may be named."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [d % x.ndim for d in listed if x.ndim]


def at_least_1d(x: Any) -> Any:
    return x if x.ndim else G.reshape(x, 1)


def per_channel(x: Any, rank: int) -> Any:
    """A vector that broadcasts along axis 1."""
    return G.reshape(x, (x.size, *[1] * (rank - 2)))

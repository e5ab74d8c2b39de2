"""The table of PyTorch converters, the `converts` decorator that fills it, and `convert`.

A converter takes an `OpCall`, and then the arguments of the operator's schema with defaults filled
in. It sees only values: strides and aliases are dealt with at the edges of a subgraph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import fx

from loopwright import graph as G
from loopwright.bridges.common.tensors import require
from loopwright.bridges.torch.layouts import Layout, Opaque
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Node, Shape, Value, as_value, type_of
from loopwright.graph.ops.pointwise import working

_Converter = TypeVar("_Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


class RuntimeCheck(NamedTuple):
    """A test made at run time. If the scalar `has_failed` is true, PyTorch redoes the subgraph."""

    operator: Any
    has_failed: Value
    reason: str


class OpCall(NamedTuple):
    """One call of an operator, as PyTorch traced it. `shape` and `dtype` are its first result's."""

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
        """Adds a run-time check: PyTorch redoes a run in which any element of `is_rare` is true."""
        has_failed = G.max(is_rare)
        if isinstance(has_failed, Node) or has_failed:
            self.checks.append(RuntimeCheck(self.operator, has_failed, reason))

    def promote(self, x: Any) -> Any:
        """Casts `x` to the result's dtype, or to float32 if that is a 16-bit float."""
        return None if x is None else G.cast(x, working(self.dtype))

    def as_results(self, *values: Any) -> Any:
        """Casts and reshapes each value to the dtype and shape that PyTorch traced for it."""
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
    """Calls the converter of an FX node, and returns its result or a list of its results.

    `value_of` gives the value of each operand. Any run-time checks are appended to `checks`. Raises
    `LoopwrightError`, with the reason that `report()` shows, if the node must stay in PyTorch.
    """
    operator: Any = node.target
    operands, expected = [meta[x] for x in node.all_input_nodes], meta[node]
    results = expected if type(expected) is tuple else (expected,)
    require(not isinstance(operator, torch._ops.HigherOrderOperator), "it holds a graph of its own")
    if opaque := [x for x in (*operands, *results) if isinstance(x, Opaque)]:
        raise LoopwrightError(opaque[0].reason)
    if (converter := CONVERTERS.get(str(operator))) is None:
        raise LoopwrightError("it is random" if is_random(operator) else "it has no converter")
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
    require(made is not None, "a result is read that its converter does not give")
    if (got := type_of(value := as_value(made))) != (expected.shape, expected.dtype):
        raise LoopwrightError(f"its converter gives {got}, not {type_of(expected)}")
    return value

"""The table of PyTorch converters, the `converts` decorator that fills it, and `convert`.

A converter takes an `OpCall`, and then the arguments of the operator's schema with defaults filled
in. It sees only values: strides and aliases are dealt with at the edges of a subgraph.

Any extent or integer may be a `Size`. On those, `==` compares forms, and `<` has no truth value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import fx

from loopwright import graph as G
from loopwright.bridges.common.tensors import require
from loopwright.bridges.torch import gpus
from loopwright.bridges.torch.converters.extents import reconciled
from loopwright.bridges.torch.layouts import CPU, Layout
from loopwright.bridges.torch.metadata import Metadata, Opaque, Scalar
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Node, Shape, Value, as_value, is_symbolic, type_of
from loopwright.graph.ops.pointwise import working
from loopwright.graph.ops.views import with_shape
from loopwright.ir.sizes import SizeMismatch

_Converter = TypeVar("_Converter", bound=Callable[..., Any])

_MAX_MISMATCHES = 8  # of extents in one call of an operator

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
    is_on_gpu: bool

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.results[0].dtype

    def fall_back_if(self, is_rare: Any, reason: str) -> None:
        """Adds a run-time check: PyTorch redoes a run in which any element of `is_rare` is true.

        That is only for the CPU. On a GPU, reading the answer would wait for all the queued work.
        """
        assert not self.is_on_gpu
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
    meta: Metadata,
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
        # A GPU's fused attention is tagged as random, whether or not it has dropout.
        require("attention" in str(operator) or not is_random(operator), "it is random")
        raise LoopwrightError("it has no converter")
    device = meta.device(node)
    others = (x for x in (*operands, *results) if type(x) is Layout and x.device != device)
    is_local = all(x.device == CPU and not x.shape for x in others)
    require(is_local, "its tensors are on different devices")
    given, named = fx.node.map_arg((node.args, node.kwargs), value_of)
    positional, keywords = list(given), {}
    for argument in operator._schema.arguments[len(given) :]:
        value = named.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    op = OpCall(operator, operands, results, checks, gpus.is_gpu(device))
    made = _reconciling(converter, op, (positional, keywords), meta)
    if type(expected) is not tuple:
        return _checked(made, node, None, meta)
    read = {user.args[1] for user in node.users}
    return [_checked(x, node, n, meta) if n in read else None for n, x in enumerate(made)]


def _reconciling(converter: Callable[..., Any], op: OpCall, arguments: Any, meta: Metadata) -> Any:
    """Calls the converter, and again with each pair of extents that it needs equal made so."""
    traced = {n for x in op.results if type(x) is Layout for n in x.shape}
    for _ in range(_MAX_MISMATCHES):
        checks: list[RuntimeCheck] = []
        try:
            made = converter(op._replace(checks=checks), *arguments[0], **arguments[1])
        except SizeMismatch as error:
            if (arguments := reconciled(arguments, error.pair, traced, meta.table)) is None:
                break
        except TypeError:  # as from `range(size)`
            if is_symbolic((*op.operands, *op.results)) or Scalar in map(type, op.operands):
                raise LoopwrightError("it needs a constant where it has a symbol") from None
            raise
        else:
            op.checks.extend(checks)
            return made
    raise LoopwrightError("it needs two symbolic sizes to be equal")


def _checked(made: Any, node: fx.Node, position: int | None, meta: Metadata) -> Value | None:
    """Returns a result of a converter, in the form of the shape that `meta` then has for it."""

    def traced() -> Any:
        return meta[node] if position is None else meta[node][position]

    if (expected := traced()) is None:
        return None
    require(made is not None, "a result is read that its converter does not give")
    value = as_value(made)
    ours, theirs = ((*map(meta.table.first_value, x.shape), x.dtype) for x in (value, expected))
    if ours != theirs:
        raise LoopwrightError(f"its converter gives {type_of(value)}, not {type_of(expected)}")
    if value.shape == expected.shape:
        return value
    meta.adopt(node, zip(expected.shape, value.shape, strict=True))
    return with_shape(value, traced().shape)

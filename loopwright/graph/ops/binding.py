"""Turns a definition from `ops.definitions` into a function of nodes and NumPy arrays."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, cast

from loopwright.graph.ir.node import Value, as_value, bind
from loopwright.graph.ops import moves, pointwise, products, reductions, sizes, views
from loopwright.ops.definitions.namespace import Namespace

_P = ParamSpec("_P")

_primitives = SimpleNamespace(
    **pointwise.BY_NAME,
    stage=lambda x, name, layout=None: x,  # fusion decides what a graph stores
    promote=pointwise.unified,
    cast=pointwise.cast,
    where=pointwise.where,
    reshape=views.reshape,
    transpose=views.transpose,
    broadcast_to=views.broadcast_to,
    strided_slice=views.strided_slice,
    windows=lambda x, windows: bind(views.WINDOWS, x, windows=tuple(windows)),
    arange=sizes.arange,
    concatenate=moves.concatenate,
    gather=moves.gather,
    pad=moves.pad,
    sum=reductions.sum,
    max=reductions.max,
    center=reductions.center,
    contract=products.contract_terms,
    overlap_add=lambda x, windows, shape: bind(
        reductions.OVERLAP_ADD, x, windows=tuple(windows), shape=shape
    ),
)
PRIMITIVES = cast(Namespace, _primitives)


def on_nodes(definition: Callable[Concatenate[Namespace, _P], Any]) -> Callable[_P, Value]:
    """Passes `definition` the graph's primitives, and converts each parameter of type `Array`."""
    _, *parameters = inspect.signature(definition).parameters.values()
    arrays = {
        key: x.annotation != "Array"  # whether it may be None
        for position, x in enumerate(parameters)
        if x.annotation in ("Array", "Array | None") and x.kind is not x.VAR_POSITIONAL
        for key in (position, x.name)
    }

    def converted(key: int | str, given: Any) -> Any:
        return given if key not in arrays or (given is None and arrays[key]) else as_value(given)

    @functools.wraps(definition)
    def operator(*args: Any, **kwargs: Any) -> Value:
        named = {name: converted(name, given) for name, given in kwargs.items()}
        result: Value = definition(PRIMITIVES, *map(converted, range(len(args)), args), **named)
        return result

    def retyped(annotation: str) -> str:
        operands = re.sub(r"\b(Array \| Scalar|Array|Value|Scalar)\b", "Operand", annotation)
        return operands.replace("Extent", "int")

    public = [x.replace(annotation=retyped(x.annotation)) for x in parameters]
    operator.__module__ = "loopwright.graph.ops.derived"  # where pickle finds it
    operator.__signature__ = inspect.Signature(public, return_annotation="Value")  # type: ignore[attr-defined]
    return operator

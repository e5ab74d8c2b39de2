"""Turns a model into a `Graph` if it can be traced whole, and otherwise into a `DynamicGraph`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from loopwright import graph as G
from loopwright.bridges.onnx.converters.operands import graph_type
from loopwright.bridges.onnx.defaults import with_defaults
from loopwright.bridges.onnx.dynamic_graph import DynamicGraph, output_names
from loopwright.bridges.onnx.files import Source, load
from loopwright.bridges.onnx.program import Body, NotStatic, ValueInfo
from loopwright.bridges.onnx.reading import inputs_with_defaults, read_model
from loopwright.bridges.onnx.tracing import scope_of, trace
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, is_float, valid_shape


def import_model(
    source: Source, shapes: Mapping[str, Sequence[int]] | None, trainable: Iterable[str]
) -> G.Graph:
    """Implements `from_onnx`."""
    model, origin = load(source)
    fed = _weights(model, origin, [trainable] if isinstance(trainable, str) else list(trainable))
    graph = _graph(model, origin, shapes, fed)
    if not (optional := {k: x for k, x in inputs_with_defaults(model).items() if k not in fed}):
        return graph
    own = copy.deepcopy(model) if model is source else model
    return with_defaults(graph, optional, partial(_graph, own, origin, copy.copy(shapes), fed))


def weights_of(source: Source) -> dict[str, Array]:
    constants = _read(*load(source)).constants.items()
    return {name: x.copy() for name, x in constants if x.ndim and is_float(x.dtype)}


def _graph(
    model: ModelProto, origin: Path | None, shapes: Any, *fed: Mapping[str, ValueInfo]
) -> G.Graph:
    body = _read(model, origin, [x for each in fed for x in each.values()])
    body = replace(body, inputs=_with_shapes(body.inputs, {} if shapes is None else shapes))
    try:
        return _static(body)
    except NotStatic as obstacle:
        return DynamicGraph(body, str(obstacle))


def _weights(model: ModelProto, origin: Path | None, names: Sequence[str]) -> dict[str, ValueInfo]:
    constants = _read(model, origin).constants if names else {}
    if missing := [name for name in names if name not in constants]:
        raise LoopwrightError(f"the model has no weight {missing[0]!r}. See bridges.onnx.weights.")
    return {name: ValueInfo(name, constants[name].dtype, constants[name].shape) for name in names}


def _read(model: ModelProto, origin: Path | None, fed: Sequence[ValueInfo] = ()) -> Body:
    body = read_model(model, origin, fed)
    for x in (*body.inputs, *body.outputs):
        if not isinstance(x.name, str):
            raise LoopwrightError(f"the model is damaged: the name {x.name!r} is not text.")
        if x.dtype is None and x in body.inputs:
            raise LoopwrightError(f"the model does not give the type of its input {x.name!r}.")
        if x.dtype is not None:
            graph_type(x.dtype, f" of {x.name!r}")
    return body


def _static(body: Body) -> G.Graph:
    """Traces the whole model into one graph, or raises `NotStatic`."""
    for x in body.inputs:
        if x.is_sequence or x.is_optional:
            raise NotStatic(f"the input {x.name} is of the type {x}")
        if not x.is_fixed:
            raise NotStatic(f"the shape of the input {x.name}, {x}, is not fixed")
    inputs = [G.input(x.name, valid_shape(x.shape), x.dtype) for x in body.inputs]
    outputs = dict(zip(output_names(body), trace(body, scope_of(body, inputs, {})), strict=True))
    for key, value in outputs.items():
        if value is None or isinstance(value, list):
            raise NotStatic(f"the output {key} is not a tensor")
    return G.Graph(inputs, outputs)


def _with_shapes(inputs: Sequence[ValueInfo], shapes: Any) -> tuple[ValueInfo, ...]:
    """Applies the user's `shapes`. A symbolic extent that it fixes in one input is fixed in all."""
    if not isinstance(shapes, Mapping):
        raise LoopwrightError(f"shapes must map input names to tuples, got {shapes!r}.")
    by_name = {x.name: x for x in inputs}
    fixed: dict[Any, set[int]] = {}
    for name, given in shapes.items():
        if name not in by_name:
            raise LoopwrightError(
                f"there is no input {name!r}. The inputs are: {', '.join(by_name) or 'none'}."
            )
        x, shape = by_name[name], valid_shape(given)
        if not x.admits(shape):
            raise LoopwrightError(f"the input {name} is {x}, so it cannot have the shape {shape}.")
        for symbol, extent in zip(x.shape or (), shape, strict=False):
            if isinstance(symbol, str):
                fixed.setdefault(symbol, set()).add(extent)
        by_name[name] = replace(x, shape=shape)
    # Exporters reuse a name such as "batch" or "?" for extents that differ, so that is no error.
    agreed = {symbol: min(extents) for symbol, extents in fixed.items() if len(extents) == 1}
    return tuple(
        replace(x, shape=x.shape and tuple(agreed.get(n, n) for n in x.shape))
        for x in by_name.values()
    )

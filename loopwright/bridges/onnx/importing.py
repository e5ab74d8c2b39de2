"""Reads a model, with the user's shapes and trainable weights."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import ModelProto

from loopwright.bridges.onnx.converters.operands import graph_type
from loopwright.bridges.onnx.files import load
from loopwright.bridges.onnx.program import Body, ValueInfo
from loopwright.bridges.onnx.reading import inputs_with_defaults, read_model
from loopwright.bridges.onnx.sources import ModelFiles
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, is_float, valid_shape


def read(
    source: ModelFiles | ModelProto,
    shapes: Any,
    trainable: Sequence[str],
    fed: Mapping[str, ValueInfo],
) -> tuple[Body, dict[str, ValueInfo]]:
    """Returns the model, with the inputs in `fed` too, and its other inputs that have a default."""
    model, origin = load(source)
    given = {**_weights(model, origin, trainable), **fed}
    body = _read(model, origin, list(given.values()))
    optional = {name: x for name, x in inputs_with_defaults(model).items() if name not in given}
    return replace(
        body, inputs=_with_shapes(body.inputs, {} if shapes is None else shapes)
    ), optional


def weights_of(source: ModelFiles | ModelProto) -> dict[str, Array]:
    constants = _read(*load(source)).constants.items()
    return {name: x.copy() for name, x in constants if x.ndim and is_float(x.dtype)}


def _weights(
    model: ModelProto, origin: ModelFiles | None, names: Sequence[str]
) -> dict[str, ValueInfo]:
    constants = _read(model, origin).constants if names else {}
    if missing := [name for name in names if name not in constants]:
        raise LoopwrightError(f"the model has no weight {missing[0]!r}. See bridges.onnx.weights.")
    return {name: ValueInfo(name, constants[name].dtype, constants[name].shape) for name in names}


def _read(model: ModelProto, origin: ModelFiles | None, fed: Sequence[ValueInfo] = ()) -> Body:
    body = read_model(model, origin, fed)
    for x in (*body.inputs, *body.outputs):
        if not isinstance(x.name, str):
            raise LoopwrightError(f"the model is damaged: the name {x.name!r} is not text.")
        if x.dtype is None and x in body.inputs:
            raise LoopwrightError(f"the model does not give the type of its input {x.name!r}.")
        if x.dtype is not None:
            graph_type(x.dtype, f" of {x.name!r}")
    return body


def _with_shapes(inputs: Sequence[ValueInfo], shapes: Any) -> tuple[ValueInfo, ...]:
    """Applies the user's `shapes`. A symbolic extent that it fixes in one input is fixed in all."""
    if not isinstance(shapes, Mapping):
        raise LoopwrightError(f"shapes must map input names to tuples, got {shapes!r}.")
    by_name = {x.name: x for x in inputs}
    dimensions = dict.fromkeys(n for x in inputs for n in x.shape or () if isinstance(n, str))
    fixed: dict[Any, set[int]] = {}
    for name, given in shapes.items():
        is_number = isinstance(given, numbers.Integral)
        if name in dimensions and (is_number or name not in by_name):
            if not is_number:
                raise LoopwrightError(f"{name} is a dimension, so it takes an int, got {given!r}.")
            fixed.setdefault(name, set()).update(valid_shape(given))
            continue
        if name not in by_name:
            others = f" Their dimensions are: {', '.join(dimensions)}." if dimensions else ""
            listed = ", ".join(by_name) or "none"
            raise LoopwrightError(f"there is no input {name!r}. The inputs are: {listed}.{others}")
        x, shape = by_name[name], _shape(given)
        if not x.admits(shape):
            raise LoopwrightError(f"the input {name} is {x}, so it cannot have the shape {shape}.")
        for symbol, extent in zip(x.shape or (), shape, strict=False):
            if isinstance(symbol, str) and isinstance(extent, int):
                fixed.setdefault(symbol, set()).add(extent)
        pairs = zip(shape, x.shape or shape, strict=True)
        by_name[name] = replace(x, shape=tuple(old if new is None else new for new, old in pairs))
    # Exporters reuse a name such as "batch" or "?" for extents that differ, so that is no error.
    agreed = {symbol: min(extents) for symbol, extents in fixed.items() if len(extents) == 1}
    return tuple(
        replace(x, shape=x.shape and tuple(agreed.get(n, n) for n in x.shape))
        for x in by_name.values()
    )


def _shape(given: Any) -> tuple[Any, ...]:
    """Checks a user's shape, in which a name or None stands for an extent that stays symbolic."""
    if not isinstance(given, list | tuple):
        return valid_shape(given)
    ints = iter(valid_shape([n for n in given if not isinstance(n, str | None)]))
    return tuple(n if isinstance(n, str | None) else next(ints) for n in given)

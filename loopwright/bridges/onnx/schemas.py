"""Checks a node against the schema that its opset gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from loopwright.errors import LoopwrightError

Schema = Any  # `defs.OpSchema`, whose type stubs lack the methods for functions

# ONNX Runtime had these operators before ONNX did, and runs and writes them at any opset.
_STANDARD_SINCE = {("", "LayerNormalization"): 17, ("", "ThresholdedRelu"): 10}


@cache
def find_schema(operator: str, opset: int, domain: str) -> Schema | None:
    opset = max(opset, _STANDARD_SINCE.get((domain, operator), opset))
    try:
        return defs.get_schema(operator, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def differs_only_in_types(schema: Schema, opset: int) -> bool:
    """Whether an operator still means what it meant at an earlier opset."""

    def meaning(x: Schema) -> object:
        attributes = {k: (a.type, a.description, a.default_value) for k, a in x.attributes.items()}
        return x.doc, attributes, [(p.name, p.option) for p in (*x.inputs, *x.outputs)]

    earlier = find_schema(schema.name, opset, schema.domain)
    return earlier is not None and meaning(earlier) == meaning(schema)


def check_counts(node: NodeProto, schema: Schema) -> None:
    for what, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            rest = "" if most == least else " or more" if most >= 2**31 - 1 else f" to {most}"
            raise LoopwrightError(f"it has {len(names)} {what}, and must have {least}{rest}.")
    for n, name in enumerate(node.input):
        formal = schema.inputs[min(n, len(schema.inputs) - 1)]
        if not name and formal.option != defs.OpSchema.FormalParameterOption.Optional:
            raise LoopwrightError(f"its input {formal.name} is missing.")


def check_attributes(given: Mapping[str, AttributeProto], schema: Schema) -> None:
    formals = schema.attributes
    for name, attribute in given.items():
        if name not in formals:
            raise LoopwrightError(
                f"version {schema.since_version} has no attribute {name!r}. "
                f"It has: {', '.join(sorted(formals)) or 'none'}."
            )
        if attribute.type != int(formals[name].type):
            got = AttributeProto.AttributeType.Name(attribute.type)
            wanted = formals[name].type.name
            raise LoopwrightError(f"the attribute {name} must be of type {wanted}, got {got}.")
    if missing := [name for name, x in formals.items() if x.required and name not in given]:
        raise LoopwrightError(f"the attribute {missing[0]} is missing.")


@cache
def defaults(schema: Schema) -> Mapping[str, AttributeProto]:
    return {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}


@cache
def operand_check(schema: Schema) -> Callable[[Sequence[Any]], None]:
    """Returns a function that refuses operand types which the schema does not allow.

    That includes operands that must share a type and do not, which a graph would silently promote.
    """
    formals = [(x.name, x.type_str, x.is_homogeneous, set(x.types)) for x in schema.inputs]
    return partial(_check_operands, formals)


def _check_operands(
    formals: Sequence[tuple[str, str, bool, set[str]]], operands: Sequence[Any]
) -> None:
    bound: dict[str, str] = {}
    for n, x in enumerate(operands):
        if x is None or (isinstance(x, list) and not x):
            continue
        name, variable, is_homogeneous, allowed = formals[min(n, len(formals) - 1)]
        got = f"seq({_spelled(x[0].dtype)})" if isinstance(x, list) else _spelled(x.dtype)
        if got not in allowed and f"optional({got})" not in allowed:
            raise LoopwrightError(f"its input {name} cannot be a {got}.")
        if is_homogeneous and bound.setdefault(variable, got) != got:
            raise LoopwrightError(f"its input {name} must be a {bound[variable]}, got {got}.")


@cache
def _spelled(dtype: np.dtype[Any]) -> str:
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"

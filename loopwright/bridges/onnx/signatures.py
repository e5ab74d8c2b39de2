"""Checks a node of one of ONNX Runtime's own operators, for which `onnx` has no schema.

The converter's signature takes the schema's place. Its positional parameters are the inputs, and
its keyword-only ones are the attributes. One with a default may be left out.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from onnx import AttributeProto

from loopwright.bridges.onnx.converters.registry import SPECIAL_PARAMETERS, Converter
from loopwright.errors import LoopwrightError

_ATTRIBUTE_TYPES: dict[Any, str] = {
    bool: "INT",
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    list[int]: "INTS",
    list[float]: "FLOATS",
    list[str]: "STRINGS",
}


def check_node(
    converter: Converter, inputs: Sequence[str], attributes: Mapping[str, AttributeProto]
) -> None:
    """Refuses inputs and attributes that do not fit. An omitted input has the name ""."""
    formals = inspect.signature(converter.function).parameters.values()
    operands = [x for x in formals if x.kind != x.KEYWORD_ONLY]
    _check_inputs(operands, inputs)
    others = {x.name for x in operands} | SPECIAL_PARAMETERS | converter.groups.keys()
    hints = {name: x for name, x in converter.parameters.items() if name not in others}
    for name, attribute in attributes.items():
        if name not in hints:
            listed = ", ".join(sorted(hints)) or "none"
            raise LoopwrightError(f"the attribute {name} is unsupported. It may have: {listed}.")
        got = AttributeProto.AttributeType.Name(attribute.type)
        if (wanted := _attribute_type(hints[name])) not in (got, None):
            raise LoopwrightError(f"the attribute {name} must be of type {wanted}, got {got}.")
    for x in formals:
        if x.name in hints and x.default is x.empty and x.name not in attributes:
            raise LoopwrightError(f"the attribute {x.name} is missing.")


def _check_inputs(formals: Sequence[inspect.Parameter], inputs: Sequence[str]) -> None:
    """An input without a default must be given, unless its type says `| None`."""
    named = [x for x in formals if x.kind != x.VAR_POSITIONAL]
    if len(inputs) > len(named) == len(formals):
        raise LoopwrightError(
            f"it has {len(inputs)} inputs, and at most {len(named)} are supported."
        )
    for n, x in enumerate(named):
        may_be_empty = str(x.annotation).endswith("| None")
        if x.default is x.empty and (n >= len(inputs) or not (inputs[n] or may_be_empty)):
            raise LoopwrightError(f"its input {x.name} (number {n + 1}) is missing.")


def _attribute_type(hint: Any) -> str | None:
    """Returns ONNX's name for a parameter's type, such as INTS for `list[int] | None`."""
    if get_origin(hint) is Literal:
        return _attribute_type(type(get_args(hint)[0]))
    if get_origin(hint) in (Union, UnionType):
        return _attribute_type(get_args(hint)[0])
    return _ATTRIBUTE_TYPES.get(hint)

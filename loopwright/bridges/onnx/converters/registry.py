"""The table of ONNX converters, and the `converts` decorator that fills it.

A converter returns one result or a tuple of them. Its signature says what it accepts:

- It gets the node's inputs by position and its attributes by name. So an attribute that a later
  opset turned into an input needs no second converter.
- An attribute with no parameter is an error, and so is a value outside a `Literal` or a `bool`.
- A parameter whose type is a dataclass collects the attributes named like its fields.
- Three names are special: `version` is the operator's version, `outputs` is the number of outputs,
  and `generator` is a `GetGenerator` that takes over the attribute `seed`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from loopwright.bridges.onnx.program import RandomStream
from loopwright.errors import LoopwrightError

NEWEST_OPSET = 29
"""The converters were written against the operators up to this opset."""

GetGenerator: TypeAlias = Callable[[], np.random.Generator]
"""Returns the node's random generator. During tracing there is none, so it raises `NotStatic`."""

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """A converter function, with the options that `converts` was given."""

    function: Callable[..., Any]
    since: int = 1
    host_only: str = ""

    @cached_property
    def parameters(self) -> Mapping[str, Any]:
        """The type of each parameter by name, and of each field of a dataclass parameter."""
        found: dict[str, Any] = {}
        for name, x in inspect.signature(self.function, eval_str=True).parameters.items():
            found[name] = x.annotation
            found |= get_type_hints(x.annotation) if is_dataclass(x.annotation) else {}
        return found | {"seed": float} if "generator" in found else found

    def keywords(self, attributes: Mapping[str, Any], version: int, outputs: int) -> dict[str, Any]:
        """Checks a node's attributes against the signature, and returns the keyword arguments."""
        for name, value in attributes.items():
            if name not in self.parameters:
                raise LoopwrightError(f"the attribute {name} of version {version} is unsupported.")
            hint = self.parameters[name]
            legal = (0, 1) if hint is bool else get_args(hint) * (get_origin(hint) is Literal)
            if legal and value not in legal:
                listed = ", ".join(map(str, legal))
                raise LoopwrightError(f"{name} must be one of {listed}, got {value!r}.")
        found = dict(attributes)
        stream = RandomStream(found.pop("seed", None))
        special = {"version": version, "outputs": outputs, "generator": stream}
        found |= {name: x for name, x in special.items() if name in self.parameters}
        for name, hint in self.parameters.items():
            if isinstance(hint, type) and is_dataclass(hint):
                own = {x.name: found.pop(x.name) for x in fields(hint) if x.name in found}
                found[name] = hint(**own)
        return found


CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, since: int = 1, host_only: str = "") -> Callable[[_F], _F]:
    """Registers a converter for these operators, from their version `since` on.

    `host_only` is the reason why it is never traced. It then runs on arrays, between partitions.
    """

    def register(function: _F) -> _F:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, since, host_only)))
        return function

    return register

"""The table of ONNX converters, and the `converts` decorator that fills it.

A converter returns one result or a tuple of them. Its signature says what it accepts:

- It gets the node's inputs by position and its attributes by name. So an attribute that a later
  opset turned into an input needs no second converter.
- An attribute with no parameter is an error, and so is a value outside a `Literal` or a `bool`.
- A parameter whose type is a dataclass collects the attributes named like its fields.
- Four names are special: `version` is the operator's version, `outputs` is the number of outputs,
  `draw` is a `DrawFunction` that takes over the attribute `seed`, and `assume` is an `Assume`.

ONNX Runtime's own operators are named with their domain, as in `com.microsoft.Gelu`. They have no
schema, so the signature also gives their defaults, and attributes must be keyword-only. An input
that may be omitted before a required one has the type `Tensor | None`.

Extents may be symbolic. `==` on those compares their forms, so a converter that treats an extent of
0 or 1 in its own way must also be right for a symbolic one that turns out to be so.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from loopwright.bridges.onnx.program import ASSUME, RandomStream
from loopwright.errors import LoopwrightError

NEWEST_OPSET = 29
"""The converters were written against the operators up to this opset."""

SPECIAL_PARAMETERS = frozenset({"version", "outputs", "draw", "assume"})

DrawFunction: TypeAlias = Callable[[str, Any], Any]
"""Draws float64 numbers, given the name of a method of NumPy's generators and a shape."""

Assume: TypeAlias = Callable[[Any], None]
"""Takes a comparison of sizes for granted. A run that breaks it takes a slower way."""

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """A converter function, with the options that `converts` was given."""

    name: str
    function: Callable[..., Any]
    since: int = 1

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        return self.function(*operands, **attributes)

    def __reduce__(self) -> Any:
        return _named, (self.name,)

    @cached_property
    def parameters(self) -> Mapping[str, Any]:
        """The type of each parameter by name, and of each field of a dataclass parameter."""
        found: dict[str, Any] = {}
        for name, x in inspect.signature(self.function, eval_str=True).parameters.items():
            found[name] = x.annotation
            found |= get_type_hints(x.annotation) if is_dataclass(x.annotation) else {}
        return found | {"seed": float} if "draw" in found else found

    @cached_property
    def groups(self) -> Mapping[str, type]:
        """The parameters that collect attributes, with the dataclass of each."""
        return {k: x for k, x in self.parameters.items() if isinstance(x, type) and is_dataclass(x)}

    @property
    def is_standard(self) -> bool:
        """Whether ONNX defines the operator. If not, ONNX Runtime does."""
        return "." not in self.name and self.name != "SimplifiedLayerNormalization"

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
        special = {"version": version, "outputs": outputs, "draw": stream, "assume": ASSUME}
        found |= {name: x for name, x in special.items() if name in self.parameters}
        for name, group in self.groups.items():
            own = {x.name: found.pop(x.name) for x in fields(group) if x.name in found}
            found[name] = group(**own)
        return found


CONVERTERS: dict[str, Converter] = {}


def _named(name: str) -> Converter:
    return CONVERTERS[name]


def converts(*names: str, since: int = 1) -> Callable[[_F], _F]:
    """Registers a converter for these operators, from their version `since` on."""

    def register(function: _F) -> _F:
        CONVERTERS.update({name: Converter(name, function, since) for name in names})
        return function

    return register

"""An ONNX model once it has been checked: bodies of steps that read and write names.

A name stands for a tensor, for a list of tensors (a sequence), or for None (an empty optional).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Array


@dataclass(frozen=True)
class ValueInfo:
    """What a model says of an input or an output. None is whatever it leaves unsaid.

    An extent is a number, or else the name of a symbolic one, or None.
    """

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) for n in self.shape)

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(a == b for a, b in zip(self.shape, shape, strict=True) if isinstance(a, int))
        )

    def __str__(self) -> str:
        extents = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        text = f"{'?' if self.dtype is None else self.dtype.name}[{', '.join(map(str, extents))}]"
        return "optional " * self.is_optional + "sequence of " * self.is_sequence + text


@dataclass(frozen=True, eq=False)
class Operation:
    """One node. An operand or a result that it leaves out has the name ""."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    convert: Callable[..., Any]  # from operands, with attributes by name, to a result or a tuple
    attributes: Mapping[str, Any]
    check: Callable[[Sequence[Any]], None] = lambda operands: None
    obstacle: str = ""  # why it is never traced, and runs only with arrays in hand

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its operands, and the names that its subgraphs take from around them."""
        bodies = [x for x in self.attributes.values() if isinstance(x, Body)]
        names = (*self.inputs, *(name for body in bodies for name in body.captures))
        return tuple(filter(None, dict.fromkeys(names)))


@dataclass(frozen=True, eq=False)
class Body:
    """A graph or a function. Each step follows those that it reads, and the outputs need it."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    constants: Mapping[str, Array]
    operations: tuple[Operation, ...]
    captures: tuple[str, ...]

    @cached_property
    def last_reads(self) -> Mapping[str, int]:
        """The last position at which each name is read. Outputs are read after every step."""
        found = {name: n for n, operation in enumerate(self.operations) for name in operation.reads}
        return found | {output.name: len(self.operations) for output in self.outputs}


@dataclass(frozen=True, eq=False)
class TypedFunction:
    """A function whose body depends on the types of its operands."""

    expand: Callable[[Sequence[Any]], Body]


@dataclass(frozen=True, eq=False)
class RandomStream:
    """The random numbers of one node. Each executable has its own generator for each stream."""

    seed: float | None


@dataclass(frozen=True)
class Subgraph:
    """A body as a converter gets it: to call, whether that traces it or runs it."""

    call: Callable[[Sequence[Any]], tuple[Any, ...]]
    outputs: tuple[ValueInfo, ...] = ()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        return self.call(arguments)

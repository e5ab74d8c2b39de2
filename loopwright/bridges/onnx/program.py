"""The importer's form of a checked ONNX model: bodies of operations that read and write names.

A name stands for a tensor, for a list of tensors (a sequence), or for None (an empty optional).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from loopwright.graph.ir.node import Array


class NotStatic(Exception):
    """An operation cannot be traced, and has to run on arrays. The message says why."""


def read_only(array: Array) -> Array:
    """Returns a read-only view, which a graph takes as a constant without copying it."""
    view = array.view()
    view.flags.writeable = False
    return view


class Special(Enum):
    """An argument of a converter that the tracer fills in."""

    ASSUME = auto()


ASSUME = Special.ASSUME


@dataclass(frozen=True)
class ValueInfo:
    """The declared type of an input or an output. Whatever the model does not declare is None.

    Each extent in `shape` is a number, the name of a symbolic dimension, or None.
    """

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False

    def admits(self, shape: Sequence[Any]) -> bool:
        if self.shape is None:
            return True
        pairs = (x for x in zip(self.shape, shape, strict=False) if x[1] is not None)
        return len(shape) == len(self.shape) and all(a == b for a, b in pairs if isinstance(a, int))

    def __str__(self) -> str:
        extents = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        text = f"{'?' if self.dtype is None else self.dtype.name}[{', '.join(map(str, extents))}]"
        return "optional " * self.is_optional + "sequence of " * self.is_sequence + text


@dataclass(frozen=True, eq=False)
class Operation:
    """One ONNX node with its converter. An omitted input or output has the name ""."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    convert: Callable[..., Any] | Body | TypedFunction  # a converter, or a function to inline
    attributes: Mapping[str, Any]  # the converter's keyword arguments
    check: Callable[[Sequence[Any]], None] | None = None

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The names of its operands, and the outer names that its subgraphs capture."""
        bodies = [x for x in self.attributes.values() if isinstance(x, Body)]
        names = (*self.inputs, *(name for body in bodies for name in body.captures))
        return tuple(filter(None, dict.fromkeys(names)))


@dataclass(frozen=True, eq=False)
class Body:
    """An ONNX graph or function. Its operations are in topological order, and none is dead."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    constants: Mapping[str, Array]
    operations: tuple[Operation, ...]
    captures: tuple[str, ...]  # the names that it reads from enclosing graphs

    @cached_property
    def last_reads(self) -> Mapping[str, int]:
        """The last position at which each name is read. Outputs count as read at the end."""
        found = {name: n for n, operation in enumerate(self.operations) for name in operation.reads}
        return found | {output.name: len(self.operations) for output in self.outputs}


@dataclass(frozen=True, eq=False)
class TypedFunction:
    """A function whose body depends on the types of its operands."""

    expand: Callable[[Sequence[Any]], Body]


@dataclass(frozen=True, eq=False)
class RandomStream:
    """Identifies the random numbers of one node. Each executable keeps a generator for it."""

    seed: float | None

    @property
    def bits(self) -> int | None:
        """The seed as an integer."""
        return None if self.seed is None else int(np.float64(self.seed).view(np.uint64))

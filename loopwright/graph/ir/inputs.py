"""Checks the inputs that a caller passes to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError, SizeError
from loopwright.graph.ir.node import Array, Node, Traced, Type, Value, is_symbolic, type_of
from loopwright.ir.sizes import (
    Condition,
    Dim,
    Symbol,
    mismatch_error,
    substitute,
    symbols_in,
    violation,
)
from loopwright.runtime.dlpack import host_view

Inputs = Mapping[str, Any] | Sequence[Any]
"""An array for each input: by name, or in order."""


def in_order(inputs: Inputs, names: Sequence[str]) -> list[Any]:
    """Lists `inputs` in the order of `names`."""
    if isinstance(inputs, Mapping):
        if len(inputs) == len(names) and all(name in inputs for name in names):
            return [inputs[name] for name in names]
        got = ", ".join(map(str, inputs)) or "none"
    elif isinstance(inputs, list | tuple) and len(inputs) == len(names):
        return list(inputs)
    else:
        got = str(len(inputs)) if isinstance(inputs, list | tuple) else type(inputs).__name__
    wanted = ", ".join(names) or "none"
    raise LoopwrightError(f"expected a dict or a list with the inputs ({wanted}), got {got}.")


def as_array(value: Any, name: str) -> Array:
    """Converts any library's array on the CPU to NumPy's, in native byte order."""
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = host_view(value) if is_foreign else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise LoopwrightError(f"the input {name} is not an array on the CPU: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def checked_inputs(
    nodes: Sequence[Node],
    given: Sequence[Any],
    needed: Sequence[Symbol] = (),
    known: Mapping[Symbol, Dim] | None = None,
    conditions: Iterable[Condition] = (),
) -> tuple[list[Value], dict[Symbol, Dim]]:
    """Checks the arguments for the inputs `nodes`. Returns them as values, and the sizes.

    Those are the `known` ones, and the ones that the shapes give. All that are `needed` must be.
    """
    names = [x.params["name"] for x in nodes]
    pairs = zip(given, names, strict=True)
    values = [x if isinstance(x, Traced) else as_array(x, name) for x, name in pairs]
    sizes, sources = dict(known or {}), dict[Symbol, str]()
    for symbol, (n, d) in size_sources(nodes).items():
        if symbol not in sizes and values[n].ndim == nodes[n].ndim:
            sizes[symbol], sources[symbol] = values[n].shape[d], names[n]
    for name, node, value in zip(names, nodes, values, strict=True):
        if (value.ndim, value.dtype) != (node.ndim, node.dtype):
            raise LoopwrightError(
                f"the input {name} must be {type_of(node)}, got {type_of(value)}."
            )
    if missing := [x for x in needed if x not in sizes]:
        raise LoopwrightError(f"no input has an extent that is just {missing[0]}, to give it.")
    for name, node, value in zip(names, nodes, values, strict=True):
        if (shape := substitute(node.shape, sizes) if node.symbols else node.shape) != value.shape:
            others = [x for x in node.symbols if sources.get(x, name) != name]
            here = "".join(f" In {sources[x]}, {x} is {sizes[x]}." for x in others)
            problem = f"the input {name} must be {type_of(node)}, got {type_of(value)}.{here}"
            if is_symbolic((shape, value.shape)):
                raise mismatch_error(problem, zip(shape, value.shape, strict=True))
            raise (SizeError if node.symbols else LoopwrightError)(problem)
    require(conditions, sizes)
    return values, sizes


def require(conditions: Iterable[Condition], sizes: Mapping[Symbol, Any]) -> None:
    """Raises for the first of the conditions that `sizes` decides and breaks."""
    for condition in conditions:
        if all(x in sizes for x in symbols_in(condition)) and not condition.holds_at(sizes):
            raise violation(condition, sizes) from None


def size_sources(nodes: Sequence[Node | Type]) -> dict[Symbol, tuple[int, int]]:
    """Returns for each symbol the first (node, dimension) whose extent is just that, if any."""
    sources: dict[Symbol, tuple[int, int]] = {}
    for n, node in enumerate(nodes):
        for d, extent in enumerate(node.shape):
            if isinstance(symbol := getattr(extent, "atom", None), Symbol):
                sources.setdefault(symbol, (n, d))
    return sources

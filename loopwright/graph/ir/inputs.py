"""Checks the inputs that a caller passes to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Node, Traced, Value, type_of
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


def checked_input(node: Node, given: Any) -> Value:
    """Returns `given` as a value, if it has the shape and dtype of the input `node`."""
    name = node.params["name"]
    value = given if isinstance(given, Traced) else as_array(given, name)
    if type_of(value) != type_of(node):
        raise LoopwrightError(f"the input {name} must be {type_of(node)}, got {type_of(value)}.")
    return value

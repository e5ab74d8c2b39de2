"""The range checks that NumPy makes on indices and exponents, which `jit` must not defer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Primitive, Value
from loopwright.graph.ops.moves import GATHER, SCATTER
from loopwright.numpy._core.tracing import to_numpy

FALLIBLE = frozenset((GATHER, SCATTER, G.power.primitive))


def ranges_required(
    primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
) -> Iterator[tuple[Value, int, int]]:
    """Yields (operand, minimum, maximum) for each operand whose elements NumPy checks."""
    if primitive is G.power.primitive:
        if operands[1].dtype.kind == "i" and operands[1].size:
            yield operands[1], 0, np.iinfo(operands[1].dtype).max
        return
    indices = operands[1:] if primitive is GATHER else operands[2:]
    for index, extent in zip(indices, operands[0].shape[params["axis"] :], strict=False):
        if index.size:
            yield index, -extent, extent - 1


def are_in_range(primitive: Primitive, operands: Sequence[Value], params: Any) -> bool:
    """Whether each operand is within its `ranges_required`. It computes any that is pending."""
    return all(
        least <= int(to_numpy(x).min()) and int(to_numpy(x).max()) <= most
        for x, least, most in ranges_required(primitive, operands, params)
    )

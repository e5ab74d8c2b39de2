"""Folds the constant scales after a product into its constant weights, as with batch norm.

    ((x @ w + b) - mean) * scale + shift  ->  x @ (w * scale) + ((b - mean) * scale + shift)

The new constants are computed in float64 and rounded once. Halves are left alone, since scaled
weights could leave their narrow range.
"""

from __future__ import annotations

import numpy as np

from loopwright.graph.graph import Graph
from loopwright.graph.node import Array, Node, Value, compact
from loopwright.graph.passes.rewriting import known, with_operands
from loopwright.graph.primitives import pointwise as p
from loopwright.graph.primitives.products import PRODUCT, labels_of
from loopwright.target import Target

_LARGEST_SHIFT = 2**16  # a larger one may be there to round, as in x + 2**23 - 2**23


def fold_scales(graph: Graph, target: Target) -> Graph:
    new: dict[Node, Value] = {}
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        if node in new:
            continue
        operands = [new[x] for x in node.operands]
        new[node] = with_operands(node, *operands) if operands else node
        sides = [n for n, x in enumerate(node.operands) if known(x) is not None]
        if node.primitive is not PRODUCT or node.dtype not in ("float32", "float64") or not sides:
            continue
        chain, last = _Chain(node, sides[0]), node
        while last not in outputs and len(readers := graph.readers[last]) == 1:
            if not chain.extend(last, readers[0]):
                break
            (last,) = readers
        if (folded := chain.folded(operands)) is not None:
            new[last] = folded
    return graph.with_outputs(new[x] for x in graph.outputs.values())


class _Chain:
    """The steps after a product so far, as `product * scale + shift`."""

    def __init__(self, product: Node, side: int) -> None:
        self._product, self._side = product, side
        *operands, self._result = labels_of(product.params["subscripts"])
        self._labels = operands[side]
        self._scale: Array | None = None
        self._shift: Array | None = None

    def extend(self, value: Node, reader: Node) -> bool:
        """Takes in the reader of `value`, if it can."""
        others = [known(x) for x in reader.operands if x is not value]
        if len(others) != 1 or others[0] is None or reader.shape != value.shape:
            return False
        primitive, is_first = reader.primitive, reader.operands[0] is value
        term = others[0].astype(np.float64)
        if primitive is p.add.primitive or (primitive is p.subtract.primitive and is_first):
            if self._shift is not None and not (np.abs(term) < _LARGEST_SHIFT).all():
                return False
            term = term if primitive is p.add.primitive else -term
            self._shift = term if self._shift is None else self._shift + term
            return True
        if not (
            primitive is p.multiply.primitive or (primitive is p.divide.primitive and is_first)
        ):
            return False
        along = zip(reversed(self._result), reversed(term.shape), strict=False)
        if any(n > 1 and x not in self._labels for x, n in along) or not _is_modest(term):
            return False
        factor = term if primitive is p.multiply.primitive else 1 / term
        self._scale = factor if self._scale is None else self._scale * factor
        self._shift = None if self._shift is None else self._shift * factor
        return True

    def folded(self, operands: list[Value]) -> Value | None:
        if self._scale is None or not _is_modest(self._scale):
            return None
        extents = dict(zip(reversed(self._result), reversed(self._scale.shape), strict=False))
        own = [x for x in self._result if extents.get(x, 1) > 1]
        scale = self._scale.squeeze().transpose([own.index(x) for x in self._labels if x in own])
        weights, dtype = self._product.operands[self._side].params["array"], self._product.dtype
        if compact(weights).size < weights.size:
            return None
        scaled = p.multiply(weights, scale.reshape([extents.get(x, 1) for x in self._labels]))
        if not _is_modest(np.abs(np.asarray(scaled)).max(initial=0)):
            return None
        new = [p.cast(scaled, dtype) if n == self._side else x for n, x in enumerate(operands)]
        result = with_operands(self._product, *new)
        return result if self._shift is None else p.add(result, p.cast(self._shift, dtype))


def _is_modest(scale: Array) -> bool:
    """Whether it is far from overflow and underflow."""
    return bool(((np.abs(scale) > 1e-20) & (np.abs(scale) < 1e20)).all())

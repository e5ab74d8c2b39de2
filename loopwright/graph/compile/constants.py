"""Decides how each constant gets into a kernel: as a literal, as packed weights, or as an argument.

Kernels whose literals differ cannot share their code.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from loopwright import dtypes
from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.ir.node import CONSTANT, Kind, Node, compact
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.products import PRODUCT
from loopwright.graph.ops.widening import constants_of, is_byte
from loopwright.graph.passes.outliers import Layer, sums_in_16_bits
from loopwright.ir.small_sums import RUNS, has_small_sums
from loopwright.target import Target

_ARITHMETIC = tuple(x.primitive for x in (p.add, p.subtract, p.multiply, p.divide))
_SEVEN_BITS = (-64, 64), (0, 128)  # a pair of these times a pair of bytes fits in 16 bits
_MOST_SHIFTS = 16


class Constants:
    """The constants of one fusion group."""

    def __init__(self, group: FusionGroup, target: Target) -> None:
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in group.nodes:
            for x in node.operands:
                self._readers[x].append(node)
        products = [x for x in group.nodes if x.kind is Kind.CONTRACTION and not target.gpu]
        self.weights = {x for product in products for x in _weights(product)}
        """Those that a product reads, which its schedule can pack. A GPU stages them anyway."""
        whole = (x for x in products if x.primitive is PRODUCT and x.dtype.kind in "iu")
        self._in_integers = {x for product in whole for x in _weights(product)}
        layers = [x for x in map(Layer.of, products) if x and any(sums_in_16_bits(target))]
        self.small_sums = {x.product.operands[1].operands[0]: _longest_run(x) for x in layers}
        """For some weights, the dimension and the length of the runs of a `SmallSums`."""
        casts = (x for x in group.nodes if x.primitive is p.CAST)
        self._is_quantized = any(is_byte(y) for x in casts for y in (x, *x.operands))

    def is_literal(self, node: Node) -> bool:
        """Whether the code holds it: a number, or the shifts that unpack a word.

        Scales and zero points are numbers too, but each layer has its own.
        """
        if node.primitive is not CONSTANT:
            return False
        least, readers = compact(node.params["array"]), self._readers[node]
        if least.size <= 1:
            is_parameter = self._is_quantized and not node.ndim
            return not (is_parameter and all(x.primitive in _ARITHMETIC for x in readers))
        is_short = least.size in least.shape and least.size <= _MOST_SHIFTS
        if not (is_short and all(x.primitive is p.right_shift.primitive for x in readers)):
            return False
        counts = least.ravel().tolist()
        return 0 <= min(counts) <= max(counts) < 64 and len(set(np.diff(counts))) == 1

    def bounds(self, node: Node) -> tuple[int, int] | None:
        """Returns a range that the program should state, since it allows a faster instruction.

        That is for weights that use only 7 bits, and for the zero point of some bytes.
        """
        if node.dtype.kind not in "iu" or self.is_literal(node):
            return None
        others = (x.operands[0] for x in self._readers[node] if x.primitive is p.subtract.primitive)
        sources = [x.operands[0] for x in others if x.primitive is p.CAST and not node.ndim]
        if sources and is_byte(sources[0]) and node.dtype == np.int32:
            bounds = dtypes.parse(sources[0].dtype).limits
        elif node in self._in_integers and is_byte(node) and not self.small_sums.get(node):
            bounds = _SEVEN_BITS[node.dtype.kind == "u"]
        else:
            return None
        low, high = node.params["array"].min(), node.params["array"].max()
        return bounds if bounds[0] <= low and high <= bounds[1] else None


def _longest_run(layer: Layer) -> tuple[int, int] | None:
    runs = (run for run in RUNS if has_small_sums(layer.weights, layer.dimension, run))
    return next(((layer.dimension, run) for run in runs), None)


def _weights(product: Node) -> list[Node]:
    return [x for operand in product.operands for x in constants_of(operand) or ()]

"""Gives the few large weights of a quantized layer channels of their own, which keeps it exact.

    x[:, 5] * 120 + x[:, 6] * 40    ->    x[:, 5] * 0 + x[:, 6] * 40 + ... + x[:, 5] * 120

With one scale for a whole tensor, most weights are small. Once the rest are apart, a CPU without
VNNI can sum the products in 16 bits (see `ir/small_sums.py`), and is up to 1.6 times as fast.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from loopwright.autotune.analysis.dot import candidates
from loopwright.graph.ir.dataflow import AnyGraph
from loopwright.graph.ir.node import Array, Node, Value, constant
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.moves import PAD, concatenate, gather
from loopwright.graph.ops.products import PRODUCT, labels_of
from loopwright.graph.ops.views import WINDOWS
from loopwright.graph.ops.widening import is_byte
from loopwright.graph.passes.rewriting import known, rewritten, with_operands
from loopwright.ir.sizes import estimate
from loopwright.ir.small_sums import LARGEST_SUM, RUNS, around, overflowing
from loopwright.ops.definitions.extents import replaced
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives.dot_products import is_plain_dot
from loopwright.target import Target

_FEW_ROWS, _FEW_CHANNELS = 8, 32  # below which the product is too cheap to repay a copy
_MOST_OUTLIERS = 1024  # lanes of one layer that overflow
_SMALL_BYTES = 128 << 10  # of a layer that may grow by a quarter, and not just an eighth
_NARROW_TILE = 20  # multiply-adds that an epilogue loses if a row of its tile is one vector


class Layer(NamedTuple):
    """A product of bytes with constant int8 weights, and the channels' axis in each operand."""

    product: Node
    weights: Array
    axis: int
    dimension: int

    @staticmethod
    def of(node: Node) -> Layer | None:
        if node.primitive is not PRODUCT or node.dtype != np.int32:
            return None
        (x, wide), (left, right, result) = node.operands, labels_of(node.params["subscripts"])
        weights = known(wide.operands[0]) if wide.primitive is p.CAST else None
        if (
            weights is None
            or weights.dtype != np.int8
            or not weights.size
            or set(left) & set(right) & set(result)
        ):
            return None
        summed = [d for d, label in enumerate(left) if label not in result]
        axis = max(summed, key=x.shape.__getitem__, default=None)
        return None if axis is None else Layer(node, weights, axis, right.index(left[axis]))

    @property
    def channels(self) -> int:
        return int(self.weights.shape[self.dimension])

    @property
    def columns(self) -> int:
        _, right, result = labels_of(self.product.params["subscripts"])
        return math.prod(n for x, n in zip(right, self.weights.shape, strict=True) if x in result)

    @property
    def form(self) -> Hashable:
        """What layers must have in common to share a kernel."""
        return self.product.params["subscripts"], *(x.shape for x in self.product.operands)


class _Split(NamedTuple):
    weights: Array  # from `around`, with more channels
    sources: Sequence[int]  # the channel that each added one repeats


def sums_in_16_bits(target: Target) -> dict[int, Intrinsic]:
    """Returns the best intrinsic for each `run`, unless the CPU has one that takes any bytes."""
    own = [x for x in candidates(target.variants[0]) if is_plain_dot(x)]
    if any(x.inputs[0].type.bytes == 1 and not x.ranges for x in own):
        return {}
    return {x.run: x for x in reversed(own)}


def split_outliers(graph: AnyGraph, target: Target) -> AnyGraph:
    alike: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in filter(_may_gain, filter(None, map(Layer.of, graph.nodes))):
        alike[layer.form].append(layer)
    if not alike or not any(intrinsics := sums_in_16_bits(target)):
        return graph
    chosen = (pair for layers in alike.values() for pair in _best(layers, intrinsics))
    splits = {(layer.form, id(layer.weights)): split for layer, split in chosen}

    def with_split(node: Node) -> Value | None:
        layer = Layer.of(node)
        if layer is None or (split := splits.get((layer.form, id(layer.weights)))) is None:
            return None
        shape = replaced(layer.weights.shape, layer.dimension, split.weights.shape[1])
        weights = p.cast(constant(split.weights.reshape(shape)), "int32")
        wider = _extended(node.operands[0], layer.axis, split.sources)
        return None if wider is None else with_operands(node, wider, weights)

    return rewritten(graph, (with_split,)) if splits else graph


def _may_gain(layer: Layer) -> bool:
    x = layer.product.operands[0]
    rows = estimate(layer.product.size) // layer.columns
    is_large = layer.channels >= _FEW_CHANNELS and (rows >= _FEW_ROWS or bool(x.symbols))
    return is_large and _extended(x, layer.axis, [0]) is not None


def _best(layers: Sequence[Layer], intrinsics: dict[int, Intrinsic]) -> list[tuple[Layer, _Split]]:
    """Splits layers of one shape. All that gain get the same depth, so that they share a kernel."""
    first = layers[0]
    taps = first.weights.size // first.channels // first.columns

    def cost(run: int, extra: int) -> float:
        """The time for one vector of outputs, in multiply-adds."""
        own = intrinsics[run]
        terms = taps * (first.channels + extra) / own.terms
        copying = (first.channels + 16 * extra) / first.columns * bool(extra)
        return terms * own.cost.slots + copying + _NARROW_TILE * (run == RUNS[0])

    splits = {run: [_split(around(x.weights, x.dimension), run) for x in layers] for run in RUNS}

    def fitting(run: int, extra: int) -> list[tuple[Layer, _Split]]:
        pairs = zip(layers, splits[run], strict=True)
        return [(x, split) for x, split in pairs if split and len(split.sources) <= extra]

    def saving(option: tuple[int, int]) -> float:
        return len(fitting(*option)) * (cost(0, 0) - cost(*option))

    options = [(run, len(x.sources)) for run in RUNS for x in splits[run] if x]
    if (best := max(options, key=saving, default=None)) is None or saving(best) <= 0 or not best[1]:
        return []
    return [(x, _padded(split, best[1])) for x, split in fitting(*best)]


def _split(weights: Array, run: int) -> _Split | None:
    """Moves weights to added channels until no lane overflows. Returns None if it takes many."""
    channels = weights.shape[1]
    most = channels // (8 if weights.nbytes > _SMALL_BYTES else 4)
    split, start = _padded(_Split(weights, []), -channels % run), 0
    while len(lanes := np.argwhere(overflowing(split.weights[:, start:], run))):
        if len(lanes) > _MOST_OUTLIERS or len(split.sources) > most:
            return None
        own = split.weights.copy()
        moved: dict[int, Array] = defaultdict(lambda: np.zeros_like(weights[:, 0]))
        for before, number, lane, after in lanes.tolist():
            members = [start + number * run + n for n in range(run) if n // 2 % 2 == lane]
            for sign in (1, -1):
                sizes = {c: max(sign * int(own[before, c, after]), 0) for c in members}
                while sum(sizes.values()) > LARGEST_SUM:
                    # A channel that has a copy already costs nothing more.
                    c = max(sizes, key=lambda c: sizes[c] * (4 if c in moved else 1))
                    moved[c][before, after], own[before, c, after] = sign * sizes.pop(c), 0
        sources = [*range(channels), *split.sources]
        start, added = own.shape[1], np.stack(list(moved.values()), 1)
        split = _Split(
            np.concatenate([own, added], 1), [*split.sources, *(sources[c] for c in moved)]
        )
        split = _padded(split, len(split.sources) + -len(moved) % run)
    return split if len(split.sources) <= most else None


def _padded(split: _Split, extra: int) -> _Split:
    """Adds channels of zeros until there are `extra` added ones."""
    if not (more := extra - len(split.sources)):
        return split
    return _Split(np.pad(split.weights, [(0, 0), (0, more), (0, 0)]), [*split.sources, *[0] * more])


def _extended(x: Node, axis: int, sources: Sequence[int]) -> Value | None:
    """Appends copies of some channels to the bytes that `x` is made of, if it is made of any."""
    if is_byte(x):
        return concatenate([x, gather(x, [np.array(sources, np.int32)], axis)], axis)
    if x.primitive is WINDOWS:
        is_apart = axis < x.operands[0].ndim and all(w.axis != axis for w in x.params["windows"])
    elif x.primitive is PAD:
        is_apart = x.params["widths"][axis] == (0, 0) and x.params["value"] == 0
    else:
        is_step = x.primitive in (p.CAST, p.subtract.primitive) and x.dtype == np.int32
        is_apart = (
            is_step and all(y.size == 1 for y in x.operands[1:]) and x.operands[0].ndim == x.ndim
        )
    inner = _extended(x.operands[0], axis, sources) if is_apart else None
    return None if inner is None else with_operands(x, inner, *x.operands[1:])

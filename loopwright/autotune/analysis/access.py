"""Describes a stage's memory accesses: the stride along each axis, and the footprint of a tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

from loopwright.autotune.analysis.machine import LINE_BYTES, PAGE_BYTES, WAYS
from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.expr import ZERO, Apply, Axis, Const, Expr, Load, Op
from loopwright.ir.limits import MAX_BUFFER_BYTES
from loopwright.ir.linear import Linear
from loopwright.ir.piecewise import interior, is_piecewise
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Tensor
from loopwright.ir.visit import nodes

Dimension = tuple[int, ...]
"""Axes that are treated as one loop, by position, outermost first. Spatial axes come first."""


class Footprint(NamedTuple):
    """The memory that some iterations touch: `runs` runs of `run` bytes."""

    run: float
    runs: float
    bytes: float  # of the cache lines that it touches, on average
    occupied: float  # the cache space that it needs; a power-of-two pitch uses only a few sets

    @staticmethod
    def of(run: float, runs: float = 1, pitch: int = 0) -> Footprint:
        """Describes runs that are `pitch` bytes apart."""
        size = runs * max(run + LINE_BYTES / 2 * (run % LINE_BYTES > 0), LINE_BYTES)
        alignment = min(pitch & -pitch, PAGE_BYTES)
        is_spread = runs <= WAYS - 2 or alignment <= run
        return Footprint(run, runs, size, size if is_spread else runs * max(alignment, LINE_BYTES))


@dataclass(frozen=True, eq=False)
class Access:
    """The loads of one tensor that have the same strides, such as the taps of a stencil.

    It describes them as they are away from the tensor's edges, where no index is clamped.
    """

    tensor: Tensor
    loads: tuple[Load, ...]
    plain: tuple[Load, ...]  # each of `loads`, without its clamps, mirrors and wraps
    edged: frozenset[int]  # the axes along which those apply
    strides: tuple[int, ...]  # in elements, for each axis; 0 if it does not depend on that axis
    irregular: frozenset[int]  # the axes whose stride is only a guess
    is_shifted: bool  # whether its last index has a constant offset, which misaligns vectors
    size: int  # of the tensor, in bytes
    _steps: Sequence[tuple[int, int]]  # (stride, axis) by stride; an axis of -n stands for n taps

    def stride(self, dimension: Dimension) -> int | None:
        """Returns the stride along `dimension`, or None if that is not a constant."""
        if not self.irregular.isdisjoint(dimension):
            return None
        return self.strides[dimension[-1]] if dimension else 0

    @cached_property
    def is_gathered(self) -> bool:
        """Whether an index is itself loaded from a tensor, as in `X[Where[i]]`."""
        return any(index.reads for load in self.loads for index in load.indices)

    @property
    def gathers_rows(self) -> bool:
        """Whether it is gathered, but not along its last dimension, as in `X[Where[i], j]`."""
        return self.is_gathered and not any(load.indices[-1].reads for load in self.loads)

    def uses(self, dimension: Dimension) -> bool:
        return any(map(self.strides.__getitem__, dimension))

    def footprint(self, counts: Sequence[float]) -> Footprint:
        """Returns the memory that `counts[n]` iterations of each axis n touch."""
        size = self.tensor.type.bytes
        run, runs, pitch, step, span = 1.0, 1.0, 0, 0, 1.0
        for stride, axis in self._steps:
            count = counts[axis] if axis >= 0 else -axis
            if count <= 1:
                continue
            if not pitch and (stride <= run or stride * size < LINE_BYTES):
                run += stride * (count - 1)
            elif stride <= step * span:
                span += stride / step * (count - 1)
            else:
                runs, pitch, step, span = runs * span, pitch or stride, stride, count
        return Footprint.of(run * size, runs * span, pitch * size)

    @cached_property
    def box(self) -> Callable[[tuple[float, ...]], Footprint]:
        """`footprint`, with a cache. A search asks about the same few blocks many times."""
        return cache(self.footprint)

    @cached_property
    def packed_box(self) -> Callable[[tuple[float, ...]], Footprint]:
        """The same for a packed copy."""
        return cache(lambda counts: Footprint.of(self.volume(counts)))

    def volume(self, counts: Sequence[float]) -> float:
        """Returns the bytes to pack `counts[n]` iterations of each axis n, repeating overlaps."""
        return self.tensor.type.bytes * prod(counts[axis] for _, axis in self._steps if axis >= 0)


def accesses(loads: Iterable[Load], axes: Sequence[Axis], sizes: Sizes) -> list[Access]:
    """Groups `loads` by their tensor and their strides along `axes`."""
    scope = Scope()
    for axis in axes:
        scope = scope.loop(axis, sizes.fixed(axis.extent), axis.begin)
    groups: dict[tuple[Tensor, tuple[int, ...], frozenset[int]], dict[Load, Load]] = defaultdict(
        dict
    )
    for load in loads:
        assert isinstance(load.source, Tensor)
        plain = Load(load.source, tuple(_plain(i, sizes, scope) for i in load.indices))
        groups[load.source, *_strides(plain, axes, sizes, scope)][load] = plain

    found = []
    for (tensor, strides, irregular), taps in groups.items():
        steps = [(abs(stride), n) for n, stride in enumerate(strides) if stride]
        shifts = [[Linear.of(i).constant for i in load.indices] for load in taps.values()]
        for pitch, along in zip(_pitches(tensor, sizes), zip(*shifts, strict=True), strict=True):
            steps.append((pitch, -min(max(along) - min(along) + 1, len(taps))))
        is_shifted = any(shift[-1] for shift in shifts if shift)
        size, steps = sizes.bytes(tensor), sorted(steps)
        pairs = (pair for x, y in taps.items() for pair in zip(x.indices, y.indices, strict=True))
        clamped = {var for index, plain in pairs if index is not plain for var in index.variables}
        edged = frozenset(n for n, axis in enumerate(axes) if axis in clamped)
        described = tuple(taps), tuple(taps.values()), edged, strides, irregular, is_shifted
        found.append(Access(tensor, *described, size, steps))
    return found


def _plain(index: Expr, sizes: Sizes, scope: Scope) -> Expr:
    """Returns what an index is away from the edges, or the same node if it has none."""
    if not any(map(is_piecewise, nodes(index))):
        return index
    fixed = sizes.fixed(index)
    return index if (plain := interior(fixed, scope)) is fixed else plain


def _pitches(tensor: Tensor, sizes: Sizes) -> list[int]:
    """Returns the row-major stride of each dimension, in elements."""
    extents = list(map(sizes, tensor.extents))
    # No real tensor is larger, but one with many guessed sizes could overflow an index.
    return [min(prod(extents[n + 1 :]), MAX_BUFFER_BYTES) for n in range(len(extents))]


def _strides(
    load: Load, axes: Sequence[Axis], sizes: Sizes, scope: Scope
) -> tuple[tuple[int, ...], frozenset[int]]:
    """Returns the load's stride along each axis, and the axes for which that is only a guess.

    Strides are read from the flat offset, because the divisions of a reshape cancel there.
    """
    assert isinstance(load.source, Tensor)
    pitches = list(zip(_pitches(load.source, sizes), load.indices, strict=True))
    offset: Expr = sum((sizes.fixed(index) * pitch for pitch, index in pitches), ZERO)
    form = Linear.of(simplify(offset, scope))
    strides = [form.stride(axis) for axis in axes]
    irregular = frozenset(n for n, stride in enumerate(strides) if stride is None)
    for n in irregular:
        strides[n] = max(pitch for pitch, index in pitches if axes[n] in index.variables)
        for atom, c in form.terms.items():
            match atom:
                case Apply(Op.FLOORDIV, (x, Const(_, int(divisor)))) if x is axes[n]:
                    strides[n] = max(abs(c) // divisor, 1)
    return tuple(stride or 0 for stride in strides), irregular

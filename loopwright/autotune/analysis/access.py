"""How a stage's loads move through memory as its axes advance."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopwright.autotune.analysis.machine import LINE_BYTES
from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.expr import ZERO, Apply, Axis, Const, Expr, Load, Op
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Tensor

Dimension = tuple[int, ...]
"""The positions of axes that act as one, outermost first. The spatial axes are numbered first."""


class Extent(NamedTuple):
    """The memory that some iterations touch: `runs` of contiguous bytes, a `pitch` apart."""

    run: float
    runs: float
    pitch: int

    @property
    def bytes(self) -> float:
        return self.runs * max(self.run + LINE_BYTES / 2 * (self.run % LINE_BYTES > 0), LINE_BYTES)


@dataclass(frozen=True, eq=False)
class Access:
    """The loads of one tensor that move together, such as the taps of a stencil."""

    tensor: Tensor
    loads: tuple[Load, ...]
    strides: tuple[int, ...]  # in elements, for each axis; 0 if it does not depend on that axis
    irregular: frozenset[int]  # the axes whose stride is only a guess
    is_shifted: bool  # whether it starts off the beginning of a row
    size: int  # of the tensor, in bytes
    _steps: Sequence[tuple[int, int]]  # (stride, axis) from small to large; -n for n taps

    def stride(self, dimension: Dimension) -> int | None:
        """The step along the axes, or None if it is not a constant."""
        if not self.irregular.isdisjoint(dimension):
            return None
        return self.strides[dimension[-1]] if dimension else 0

    @property
    def is_gathered(self) -> bool:
        """Whether data decides where it reads."""
        return any(index.reads for load in self.loads for index in load.indices)

    def uses(self, dimension: Dimension) -> bool:
        return any(self.strides[axis] for axis in dimension)

    def extent(self, counts: Sequence[float]) -> Extent:
        """What `counts[n]` iterations of each axis n touch. Axes that overlap add up."""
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
        return Extent(run * size, runs * span, pitch * size)

    def volume(self, counts: Sequence[float]) -> float:
        """The bytes of those iterations in a packed copy, where nothing overlaps."""
        total: float = self.tensor.type.bytes
        for _, axis in self._steps:
            total *= counts[axis] if axis >= 0 else 1
        return total


def accesses(loads: Iterable[Load], axes: Sequence[Axis], sizes: Sizes) -> list[Access]:
    scope = Scope()
    for axis in axes:
        scope = scope.loop(axis, sizes.fixed(axis.extent), axis.begin)
    groups: dict[tuple[Tensor, tuple[int, ...], frozenset[int]], list[Load]] = defaultdict(list)
    for load in loads:
        assert isinstance(load.source, Tensor)
        groups[load.source, *_strides(load, axes, sizes, scope)].append(load)

    found = []
    for (tensor, strides, irregular), taps in groups.items():
        steps = [(abs(stride), n) for n, stride in enumerate(strides) if stride]
        shifts = [[Linear.of(i).constant for i in load.indices] for load in taps]
        for pitch, along in zip(_pitches(tensor, sizes), zip(*shifts, strict=True), strict=True):
            steps.append((pitch, -min(max(along) - min(along) + 1, len(taps))))
        is_shifted = any(shift[-1] for shift in shifts if shift)
        size = sizes.bytes(tensor)
        found.append(
            Access(tensor, tuple(taps), strides, irregular, is_shifted, size, sorted(steps))
        )
    return found


def _pitches(tensor: Tensor, sizes: Sizes) -> list[int]:
    pitches = [1]
    for extent in reversed(tensor.extents):
        pitches.insert(0, pitches[0] * sizes(extent))
    return pitches[1:]


def _strides(
    load: Load, axes: Sequence[Axis], sizes: Sizes, scope: Scope
) -> tuple[tuple[int, ...], frozenset[int]]:
    """They are read off the flat offset, in which the quotients of a reshape cancel."""
    assert isinstance(load.source, Tensor)
    pitches = list(zip(_pitches(load.source, sizes), load.indices, strict=True))
    offset: Expr = ZERO
    for pitch, index in pitches:
        offset += sizes.fixed(index) * pitch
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

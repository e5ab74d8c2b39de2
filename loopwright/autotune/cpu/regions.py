"""Estimates the region of each stage in a fusion group that one block of its readers needs.

It is quick because it works on numbers, and so it can be too hopeful: `G[y, x] + G[x, y]` needs
all of G, however small the block. `correct` compares it with what lowering really does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.ir import Apply, Axis, Const, Expr, Load, Op, Tensor, Var
from loopwright.ir.expr import as_int
from loopwright.ir.linear import Linear
from loopwright.schedule.lowering.region import Region

Shape = tuple[int, ...]

_TOLERATED = 2  # how many times its estimate a real extent may be, beside a few elements


class Regions:
    """The regions of `stages`, in which each reader comes before its producers."""

    def __init__(self, stages: Sequence[StageAnalysis]) -> None:
        self._stages = stages
        self._reads = [list(_reads(x, stages[:n])) for n, x in enumerate(stages)]
        self.readers = [sorted({reader for reader, _ in reads}) for reads in self._reads]
        self._whole: set[tuple[int, int]] = set()  # (stage, dimension) that lowering cannot bound
        self._shape = cache(self._shape_of)

    @property
    def can_slide(self) -> bool:
        """Whether neighbouring blocks need some of the same rows, and no stage reads backwards."""
        indices = (i for reads in self._reads for _, load in reads for i in load.indices[:-1])
        if any(c < 0 for i in indices for x, c in Linear.of(i).terms.items() if _is_spatial(x)):
            return False
        shapes = self.shapes(range(len(self._stages)), _unit(self._stages[0]))
        pairs = zip(self._stages, shapes, strict=True)
        return any(1 < shape[d] < x.extents[d] for x, shape in pairs for d in range(x.rank - 1))

    def shapes(self, members: Sequence[int], block: Shape) -> list[Shape]:
        """Returns the extents of each of `members`, if the first, the root, computes a `block`."""
        shapes = {members[0]: block}
        for n in members[1:]:
            shapes[n] = self._shape(n, tuple(shapes[reader] for reader in self.readers[n]))
        return list(shapes.values())

    def shares(self, members: Sequence[int], shapes: Sequence[Shape]) -> list[float]:
        """Returns the part of each stage's region that its readers' masks leave to compute."""
        shares, read = [1.0], {members[0]: 1.0}
        for n, shape in zip(members, shapes, strict=True):
            stage = self._stages[n]
            if n != members[0]:
                shares.append(max(read[reader] for reader in self.readers[n]))
            box = (*shape[: stage.rank], *[stage.lanes] * len(stage.reduce_axes))
            read[n] = stage.mask.density(box) if stage.mask else shares[-1]
        return shares

    def unsplittable(self, members: Sequence[int]) -> frozenset[int]:
        """Returns the root's symbolic axes along which each block would repeat a whole long row.

        That is harmless at the size that the estimate assumes, and quadratic beyond it.
        """
        root, stages = self._stages[members[0]], [self._stages[n] for n in members]
        found, whole = set(), self.shapes(members, root.extents)
        for axis in (n for n in root.symbolic if n < root.rank):
            thin = self.shapes(members, (*root.extents[:axis], 1, *root.extents[axis + 1 :]))
            pairs = zip(stages[1:], thin[1:], whole[1:], strict=True)
            if any(stage.symbolic and some == every for stage, some, every in pairs):
                found.add(axis)
        return frozenset(found)

    def correct(self, n: int, estimate: Shape, real: Region) -> bool:
        """Notes where stage `n` got a much larger region than estimated. Returns whether it did."""
        stage, known = self._stages[n], len(self._whole)
        for d, span in enumerate(real if not stage.scan else ()):
            if (as_int(span.extent) or stage.extents[d]) > _TOLERATED * estimate[d] + 4:
                self._whole.add((n, d))
        self._shape.cache_clear()
        return len(self._whole) > known

    def _shape_of(self, n: int, blocks: Sequence[Shape]) -> Shape:
        """Returns the extents of stage `n` that its readers need, given their own `blocks`."""
        stage, block_of = self._stages[n], dict(zip(self.readers[n], blocks, strict=True))
        shape = list(stage.extents)
        for d in (d for d in range(stage.rank) if (n, d) not in self._whole):
            ends = []
            for reader, load in self._reads[n]:
                form = Linear.of(load.indices[d])
                block = over_time(self._stages[reader], block_of[reader])
                counts = dict(zip(self._stages[reader].axes, block, strict=True))
                ends += [form.constant, form.constant + _span(form, counts) - 1]
            shape[d] = int(min(max(ends) - min(ends) + 1, shape[d]))
        return computed_at_once(stage, shape)


def computed_at_once(stage: StageAnalysis, wanted: Sequence[int]) -> Shape:
    """Returns the extents that a stage computes at a time, when `wanted` is asked of it.

    A scan computes one step at a time, and only part of a separable axis.
    """
    if not stage.scan:
        return tuple(wanted)
    rest = ((wanted if d in stage.separable else stage.extents)[d] for d in range(1, len(wanted)))
    return (1, *rest)


def over_time(stage: StageAnalysis, shape: Shape) -> Shape:
    """Returns `shape` with all the steps of the stage's scan, if it is in one."""
    return (stage.extents[0], *shape[1:]) if stage.scan else shape


def results(stage: StageAnalysis) -> Sequence[Tensor]:
    """Returns what the readers of a stage read: its own tensors, or those of its scan."""
    return stage.scan.tensors if stage.scan and stage.is_update else stage.tensors


def _is_spatial(atom: Expr) -> bool:
    return any(isinstance(var, Axis) and not var.reduces for var in atom.variables)


def _unit(stage: StageAnalysis) -> Shape:
    return (1,) * stage.rank + stage.extents[stage.rank :]


def _reads(stage: StageAnalysis, readers: Sequence[StageAnalysis]) -> Iterator[tuple[int, Load]]:
    for n, reader in enumerate(readers):
        for access in (*reader.operands, *reader.others):
            yield from ((n, load) for load in access.plain if access.tensor in results(stage))


def _span(form: Linear, counts: Mapping[Any, int]) -> float:
    """Returns the length of the range that `form` covers while each axis takes `counts` values."""
    total = 1.0
    for atom, c in form.terms.items():
        match atom:
            case Var():
                span: float = counts.get(atom, 1)
            case Apply(Op.FLOORDIV, (inner, Const(_, int(divisor)))) if divisor > 0:
                span = _span(Linear.of(inner), counts)
                span = 1 if span == 1 else span // divisor + 2 * (span % divisor > 0)
            case _:
                is_fixed = not atom.reads and all(counts.get(x, 1) == 1 for x in atom.variables)
                span = 1 if is_fixed else 2**40
        total += abs(c) * (span - 1)
    return total

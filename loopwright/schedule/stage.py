"""A stage: one operation, the loops that compute it, and where those loops go."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Axis, Expr
from loopwright.ir.stmt import LoopKind
from loopwright.ir.tensor import Compute, Operation, Tensor
from loopwright.ir.visit import postorder
from loopwright.schedule.relations import Fuse, Relation, Split, split_extents
from loopwright.schedule.trace import primitive

if TYPE_CHECKING:
    from loopwright.schedule.schedule import Schedule


class Site(NamedTuple):
    """The body of one loop of one stage."""

    stage: Stage
    axis: Axis


class Lookahead(NamedTuple):
    """A request to prefetch what iteration `axis + offset` touches of `tensor`."""

    tensor: Tensor
    axis: Axis
    offset: int


class Stage:
    """The schedule of one operation, found with `s[tensor]`.

    `op` is the stage's current definition, which primitives such as `cache_read` replace. Other
    stages always read it through `tensors`, the outputs of the operation that it started from.
    Only `op`, `name`, `loops` and the primitives are public.
    """

    def __init__(self, schedule: Schedule, origin: Operation, op: Operation) -> None:
        self.schedule = schedule
        self.name = origin.name
        self.tensors = origin.outputs
        self.scope = "global"
        self.site: Site | None = None
        self.is_inlined = False
        self.restart(op)

    def restart(self, op: Operation) -> None:
        """Gives the stage a new definition, with its plain loops."""
        self.op: Any = op
        self.loops: list[Axis] = [*op.axis, *op.reduce_axis] if isinstance(op, Compute) else []
        self.relations: list[Relation] = []
        self.kinds: dict[Axis, LoopKind] = {}
        self.lookaheads: list[Lookahead] = []
        self.schedule.trace.register(*self.loops)

    @primitive
    def split(
        self, axis: Axis, factor: int | None = None, nparts: int | None = None
    ) -> tuple[Axis, Axis]:
        """Splits a loop into (outer, inner), with `factor` inner or `nparts` outer iterations.

        Neither has to divide the loop's extent.
        """
        self.require_loops([axis])
        if (factor is None) == (nparts is None):
            self.refuse("give either factor= or nparts=.")
        sizes_inner = nparts is None
        size = self.count("factor", factor) if sizes_inner else self.count("nparts", nparts)
        extents = split_extents(axis.extent, size, sizes_inner)
        outer = _derived(f"{axis.name}.outer", extents[0], axis.reduces)
        inner = _derived(f"{axis.name}.inner", extents[1], axis.reduces)
        if kind := self.kinds.pop(axis, None):
            heirs = {LoopKind.PARALLEL: [outer], LoopKind.VECTORIZED: [inner]}
            self.kinds.update(dict.fromkeys(heirs.get(kind, [outer, inner]), kind))
        self._derive(Split((axis,), (outer, inner), size, sizes_inner))
        return outer, inner

    @primitive
    def tile(self, x: Axis, y: Axis, x_factor: int, y_factor: int) -> tuple[Axis, Axis, Axis, Axis]:
        """Splits two loops, and orders the parts as returned: both outer ones, then both inner."""
        self.require_loops([x, y])
        self.count("x_factor", x_factor)
        self.count("y_factor", y_factor)
        xo, xi = self.split(x, x_factor)
        yo, yi = self.split(y, y_factor)
        self.reorder(xo, yo, xi, yi)
        return xo, yo, xi, yi

    @primitive
    def fuse(self, *axes: Axis) -> Axis:
        """Merges adjacent loops, outermost first, into one. With none, it adds a unit loop."""
        self.require_loops(axes)
        if len(axes) == 1:
            return axes[0]
        positions = [self.position(axis) for axis in axes]
        if any(b != a + 1 for a, b in pairwise(positions)):
            self.refuse(
                "only adjacent loops can be fused, outermost first.",
                f"Call reorder({names(axes)}) first, with any loops between them moved away.",
            )
        if len({axis.reduces for axis in axes}) > 1:
            self.refuse(
                "a reduce axis cannot be fused with a spatial one.", "Fuse each kind on its own."
            )
        name = ".".join([*(axis.name for axis in axes), "fused"])
        extent = arith.product(axis.extent for axis in axes)
        fused = _derived(name, extent, any(axis.reduces for axis in axes))
        kinds = {self.kinds.pop(axis) for axis in axes if axis in self.kinds}
        if len(kinds) == 1:
            self.kinds[fused] = kinds.pop()
        self._derive(Fuse(axes, (fused,)))
        return fused

    @primitive
    def reorder(self, *axes: Axis) -> None:
        """Puts the given loops in this order, in the places that they hold. The rest stay put."""
        self.require_loops(axes)
        for position, axis in zip(sorted(map(self.position, axes)), axes, strict=True):
            self.loops[position] = axis

    @primitive
    def vectorize(self, axis: Axis) -> None:
        """Runs the iterations of a loop, of any extent, in the lanes of SIMD registers."""
        self._annotate(axis, LoopKind.VECTORIZED)

    @primitive
    def unroll(self, axis: Axis) -> None:
        """Writes out each iteration of a loop."""
        self._annotate(axis, LoopKind.UNROLLED)

    @primitive
    def parallel(self, axis: Axis) -> None:
        """Shares the iterations of a loop among threads."""
        self._annotate(axis, LoopKind.PARALLEL)

    @primitive
    def compute_at(self, parent: Stage, axis: Axis) -> None:
        """Computes, in each iteration of a consumer's loop, the part that the iteration reads."""
        self._require_intermediate()
        if not isinstance(parent, Stage) or parent.schedule is not self.schedule:
            self.refuse("the first argument must be a stage of this schedule, such as s[C].")
        if parent is self or self not in parent.upstream():
            readers = names(self.schedule.readers(self)) or "none"
            self.refuse(
                f"{parent.name} does not depend on {self.name}.",
                f"Stages that read {self.name}: {readers}",
            )
        parent.require_loops([axis])
        self.site, self.is_inlined = Site(parent, axis), False

    @primitive
    def compute_inline(self) -> None:
        """Substitutes the stage's expression wherever it is read, so that it is never stored."""
        self._require_intermediate()
        if self.op.reduce_axis:
            self.refuse(
                f"{self.name} is a reduction, so it needs loops of its own.",
                "Use compute_at on its reader's innermost loop.",
            )
        self.site, self.is_inlined = None, True

    @primitive
    def compute_root(self) -> None:
        """Computes the whole stage before its readers start. This is the default."""
        self.site, self.is_inlined = None, False

    @primitive
    def prefetch(self, tensor: Tensor, axis: Axis, offset: int) -> None:
        """In each iteration of `axis`, prefetches what the one `offset` later touches of `tensor`.

        The tensor may be this stage's own, or one that a producer attached inside the loop reads.
        """
        self.require_loops([axis])
        offset = self.count("offset", offset, least=0)
        source = self.schedule[tensor]
        if not isinstance(tensor, Tensor) or source not in self.upstream():
            self.refuse(f"{self.name} does not depend on {source.name}.")
        self.lookaheads.append(Lookahead(source.tensors[tensor.value_index], axis, offset))

    def _annotate(self, axis: Axis, kind: LoopKind) -> None:
        self.require_loops([axis])
        if axis.reduces and kind is not LoopKind.UNROLLED:
            rivals, verb = ("threads", "Parallelize")
            if kind is LoopKind.VECTORIZED:
                rivals, verb = ("lanes", "Vectorize")
            spatial = names((x for x in self.loops if not x.reduces), " or ")
            self.refuse(
                f"iterations of {axis.name} all combine into {self.name}[{names(self.op.axis)}], "
                f"so {rivals} would race.",
                f"{verb} {spatial} instead." if spatial else "",
            )
        if self.kinds.setdefault(axis, kind) is not kind:
            self.refuse(
                f"{axis.name} is {self.kinds[axis].value} already.",
                "Split it, and annotate each part.",
            )

    def _derive(self, relation: Relation) -> None:
        start = self.position(relation.old[0]) if relation.old else 0
        self.loops[start : start + len(relation.old)] = relation.new
        self.relations.append(relation)
        self.schedule.trace.register(*relation.new)

    def position(self, axis: Axis) -> int:
        return next(n for n, loop in enumerate(self.loops) if loop is axis)

    def loops_from(self, axis: Axis) -> list[Axis]:
        """The loops that `axis` has become, outermost first."""
        derived = {axis}
        for relation in self.relations:
            if not derived.isdisjoint(relation.old):
                derived.update(relation.new)
        return [loop for loop in self.loops if loop in derived]

    def producers(self) -> list[Stage]:
        return [self.schedule[tensor] for tensor in self.op.input_tensors]

    def upstream(self) -> Iterable[Stage]:
        """This stage and all that it depends on, the nearest first."""
        yield self
        yield from self.producers()
        yield from postorder((self,), Stage.producers)

    def require_loops(self, axes: Sequence[Axis]) -> None:
        self.require_computed()
        if self.is_inlined:
            self.refuse(f"{self.name} is inlined, so it has no loops.", "Call compute_root first.")
        loops = set(self.loops)
        for axis in axes:
            if not isinstance(axis, Axis):
                self.refuse(f"expected an axis, got {axis!r}.")
            if axis not in loops:
                heirs = self.loops_from(axis)
                fate = f"has become {names(heirs)}" if heirs else f"is not a loop of {self.name}"
                self.refuse(f"{axis.name} {fate}.")
        if len(set(axes)) < len(axes):
            self.refuse("an axis is given twice.")

    def require_computed(self) -> None:
        if not isinstance(self.op, Compute):
            self.refuse(f"{self.name} is an input, so it has nothing to schedule.")

    def _require_intermediate(self) -> None:
        self.require_computed()
        if self in self.schedule.output_stages:
            self.refuse(
                f"{self.name} is an output, so all of it must be stored.",
                f"Use s.cache_write({self.name}, 'local'), and place the stage that it returns.",
            )

    def count(self, what: str, value: Any, least: int = 1) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            self.refuse(f"{what} must be an integer, got {value!r}.")
        if not least <= number < 2**62:
            self.refuse(f"{what} must be at least {least} and under 2**62, got {number}.")
        return number

    def refuse(self, reason: str, advice: str = "") -> NoReturn:
        """Raises the error of a primitive. The trace puts the call in front of it."""
        loops = f"Loops of {self.name}: {names(self.loops)}" if self.loops else ""
        raise ScheduleError("\n  ".join(filter(None, (reason, loops, advice))))

    def __repr__(self) -> str:
        if not isinstance(self.op, Compute) or self.is_inlined:
            return f"{self.name}: {'inlined' if self.is_inlined else 'input'}"
        loops = (
            f"{self.kinds[x].value}({x.name})" if x in self.kinds else x.name for x in self.loops
        )
        site = f" at {self.site.stage.name}.{self.site.axis.name}" if self.site else ""
        return f"{self.name}{site}: {', '.join(loops)}"


def names(things: Iterable[Axis | Stage | Tensor], separator: str = ", ") -> str:
    return separator.join(thing.name for thing in things)


def _derived(name: str, extent: Expr, reduces: bool) -> Axis:
    return Axis(INDEX, name, ZERO, extent, reduces)

"""Defines a stage, with the primitives that shape and place its loops, and the graph of stages."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.dag import postorder
from loopwright.ir.expr import ZERO, Axis, Expr, are_same, as_int
from loopwright.ir.prefix import is_prefix_scan
from loopwright.ir.stmt import THREADS, LoopKind
from loopwright.ir.tensor import (
    Compute,
    Extern,
    InPlace,
    Loops,
    Operation,
    Scan,
    Tensor,
    show_definition,
)
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives.relations import Fuse, Relation, Split, split_extents
from loopwright.schedule.primitives.threads import ThreadAxis, picked_threads
from loopwright.schedule.primitives.trace import Trace, primitive

MAX_REDUCED_LANES = 128
_MOST_STAGES = 16
_SCOPES = ("global", "local", "shared")


class AttachPoint(NamedTuple):
    """Where `compute_at` or `store_at` puts a stage: in the body of one loop of another."""

    stage: Stage
    axis: Axis


class Stage:
    """The schedule of one operation, found with `s[tensor]`.

    `op` is the stage's current definition, which primitives such as `cache_read` replace. Other
    stages always read it through `tensors`, the outputs of the operation that it started from.
    Only `op`, `name`, `loops` and the primitives are public.
    """

    op: Any
    """The current definition, whose `axis` and `reduce_axis` the loops start from."""
    loops: list[Axis]
    """The current loops, outermost first."""

    def __init__(self, schedule: StageGraph, origin: Operation, op: Operation) -> None:
        self.schedule = schedule
        self.name = origin.name
        """The name of the operation."""
        self.tensors = origin.outputs
        self.scope = "global"
        self.attach_point: AttachPoint | None = None
        self.store_point: AttachPoint | None = None
        self.step_block: AttachPoint | None = None  # the blocks of a scan that it is constant in
        self.is_stored_at_root = False
        self.is_inlined = False
        self.is_double_buffered = False
        self.pipeline_stages = 1
        self.is_swizzled = False
        self.atomic_scope: str | None = None
        self.restart(op)

    def restart(self, op: Operation) -> None:
        """Gives the stage a new definition, and resets its loops to that definition's axes."""
        self.op = op
        self.loops = [*op.axis, *op.reduce_axis] if isinstance(op, Loops) else []
        self.relations: list[Relation] = []
        self.kinds: dict[Axis, LoopKind] = {}
        self.prefetches: list[tuple[Tensor, Axis, int]] = []  # (tensor, loop, iterations ahead)
        self.unroll_budgets: dict[Axis, int] = {}
        self.alignments: dict[Axis, tuple[int, int]] = {}
        self.tensorized: tuple[Axis, Intrinsic] | None = None
        self.writers: dict[LoopKind, int] = {}  # the threads that `set_store_predicate` picks
        self.schedule.trace.register(*self.loops)

    @primitive
    def split(
        self, axis: Axis, factor: int | None = None, nparts: int | None = None
    ) -> tuple[Axis, Axis]:
        """Splits a loop into (outer, inner), with `factor` inner or `nparts` outer iterations.

        Neither has to divide the loop's extent.
        """
        self.require_loops([axis])
        self._require_unbound([axis])
        if (factor is None) == (nparts is None):
            self.refuse("give either factor= or nparts=.")
        sizes_inner = nparts is None
        size = self.count("factor", factor) if sizes_inner else self.count("nparts", nparts)
        extents = split_extents(axis.extent, size, sizes_inner)
        outer = Axis(INDEX, f"{axis.name}.outer", ZERO, extents[0], axis.reduces)
        inner = Axis(INDEX, f"{axis.name}.inner", ZERO, extents[1], axis.reduces)
        if kind := self.kinds.pop(axis, None):
            derived = {LoopKind.PARALLEL: [outer], LoopKind.VECTORIZED: [inner]}
            self.kinds.update(dict.fromkeys(derived.get(kind, [outer, inner]), kind))
        self._derive(Split((axis,), (outer, inner), size, sizes_inner))
        return outer, inner

    @primitive
    def tile(self, x: Axis, y: Axis, x_factor: int, y_factor: int) -> tuple[Axis, Axis, Axis, Axis]:
        """Splits two loops, and orders the parts as returned: both outer ones, then both inner."""
        self.require_loops([x, y])
        self._require_unbound([x, y])
        self.count("x_factor", x_factor)
        self.count("y_factor", y_factor)
        if isinstance(self.op, InPlace) and (x.reduces or y.reduces):
            self.refuse(f"the updates of {self.name} must be applied in order.", "Use split.")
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
        self._require_unbound(axes)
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
        fused = Axis(INDEX, name, ZERO, extent, any(axis.reduces for axis in axes))
        kinds = {self.kinds.pop(axis) for axis in axes if axis in self.kinds}
        if len(kinds) == 1:
            self.kinds[fused] = kinds.pop()
        self._derive(Fuse(axes, (fused,)))
        return fused

    @primitive
    def reorder(self, *axes: Axis) -> None:
        """Permutes the given loops into this order. The other loops keep their positions."""
        self.require_loops(axes)
        loops = list(self.loops)
        for position, axis in zip(sorted(map(self.position, axes)), axes, strict=True):
            loops[position] = axis
        before, after = ([x for x in order if x.reduces] for order in (self.loops, loops))
        if isinstance(self.op, InPlace) and not are_same(before, after):
            self.refuse(
                f"the updates of {self.name} must be applied in order.",
                f"Keep {names(before)} in that order. Other loops can go anywhere.",
            )
        self.loops = loops

    @primitive
    def vectorize(self, axis: Axis) -> None:
        """Runs the iterations of a loop in the lanes of SIMD registers.

        A spatial loop may have any extent. A reduce loop may have up to 128 iterations, and each
        lane keeps its own total until the end. The last loop of a running sum can be
        vectorized too.
        """
        self._annotate(axis, LoopKind.VECTORIZED)

    @primitive
    def unroll(self, axis: Axis) -> None:
        """Unrolls a loop fully."""
        self._annotate(axis, LoopKind.UNROLLED)

    @primitive
    def parallel(self, axis: Axis) -> None:
        """Runs the iterations of a loop on several threads, even those of a running sum."""
        self._annotate(axis, LoopKind.PARALLEL)

    @primitive
    def bind(self, axis: Axis, thread: ThreadAxis) -> None:
        """Binds a loop to a GPU's blocks, threads or virtual threads.

        A reduce loop can be bound to threads. Each thread keeps its own total, and the totals are
        combined at the end.
        """
        self.require_loops([axis])
        if not isinstance(thread, ThreadAxis):
            self.refuse(f'expected a te.thread_axis such as "threadIdx.x", got {thread!r}.')
        if isinstance(self.op, Scan):
            self.refuse(
                f"the steps of {self.name} run one after another.",
                "Bind the loops of its updates.",
            )
        kind = thread.kind
        rivals = [x for x in self.loops if self.kinds.get(x) is kind and x is not axis]
        if rivals and kind is not LoopKind.VIRTUAL:
            self.refuse(f"{names(rivals)} is bound to {kind.value} already.", "Fuse the two first.")
        self._annotate(axis, kind)

    @primitive
    def tensorize(self, axis: Axis, intrinsic: Intrinsic) -> None:
        """Replaces a loop and those inside it by an intrinsic.

        That is one from `te.decl_tensor_intrin`, `te.intrinsic`, `te.wmma` or `te.wgmma`. Lowering
        checks that the loops match its definition. On a GPU, it uses all of threadIdx.x.
        """
        self.require_loops([axis])
        self.require_compute()
        if not isinstance(intrinsic, Intrinsic):
            self.refuse(f"expected an intrinsic, as from te.decl_tensor_intrin, got {intrinsic!r}.")
        if intrinsic.accumulates != (self.op.reduction is not None):
            first, second = (intrinsic.name, self.name)[:: 1 if intrinsic.accumulates else -1]
            self.refuse(f"{first} is a reduction, and {second} is not.")
        self.tensorized = axis, intrinsic

    @primitive
    def compute_at(self, parent: Stage, axis: Axis) -> None:
        """Computes, in each iteration of a consumer's loop, the part that the iteration reads."""
        self.attach_point, self.is_inlined = self._point_in(parent, axis), False

    @primitive
    def store_at(self, parent: Stage, axis: Axis) -> None:
        """Keeps the buffer for a whole iteration of a loop outside the one it is computed at.

        Along the serial loops in between, the stage then computes only what earlier iterations did
        not, and its buffer holds only the rows that are still needed. A GPU ignores it.
        """
        self.require_compute()
        self.store_point, self.is_stored_at_root = self._point_in(parent, axis), False

    @primitive
    def store_root(self) -> None:
        """Like `store_at`, but keeps the buffer outside all the loops that it is computed in."""
        self.require_compute()
        self.store_point, self.is_stored_at_root = None, True

    def _point_in(self, parent: Stage, axis: Axis) -> AttachPoint:
        """Returns the attach point in a consumer's loop, or refuses if it is not one."""
        self.require_intermediate()
        if not isinstance(parent, Stage) or parent.schedule is not self.schedule:
            self.refuse("the first argument must be a stage of this schedule, such as s[C].")
        if parent is self or self not in parent.upstream():
            readers = names(self.schedule.readers(self)) or "none"
            self.refuse(
                f"{parent.name} does not depend on {self.name}.",
                f"Stages that read {self.name}: {readers}",
            )
        parent.require_loops([axis])
        return AttachPoint(parent, axis)

    @primitive
    def compute_inline(self) -> None:
        """Substitutes the stage's expression wherever it is read, so that it is never stored."""
        self.require_intermediate()
        self.require_compute()
        if self.op.reduction is not None:
            self.refuse(
                f"{self.name} is a reduction, so it needs loops of its own.",
                "Use compute_at on its reader's innermost loop.",
            )
        self.attach_point, self.store_point, self.is_inlined = None, None, True

    @primitive
    def compute_root(self) -> None:
        """Computes the whole stage before its readers start. This is the default."""
        self.attach_point, self.store_point, self.is_inlined = None, None, False

    @primitive
    def prefetch(self, tensor: Tensor, axis: Axis, offset: int) -> None:
        """Prefetches the part of `tensor` that `axis` will touch `offset` iterations later.

        The tensor may be this stage's own, or one that a producer attached inside the loop reads.
        A gather is left out unless its index is from an input, and is fixed for the iteration.
        """
        self.require_loops([axis])
        offset = self.count("offset", offset, least=0)
        source = self.schedule[tensor]
        if not isinstance(tensor, Tensor) or source not in self.upstream():
            self.refuse(f"{self.name} does not depend on {source.name}.")
        self.prefetches.append((source.tensors[tensor.value_index], axis, offset))

    @primitive
    def set_scope(self, scope: str) -> None:
        """Puts an attached stage in a GPU's "shared" or "local" memory. A CPU ignores it."""
        require_scope(scope)
        self.scope = scope

    @primitive
    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pads the stage's buffer, so that the stride of `axis` is `offset` modulo `factor`.

        An argument keeps its layout. So does a buffer whose rows have a symbolic length, or that a
        `te.extern` reads.
        """
        self.require_compute()
        if not any(axis is own for own in self.op.axis):
            self.refuse(f"expected one of {self.name}'s own axes, {names(self.op.axis)}.")
        factor = self.count("factor", factor, most=1 << 16)
        self.alignments[axis] = (factor, self.count("offset", offset, least=0) % factor)

    @primitive
    def double_buffer(self) -> None:
        """Fills a shared stage for the next iteration while this one computes. It is a hint.

        A CPU overlaps its loads by itself, so there it changes nothing.
        """
        self.require_computed()
        self.is_double_buffered, self.pipeline_stages = True, 1

    @primitive
    def pipeline(self, stages: int) -> None:
        """Fills a shared stage by asynchronous copies, holding `stages` iterations' tiles at once.

        It is a hint. A stage that is more than a copy goes through registers instead.
        """
        self.require_computed()
        self.pipeline_stages = self.count("stages", stages, least=2, most=_MOST_STAGES)
        self.is_double_buffered = False

    @primitive
    def swizzle(self) -> None:
        """Permutes each row of a shared stage, so that reading down its columns has no conflicts.

        That is the layout that tensor cores want. A CPU ignores it.
        """
        self.require_compute()
        self.is_swizzled = True

    @primitive
    def pragma(self, axis: Axis, name: str, value: int | bool | None = None) -> None:
        """Sets a pragma on a loop.

        "auto_unroll_max_step" unrolls the loops from `axis` inwards, up to `value` steps in all.
        "unroll_explicit" is accepted, and changes nothing.
        """
        self.require_loops([axis])
        if name == "auto_unroll_max_step":
            self.unroll_budgets[axis] = self.count(name, value, least=0)
        elif name != "unroll_explicit" or not isinstance(value, int):
            self.refuse(
                "the pragmas are 'auto_unroll_max_step' and 'unroll_explicit', with a number."
            )

    def set_store_predicate(self, predicate: Expr | bool) -> None:
        """Picks one of the threads that would store the same element, as in `tx.var == 0`.

        Lowering already lets only one of them store, so this exists only for TVM's programs.
        """
        if (picks := picked_threads(arith.convert(predicate))) is None:
            self.refuse_predicate(str(predicate))
        self.writers = picks

    def refuse_predicate(self, predicate: str) -> NoReturn:
        raise ScheduleError(
            f"{self.name}.set_store_predicate({predicate}): each element has one writer, so it "
            "would leave some unwritten. It may only pick among threads that store the same.\n"
            "  Put any other condition in the definition, with te.if_then_else."
        )

    @property
    def is_per_block(self) -> bool:
        """Whether the stage is from `block_steps`, and still runs once for each block of steps."""
        return self.step_block is not None and self.attach_point is self.step_block

    @property
    def bound(self) -> list[Axis]:
        """The loops that are bound to blocks, threads or virtual threads."""
        return [x for x in self.loops if x in self.kinds and self.kinds[x].is_bound]

    def _require_unbound(self, axes: Sequence[Axis]) -> None:
        if bound := [x for x in self.bound if x in set(axes)]:
            self.refuse(
                f"{bound[0].name} is bound to {self.kinds[bound[0]].value}.",
                "Split and fuse first, and then bind.",
            )

    def _annotate(self, axis: Axis, kind: LoopKind) -> None:
        """Sets the kind of a loop, replacing any earlier one. It refuses one that would race."""
        self.require_loops([axis])
        is_vector = kind is LoopKind.VECTORIZED
        is_divisible = kind in THREADS or (is_vector and _is_short(axis))
        has_own_totals = is_divisible and isinstance(self.op, Compute)
        can_regroup = (is_divisible or kind is LoopKind.PARALLEL) and is_prefix_scan(self.op)
        if axis.reduces and kind is not LoopKind.UNROLLED and not (has_own_totals or can_regroup):
            rivals, verb = ("lanes", "Vectorize") if is_vector else ("threads", "Parallelize")
            verb = "Bind" if kind.is_bound else verb
            spatial = names((x for x in self.loops if not x.reduces), " or ")
            ways = [f"{verb} {spatial}"] if spatial else []
            if isinstance(self.op, Compute):
                clash = f"all combine into {self.name}[{names(self.op.axis)}]"
                lanes = f"vectorize an inner part of up to {MAX_REDUCED_LANES}"
                then = lanes if is_vector else f"use s.rfactor({self.name}, ...)"
                ways += [f"split {axis.name} and {then}"]
            else:
                clash = f"depend on each other through {self.name}"
                ways += [f"{verb.lower()} the stages that {self.name} reads"]
            advice = ", or ".join(ways)
            self.refuse(
                f"iterations of {axis.name} {clash}, so {rivals} would race.",
                f"{advice[0].upper()}{advice[1:]}.",
            )
        self.kinds[axis] = kind

    def _derive(self, relation: Relation) -> None:
        start = self.position(relation.old[0]) if relation.old else 0
        self.loops[start : start + len(relation.old)] = relation.new
        self.relations.append(relation)
        self.schedule.trace.register(*relation.new)

    def position(self, axis: Axis) -> int:
        return next(n for n, loop in enumerate(self.loops) if loop is axis)

    def loops_from(self, axis: Axis) -> list[Axis]:
        """Returns the loops that `axis` has been split or fused into, outermost first."""
        derived = {axis}
        for relation in self.relations:
            if not derived.isdisjoint(relation.old):
                derived.update(relation.new)
        return [loop for loop in self.loops if loop in derived]

    def producers(self) -> list[Stage]:
        return [self.schedule[tensor] for tensor in self.op.input_tensors]

    def upstream(self) -> Iterable[Stage]:
        """Yields this stage, its direct producers, then all its dependencies, with repeats."""
        yield self
        yield from self.producers()
        yield from postorder((self,), Stage.producers)

    def require_loops(self, axes: Sequence[Axis]) -> None:
        """Refuses unless `axes` are distinct loops that the stage has now."""
        self.require_computed()
        if self.is_inlined:
            self.refuse(f"{self.name} is inlined, so it has no loops.", "Call compute_root first.")
        loops = set(self.loops)
        for axis in axes:
            if not isinstance(axis, Axis):
                self.refuse(f"expected an axis, got {axis!r}.")
            if axis not in loops:
                derived = self.loops_from(axis)
                fate = (
                    f"has become {names(derived)}" if derived else f"is not a loop of {self.name}"
                )
                self.refuse(f"{axis.name} {fate}.")
        if len(set(axes)) < len(axes):
            self.refuse("an axis is given twice.")

    def require_computed(self) -> None:
        if isinstance(self.op, Extern):
            self.refuse(
                f"{self.name} is one call of the C function {self.op.function}, with no loops.",
                "Schedule the stages that it reads, or those that read it.",
            )
        if not isinstance(self.op, Loops):
            self.refuse(f"{self.name} is an input, so it has nothing to schedule.")

    def require_compute(self) -> None:
        self.require_computed()
        if not isinstance(self.op, Compute):
            self.refuse(
                f"{self.name} is updated in place, so its elements have no expression.",
                f"Apply this to a stage that {self.name} reads, or to one that reads it.",
            )

    def require_intermediate(self) -> None:
        self.require_computed()
        if reader := self.schedule.extern_readers.get(self):
            self.refuse(
                f"{reader.name} passes {self.name} to a C function, so all of it must be stored.",
                f"Use s.cache_write({self.name}, 'local'), and place the stage that it returns.",
            )
        if self in self.schedule.output_stages or self in self.schedule.updates:
            role = "the update of a scan" if self in self.schedule.updates else "an output"
            self.refuse(
                f"{self.name} is {role}, so all of it must be stored.",
                f"Use s.cache_write({self.name}, 'local'), and place the stage that it returns.",
            )

    def count(self, what: str, value: Any, least: int = 1, most: int = 2**56) -> int:
        """Returns the integer argument `value`, or refuses it if it is out of range."""
        try:
            number = operator.index(value)
        except TypeError:
            self.refuse(f"{what} must be an integer, got {value!r}.")
        if not least <= number <= most:
            bound = f"at least {least}" if number < least else f"at most {most}"
            self.refuse(f"{what} must be {bound}, got {number}.")
        return number

    def refuse(self, reason: str, advice: str = "") -> NoReturn:
        """Raises a `ScheduleError`. The `primitive` decorator prefixes it with the call."""
        loops = f"Loops of {self.name}: {names(self.loops)}" if self.loops else ""
        raise ScheduleError("\n  ".join(filter(None, (reason, loops, advice))))

    def place(self) -> str:
        if isinstance(self.op, Extern):
            return f"by the C function {self.op.function}"
        if not isinstance(self.op, Loops) or self.is_inlined:
            return "inlined" if self.is_inlined else "input"
        point = self.attach_point
        return f"at {point.stage.name}.{point.axis.name}" if point else "at the root"

    def nesting(self) -> str:
        loops = [] if self.is_inlined else self.loops
        return ", ".join(
            f"{self.kinds[x].value}({x.name})" if x in self.kinds else x.name for x in loops
        )

    def definition(self) -> str:
        return show_definition(self.op)

    def __repr__(self) -> str:
        if not isinstance(self.op, Loops) or self.is_inlined:
            return f"{self.name}: {self.place()}"
        return f"{self.name}{f' {self.place()}' if self.attach_point else ''}: {self.nesting()}"


class StageGraph:
    """The stages of one program, found by tensor. `Schedule` adds the primitives that make more."""

    output_stages: tuple[Stage, ...]  # all that must be stored whole: outputs and extern inputs
    extern_readers: dict[Stage, Extern]  # for each stage that a `te.extern` reads, one such reader
    updates: set[Stage]  # the stages that are the updates of scans

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs = tuple(dict.fromkeys(outputs))
        self.trace = Trace(self)
        """The primitives applied so far. `trace.steps` is plain data that `replay` takes."""
        self._stages: dict[Operation, Stage] = {}

    def __getitem__(self, key: Tensor | Operation | Stage) -> Stage:
        if isinstance(key, Stage) and key.schedule is self:
            return key
        op = key.op if isinstance(key, Tensor) else key
        if not isinstance(op, Operation):
            raise ScheduleError(f"expected a tensor or an operation, got {key!r}.")
        if op not in self._stages:
            raise ScheduleError(
                f"{op.name} is not part of this schedule.\n  Its stages: {names(self.stages)}"
            )
        return self._stages[op]

    @property
    def stages(self) -> list[Stage]:
        """The stages that the outputs need, producers first."""
        return list(postorder(self.output_stages, Stage.producers))

    def readers(self, stage: Stage) -> list[Stage]:
        return [reader for reader in self.stages if stage in reader.producers()]

    def _add(self, origin: Operation, op: Operation) -> Stage:
        stage = self._stages[origin] = self._stages[op] = Stage(self, origin, op)
        self._stages[origin.replaces or origin] = stage
        self.trace.register(stage)
        return stage

    def _redefine(self, stage: Stage, op: Loops) -> None:
        stage.op = op
        self._stages[op] = stage

    def own(self, tensor: Tensor) -> Tensor:
        """Returns the version of `tensor` that other stages read.

        The argument may be from before a rewrite such as `te.winograd`, or an output of a stage's
        later definition.
        """
        if not isinstance(tensor, Tensor):
            raise ScheduleError(f"expected a tensor, got {tensor!r}.")
        return self[tensor].tensors[tensor.value_index]


def require_scope(scope: str) -> None:
    """Refuses a name that is not a memory scope."""
    if scope == "warp":
        raise ScheduleError("the warp scope is not offered. Use 'shared' or 'local'.")
    if scope not in _SCOPES:
        raise ScheduleError(f"unknown scope {scope!r}. Use one of: {', '.join(_SCOPES)}.")


def names(things: Iterable[Axis | Stage | Tensor], separator: str = ", ") -> str:
    """Joins the names of `things`, for an error message."""
    return separator.join(thing.name for thing in things)


def _is_short(axis: Axis) -> bool:
    extent = as_int(axis.extent)
    return extent is not None and extent <= MAX_REDUCED_LANES

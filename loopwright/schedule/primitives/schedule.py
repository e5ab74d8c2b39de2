"""A schedule: the stages of a program, and the primitives that add stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loopwright.errors import ScheduleError
from loopwright.ir import html
from loopwright.ir.expr import Axis, Load
from loopwright.ir.tensor import (
    Compute,
    Extern,
    Operation,
    Scan,
    Scatter,
    Tensor,
    copy_of,
    operations,
)
from loopwright.ir.visit import loads
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives import (
    dot_products,
    masking,
    merging,
    online,
    rewrites,
    scan_body,
    scatters,
    tree_scans,
)
from loopwright.schedule.primitives.bounds_check import check_bounds
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.rfactor import factored
from loopwright.schedule.primitives.script import script
from loopwright.schedule.primitives.stage import (
    AttachPoint,
    Stage,
    StageGraph,
    names,
    require_scope,
)
from loopwright.schedule.primitives.step_blocks import blocked
from loopwright.schedule.primitives.trace import TraceStep, primitive


class Schedule(StageGraph):
    """How a program is computed. `s[tensor]` gives the stage that computes a tensor."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        super().__init__(outputs)
        ops = operations(self.outputs)
        scans = scan_body.scans_of_operations(ops, self.outputs)
        self.bounds_checks = {op: check_bounds(op, scans.get(op)) for op in ops}
        for op, scan in scans.items():
            self.bounds_checks.setdefault(op, check_bounds(op))  # a state that nothing reads
            if isinstance(checked := self.bounds_checks[op].op, Compute):
                self.bounds_checks[op].op = scan_body.guarded_by_time(checked, scan)
        for op, result in self.bounds_checks.items():
            self._add(op, result.op)
        self.updates = {self[x] for scan in scans.values() for x in scan.updates}
        externs = (op for op in ops if isinstance(op, Extern))
        self.extern_readers = {self[x]: op for op in externs for x in op.inputs}
        stored = (*(self[op] for op in self.outputs), *self.extern_readers)
        self.output_stages = tuple(dict.fromkeys(stored))

    @primitive
    def cache_read(
        self, tensor: Tensor, scope: str, readers: Sequence[Tensor | Operation] | Tensor
    ) -> Tensor:
        """Adds a stage that copies `tensor`, and makes `readers` read the copy.

        On a CPU the scope changes nothing: storage follows from a buffer's size and place.
        """
        tensor = self.own(tensor)
        require_scope(scope)
        listed = readers if isinstance(readers, list | tuple) else [readers]
        stages = [self._reader(tensor, reader) for reader in listed]  # type: ignore[arg-type]
        if not stages:
            raise ScheduleError("name at least one reader.")
        copy = copy_of(tensor, f"{tensor.name}.{scope}")
        self._add(copy, copy).scope = scope
        for stage in stages:
            self._redefine(stage, stage.op.reading({tensor: copy.output(0)}))
        return copy.output(0)

    @primitive
    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """Moves the computation of `tensor` to a new stage, and makes the old stage copy from it.

        The new stage keeps the reduce axes, and has one dimension for each spatial loop of the old
        stage. Returns the new tensor, or one for each output of a tuple. A scan with one state is
        moved whole, so that it can be attached to the copy.
        """
        stage = self[tensor[0] if isinstance(tensor, list | tuple) and tensor else tensor]  # type: ignore[index]
        is_scan = isinstance(stage.op, Scan) and len(stage.tensors) == 1
        (stage.require_computed if is_scan else stage.require_compute)()
        stage.require_loops([])
        require_scope(scope)
        rewrite = rewrites.scan_and_copy if is_scan else rewrites.write_through
        cache, copy = rewrite(stage, f"{stage.name}.{scope}")
        self._add(cache, cache).scope = scope
        self._redefine(stage, copy)
        stage.restart(copy)
        return cache.outputs if len(cache.outputs) > 1 else cache.output(0)

    @primitive
    def rfactor(self, tensor: Tensor, axis: Axis, factor_axis: int = 0) -> Any:
        """Gives each iteration of the reduce loop `axis` a partial result, in a new stage.

        In the new stage the loop is the spatial dimension `factor_axis`, so it can be parallel or
        vectorized. The old stage combines the partial results, and its loops are reset. Returns the
        new tensor, or one for each value that is reduced.

        For a scatter, the new stage scatters into private copies, and the loop is its first axis.
        """
        stage = self[tensor]
        if not (is_scatter := isinstance(stage.op, Scatter)):
            stage.require_compute()
        stage.require_loops([axis])
        if not axis.reduces:
            loops = names((x for x in stage.loops if x.reduces), " or ")
            stage.refuse(f"{axis.name} is not a reduce loop.", loops and f"Factor {loops}.")
        slots = stage.tensors[0].ndim + 1
        position = stage.count("factor_axis", factor_axis, least=-slots, most=slots - 1) % slots
        partial, total = (scatters.privatized if is_scatter else factored)(stage, axis, position)
        self._add(partial, partial)
        self._redefine(stage, total)
        stage.restart(total)
        return partial.outputs if len(partial.outputs) > 1 else partial.output(0)

    @primitive
    def shard(self, tensor: Tensor, nparts: int, dimension: int = 0) -> Axis:
        """Divides a dimension of a scatter's output into ranges, and returns a new loop over them.

        Each iteration applies, in order, only the updates in its range, so the loop can be
        parallel. It is the outermost, and the stage's other loops are reset.
        """
        stage = self[tensor]
        stage.require_loops([])
        if not isinstance(stage.op, Scatter) or not (rank := stage.tensors[0].ndim):
            stage.refuse(f"{stage.name} is not a te.scatter into an array.", "Use split.")
        position = stage.count("dimension", dimension, least=-rank, most=rank - 1) % rank
        self._redefine(stage, scatters.sharded(stage.op, stage.count("nparts", nparts), position))
        stage.restart(stage.op)
        return stage.loops[0]

    @primitive
    def atomic(self, tensor: Tensor, scope: str = "global") -> None:
        """Makes a scatter's updates atomic, so that a GPU can bind any of its loops.

        With the scope "shared", each block first collects its updates in a copy of the output. The
        updates come in no fixed order, so a sum of floats can round differently in each run. The
        stage's loops are reset.
        """
        stage = self[tensor]
        stage.require_loops([])
        if scope not in ("global", "shared"):
            stage.refuse(f'the scope of atomic updates is "global" or "shared", not {scope!r}.')
        if not (isinstance(stage.op, Scatter) and scatters.can_be_atomic(stage.op)):
            stage.refuse(
                f"{stage.name} is not a te.scatter whose updates can be atomic.",
                "They must be sums, min, max, &, | or ^, of a type with 32 or 64 bits.",
            )
        self._redefine(stage, scatters.unordered(stage.op))
        stage.restart(stage.op)
        stage.atomic_scope = scope

    @primitive
    def pack(
        self, tensor: Tensor, reader: Tensor | Operation, axes: Sequence[Axis], hoist: bool = False
    ) -> Tensor:
        """Adds a copy of `tensor` that is indexed by `axes`, and makes `reader` read the copy.

        The axes are loops of the reader, or axes that its loops were split or fused from. They must
        determine the element that is read. With j split into jo and ji, `s.pack(B, C, [jo, k, ji])`
        turns `B[k, j]` into `B.packed[jo, k, ji]`. A partial tile is padded with zeros.

        With `hoist`, the copy also does the arithmetic on each element that those axes determine.
        """
        tensor = self.own(tensor)
        stage, op = self._reading(tensor, reader)
        packed, rewritten = rewrites.packed(stage, op, tensor, axes, hoist)
        self._add(packed, packed)
        self._redefine(stage, rewritten)
        return packed.output(0)

    @primitive
    def merge(self, tensor: Tensor, reader: Tensor | Operation) -> None:
        """Fuses the reduction `tensor` into an elementwise `reader`, which becomes its epilogue.

        The reader's loops are reset, and it gains the reduce axes, at `s[reader].op.reduce_axis`.
        """
        producer = self[tensor]
        producer.require_compute()
        self[reader].require_compute()
        read = (x for x in producer.tensors if x in self[reader].op.input_tensors)
        stage, op = self._reading(next(read, self.own(tensor)), reader)
        stage.require_loops([])
        if any(x.is_inlined and producer in x.upstream() for x in stage.producers()):
            # In x * sigmoid(x), a read through an inlined stage would run the reduction twice.
            op = replace(op, body=tuple(Inliner(self.stages, of_scans=False)(op.name, op.body)))
        if obstacle := merging.obstacle_to_merging(producer, op):
            stage.refuse(f"{obstacle}.", f"Attach {producer.name} with compute_at instead.")
        self._redefine(stage, merging.merged(producer, op))
        stage.restart(stage.op)

    @primitive
    def compute_with(self, *tensors: Tensor) -> Tensor:
        """Computes elementwise tensors of one shape in one new stage, so that they share work.

        They are inlined, as copies of that stage's outputs. Returns the first of those.
        """
        stages = [self[tensor] for tensor in tensors]
        for stage in stages:
            stage.require_intermediate()
            stage.require_compute()
        if obstacle := merging.obstacle_to_joining(stages):
            raise ScheduleError(f"{obstacle}.")
        both = merging.joined(stages)
        self._add(both, both)
        outputs = iter(both.outputs)
        for stage in stages:
            body = tuple(Load(next(outputs), stage.op.axis) for _ in stage.tensors)
            self._redefine(stage, replace(stage.op, body=body))
            stage.compute_inline()
        return both.output(0)

    @primitive
    def hoist(self, tensor: Tensor, reader: Tensor | Operation) -> Tensor:
        """Moves the work that `reader` does on an element of `tensor` alone to a new stage.

        That is the largest expression around the load which depends only on the load's indices,
        such as a conversion or the test for padding. It is then done once, and not at each reuse.
        """
        tensor = self.own(tensor)
        self[reader].require_compute()
        stage, op = self._reading(tensor, reader)
        if (found := merging.hoisted(op, tensor)) is None:
            stage.refuse(
                f"{stage.name} does nothing to {tensor.name} that depends only on its indices.",
                "Write that part as a te.compute of its own.",
            )
        self._add(found[0], found[0])
        self._redefine(stage, found[1])
        return found[0].output(0)

    @primitive
    def narrow(self, tensor: Tensor, intrinsic: Intrinsic) -> None:
        """Rewrites a sum of products to fit an intrinsic of the form `c[j] += sum(a[k] * b[j, k])`.

        Operands get the intrinsic's types, and zero points leave the sum. The stage's loops are
        reset, and its last reduce axis is then the one to tensorize.
        """
        stage = self[tensor]
        stage.require_compute()
        stage.require_loops([])
        if not isinstance(intrinsic, Intrinsic) or not dot_products.is_plain_dot(intrinsic):
            stage.refuse(f"{intrinsic!r} does not have the form c[j] += sum(a[k] * b[j, k]).")
        body = Inliner(self.stages, of_scans=False)(stage.name, stage.op.body)
        found = dot_products.as_dot(replace(stage.op, body=tuple(body)), intrinsic)
        if found is None or stage in scan_body.scans_of_stages(self.stages):
            a, b = (x.dtype for x in intrinsic.inputs)
            stage.refuse(
                f"{stage.name} is not a sum of {intrinsic.output.dtype} products whose factors fit "
                f"{a} and {b}, with fixed ranges and outside any scan.",
                "Inline the stages that widen its operands first.",
            )
        for op in found[0]:
            self._add(op, op)
        self._redefine(stage, found[1])
        stage.restart(stage.op)

    @primitive
    def skip_masked(self, tensor: Tensor) -> Tensor:
        """Makes a reduction skip the terms that a mask hides, even a mask in an earlier stage.

        A mask is a select on inequalities of indices, such as `te.if_then_else(k <= i, s, -inf)`.
        The answer never changes: the hidden terms are still added when they would count, as when
        an operand holds a NaN. Returns the tensor that has the masked loops, which may be new.
        """
        stage = self[tensor]
        stage.require_compute()
        stage.require_loops([])
        if stage in scan_body.scans_of_stages(self.stages):
            stage.refuse(f"{stage.name} is in the body of a scan.", "Write its mask with where=.")
        if (found := masking.skipping(stage)) is None:
            stage.refuse(
                f"{stage.name} is not a reduction with terms that a mask of indices hides.",
                "The mask, or the range, must bound a reduce axis by the output's axes alone.",
            )
        for op in (*found.peaks, found.seen) if found.rest else ():
            self._add(op, op)
        self._redefine(stage, found.rest or found.seen)
        stage.restart(stage.op)
        for op in found.copies:
            self._add(op, op).attach_point = AttachPoint(stage, stage.loops[-1])
        return found.seen.output(0) if found.rest else self.own(tensor)

    @primitive
    def online_softmax(self, tensor: Tensor) -> None:
        """Joins a sum of `exp(x[k] - m) * v[k]` with the maximum and the total that scale it.

        They become one reduction that reads each x once, so attention can be one kernel. First
        merge the sum into the stage that divides it. The stage's loops are reset.
        """
        stage = self[tensor]
        stage.require_compute()
        stage.require_loops([])
        if stage in scan_body.scans_of_stages(self.stages) or not (found := online.online(stage)):
            stage.refuse(
                f"{stage.name} is not a float32 sum of exp(x[k] - m) * v[k].",
                "It must have one reduce axis with a fixed range, and be outside any scan.",
            )
        if found.poison:
            self._add(found.poison, found.poison)
        self._redefine(stage, found.op)
        stage.restart(stage.op)

    @primitive
    def block_steps(self, tensor: Tensor, factor: int) -> Any:
        """Takes the steps of a scan in blocks, if each step reduces over all the rows before it.

        The terms from earlier blocks move to a new stage, which computes `factor` rows at a time
        and so can be tiled like a matrix product. The update adds the terms of its own block, and
        its loops are reset. Returns the new tensor, or one for each value that is reduced.
        """
        scan = self[tensor]
        scan.require_loops([])
        if scan.relations or not (found := blocked(scan, scan.count("factor", factor))):
            scan.refuse(
                f"{scan.name} is not an unsplit scan whose update reduces over its earlier rows.",
                "It must have one state, and term k must read row k of it, as in a solve.",
            )
        (earlier, rest), update = found, self[scan.op.updates[0]]
        blocks, _ = scan.split(scan.loops[0], factor)
        stage = self._add(earlier, earlier)
        stage.step_block = stage.attach_point = AttachPoint(scan, blocks)
        self._redefine(update, rest)
        update.restart(rest)
        return earlier.outputs if len(earlier.outputs) > 1 else earlier.output(0)

    @primitive
    def tree_scan(self, tensor: Tensor, factors: Sequence[int]) -> list[Tensor]:
        """Rewrites a scan such as a running sum as a tree of totals, whose stages have no order.

        The terms form groups of `factors[0]`, those form groups of `factors[1]`, and so on. Returns
        the new tensors: the totals from the lowest level up, what comes before each group from the
        top level down, and the running totals. The scan becomes a copy of those.
        """
        scan = self[tensor]
        scan.require_loops([])
        if not isinstance(factors, list | tuple) or len(factors) < 2:
            scan.refuse(f"expected a list of two factors or more, got {factors!r}.")
        sizes = [scan.count("a factor", n, least=2, most=1 << 16) for n in factors]
        scan.count("the first factor", sizes[0], most=64)
        is_free = scan not in scan_body.scans_of_stages(self.stages)
        if not (is_free and (tree := tree_scans.tree_of(scan, sizes))):
            scan.refuse(
                f"{scan.name} is not a scan from one first row, with steps to regroup.",
                "Each step must combine the last row with a new term, by +, min, max, &, | or ^.",
            )
        for op in tree.stages:
            self._add(op, op)
        self._redefine(scan, tree.scan)
        scan.restart(scan.op)
        return [op.output(0) for op in tree.stages]

    def normalize(self) -> Schedule:
        """Returns this schedule. It is for TVM's programs: lowering needs no such step."""
        return self

    def replay(self, steps: Sequence[TraceStep], intrinsics: Sequence[Intrinsic] = ()) -> Schedule:
        """Applies the `trace.steps` of a schedule of the same program, and returns this one.

        Steps hold no code. If they use `intrinsics` of your own, give those too.
        """
        for call in self.trace.calls(steps, intrinsics):
            try:
                call()
            except TypeError as error:
                raise ScheduleError(f"the trace does not fit this program: {error}") from error
        return self

    def script(self, params: Sequence[Tensor] = (), opening: Sequence[str] = ()) -> str:
        """Returns the source of a function that makes this schedule from `params` and the outputs.

        Its first lines are `opening`, in which `{0}`, `{1}` and so on stand for its parameters.
        Any intrinsics of your own are its last parameters.
        """
        own = [self.own(x) if x.op in self._stages else x for x in params]
        given = {tensor.op for tensor in own}
        rest = [op.output(0) for op in self.outputs if op not in given]
        return script(Schedule(self.outputs), self.trace, [*own, *rest], opening)

    def _reading(self, tensor: Tensor, reader: Tensor | Operation) -> tuple[Stage, Any]:
        """Returns the reader's stage and definition, with inlined reads of `tensor` exposed."""
        stage = self[reader]
        if isinstance(stage.op, Compute) and any(x.is_inlined for x in stage.producers()):
            body = Inliner(self.stages, of_scans=False)(stage.name, stage.op.body)
            exposed = set(loads(*body)).difference(loads(*stage.op.body))
            if any(x.source in self[tensor].tensors for x in exposed):
                return stage, replace(stage.op, body=tuple(body))
        return self._reader(tensor, reader), stage.op

    def _reader(self, tensor: Tensor, reader: Tensor | Operation) -> Stage:
        stage = self[reader]
        if isinstance(stage.op, Extern):
            stage.require_computed()
        if isinstance(stage.op, Scan) and tensor in stage.op.updates:
            raise ScheduleError(f"{tensor.name} is stored straight into {stage.name}, not read.")
        if tensor not in stage.op.input_tensors:
            raise ScheduleError(
                f"{stage.name} does not read {tensor.name}.\n"
                f"  {stage.name} reads: {names(stage.op.input_tensors) or 'nothing'}\n"
                f"  Stages that read {tensor.name}: {names(self.readers(self[tensor])) or 'none'}"
            )
        return stage

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.stages))

    def _repr_html_(self) -> str:
        rows = [(x.name, x.place(), x.nesting(), x.definition()) for x in self.stages]
        return html.table(("stage", "computed", "loops", "definition"), rows)


def schedule_of(stage: Stage) -> Schedule:
    """Returns the schedule that `stage` is in, for a caller that needs to add stages to it."""
    assert isinstance(stage.schedule, Schedule)
    return stage.schedule


def create_schedule(ops: Operation | Tensor | Sequence[Operation | Tensor]) -> Schedule:
    """Returns the default schedule: each stage in turn, with its loops in the order written."""
    listed: Sequence[object] = ops if isinstance(ops, list | tuple) else [ops]
    outputs = [op.op if isinstance(op, Tensor) else op for op in listed]
    if not outputs or not all(isinstance(op, Operation) for op in outputs):
        raise ScheduleError(f"create_schedule takes an operation such as C.op, got {ops!r}.")
    return Schedule([op for op in outputs if isinstance(op, Operation)])

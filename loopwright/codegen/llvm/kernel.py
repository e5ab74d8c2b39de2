"""Emits a function of loop IR as an LLVM kernel.

    i32 kernel(params..., sizes..., constants..., ptr context)

A kernel returns a `Status`. It owns no globals and names no symbol of the runtime: threads and
memory come through the context (see `context.py`). So kernels compile separately, and one can call
another by passing its context on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from loopwright import ir
from loopwright.codegen.llvm import externs, intrinsics
from loopwright.codegen.llvm.builder import Builder, Value, constant, i32, i64, type_of
from loopwright.codegen.llvm.context import CONTEXT, NULL, OK, Context, with_workspace
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.codegen.llvm.machine import NEXT_MODULE
from loopwright.codegen.llvm.memory import element_type
from loopwright.dtypes import BOOL
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Source, as_int, sorted_variables
from loopwright.ir.stmt import NOTHING, Function, Stmt
from loopwright.ir.visit import (
    allocated,
    expressions,
    invocations,
    is_slow,
    loads,
    nodes,
    statements,
)
from loopwright.passes.storage import TOO_MANY_BYTES
from loopwright.runtime.signature import Status

_WORKSPACE = Value("ptr", "%workspace")
_LOOPS_IN_A_PART = 16
_MOST_INTERLEAVED = 3  # stores; more would spill


def parameters(function: Function) -> dict[Source | ir.Var, Value]:
    """Returns the LLVM parameters of a kernel, in order, except the context."""
    listed = enumerate((*function.params, *function.sizes, *function.constants))
    return {
        x: Value(type_of(x.type) if isinstance(x, ir.Var) else "ptr", f"%arg{n}") for n, x in listed
    }


Launcher = Callable[[Expressions, ir.Section], Value]
"""Emits the launch of a GPU's kernel, and returns its status."""


def emit_kernel(function: Function, symbol: str, launch: Launcher | None = None) -> str:
    """Returns the LLVM module that defines `function` under the name `symbol`."""
    routines = (x.routine for x in invocations(function.body))
    linked = {intrinsics.declaration(x): x for x in routines if intrinsics.is_in_llvm(x)}
    declarations = [*map(externs.declaration, externs.calls_in([function])), *linked]
    kernel = "\n".join([*declarations, _Kernel(function, symbol, launch).text()])
    return NEXT_MODULE.join([kernel, *map(intrinsics.module_of, linked.values())])


def _independent_runs(body: Sequence[Stmt]) -> Iterator[list[Stmt]]:
    """Groups neighbouring stores of long computations that do not read what the others write."""
    run: list[Stmt] = []
    if not any(map(is_slow, nodes(*(x.value for x in body if isinstance(x, ir.Store))))):
        yield from ([stmt] for stmt in body)
        return
    for stmt in body:
        written = {x.target for x in run if isinstance(x, ir.Store)}
        joins = _is_long(stmt) and written.isdisjoint(x.source for x in loads(*expressions(stmt)))
        if run and not (joins and _is_long(run[0]) and len(run) < _MOST_INTERLEAVED):
            yield run
            run = []
        run.append(stmt)
    yield run


def _is_long(stmt: Stmt) -> bool:
    is_vector = isinstance(stmt, ir.Store) and stmt.value.type.lanes > 1
    return is_vector and any(map(is_slow, nodes(*expressions(stmt))))


class _Kernel:
    """Emits a kernel as two functions: an entry that acquires the workspace, and the body."""

    def __init__(self, function: Function, symbol: str, launch: Launcher | None) -> None:
        self.function, self.symbol, self.launch = function, symbol, launch
        self.inputs = frozenset((*function.buffers, *function.constants)) - set(function.outputs)
        self.tasks: list[Builder] = []
        self.params = parameters(function)

        # The workspace holds the shared slots, then a set of the other slots for each thread.
        self.offsets: list[Expr] = []
        self.totals: list[Expr] = [ZERO, ZERO]
        for slot in function.workspace:
            self.offsets.append(self.totals[slot.per_thread])
            total = self.totals[slot.per_thread] + slot.bytes
            self.totals[slot.per_thread] = arith.minimum(total, TOO_MANY_BYTES)

    def text(self) -> str:
        params = [*self.params.values(), CONTEXT, _WORKSPACE]
        exclusive = [Value("ptr noalias", x.name) if x.type == "ptr" else x for x in params]
        body = Builder(f"internal i32 @{self.symbol}.body", exclusive)
        _Statements(self, body, self.params).emit(self.function.body)
        return "\n".join([self._entry(), *(b.finish(OK) for b in (body, *self.tasks))])

    def _entry(self) -> str:
        b = Builder(f"hidden i32 @{self.symbol}", [*self.params.values(), CONTEXT])
        exprs = Expressions(b, self.params, self.inputs)

        def require(condition: Expr, status: Status) -> None:
            b.return_if(exprs.emit(~condition), i32(status))

        extents = dict.fromkeys(n for x in self.function.buffers for n in x.extents if n.variables)
        for extent in extents:
            require(extent >= 0, Status.BAD_SIZE)
        for condition in self.function.requires:
            require(condition, Status.INDEX_OUT_OF_RANGE)

        def run(workspace: Value) -> Value:
            return b.call("i32", f"@{self.symbol}.body", *self.params.values(), CONTEXT, workspace)

        if not self.function.workspace:
            return b.finish(run(NULL))
        shared, each = map(exprs.emit, self.totals)
        threads = b.load_word("i64", CONTEXT, Context.THREADS)
        size = b.binary("add", shared, b.binary("mul", each, threads))
        return b.finish(with_workspace(b, size, run))


class _Statements:
    """Emits statements into one LLVM function: the kernel's body, or a parallel loop's task."""

    def __init__(self, kernel: _Kernel, b: Builder, bound: Mapping[Source | ir.Var, Value]) -> None:
        self.kernel, self.b = kernel, b
        self.exprs = Expressions(b, bound, kernel.inputs)
        self.thread: Value | None = None  # the thread's number, inside a parallel loop
        self.workspace = _WORKSPACE
        self._stack: dict[ir.Buffer, Value] = {}

    def emit(self, stmt: Stmt) -> None:
        match stmt:
            case ir.Store(target, indices, value):
                self.exprs.store(ir.Load(target, indices), value)
            case ir.Prefetch(target, (offset,)):
                buffer, element = self.exprs.buffers[target], element_type(target.type)
                pointer = self.b.offset(buffer, element, self.exprs.emit(offset))
                read, keep, data = map(i32, (0, 3, 1))
                self.b.call("void", "@llvm.prefetch", pointer, read, keep, data)
            case ir.Invoke():
                self._invoke(stmt)
            case ir.Section() if self.kernel.launch:
                self._require_ok(self.kernel.launch(self.exprs, stmt))
            case ir.For(kind=ir.LoopKind.PARALLEL) if not (self.thread or self.kernel.launch):
                self._parallel(stmt)
            case ir.For():
                self._loop(stmt, i64(0), self.exprs.emit(stmt.extent))
            case ir.If():
                self._branch(stmt)
            case ir.Block(body, allocations):
                self._block(body, allocations)

    def _invoke(self, stmt: ir.Invoke) -> None:
        exprs = self.exprs
        args = [
            self.b.offset(exprs.buffers[x.source], element_type(x.type), exprs.emit(x.indices[0]))
            for x in stmt.tiles
        ]
        if intrinsics.is_in_llvm(stmt.routine):
            self.b.call("void", intrinsics.symbol_of(stmt.routine), *args)
        else:
            externs.call_once(self.b, stmt, [*args, *map(exprs.emit, stmt.args[len(args) :])])
        exprs.forget(stmt.tiles[0].source)

    def _loop(self, loop: ir.For, begin: Value, end: Value) -> None:
        with self.exprs.loop(loop, begin, end):
            self.emit(loop.body)

    def _branch(self, stmt: ir.If) -> None:
        b, condition = self.b, self.exprs.emit(stmt.condition)
        negated = b.binary("xor", condition, constant(True, stmt.condition.type))
        if stmt.condition.type is BOOL:
            yes, no, merge = b.labels("then", "else", "merge")
            b.branch(condition, yes, no)
            for label, arm in ((yes, stmt.then), (no, stmt.otherwise)):
                b.begin(label)
                with self.exprs.region():
                    self.emit(arm)
                b.jump(merge)
            b.begin(merge)
            return
        for taken, arm in ((condition, stmt.then), (negated, stmt.otherwise)):
            if arm is not NOTHING:
                mask = self.exprs.active(taken)
                with b.when(b.any_lane(mask)), self.exprs.region(mask):
                    self.emit(arm)

    def _block(self, body: Sequence[Stmt], allocations: Sequence[ir.Allocation]) -> None:
        for allocation in allocations:
            self.exprs.buffers[allocation.buffer] = self._allocate(allocation)
        on_stack = [self._stack[x.buffer] for x in allocations if x.slot is None]
        for pointer in on_stack:
            self.b.call("void", "@llvm.lifetime.start", pointer)
        is_long = sum(isinstance(child, ir.For) for child in body) > 2 * _LOOPS_IN_A_PART
        if is_long and self.exprs.mask is None:  # a mask cannot be passed to another function
            for start in range(0, len(body), _LOOPS_IN_A_PART):
                self._part(ir.Block(tuple(body[start : start + _LOOPS_IN_A_PART])))
        else:
            for run in _independent_runs(body):
                self.exprs.interleave([x.value for x in run if isinstance(x, ir.Store)])
                for child in run:
                    self.emit(child)
        for pointer in on_stack:
            self.b.call("void", "@llvm.lifetime.end", pointer)

    def _allocate(self, allocation: ir.Allocation) -> Value:
        buffer, b, kernel = allocation.buffer, self.b, self.kernel
        if allocation.slot is None:
            if buffer not in self._stack:
                size = max(as_int(buffer.size) or 0, 0)
                self._stack[buffer] = b.alloca(f"[{size} x {element_type(buffer.type)}]", 64)
            return self._stack[buffer]
        offset = self.exprs.emit(kernel.offsets[allocation.slot])
        if kernel.function.workspace[allocation.slot].per_thread:
            shared, each = map(self.exprs.emit, kernel.totals)
            start = b.binary("add", shared, b.binary("mul", each, self.thread or i64(0)))
            offset = b.binary("add", start, offset)
        return b.offset(self.workspace, "i8", offset)

    def _parallel(self, loop: ir.For) -> None:
        """Moves the loop to a task, `i32 task(ptr closure, i64 begin, i64 end, i64 thread)`."""
        begin, end, thread = (Value("i64", x) for x in ("%begin", "%end", "%thread"))
        function, closure, task = self._outlined(loop.body, [begin, end, thread], thread)
        task._loop(loop, begin, end)
        launch = self.b.load_word("ptr", CONTEXT, Context.PARALLEL_FOR)
        count = self.exprs.emit(loop.extent)
        self._require_ok(self.b.call("i32", launch.name, CONTEXT, function, closure, count))

    def _part(self, stmt: ir.Block) -> None:
        """Moves part of a long block to its own function, as LLVM is slow on long functions."""
        passed = CONTEXT if self.thread is None else self.thread
        function, closure, part = self._outlined(stmt, [passed], self.thread)
        part.emit(stmt)
        self._require_ok(self.b.call("i32", function.name, closure, passed))

    def _outlined(
        self, stmt: Stmt, params: Sequence[Value], thread: Value | None
    ) -> tuple[Value, Value, _Statements]:
        """Starts a new LLVM function for `stmt`, and stores what `stmt` captures in a closure.

        Returns the function, the closure, and the emitter for the function's body.
        """
        captured = self._captured(stmt)
        closure = self.b.alloca(f"[{len(captured) + 1} x i64]")
        for position, value in enumerate((self.workspace, *captured.values())):
            self.b.store_word(value, closure, position)
        name = f"@{self.kernel.symbol}.task{len(self.kernel.tasks)}"
        given = Value("ptr", "%closure")
        b = Builder(f"internal i32 {name}", [given, *params], "noinline")
        self.kernel.tasks.append(b)
        workspace = b.load_word("ptr", given, 0)
        bound = {x: b.load_word(captured[x].type, given, n) for n, x in enumerate(captured, 1)}
        inner = _Statements(self.kernel, b, bound)
        inner.workspace, inner.thread = workspace, thread
        return Value("ptr", name), closure, inner

    def _require_ok(self, status: Value) -> None:
        self.b.return_if(self.b.compare("icmp ne", status, OK), status)
        self.exprs.forget_memory()

    def _captured(self, root: Stmt) -> dict[Source | ir.Var, Value]:
        """Returns the variables and buffers that `root` uses and does not define."""
        inside = list(statements(root))
        roots = [*self.kernel.totals, *(expr for stmt in inside for expr in expressions(stmt))]
        used: list[Source] = [load.source for load in loads(*roots)]
        used += (stmt.target for stmt in inside if isinstance(stmt, ir.Store | ir.Prefetch))
        own, values = set(allocated(root)), self.exprs.values
        variables = (var for expr in roots for var in sorted_variables(expr) if var in values)
        captured: dict[Source | ir.Var, Value] = {var: values[var] for var in variables}
        return captured | {x: self.exprs.buffers[x] for x in used if x not in own}

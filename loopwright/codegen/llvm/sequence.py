"""Emits a *sequence*: a function that calls kernels in turn, under branches and loops.

Its statements move no data but whole arrays. Sizes are index expressions. An array is in an
argument of the function, or in a `Block` of memory that the sequence allocates as it goes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from loopwright.codegen.llvm.builder import Builder, Value, i32, i64
from loopwright.codegen.llvm.context import CONTEXT, NULL, OK, Context
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.codegen.llvm.kernel import parameters
from loopwright.codegen.llvm.machine import ONLY_CALLS
from loopwright.codegen.llvm.shapes import call_check, emit_check, emit_shapes
from loopwright.dtypes import BOOL
from loopwright.ir.expr import ZERO, Expr, Var
from loopwright.ir.stmt import Buffer, Function
from loopwright.runtime.signature import Status

_BLOCKS = Value("ptr", "%blocks")
_MONOTONIC = i32(1)  # CLOCK_MONOTONIC
_LIBRARY = """
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @clock_gettime(i32, ptr)
"""


@dataclass(frozen=True, eq=False)
class Block:
    """A variable that owns memory, or is null. Whatever it owns at the end is released."""

    is_result: bool = False  # whether it is for the caller, who frees it with the C library


class Cell:
    """Eight bytes on the stack."""


class Address(NamedTuple):
    base: Buffer | Block | Cell
    offset: Expr = ZERO  # in bytes

    def plus(self, count: Expr | int) -> Address:
        return Address(self.base, self.offset + count) if count is not ZERO and count != 0 else self


class Call(NamedTuple):
    """Calls one of the plan's callees, and stops the sequence if that fails."""

    callee: int
    arguments: Sequence[Address | Expr]


class Allocate(NamedTuple):
    block: Block  # which is null
    bytes: Expr


class Release(NamedTuple):
    block: Block


class Move(NamedTuple):
    """Hands the memory of `source` to a null block, or writes its address out for the caller."""

    target: Block | Address
    source: Block


class Copy(NamedTuple):
    target: Address
    source: Address
    bytes: Expr


class Read(NamedTuple):
    """Binds an index or a bool, until the end of the enclosing branch or loop."""

    var: Var
    source: Address


class Write(NamedTuple):
    target: Address
    value: Expr


class Require(NamedTuple):
    condition: Expr
    status: Status


class Branch(NamedTuple):
    condition: Expr
    then: Sequence[Statement]
    otherwise: Sequence[Statement]


class Repeat(NamedTuple):
    """Runs `body` for `var` in [0, extent), but stops once the bool in `goes_on` is false."""

    var: Var
    extent: Expr
    goes_on: Block | None
    body: Sequence[Statement]


Statement: TypeAlias = (
    Call | Allocate | Release | Move | Copy | Read | Write | Require | Branch | Repeat
)


class Callee(NamedTuple):
    symbol: str
    constants: Sequence[Buffer]  # what it takes after a call's arguments


class SequencePlan(NamedTuple):
    """If `clock` names an array, it gains (nanoseconds, calls) for each callee as that runs."""

    body: Sequence[Statement]
    callees: Sequence[Callee]
    clock: str | None = None


def emit_sequence(
    function: Function, symbol: str, plan: SequencePlan, wait: str | None = None
) -> str:
    """Returns the LLVM module of a sequence with the parameters of `function`.

    The module also has the functions that `shapes.py` describes. Before the sequence reads the
    clock, it calls the function named `wait`, so that a GPU's work is done.
    """
    params, owner = parameters(function), symbol.partition(".")[0]
    first: list[Any] = list(takewhile(lambda x: isinstance(x, Require), plan.body))
    body = Builder(f"internal i32 @{symbol}.body", [*params.values(), CONTEXT, _BLOCKS])
    call_check(exprs := Expressions(body, params), function, owner)
    writer = _Writer(exprs, plan, wait)
    writer.emit(plan.body[len(first) :])

    b = Builder(f"hidden i32 @{symbol}", [*params.values(), CONTEXT])
    blocks = b.alloca(table := f"[{len(writer.blocks)} x ptr]")
    b.do(f"store {table} zeroinitializer, {blocks}")
    status = b.call("i32", f"@{symbol}.body", *params.values(), CONTEXT, blocks)
    for block, position in writer.blocks.items():
        memory = b.load_word("ptr", blocks, position)
        with b.when(b.compare("icmp ne", memory, NULL)):
            _release(b, block, memory)

    lines = [f"declare hidden i32 @{x}({types})" for x, types in writer.declared.items()]
    lines += [f"@{plan.clock} = external global i8"] if plan.clock else []
    lines += [emit_check(function, owner, first)]
    lines += [emit_shapes(function, owner, list(_result_shapes(function, plan.body)))]
    return "\n".join([ONLY_CALLS, _LIBRARY, *lines, b.finish(status), body.finish(OK)])


def _result_shapes(function: Function, body: Sequence[Statement]) -> Iterator[Sequence[Expr]]:
    """Yields each result's extents. One that is moved out has them written to the next output."""
    moved = {x.target.base for x in body if isinstance(x, Move) and isinstance(x.target, Address)}
    writes = [x for x in body if isinstance(x, Write)]
    for output in (rest := iter(function.outputs)):
        shape = next(rest) if output in moved else None
        yield (
            output.extents if shape is None else [x.value for x in writes if x.target.base is shape]
        )


def _release(b: Builder, block: Block, memory: Value) -> None:
    if block.is_result:
        b.call("void", "@free", memory)
    else:
        b.call("void", b.load_word("ptr", CONTEXT, Context.RELEASE).name, CONTEXT, memory)


class _Writer:
    def __init__(self, exprs: Expressions, plan: SequencePlan, wait: str | None) -> None:
        self._exprs, self._b, self._plan, self._wait = exprs, exprs.b, plan, wait
        self.blocks: dict[Block, int] = {}
        self.declared: dict[str, str] = {}
        self._cells: dict[Cell, Value] = {}

    def emit(self, statements: Sequence[Statement]) -> None:
        with self._exprs.region():
            for statement in statements:
                self._emit(statement)

    def _emit(self, statement: Statement) -> None:
        b, value = self._b, self._exprs.emit
        match statement:
            case Call(callee, arguments):
                self._call(callee, arguments)
            case Allocate(block, size):
                if block.is_result:
                    memory = b.call("ptr", "@malloc", value(size + 1))  # malloc(0) may be null
                else:
                    acquire = b.load_word("ptr", CONTEXT, Context.ACQUIRE)
                    memory = b.call("ptr", acquire.name, CONTEXT, value(size))
                b.return_if(b.compare("icmp eq", memory, NULL), i32(Status.OUT_OF_MEMORY))
                b.do(f"store {memory}, {self._slot(block)}")
            case Release(block):
                _release(b, block, self._taken(block))
            case Move(target, source):
                place = self._slot(target) if isinstance(target, Block) else self._pointer(target)
                b.do(f"store {self._taken(source)}, {place}")
            case Copy(target, source, size):
                pointers = self._pointer(target), self._pointer(source)
                b.call("void", "@llvm.memcpy", *pointers, value(size), Value("i1", "false"))
            case Read(var, source):
                self._exprs.values[var] = self._read(var.type is BOOL, source)
            case Write(target, size):
                b.do(f"store {value(size)}, {self._pointer(target)}")
            case Require(condition, status):
                b.return_if(value(~condition), i32(status))
            case Branch(condition, then, otherwise):
                for test, body in ((value(condition), then), (value(~condition), otherwise)):
                    with b.when(test):
                        self.emit(body)
            case Repeat(var, count, goes_on, body):
                (done,) = b.labels("done")
                with b.loop(i64(0), value(count)) as loop, self._exprs.region():
                    if goes_on:
                        (step,) = b.labels("step")
                        b.branch(self._read(True, Address(goes_on)), step, done)
                        b.begin(step)
                    self._exprs.values[var] = loop.counter
                    self.emit(body)
                b.jump(done)
                b.begin(done)

    def _call(self, position: int, arguments: Sequence[Address | Expr]) -> None:
        b, (symbol, constants) = self._b, self._plan.callees[position]
        values = [
            self._pointer(x) if isinstance(x, Address) else self._exprs.emit(x)
            for x in (*arguments, *map(Address, constants))
        ]
        self.declared[symbol] = ", ".join(x.type for x in (*values, CONTEXT))
        start = self._now() if self._plan.clock else None
        status = b.call("i32", f"@{symbol}", *values, CONTEXT)
        b.return_if(b.compare("icmp ne", status, OK), status)
        if start:
            clock, spent = Value("ptr", f"@{self._plan.clock}"), b.binary("sub", self._now(), start)
            for n, term in enumerate((spent, i64(1)), 2 * position):
                b.store_word(b.binary("add", b.load_word("i64", clock, n), term), clock, n)

    def _now(self) -> Value:
        b = self._b
        if self._wait:
            b.call("void", self._wait, CONTEXT)
        b.call("i32", "@clock_gettime", _MONOTONIC, time := b.alloca("[2 x i64]"))
        seconds, rest = (b.load_word("i64", time, n) for n in range(2))
        return b.binary("add", b.binary("mul", seconds, i64(10**9)), rest)

    def _read(self, is_bool: bool, source: Address) -> Value:
        loaded = self._b.load("i8" if is_bool else "i64", self._pointer(source))
        return self._b.compare("icmp ne", loaded, Value("i8", "0")) if is_bool else loaded

    def _slot(self, block: Block) -> Value:
        return self._b.word(_BLOCKS, self.blocks.setdefault(block, len(self.blocks)))

    def _taken(self, block: Block) -> Value:
        memory = self._b.load("ptr", slot := self._slot(block))
        self._b.do(f"store {NULL}, {slot}")
        return memory

    def _pointer(self, address: Address) -> Value:
        base, offset = address
        if isinstance(base, Cell) and base not in self._cells:
            self._cells[base] = self._b.alloca("i64")
        if isinstance(base, Block):
            start = self._b.load("ptr", self._slot(base))
        else:
            start = self._cells[base] if isinstance(base, Cell) else self._exprs.buffers[base]
        return start if offset is ZERO else self._b.offset(start, "i8", self._exprs.emit(offset))

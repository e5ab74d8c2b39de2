"""Loop IR: the statements and functions that a schedule lowers to and that passes rewrite."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Any, Protocol

from loopwright.ir import html
from loopwright.ir.arith import product
from loopwright.ir.evaluate import call_on_arrays
from loopwright.ir.expr import FALSE, TRUE, Expr, Load, Source, Var, sorted_variables
from loopwright.ir.printer import Names, Printer
from loopwright.runtime.ndarray import aligned_copy, aligned_zeros


class Memory(Enum):
    """The memory space of a buffer in a GPU kernel. Each value is the word that it prints with."""

    PRIVATE = "allocate"  # each thread has its own
    SHARED = "shared"  # one copy for all the threads of a block
    DOUBLE = "double_buffered"  # shared, with a second copy that is filled for the next iteration
    PIPELINED = "pipelined"  # shared, and filled by asynchronous copies, several iterations ahead
    FRAGMENT = "fragment"  # a tile that is spread over the registers of a warp


@dataclass(frozen=True, slots=True, eq=False)
class Buffer(Source):
    """Memory for a tensor, or for the part of it that one loop iteration needs."""

    is_accumulator: bool = False  # small, and meant to live in registers
    memory: Memory = Memory.PRIVATE
    stages: int = 1  # how many iterations' tiles a pipeline holds at once
    is_swizzled: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether the buffer is in a GPU's shared memory."""
        return self.memory in (Memory.SHARED, Memory.DOUBLE, Memory.PIPELINED)

    @property
    def size(self) -> Expr:
        """The number of elements."""
        return product(self.extents)


class LoopKind(Enum):
    """How the iterations of a `For` run. Each value is the word that the loop prints with."""

    SERIAL = "range"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unrolled"
    BLOCK_X = "blockIdx.x"
    BLOCK_Y = "blockIdx.y"
    BLOCK_Z = "blockIdx.z"
    THREAD_X = "threadIdx.x"
    THREAD_Y = "threadIdx.y"
    THREAD_Z = "threadIdx.z"
    VIRTUAL = "vthread"  # the iterations are interleaved inside one thread

    @property
    def is_bound(self) -> bool:
        """Whether the loop is bound to a GPU's blocks, threads or virtual threads."""
        return self in BLOCKS or self.is_in_block

    @property
    def is_in_block(self) -> bool:
        """Whether the loop is bound to threads or virtual threads, which share memory."""
        return self in THREADS or self is LoopKind.VIRTUAL

    @property
    def is_in_order(self) -> bool:
        """Whether the iterations run one after another, so that each may depend on the last."""
        return self in (LoopKind.SERIAL, LoopKind.UNROLLED)

    @property
    def is_expanded(self) -> bool:
        """Whether the loop is vectorized or unrolled, and so becomes straight-line code."""
        return self in (LoopKind.VECTORIZED, LoopKind.UNROLLED)


BLOCKS = (LoopKind.BLOCK_X, LoopKind.BLOCK_Y, LoopKind.BLOCK_Z)
THREADS = (LoopKind.THREAD_X, LoopKind.THREAD_Y, LoopKind.THREAD_Z)


class Stmt:
    """The base class of statements."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(self._print(Printer()))

    def _repr_html_(self) -> str:
        return html.code(repr(self))

    def _print(self, printer: Printer) -> Iterator[str]:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Store(Stmt):
    """Writes `value` where a `Load` with these indices would read."""

    target: Source
    indices: tuple[Expr, ...]
    value: Expr

    def _print(self, printer: Printer) -> Iterator[str]:
        yield from printer.line("{} = {}", Load(self.target, self.indices), self.value)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Prefetch(Stmt):
    """Prefetches an element's cache line. It is only a hint, so the indices may be out of range."""

    target: Source
    indices: tuple[Expr, ...]

    def _print(self, printer: Printer) -> Iterator[str]:
        yield from printer.line("prefetch({})", Load(self.target, self.indices))


@dataclass(frozen=True, slots=True)
class CFunction:
    """A C function that returns nothing. `library` is its shared library, or "" if it is loaded."""

    name: str
    library: str


class Routine(Protocol):
    """What an `Invoke` runs: code that writes one dense array, and reads others and scalars."""

    @property
    def name(self) -> str: ...
    @property
    def implementation(self) -> CFunction | str | None: ...
    @property
    def tiles(self) -> Sequence[Source]:
        """The type and the shape of each array, the output first."""

    @property
    def accumulates(self) -> bool:
        """Whether it reads the output too."""

    @property
    def digest(self) -> str:
        """Text that differs between any two routines that generate different code."""

    def evaluate(self, shape: Sequence[int], before: Any, inputs: Sequence[Any]) -> Any:
        """Returns the output, which has `shape`, as a NumPy array. The interpreter calls this."""


@dataclass(frozen=True, slots=True, eq=False)
class OnBuffers:
    """The routine of `te.extern`: a C function whose tiles are whole buffers."""

    implementation: CFunction
    tiles: tuple[Source, ...]

    @property
    def name(self) -> str:
        return self.implementation.name

    @property
    def accumulates(self) -> bool:
        return False

    @property
    def digest(self) -> str:
        return repr(self.implementation)

    def evaluate(self, shape: Sequence[int], before: Any, inputs: Sequence[Any]) -> Any:
        output, count = aligned_zeros(tuple(shape), self.tiles[0].type), len(self.tiles) - 1
        arrays = [output, *map(aligned_copy, inputs[:count])]
        call_on_arrays(self.name, self.implementation.library, arrays, inputs[count:])
        return output


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Invoke(Stmt):
    """Runs `routine`. Each of its tiles is passed as the `Load` of its first element.

    The other elements follow that one in memory. The tiles come first in `args`, and scalars last.
    """

    routine: Routine
    args: tuple[Expr, ...]

    @property
    def tiles(self) -> tuple[Load, ...]:
        """The first element of each tile. Only the first tile is written."""
        return self.args[: len(self.routine.tiles)]  # type: ignore[return-value]

    def _print(self, printer: Printer) -> Iterator[str]:
        *abbreviations, args = printer.line(", ".join(["{}"] * len(self.args)), *self.args)
        yield from abbreviations
        if isinstance(self.routine, OnBuffers):
            library = self.routine.implementation.library
            yield f"extern({self.routine.name!r}, {args}{f', library={library!r}' * bool(library)})"
        else:
            yield f"{printer.name(self.routine)}({args})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class For(Stmt):
    """Runs `body` for `var` in [0, extent).

    Iterations are independent unless `kind` is serial or unrolled.
    """

    var: Var
    extent: Expr
    kind: LoopKind
    body: Stmt

    def _print(self, printer: Printer) -> Iterator[str]:
        head = f"for {printer.name(self.var)} in {self.kind.value}({{}}):"
        yield from printer.line(head, self.extent)
        yield from _indented(self.body, printer)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class If(Stmt):
    """Runs one branch. Under a vector condition, each lane runs the branch that it takes."""

    condition: Expr
    then: Stmt
    otherwise: Stmt

    def _print(self, printer: Printer) -> Iterator[str]:
        yield from printer.line("if {}:", self.condition)
        yield from _indented(self.then, printer)
        if self.otherwise is not NOTHING:
            yield "else:"
            yield from _indented(self.otherwise, printer)


class Role(StrEnum):
    """How a GPU runs the body of a `Section`."""

    KERNEL = "kernel"  # as one kernel launch
    COOPERATIVE = "cooperative"  # once for the block, with its threads sharing the work
    ACROSS_THREADS = "across_threads"  # as a reduction of the threads' partial results
    BY_WARP = "by_warp"  # by a warp, whose lanes divide the rows and the columns of two loops
    ATOMIC = "atomic"  # as one update that no other thread can interrupt


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Section(Stmt):
    """Marks a statement for a GPU. It means the same as its body, and `role` says how to run it.

    A role that is not a `Role` names an intrinsic, which a warp runs in place of the loops.
    """

    role: str
    body: Stmt

    @property
    def is_intrinsic(self) -> bool:
        """Whether the role is the name of an intrinsic."""
        return self.role not in tuple(Role)

    @property
    def takes_a_warp(self) -> bool:
        """Whether all the threads along threadIdx.x run it together."""
        return self.is_intrinsic or self.role == Role.BY_WARP

    def _print(self, printer: Printer) -> Iterator[str]:
        yield f"with {self.role}():"
        yield from _indented(self.body, printer)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Barrier(Stmt):
    """Waits for all threads of the block, and makes their stores visible to each other."""

    def _print(self, printer: Printer) -> Iterator[str]:
        yield "barrier()"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Instruction(Stmt):
    """Runs an instruction of a GPU, such as a load of matrices. The passes for GPUs make these.

    It gets the address of each of `places`, and writes only at the first.
    """

    name: str
    options: tuple[int, ...] = ()
    places: tuple[Load, ...] = ()
    values: tuple[Expr, ...] = ()

    def _print(self, printer: Printer) -> Iterator[str]:
        places, values = (", ".join(["{}"] * len(x)) for x in (self.places, self.values))
        template = f"instruction({self.name!r}, {list(self.options)}, [{places}], [{values}])"
        yield from printer.line(template, *self.places, *self.values)


@dataclass(frozen=True, slots=True, eq=False)
class Allocation:
    """Allocates `buffer`, uninitialized, in a slot of the workspace or by default on the stack."""

    buffer: Buffer
    slot: int | None = None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Block(Stmt):
    """Runs `body` in order. The allocations last until it ends."""

    body: tuple[Stmt, ...]
    allocations: tuple[Allocation, ...] = ()

    def _print(self, printer: Printer) -> Iterator[str]:
        for allocation in self.allocations:
            buffer = allocation.buffer
            verb = "registers" if buffer.is_accumulator else buffer.memory.value
            name, shape = printer.name(buffer), printer.shape(buffer.type, buffer.extents)
            slot = "" if allocation.slot is None else f", slot{allocation.slot}"
            options = f", stages={buffer.stages}" * (buffer.stages > 1)
            options += ", swizzled=True" * buffer.is_swizzled
            yield f"{name} = {verb}({shape}{slot}{options})"
        for position, child in enumerate(self.body, 1):
            # An allocation lasts to the end of the suite that it is in.
            if isinstance(child, Block) and position < len(self.body):
                yield "with block():"
                yield from _indented(child, printer)
            else:
                yield from child._print(printer)


NOTHING = Block(())


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """A part of the workspace, a call's memory for temporaries. Shared unless `per_thread`."""

    bytes: Expr
    per_thread: bool


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Function:
    """A kernel. Callers pass `params`, then `sizes`, then `constants`."""

    name: str
    params: tuple[Buffer | Var, ...]
    outputs: tuple[Buffer, ...]  # the params that it writes
    body: Stmt
    constants: tuple[Buffer, ...] = ()  # computed at build time
    requires: tuple[Expr, ...] = ()  # conditions on scalars, checked before anything is written
    workspace: tuple[Slot, ...] = ()

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The params that are not scalars."""
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The variables in the buffers' extents that are not params, in order of first use."""
        found = (var for b in self.buffers for n in b.extents for var in sorted_variables(n))
        listed = set(self.params)
        return tuple(var for var in dict.fromkeys(found) if var not in listed)

    def __repr__(self) -> str:
        return "\n".join(self._print(Printer()))

    def _repr_html_(self) -> str:
        return html.code(repr(self))

    def _print(self, printer: Printer) -> Iterator[str]:
        params = [self._declare(x, printer) for x in (*self.params, *self.constants)]
        if self.sizes:
            params += ["*", *(self._declare(size, printer) for size in self.sizes)]
        yield f"def {Names()(self, self.name)}({', '.join(params)}):"
        head = [text for test in self.requires for text in printer.line("assert {}", test)]
        for position, slot in enumerate(self.workspace):
            each = ", per_thread=True" * slot.per_thread
            head += printer.line(f"slot{position} = workspace({{}}{each})", slot.bytes)
        yield from (f"    {text}" for text in head)
        yield from _indented(self.body, printer)

    def _declare(self, param: Buffer | Var, printer: Printer) -> str:
        if isinstance(param, Var):
            return f"{printer.name(param)}: {param.type}"
        role = "out" if param in self.outputs else "const" * (param in self.constants)
        shape = printer.shape(param.type, param.extents)
        return f"{printer.name(param)}: {f'{role}({shape})' if role else shape}"


def _indented(stmt: Stmt, printer: Printer) -> Iterator[str]:
    return (f"    {line}" for line in list(stmt._print(printer)) or ["pass"])


def block(statements: Iterable[Stmt], allocations: Iterable[Allocation] = ()) -> Stmt:
    """Returns the statements as one. Nested blocks that allocate nothing are flattened."""
    flat: list[Stmt] = []
    for statement in statements:
        if isinstance(statement, Block) and not statement.allocations:
            flat += statement.body
        else:
            flat.append(statement)
    allocations = tuple(allocations)
    if not flat:
        return NOTHING
    return flat[0] if len(flat) == 1 and not allocations else Block(tuple(flat), allocations)


def branch(condition: Expr, then: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    """Returns an `If`, or just one branch if the condition is constant or the two are the same."""
    if condition is TRUE or then is otherwise:
        return then
    return otherwise if condition is FALSE else If(condition, then, otherwise)


def section(role: str, body: Stmt) -> Stmt:
    """Returns a `Section`, or nothing if the body is empty."""
    return NOTHING if body is NOTHING else Section(role, body)

"""Turns the steps of a graph into the statements of a sequence, and finds each value a home.

A value whose size is known when its graph or region starts lies in that one's arena. Any other gets
a block of its own, just before the step that writes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from typing import TypeAlias

from loopwright.codegen.llvm.sequence import (
    Address,
    Allocate,
    Block,
    Branch,
    Call,
    Cell,
    Copy,
    Move,
    Read,
    Release,
    Repeat,
    Require,
    Statement,
    Write,
)
from loopwright.driver.sequences import constant_buffer
from loopwright.dtypes import BOOL, FLOAT64, INDEX
from loopwright.graph.compile import memory
from loopwright.graph.compile.kernels import KernelCompiler, Use
from loopwright.graph.compile.planning import ControlTask, ExecutionPlan, KernelTask, NativeStep
from loopwright.graph.compile.programs import title
from loopwright.graph.control import Cond, Loop
from loopwright.graph.ir.inputs import size_sources
from loopwright.graph.ir.node import CONSTANT, Array, Node, Type, type_of
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.profile import KernelInfo
from loopwright.graph.runtime.segments import CompiledKernel
from loopwright.ir import Buffer, arith
from loopwright.ir.expr import Expr, Var, index
from loopwright.ir.size_expressions import magnitude, to_expr
from loopwright.ir.sizes import Condition, Dim, Size, Symbol, symbols_in
from loopwright.runtime.signature import Status

Home: TypeAlias = Address | Block
"""Where a value is. A block is allocated by the step that writes it."""

_MOST_BYTES = 2.0**50  # of one value, so that no sum of sizes overflows
_FOREVER = index(2**63 - 1)


class Linker:
    """Collects what the regions of one segment share: kernels, constants and messages."""

    def __init__(self, kernels: KernelCompiler, advance: Callable[[], None]) -> None:
        self._kernels, self._advance = kernels, advance
        self.callees: list[CompiledKernel] = []
        self.infos: list[KernelInfo] = []
        self.constants: dict[Buffer, Array] = {}
        self.checks: dict[str, None] = {}
        self.conditions: dict[str, None] = {}
        self._buffers: dict[int, Buffer] = {}

    def compile(self, uses: Sequence[Use]) -> None:
        with closing(self._kernels.compile(uses)) as finished:
            for _ in finished:
                self._advance()

    def callee(self, task: KernelTask, overwrites: int | None) -> int:
        compiled = self._kernels.compiled(task, overwrites)
        self.callees.append(compiled)
        self.infos.append(
            KernelInfo(title(task.group), task.definition.program.key, compiled.is_tuned)
        )
        if checks := compiled.signature.checks:
            self.checks |= dict.fromkeys(task.checks or checks)
        return len(self.callees) - 1

    def constant(self, array: Array) -> Address:
        if id(array) not in self._buffers:
            self._buffers[id(array)] = buffer = constant_buffer(array)
            self.constants[buffer] = array
        return Address(self._buffers[id(array)])


class Sequencer:
    """Writes the statements of one graph or region, given the homes of its inputs and outputs."""

    def __init__(
        self,
        linker: Linker,
        homes: dict[Hashable, Home],
        sizes: dict[Symbol, Expr],
        requirements: Sequence[Condition],
    ) -> None:
        self._linker, self._homes, self._unchecked = linker, homes, list(requirements)
        self.sizes = sizes
        self.memory: tuple[Dim, Dim] = 0, 0  # the arena's bytes, and the most that are live at once
        self._body: list[Statement] = []
        self._bounded: set[Dim] = set()

    def statements(
        self, steps: Sequence[NativeStep], owned: Mapping[Node, Node]
    ) -> list[Statement]:
        """Returns the statements. After them, `sizes` also has those that the steps found.

        `owned` is as for `Liveness`. An output that ends up over an input has that one's home.
        """
        liveness = memory.Liveness(steps, self._homes, owned)
        known = {key: x for key, x in liveness.lifetimes.items() if self._knows(x.bytes)}
        self._check_sizes()
        for lifetime in known.values():
            self._bound(lifetime.bytes)
        arena, block = memory.plan(known), Block()
        self.memory = arena.bytes, arena.peak
        self._homes |= {key: Address(block, self._expr(n)) for key, n in arena.offsets.items()}
        dying: dict[int, list[Block]] = {len(steps) - 1: [block] if known else []}
        for key, lifetime in liveness.lifetimes.items():
            if key not in known:
                self._homes[key] = own = Block()
                dying.setdefault(lifetime.last, []).append(own)
        self._homes |= {node: self._homes[key] for node, key in liveness.reused.items()}
        self._body += [Allocate(block, self._expr(arena.bytes))] if known else []
        kernels = ((n, x) for n, x in enumerate(steps) if isinstance(x, KernelTask))
        self._linker.compile([(x, liveness.overwrites[n]) for n, x in kernels])
        for n, step in enumerate(steps):
            if isinstance(step, KernelTask):
                self._kernel(step, liveness.results[n], liveness.overwrites[n])
            else:
                self._control(step, [self._homes[key] for key in liveness.results[n]])
            self._body += map(Release, dying.get(n, ()))
        return self._body

    def _kernel(self, task: KernelTask, keys: Sequence[Hashable], overwrites: int | None) -> None:
        homes, callee = [self._homes[x] for x in keys], self._linker.callee(task, overwrites)
        definition, pairs = task.definition, zip(homes, task.result_types, strict=True)
        arguments = [self._address(x.node).plus(x.offset) for x in definition.arguments]
        arguments += (self._written(*x) for x in pairs if overwrites is None)
        shapes = [
            *(x.node.shape for x in definition.arguments),
            *(x.shape for x in task.result_types),
        ]
        read = self._linker.callees[callee].signature.sizes
        sizes = [definition.sizes[x] for x in definition.program.args if isinstance(x, Var)]
        sizes += (shapes[x.param][x.dimension] for x in read)
        self._body.append(Call(callee, [*arguments, *map(self._expr, sizes)]))

    def _control(self, task: ControlTask, homes: Sequence[Home]) -> None:
        call, operands = task.call, task.group.outputs[0].operands
        if isinstance(call, Cond):
            self._branch(task, operands, homes)
        elif isinstance(call, Loop):
            self._loop(task, call, operands, homes)
        else:
            size = self._define(call.defines[0], self._address(operands[0]))
            self._linker.conditions[f"0 <= {call.defines[0]}"] = None
            self._body.append(Require(size >= 0, Status.BAD_SIZE))
            self._written(homes[0], call.types[0])
        self._check_sizes()

    def _branch(self, task: ControlTask, operands: Sequence[Node], homes: Sequence[Home]) -> None:
        types, test = task.call.types, Var(BOOL, "test")
        self._body.append(Read(test, self._address(operands[0])))
        inputs, cells = list(map(self._address, operands[1:])), _cells(task.call.defines, types)
        arms = [
            self._region(x, inputs, list(homes), self._inner(task), cells) for x in task.regions
        ]
        self._body.append(Branch(test, *arms))
        for symbol, (cell, _, _) in cells.items():
            self._define(symbol, cell)

    def _loop(
        self, task: ControlTask, call: Loop, operands: Sequence[Node], homes: Sequence[Home]
    ) -> None:
        """Each step writes the next state over the current one, or into blocks that replace it."""
        (plan,), (state, scanned, invariants), n = task.regions, call.parts(operands), call.carried
        now, following = [Block() for _ in state], [Block() for _ in state]
        for block, x in zip(now, state, strict=True):
            self._copy(block, self._address(x), type_of(x))
        cells, sizes, head = _cells(call.defines, call.types), self._inner(task), list[Statement]()
        for cell, position, d in cells.values():
            self._body.append(Write(cell, self._expr(state[position].shape[d])))
            symbol = list(plan.graph.inputs.values())[position].shape[d].atom
            sizes[symbol] = var = Var(INDEX, symbol.name)
            head.append(Read(var, cell))

        count, step = _FOREVER if call.count is None else self._expr(call.steps), Var(INDEX, "step")
        row = count - 1 - step if call.reverse else step

        def row_of(start: Address, whole: Type) -> Address:
            return start.plus(row * self._expr(_bytes(Type(whole.shape[1:], whole.dtype))))

        inputs = [*map(Address, now), *(row_of(self._address(x), type_of(x)) for x in scanned)]
        inputs += map(self._address, invariants)
        stacks = zip(homes[n:], call.types[n:], strict=True)
        outputs: list[Home] = [*following, *(row_of(self._written(*x), x[1]) for x in stacks)]
        body = [*head, *self._region(plan, inputs, outputs, sizes, cells, n)]
        for old, new in (x for x in zip(now, outputs, strict=False) if isinstance(x[1], Block)):
            body += Release(old), Move(old, new)  # type: ignore[arg-type]
        self._body.append(Repeat(step, count, now[0] if call.count is None else None, body))
        for symbol, (cell, _, _) in cells.items():
            self._define(symbol, cell)
        for home, block, own in zip(homes, now, call.types, strict=False):
            self._copy(home, Address(block), own)
        self._body += map(Release, now)

    def _region(
        self,
        plan: ExecutionPlan,
        inputs: Sequence[Address],
        outputs: list[Home],
        sizes: dict[Symbol, Expr],
        cells: Mapping[Symbol, tuple[Address, int, int]],
        carried: int = 0,
    ) -> list[Statement]:
        """Returns a region's statements, which end by writing its outputs' extents to `cells`.

        Each of the `carried` first outputs may overwrite its input, whose home `outputs` then gets.
        """
        results = list(plan.graph.outputs.values())
        nodes = [*plan.graph.inputs.values(), *map(storage, results)]
        homes: dict[Hashable, Home] = dict(zip(nodes, [*inputs, *outputs], strict=True))
        inner = Sequencer(self._linker, homes, sizes, plan.requirements)
        written = nodes[len(inputs) :]
        body = inner.statements(plan.steps, dict(zip(nodes, written[:carried], strict=False)))
        outputs[:] = (homes[x] for x in written)
        return body + [Write(x, inner._expr(results[n].shape[d])) for x, n, d in cells.values()]

    def _inner(self, task: ControlTask) -> dict[Symbol, Expr]:
        return {symbol: self._expr(value) for symbol, value in task.call.sizes}

    def _define(self, symbol: Symbol, source: Address) -> Expr:
        """Reads a size that a step has found. If an input gave it already, the two must agree."""
        self._body.append(Read(var := Var(INDEX, symbol.name), source))
        if self.sizes.setdefault(symbol, var) is not var:
            self._body.append(Require(self.sizes[symbol].equal(var), Status.BAD_SIZE))
        return var

    def _check_sizes(self) -> None:
        """Tests each requirement as soon as all of its symbols have values."""
        due = [x for x in self._unchecked if self._knows(x)]
        self._unchecked = [x for x in self._unchecked if not self._knows(x)]
        for condition in due:
            a, b = map(self._expr, condition.sides())
            self._linker.conditions[str(condition)] = None
            self._body.append(
                Require(a.equal(b) if condition.is_equality else a <= b, Status.BAD_SIZE)
            )

    def _bound(self, size: Dim) -> None:
        if isinstance(size, Size) and size not in self._bounded:
            self._bounded.add(size)
            fits = magnitude(size, self.sizes) < arith.const(_MOST_BYTES, FLOAT64)
            self._body.append(Require(fits, Status.OUT_OF_MEMORY))

    def _copy(self, home: Home, source: Address, type: Type) -> None:
        self._body.append(Copy(self._written(home, type), source, self._expr(_bytes(type))))

    def _written(self, home: Home, type: Type) -> Address:
        """Returns the address at which to write a value, after allocating it if need be."""
        if isinstance(home, Block):
            self._bound(_bytes(type))
            self._body.append(Allocate(home, self._expr(_bytes(type))))
        return _start(home)

    def _address(self, node: Node) -> Address:
        if (source := storage(node)).primitive is CONSTANT:
            return self._linker.constant(source.params["array"])
        return _start(self._homes[source])

    def _knows(self, value: Dim | Condition) -> bool:
        return all(x in self.sizes for x in symbols_in(value))

    def _expr(self, size: Dim) -> Expr:
        return to_expr(size, self.sizes)


def _start(home: Home) -> Address:
    return Address(home) if isinstance(home, Block) else home


def _bytes(type: Type) -> Dim:
    return math.prod(type.shape) * type.dtype.itemsize


def _cells(
    symbols: Sequence[Symbol], types: Sequence[Type]
) -> dict[Symbol, tuple[Address, int, int]]:
    """Returns a cell for each size that a call finds, with a (result, dimension) that has it."""
    sources = size_sources(types)
    return {x: (Address(Cell()), *sources[x]) for x in symbols}

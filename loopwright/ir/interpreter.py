"""Interprets loop IR one element at a time, to find the faults that native code would not report.

The faults are an access out of range, a read of uninitialized memory, an output left unwritten, and
a race between iterations of a parallel, vectorized or bound loop. Its arithmetic comes from
`evaluate`, so it does not share the simplifier's bugs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.ir.arith import ravel
from loopwright.ir.dag import postorder
from loopwright.ir.evaluate import Array, Meaning, meaning
from loopwright.ir.expr import Apply, Broadcast, Expr, Load, Op, Ramp, Select, Shuffle, Source, Var
from loopwright.ir.stmt import (
    Barrier,
    Block,
    For,
    Function,
    If,
    Instruction,
    Invoke,
    LoopKind,
    Role,
    Section,
    Stmt,
    Store,
)
from loopwright.ir.visit import is_check

_EAGER_OPERANDS: dict[type, int] = {Select: 1, Shuffle: 0}


class TooLongError(LoopwrightError):
    """The function takes more steps than the interpreter was allowed."""


def interpret(
    function: Function, values: Mapping[Source | Var, Any], steps: float = math.inf
) -> None:
    """Runs `function` on a value for each of its params, sizes and constants.

    Arrays must be contiguous, and outputs are written in place. The first fault is an error.
    """
    with np.errstate(all="ignore"):
        _Interpreter(function, values, steps).run()


@dataclass(eq=False)
class _Memory:
    shape: tuple[int, ...]
    data: dict[int, Any]  # the elements that have been written, by their offsets
    given: Array | None = None  # the elements of an input


@dataclass
class _ConcurrentLoop:
    """The race detector's record of one loop whose iterations may run at once.

    `touched` and `written` map each element to the first iteration that accessed or wrote it.
    """

    loop: For
    now: int = 0
    touched: dict[tuple[_Memory, int], int] = field(default_factory=dict)
    written: dict[tuple[_Memory, int], int] = field(default_factory=dict)


class _Interpreter:
    def __init__(
        self, function: Function, values: Mapping[Source | Var, Any], steps: float
    ) -> None:
        self._function, self._values, self._steps = function, values, steps
        self._scalars: dict[Expr, Any] = {}
        self._memory: dict[Source, _Memory] = {}
        for key, value in values.items():
            if isinstance(key, Var):
                self._scalars[key] = key.type.numpy.type(value)
            else:
                given = None if key in function.outputs else value.reshape(-1)
                self._memory[key] = _Memory(value.shape, {}, given)
        self._loops: list[Var] = []
        self._concurrent: list[_ConcurrentLoop] = []
        self._orders: dict[Expr, list[tuple[Expr, Meaning | None]]] = {}
        self._stmt = function.body
        self._is_combining = False

    def run(self) -> None:
        for condition in self._function.requires:
            if not self._evaluate(condition):
                raise LoopwrightError(f"an index is out of range, as `{condition}` does not hold.")
        self._do(self._function.body, None)
        for output in self._function.outputs:
            memory, flat = self._memory[output], self._values[output].reshape(-1)
            for offset in range(flat.size):
                if offset not in memory.data:
                    at = list(map(int, np.unravel_index(offset, memory.shape)))
                    raise LoopwrightError(f"{output.name}{at} is never written.")
                flat[offset] = memory.data[offset]

    def _do(self, stmt: Stmt, active: Sequence[int] | None) -> None:
        """Runs a statement. Under a vector condition, `active` lists the enabled lanes."""
        self._stmt = stmt
        match stmt:
            case Store(target, indices, value):
                stores = [
                    ([self._evaluate(i, lane) for i in indices], self._evaluate(value, lane))
                    for lane in _lanes(value, active)
                ]
                for point, element in stores:
                    memory, offset = self._access(target, point, is_write=True)
                    memory.data[offset] = element
            case Invoke():
                self._invoke(stmt)
            case For():
                self._loop(stmt, active)
            case If(condition, then, otherwise):
                tests = {x: bool(self._evaluate(condition, x)) for x in _lanes(condition, active)}
                for arm, outcome in ((then, True), (otherwise, False)):
                    if taking := [lane for lane, test in tests.items() if test is outcome]:
                        self._do(arm, taking if condition.type.lanes > 1 else active)
            case Section(role, body):
                self._is_combining = role == Role.ACROSS_THREADS
                around = self._concurrent
                self._concurrent = [] if role == Role.ATOMIC else around
                self._do(body, active)
                self._is_combining, self._concurrent = False, around
            case Barrier():
                self._fail("threads run one after another here, so they cannot meet at a barrier")
            case Instruction():
                self._fail("only a GPU can run its instructions")
            case Block(body, allocations):
                for buffer in (allocation.buffer for allocation in allocations):
                    shape = tuple(max(int(self._evaluate(n)), 0) for n in buffer.extents)
                    self._memory[buffer] = _Memory(shape, {})
                for child in body:
                    self._do(child, active)

    def _invoke(self, stmt: Invoke) -> None:
        """Runs a routine by its definition. A tile may not run past the end of its buffer."""
        arrays, places, shapes = [], [], []
        for n, (first, tile) in enumerate(zip(stmt.tiles, stmt.routine.tiles, strict=True)):
            shape = [max(int(self._evaluate(extent)), 0) for extent in tile.extents]
            shapes.append(shape)
            if (count := math.prod(shape)) > self._steps:
                raise TooLongError(f"{self._function.name} runs too long to interpret.")
            is_flat, extents = len(first.indices) == 1, first.source.extents
            start = int(
                self._evaluate(first.indices[0] if is_flat else ravel(first.indices, extents))
            )
            places.append([[start + x] for x in range(count)])
            self._steps -= count
            if n or stmt.routine.accumulates:
                values = [self._special(first, point, 0) for point in places[-1]]
                arrays.append(np.array(values, tile.type.numpy).reshape(shape))
        scalars = [self._evaluate(x) for x in stmt.args[len(places) :]]
        before = arrays.pop(0) if stmt.routine.accumulates else None
        result = stmt.routine.evaluate(shapes[0], before, [*arrays, *scalars])
        for point, element in zip(places[0], result.flat, strict=True):
            memory, offset = self._access(stmt.tiles[0].source, point, is_write=True)
            memory.data[offset] = element

    def _loop(self, loop: For, active: Sequence[int] | None) -> None:
        tracked, count = _ConcurrentLoop(loop), int(self._evaluate(loop.extent))
        around, loops = self._concurrent, self._loops
        self._loops = [*loops, loop.var]
        if loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED) and not self._is_combining:
            self._concurrent = [*around, tracked]
        for n in range(count):
            self._steps -= 1
            if self._steps < 0:
                raise TooLongError(f"{self._function.name} runs too long to interpret.")
            self._scalars[loop.var], tracked.now = np.int64(n), n
            self._do(loop.body, active)
        self._concurrent, self._loops = around, loops

    def _evaluate(self, root: Expr, lane: int = 0) -> Any:
        values = self._scalars.copy()
        pending = [iter(self._order(root))]
        while pending:
            for node, function in pending[-1]:
                if node in values:
                    continue
                if function is not None:
                    values[node] = function(*[values[x] for x in node.operands])[()]
                elif isinstance(node, Select):
                    arm = node.then if values[node.condition] else node.otherwise
                    if arm not in values:
                        pending.append(iter([*self._order(arm), (node, None)]))
                        break
                    values[node] = values[arm]
                elif isinstance(node, Shuffle):
                    side, inner = divmod(node.picks[lane], node.first.type.lanes)
                    values[node] = self._evaluate(node.operands[side], inner)
                else:
                    values[node] = self._special(node, [values[x] for x in node.operands], lane)
            else:
                pending.pop()
        return values[root]

    def _order(self, root: Expr) -> list[tuple[Expr, Meaning | None]]:
        """Returns the nodes in order of evaluation, without lazy ones such as select branches."""
        if root not in self._orders:
            order = postorder((root,), lambda x: x.operands[: _EAGER_OPERANDS.get(type(x))])
            self._orders[root] = [(x, None if _is_special(x) else meaning(x)) for x in order]
        return self._orders[root]

    def _special(self, node: Expr, operands: list[Any], lane: int) -> Any:
        match node:
            case Load(source):
                memory, offset = self._access(source, operands, is_write=False)
                return memory.data[offset] if memory.given is None else memory.given[offset]
            case Ramp(_, stride):
                return operands[0] + np.int64(lane * stride).astype(node.type.numpy)
            case Apply(Op.CHECKED) if not 0 <= operands[0] < operands[1]:
                self._fail(f"an index is out of range: {operands[0]} is not in [0, {operands[1]})")
        return operands[0]

    def _access(self, source: Source, point: list[Any], is_write: bool) -> tuple[_Memory, int]:
        """Checks one access, records it, and returns its memory and flat offset."""
        memory, offset, indices = self._memory[source], 0, list(map(int, point))
        verb = "writes" if is_write else "reads"
        limits = memory.shape if len(indices) == len(memory.shape) else (math.prod(memory.shape),)
        for index, limit in zip(indices, limits, strict=True):
            if not 0 <= index < limit:
                self._fail(f"it {verb} {source.name}{indices}, outside the shape {memory.shape}")
            offset = offset * limit + index
        if memory.given is None:
            if not is_write and offset not in memory.data:
                self._fail(f"it reads {source.name}{indices}, which nothing has written")
            place = (memory, offset)
            for tracked in self._concurrent:
                rival = (tracked.touched if is_write else tracked.written).get(place, tracked.now)
                if rival != tracked.now:
                    self._fail(
                        f"a race: it {verb} {source.name}{indices}, which iteration {rival} of the "
                        f"{tracked.loop.kind.value} loop {tracked.loop.var.name} also "
                        f"{'uses' if is_write else 'writes'}"
                    )
                tracked.touched.setdefault(place, tracked.now)
                if is_write:
                    tracked.written.setdefault(place, tracked.now)
        return memory, offset

    def _fail(self, fault: str) -> NoReturn:
        at = ", ".join(f"{var.name} = {self._scalars[var]}" for var in self._loops)
        text = str(self._stmt).splitlines()[-1 if isinstance(self._stmt, Store) else 0]
        lines = [f"{self._function.name}: {fault}.", f"In: {text}", at and f"At: {at}"]
        raise LoopwrightError("\n  ".join(filter(None, lines)))


def _lanes(expr: Expr, active: Sequence[int] | None) -> Sequence[int]:
    return range(expr.type.lanes) if active is None or expr.type.lanes == 1 else active


def _is_special(node: Expr) -> bool:
    return is_check(node) or isinstance(node, Var | Load | Select | Shuffle | Ramp | Broadcast)

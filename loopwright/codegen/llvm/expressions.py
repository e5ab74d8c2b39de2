"""Emits expressions as LLVM IR, sharing and hoisting subexpressions, and masking idle lanes."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from itertools import zip_longest

from loopwright import ir
from loopwright.codegen.llvm import arithmetic, externs, memory
from loopwright.codegen.llvm.builder import Builder, Value, constant, constants, i32, type_of
from loopwright.codegen.llvm.hoisting import Preheader, outermost
from loopwright.dtypes import BOOL, INT32
from loopwright.ir.dag import Recursion, postorder, run
from loopwright.ir.expr import ZERO, Expr, Op, Source, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.visit import is_check
from loopwright.runtime.signature import Status

_SCALARS = Source("any scalar", BOOL, ())  # a key under which to forget every scalar load at once
_NO_SOURCES = frozenset[Source]()
_LARGE_TILE = 10  # an accumulator of this many vectors leaves no register to spare


class Expressions:
    """Emits expressions into one function, given the value of each variable and buffer."""

    def __init__(
        self,
        builder: Builder,
        bound: Mapping[Source | ir.Var, Value],
        inputs: Set[Source] = frozenset(),
    ) -> None:
        self.b = builder
        self.inputs = inputs  # buffers that nothing writes during the call
        self.buffers = {x: value for x, value in bound.items() if not isinstance(x, ir.Var)}
        self.values: ChainMap[Expr, Value] = ChainMap()
        self.values.update((x, value) for x, value in bound.items() if isinstance(x, ir.Var))
        self._read: ChainMap[Expr, Value] = ChainMap()  # values that a store may invalidate
        self._sources: dict[Expr, set[Source]] = {}  # the buffers that each of those reads
        self._readers: dict[Source, list[Expr]] = defaultdict(list)
        self._updated: set[Expr] = set()  # the vectors of a large tile updated in this pass over it
        self._in_large_tile = False
        self.mask: Value | None = None  # the active lanes, or None for all
        self._may_be_empty = False  # whether the mask might have no lane in it
        self._preheaders: list[Preheader] = []  # of the enclosing loops
        self._certain = 0  # the first of those after which the current code is sure to run

    def emit(self, expr: Expr) -> Value:
        return run(self._emit(expr))

    def interleave(self, values: Sequence[Expr]) -> None:
        """Emits several values step by step. A CPU looks too little ahead to overlap long ones."""
        if len(values) > 1 and self.mask is None:
            for step in zip_longest(*map(_certain, values)):
                for node in step:
                    if node is not None:
                        self.emit(node)

    def store(self, element: ir.Load, value: Expr) -> None:
        # Each pass over a large tile reloads its scalars, as keeping them would spill the tile.
        self._in_large_tile = _updates_a_large_tile(element, value)
        if self._in_large_tile and element in self._updated:
            self._updated.clear()
            self.forget(_SCALARS)
        self._updated.update([element] * self._in_large_tile)
        at, stored = run(self._address(element)), self.emit(value)
        self._in_large_tile = False
        mask = self.mask if element.type.lanes > 1 else None
        if mask is not None and _is_in_registers(element):
            # A masked store would force the buffer into memory.
            stored, mask = self.b.select(mask, stored, memory.load(self.b, at, None, False)), None
        memory.store(self.b, at, stored, mask)
        self.forget(element.source)

    def forget(self, source: Source) -> None:
        """Drops the values that were read from `source`, which has been written."""
        for outdated in self._readers.pop(source, ()):
            for known in self._read.maps:
                known.pop(outdated, None)

    def forget_memory(self) -> None:
        self._updated.clear()
        for known in self._read.maps:
            known.clear()

    @contextmanager
    def region(self, mask: Value | None = None, may_be_empty: bool = False) -> Iterator[None]:
        """Opens a scope for code that does not always run, or runs only for the lanes in `mask`."""
        saved = self.values, self._read, self.mask, self._may_be_empty, self._certain
        self.values, self._read = self.values.new_child(), self._read.new_child()
        self._certain = len(self._preheaders)
        if mask is not None:
            self.mask, self._may_be_empty = mask, may_be_empty
        yield
        self.values, self._read, self.mask, self._may_be_empty, self._certain = saved

    @contextmanager
    def loop(self, loop: ir.For, begin: Value, end: Value) -> Iterator[None]:
        """Emits iterations [begin, end) of `loop` around the code written in the block."""
        self.forget_memory()
        is_entered = loop.kind is not ir.LoopKind.PARALLEL and (as_int(loop.extent) or 0) > 0
        certain = self._certain if is_entered else len(self._preheaders)
        with self.region(), self.b.loop(begin, end) as code:
            self._preheaders.append(Preheader(loop, code, self.values, certain))
            self.values, self._certain = self.values.new_child({loop.var: code.counter}), certain
            yield
            self._preheaders.pop()

    def active(self, condition: Value) -> Value:
        """Returns the mask of the lanes that are active and for which `condition` holds."""
        return condition if self.mask is None else self.b.binary("and", self.mask, condition)

    def _emit(self, node: Expr) -> Recursion[Value]:
        if isinstance(node, ir.Const):
            return constant(node.value, node.type)
        known = self._read if node.reads else self.values
        for level in known.maps:
            if node in level:
                return level[node]
        sources = self._sources_of(node) if node.reads else _NO_SOURCES
        first = self._first_preheader(node)
        if (n := outermost(node, self._preheaders, first, sources)) < len(self._preheaders):
            value: Value = yield self._hoisted(node, n)
        elif node.reads and node.type.lanes == 1 and self._may_be_empty:
            value = yield self._if_any_lane(node)
        else:
            value = yield self._node(node)
        known[node] = value
        for source in sources:
            self._readers[source].append(node)
        return value

    def _first_preheader(self, node: Expr) -> int:
        """Returns how far out `node` may move. A load must not run where it would not have."""
        is_stuck = self.mask is not None or self._in_large_tile
        return 0 if not node.reads else len(self._preheaders) if is_stuck else self._certain

    def _hoisted(self, node: Expr, position: int) -> Recursion[Value]:
        """Emits `node` in one of the preheaders."""
        b, inside, before = self.b, self._preheaders, self._preheaders[position]
        saved = b.cursor, self.values, self._read, self._certain
        b.cursor, self.values, self._read = before.code.preheader, before.values, before.read
        self._preheaders, self._certain = inside[:position], before.certain
        value: Value = yield self._emit(node)
        (b.cursor, self.values, self._read, self._certain), self._preheaders = saved, inside
        return value

    def _sources_of(self, root: Expr) -> Set[Source]:
        def unknown(node: Expr) -> Iterator[Expr]:
            return (x for x in node.operands if x.reads and x not in self._sources)

        for node in postorder((root,), unknown) if root not in self._sources else ():
            own: set[Source] = set()
            if isinstance(node, ir.Load) and node.source not in self.inputs:
                own.add(node.source)
            if isinstance(node, ir.Load) and node.type.lanes == 1:
                own.add(_SCALARS)
            self._sources[node] = own.union(*[self._sources[x] for x in node.operands if x.reads])
        return self._sources[root]

    def _node(self, node: Expr) -> Recursion[Value]:
        b = self.b
        match node:
            case ir.Broadcast(ir.Const(_, number)):
                return constant(number, node.type)
            case ir.Select():
                return (yield from self._select(node))
            case ir.Shuffle(first, second, picks):
                saved = self.mask, self._may_be_empty, self._read
                if self.mask is not None:  # what was read under it has lanes missing
                    self.mask, self._may_be_empty, self._read = None, False, ChainMap()
                sides = (yield self._emit(first)), (yield self._emit(second))
                self.mask, self._may_be_empty, self._read = saved
                return b.shuffle(*sides, picks)
            case ir.Load(source):
                is_masked = node.type.lanes > 1 and not _is_in_registers(node)
                at = yield self._address(node)
                if self._in_large_tile and node.type.lanes == 1 and node.type.is_float:
                    return memory.load_volatile(b, at)
                return memory.load(b, at, self.mask if is_masked else None, source in self.inputs)
        product, operands = _product_in(node), []
        for operand in product or node.operands:
            operands.append((yield self._emit(operand)))
        if product:
            return b.call(operands[0].type, "@llvm.fmuladd", *operands)
        return self._operation(node, operands)

    def _operation(self, node: Expr, operands: list[Value]) -> Value:
        """Emits a node that needs all its operands, given their values."""
        b, result = self.b, type_of(node.type)
        match node:
            case ir.Broadcast():
                return self._splat(operands[0], result)
            case ir.Ramp(_, stride, lanes):
                steps = constants([lane * stride for lane in range(lanes)], node.type)
                return b.binary("add", self._splat(operands[0], result), steps)
            case ir.Cast(dtype, value):
                return arithmetic.cast(b, operands[0], value.type, dtype)
            case ir.Bitcast():
                return b.convert("bitcast", operands[0], result)
            case ir.Call():
                return externs.call(b, node, operands, self.mask)
            case ir.Apply(Op.CHECKED):
                return self._check(node, *operands)
            case ir.Apply(op, (x, *_)):
                if op in (Op.FLOORDIV, Op.MOD) and x.type.is_signed:
                    divisor = node.operands[1]
                    n = as_int(divisor.value if isinstance(divisor, ir.Broadcast) else divisor) or 0
                    if 0 < n < 2**63:
                        return arithmetic.divide_by_constant(b, op, x.type, operands[0], n)
                return arithmetic.apply(b, op, x.type, operands)
        raise TypeError(type(node))

    def _check(self, node: Expr, index: Value, extent: Value) -> Value:
        negative = self.b.compare("icmp slt", index, constant(0, node.type))
        outside = self.b.binary("or", negative, self.b.compare("icmp sge", index, extent))
        failed = outside if node.type.lanes == 1 else self.b.any_lane(self.active(outside))
        self.b.return_if(failed, i32(Status.INDEX_OUT_OF_RANGE))
        return index

    def _select(self, node: ir.Select) -> Recursion[Value]:
        b = self.b
        condition = yield self._emit(node.condition)
        # What both branches need is emitted first, or nested selects would grow exponentially.
        needed = set(self._pending(node.then, certain=True))
        for shared in [x for x in self._pending(node.otherwise, certain=True) if x in needed]:
            yield self._emit(shared)
        arms = []
        if not any(map(_is_guarded, self._pending(node.then, node.otherwise, certain=False))):
            then = yield self._emit(node.then)
            return b.select(condition, then, (yield self._emit(node.otherwise)))
        if node.condition.type is not BOOL:
            negated = b.binary("xor", condition, constant(True, node.condition.type))
            for taken, arm in ((condition, node.then), (negated, node.otherwise)):
                with self.region(self.active(taken), may_be_empty=True):
                    arms.append((yield self._emit(arm)))
            return b.select(condition, *arms)
        yes, no, merge = b.labels("then", "else", "merge")
        b.branch(condition, yes, no)
        for label, arm in ((yes, node.then), (no, node.otherwise)):
            b.begin(label)
            with self.region():
                arms.append(((yield self._emit(arm)), b.jump(merge)))
        b.begin(merge)
        return b.phi(*arms)

    def _pending(self, *roots: Expr, certain: bool) -> Iterator[Expr]:
        """Yields the nodes that read memory and are not yet emitted. `certain` skips branches."""

        def is_new(node: Expr) -> bool:
            return node.reads and node not in self._read

        def parts(node: Expr) -> Iterator[Expr]:
            if certain and isinstance(node, ir.Shuffle):  # its operands are not under the mask
                return iter(())
            is_closed = certain and isinstance(node, ir.Select)
            return filter(is_new, node.operands[:1] if is_closed else node.operands)

        return postorder(filter(is_new, roots), parts)

    def _if_any_lane(self, node: Expr) -> Recursion[Value]:
        """Emits a scalar load that is skipped if no lane is active, as it may then be invalid."""
        assert self.mask is not None
        wanted, merge = self.b.labels("wanted", "merge")
        skipped = self.b.branch(self.b.any_lane(self.mask), wanted, merge)
        self.b.begin(wanted)
        with self.region(self.mask):
            loaded = ((yield self._node(node)), self.b.jump(merge))
        self.b.begin(merge)
        return self.b.phi(loaded, (constant(0, node.type), skipped))

    def _address(self, element: ir.Load) -> Recursion[memory.Address]:
        (offset,) = element.indices
        stride = offset.stride if isinstance(offset, ir.Ramp) else None
        first = offset.base if isinstance(offset, ir.Ramp) else offset
        buffer = self.buffers[element.source]
        if first.type.lanes > 1:  # gathers from several rows can then share their columns
            uniform, first = _uniform_part(first)
            row = yield self._emit(uniform)
            buffer = self.b.offset(buffer, memory.element_type(element.type), row)
        elif self._preheaders:
            before = self._preheaders[-1]
            if stream := before.stream(element.source, first, stride is not None):
                if stream not in before.pointers:
                    before.follow(self.b, stream, buffer, (yield self._emit(stream.start)))
                buffer, first = before.pointers[stream], index(Linear.of(first).constant)
        return memory.Address(buffer, (yield self._emit(first)), stride, element.type)

    def _splat(self, scalar: Value, vector: str) -> Value:
        one = self.b.value(vector, f"insertelement {vector} poison, {scalar}, i32 0")
        zeros = Value(one.lanes_of("i32"), "zeroinitializer")
        return self.b.value(vector, f"shufflevector {one}, {vector} poison, {zeros}")


def _certain(value: Expr) -> Iterator[Expr]:
    """Yields the parts of `value` that are computed for each of its lanes, operands first."""

    def operands(node: Expr) -> Sequence[Expr]:
        is_plain = isinstance(node, ir.Apply | ir.Cast)
        return (_product_in(node) or node.operands) if is_plain else ()

    return postorder((value,), operands)


def _uniform_part(offsets: Expr) -> tuple[Expr, Expr]:
    """Splits a vector of offsets into a scalar and a vector, which is int32 if it can be."""
    match offsets:
        case ir.Apply(Op.ADD, (ir.Broadcast(x), rest) | (rest, ir.Broadcast(x))):
            uniform, varying = _uniform_part(rest)
            return uniform + x, varying
        case ir.Cast(_, value) if value.type.scalar is INT32:
            return ZERO, value
    return ZERO, offsets


def _updates_a_large_tile(element: ir.Load, value: Expr) -> bool:
    if not _is_in_registers(element) or not any(x is element for x in value.operands):
        return False
    assert isinstance(element.source, ir.Buffer)
    return (as_int(element.source.size) or 0) >= _LARGE_TILE * element.type.lanes


def _is_guarded(node: Expr) -> bool:
    return isinstance(node, ir.Load | ir.Call) or is_check(node)


def _product_in(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Returns x, y and z if a float sum or difference can be written as `x * y + z`."""
    if not (isinstance(node, ir.Apply) and node.op in (Op.ADD, Op.SUB) and node.type.is_float):
        return None
    left, right = node.operands
    is_difference = node.op is Op.SUB
    if isinstance(right, ir.Apply) and right.op is Op.MUL:
        x, y = right.operands
        return ir.Apply(Op.NEG, (x,)) if is_difference else x, y, left
    if isinstance(left, ir.Apply) and left.op is Op.MUL:
        x, y = left.operands
        return x, y, ir.Apply(Op.NEG, (right,)) if is_difference else right
    return None


def _is_in_registers(element: ir.Load) -> bool:
    """Whether `element` is a vector of an accumulator at a constant offset that is in range."""
    match element:
        case ir.Load(ir.Buffer(is_accumulator=True) as buffer, (ir.Ramp(base, 1, lanes),)):
            first, size = as_int(base), as_int(buffer.size) or 0
            return first is not None and 0 <= first <= size - lanes
    return False

"""Prints expressions, statements and functions as text that reads like Python."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from loopwright.dtypes import BOOL, FLOAT32, INDEX
from loopwright.ir.expr import (
    COMPARISONS,
    Apply,
    Broadcast,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Ramp,
    Reduce,
    Select,
    Source,
    Var,
)
from loopwright.ir.stmt import NOTHING, Block, For, Function, If, Prefetch, Stmt, Store
from loopwright.ir.visit import Recursion, nodes, run

# Python's precedences, loosest first.
_SELECT, _OR, _AND, _NOT, _COMPARE, _BIT_OR, _BIT_XOR, _BIT_AND, _SUM, _TERM, _SIGN, _ATOM = range(
    12
)
_INFIX = {
    **dict.fromkeys(COMPARISONS, _COMPARE),
    **dict.fromkeys((Op.ADD, Op.SUB), _SUM),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.FLOORDIV, Op.MOD), _TERM),
    Op.OR: _BIT_OR,
    Op.XOR: _BIT_XOR,
    Op.AND: _BIT_AND,
}
_LOGICAL = {Op.OR: ("or", _OR), Op.AND: ("and", _AND)}
_WORTH_A_NAME = 24  # nodes in a repeated subexpression; naming it keeps a DAG's text linear


def show(node: Expr | Stmt | Function) -> str:
    printer = _Printer()
    if isinstance(node, Expr):
        return printer.expr(node)
    return "\n".join(printer.function(node) if isinstance(node, Function) else printer.stmt(node))


class Names:
    """Gives each object its own name, as near to the one it asks for as Python allows."""

    def __init__(self, reserved: Sequence[str] = ()) -> None:
        self._given: dict[object, str] = {}
        self._taken = Counter(reserved)

    def __call__(self, owner: object, wanted: str) -> str:
        if owner not in self._given:
            name = base = ".".join(map(_identifier, wanted.split(".")))
            while self._taken[name]:
                name = f"{base}_{self._taken[base]}"
                self._taken[base] += 1
            self._taken[name] = 1
            self._given[owner] = name
        return self._given[owner]


def _identifier(text: str) -> str:
    text = re.sub(r"\W", "_", text)
    return text if text.isidentifier() and not keyword.iskeyword(text) else f"_{text}"


class _Printer:
    def __init__(self) -> None:
        self._names = Names()
        self._repeated: set[Expr] = set()
        self._named: dict[Expr, str] = {}

    def name(self, owner: Var | Source | Function) -> str:
        return self._names(owner, owner.name)

    def function(self, function: Function) -> Iterator[str]:
        params = [self.param(param, function) for param in (*function.params, *function.constants)]
        yield f"def {self.name(function)}({', '.join(params)}):"
        for condition in function.requires:
            yield f"    assert {self.expr(condition)}"
        for position, slot in enumerate(function.workspace):
            each = ", per_thread=True" * slot.per_thread
            yield f"    slot{position} = workspace({self.expr(slot.bytes)}{each})"
        yield from self.indented(function.body)

    def param(self, param: Source | Var, function: Function) -> str:
        if isinstance(param, Var):
            return f"{self.name(param)}: {param.type}"
        role = "out" if param in function.outputs else "const" * (param in function.constants)
        shape = self.shape(param)
        return f"{self.name(param)}: {f'{role}({shape})' if role else shape}"

    def shape(self, source: Source) -> str:
        return f"{source.type}[{', '.join(map(self.expr, source.extents)) or '()'}]"

    def indented(self, stmt: Stmt) -> Iterator[str]:
        return (f"    {line}" for line in (["pass"] if stmt is NOTHING else self.stmt(stmt)))

    def stmt(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Store(target, indices, value):
                yield f"{self.expr(Load(target, indices))} = {self.expr(value)}"
            case Prefetch(target, indices):
                yield f"prefetch({self.expr(Load(target, indices))})"
            case For(var, extent, kind, body):
                yield f"for {self.name(var)} in {kind.value}({self.expr(extent)}):"
                yield from self.indented(body)
            case If(condition, then, otherwise):
                yield f"if {self.expr(condition)}:"
                yield from self.indented(then)
                if otherwise is not NOTHING:
                    yield "else:"
                    yield from self.indented(otherwise)
            case Block(body, allocations):
                for allocation in allocations:
                    buffer = allocation.buffer
                    verb = "registers" if buffer.is_accumulator else "allocate"
                    slot = "" if allocation.slot is None else f", slot{allocation.slot}"
                    yield f"{self.name(buffer)} = {verb}({self.shape(buffer)}{slot})"
                for child in body:
                    yield from self.stmt(child)

    def expr(self, root: Expr) -> str:
        uses: Counter[Expr] = Counter()
        sizes: dict[Expr, int] = {}
        for node in nodes(root):
            uses.update(node.operands)
            sizes[node] = min(1 + sum(sizes[x] for x in node.operands), _WORTH_A_NAME)
        self._repeated = {x for x, count in uses.items() if count > 1 and sizes[x] == _WORTH_A_NAME}
        self._named = {}
        return run(self.operand(root, _SELECT))

    def operand(self, node: Expr, context: int) -> Recursion[str]:
        """The text of `node`, in parentheses if it binds less tightly than `context`."""
        if node in self._named:
            return self._named[node]
        text, precedence = yield self.bare(node)
        if node in self._repeated:
            self._named[node] = self._names(node, "t")
            return f"({self._named[node]} := {text})"
        return f"({text})" if precedence < context else f"{text}"

    def listed(self, operands: Sequence[Expr]) -> Recursion[str]:
        texts = []
        for operand in operands:
            texts.append((yield self.operand(operand, _SELECT)))
        return ", ".join(texts)

    def bare(self, node: Expr) -> Recursion[tuple[str, int]]:
        match node:
            case Var():
                return self.name(node), _ATOM
            case Const():
                text = _literal(node)
                return text, _SIGN if text.startswith("-") else _ATOM
            case Apply(op, (a, b)) if op in _INFIX:
                symbol, level = op.value, _INFIX[op]
                if a.type is BOOL:
                    symbol, level = _LOGICAL.get(op, (symbol, level))
                left = yield self.operand(a, level + (level == _COMPARE))
                return f"{left} {symbol} {(yield self.operand(b, level + 1))}", level
            case Apply(Op.NOT, (a,)) if a.type is BOOL:
                return f"not {(yield self.operand(a, _NOT))}", _NOT
            case Apply(Op.NEG | Op.NOT as op, (a,)):
                return f"{'-' if op is Op.NEG else '~'}{(yield self.operand(a, _ATOM))}", _SIGN
            case Select(condition, then, otherwise):
                test = yield self.operand(condition, _OR)
                yes = yield self.operand(then, _OR)
                return f"{yes} if {test} else {(yield self.operand(otherwise, _SELECT))}", _SELECT
            case Load(source, indices):
                return f"{self.name(source)}[{(yield self.listed(indices)) or '()'}]", _ATOM
        return (yield self.call(node)), _ATOM

    def call(self, node: Expr) -> Recursion[str]:
        if isinstance(node, Reduce):
            text = yield self.listed(node.values)
            for axis, begin, extent in zip(node.axes, node.begins, node.extents, strict=True):
                ends = yield self.listed([begin, begin + extent])
                text += f" for {self.name(axis)} in range({ends})"
            return f"{node.combiner.name}({text}){f'[{node.index}]' * (len(node.values) > 1)}"
        operands = yield self.listed(node.operands)
        match node:
            case Apply(op):
                return f"{op.value}({operands})"
            case Cast(dtype):
                return f"{dtype.name}({operands})"
            case Ramp(_, stride, lanes):
                return f"ramp({operands}, {stride}, {lanes})"
            case Broadcast(_, lanes):
                return f"broadcast({operands}, {lanes})"
        raise TypeError(type(node))


def _literal(const: Const) -> str:
    """Bare numbers are indices and float32, as in `te`. Other types are spelled out."""
    text = str(const.type.numpy.type(const.value) if const.type.is_float else const.value)
    return text if const.type in (BOOL, INDEX, FLOAT32) else f"{const.type}({text})"

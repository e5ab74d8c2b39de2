"""Prints expressions, statements and functions as text that reads like Python, and parses back."""

from __future__ import annotations

import keyword
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from loopwright.dtypes import BOOL, FLOAT32, INDEX
from loopwright.ir.expr import (
    COMPARISONS,
    Apply,
    Bitcast,
    Broadcast,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Ramp,
    Reduce,
    Select,
    Shuffle,
    Source,
    Var,
)
from loopwright.ir.stmt import (
    NOTHING,
    Barrier,
    Block,
    For,
    Function,
    If,
    Prefetch,
    Section,
    Stmt,
    Store,
)
from loopwright.ir.tensor import Compute, Operation, Scan, Scatter
from loopwright.ir.visit import Recursion, nodes, run, substitute

# Python's precedences, loosest first.
_SELECT, _OR, _AND, _NOT, _COMPARE, _BIT_OR, _BIT_XOR, _BIT_AND = range(8)
_SHIFT, _SUM, _TERM, _SIGN, _ATOM = range(8, 13)
_INFIX = {
    **dict.fromkeys(COMPARISONS, _COMPARE),
    **dict.fromkeys((Op.ADD, Op.SUB), _SUM),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.FLOORDIV, Op.MOD), _TERM),
    **dict.fromkeys((Op.SHL, Op.SHR), _SHIFT),
    Op.OR: _BIT_OR,
    Op.XOR: _BIT_XOR,
    Op.AND: _BIT_AND,
}
_LOGICAL = {Op.OR: ("or", _OR), Op.AND: ("and", _AND)}
_WORTH_A_NAME = 24  # nodes in a repeated subexpression; naming it keeps a DAG's text linear
_DEEPEST = 50  # a subexpression that deep is named too, as Python's parser has its limits


def show(node: Expr | Stmt | Function) -> str:
    """The text of an expression, a statement or a function."""
    printer = _Printer()
    if isinstance(node, Expr):
        return "; ".join(printer.line("{}", node))
    return "\n".join(printer.function(node) if isinstance(node, Function) else printer.stmt(node))


def show_definition(op: Operation) -> str:
    """What an operation computes, with a line for each output."""
    printer, lines = _Printer(), list[str]()
    for n, tensor in enumerate(op.outputs):
        if isinstance(op, Compute):
            lines += printer.line("{} = {}", Load(tensor, op.axis), op.body[n])
        elif isinstance(op, Scatter):
            element = Load(tensor, op.body[1:])
            value = substitute(op.combined, {op.old: element, op.new: op.body[0]})
            lines += printer.line("{} = {}", element, value)
        elif isinstance(op, Scan):
            lines += [f"{printer.name(tensor)}[t] = {printer.name(op.updates[n])}[t]"]
        else:
            lines += [f"{printer.name(tensor)}: {printer.shape(tensor)}"]
    return "\n".join(lines)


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
    normal = unicodedata.normalize("NFKC", text)  # as Python reads it
    text = "".join(c if c.isalnum() and f"_{c}".isidentifier() else "_" for c in normal)
    return text if text.isidentifier() and not keyword.iskeyword(text) else f"_{text}"


class _Printer:
    def __init__(self) -> None:
        self._names = Names(reserved=("inf", "nan"))
        self._named: dict[Expr, str] = {}

    def name(self, owner: Var | Source | Function) -> str:
        return self._names(owner, owner.name)

    def function(self, function: Function) -> Iterator[str]:
        params = [self.param(param, function) for param in (*function.params, *function.constants)]
        if function.sizes:
            params += ["*", *(self.param(size, function) for size in function.sizes)]
        yield f"def {Names()(function, function.name)}({', '.join(params)}):"
        head = [text for test in function.requires for text in self.line("assert {}", test)]
        for position, slot in enumerate(function.workspace):
            each = ", per_thread=True" * slot.per_thread
            head += self.line(f"slot{position} = workspace({{}}{each})", slot.bytes)
        yield from (f"    {text}" for text in head)
        yield from self.indented(function.body)

    def param(self, param: Source | Var, function: Function) -> str:
        if isinstance(param, Var):
            return f"{self.name(param)}: {param.type}"
        role = "out" if param in function.outputs else "const" * (param in function.constants)
        shape = self.shape(param)
        return f"{self.name(param)}: {f'{role}({shape})' if role else shape}"

    def shape(self, source: Source) -> str:
        self._named = {}
        return f"{source.type}[{run(self.listed(source.extents)) or '()'}]"

    def indented(self, stmt: Stmt) -> Iterator[str]:
        return (f"    {line}" for line in list(self.stmt(stmt)) or ["pass"])

    def stmt(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Store(target, indices, value):
                yield from self.line("{} = {}", Load(target, indices), value)
            case Prefetch(target, indices):
                yield from self.line("prefetch({})", Load(target, indices))
            case For(var, extent, kind, body):
                yield from self.line(f"for {self.name(var)} in {kind.value}({{}}):", extent)
                yield from self.indented(body)
            case If(condition, then, otherwise):
                yield from self.line("if {}:", condition)
                yield from self.indented(then)
                if otherwise is not NOTHING:
                    yield "else:"
                    yield from self.indented(otherwise)
            case Section(role, body):
                yield f"with {role}():"
                yield from self.indented(body)
            case Barrier():
                yield "barrier()"
            case Block(body, allocations):
                for allocation in allocations:
                    buffer = allocation.buffer
                    verb = "registers" if buffer.is_accumulator else buffer.memory.value
                    slot = "" if allocation.slot is None else f", slot{allocation.slot}"
                    yield f"{self.name(buffer)} = {verb}({self.shape(buffer)}{slot})"
                for position, child in enumerate(body, 1):
                    # An allocation lasts to the end of the suite that it is in.
                    if isinstance(child, Block) and position < len(body):
                        yield "with block():"
                        yield from self.indented(child)
                    else:
                        yield from self.stmt(child)

    def line(self, template: str, *roots: Expr) -> list[str]:
        """`template` filled with `roots`, after lines that name their repeated or deep parts.

        A name is only an abbreviation: its expression is evaluated where the name is used.
        """
        ordered = list(nodes(*roots))
        uses = Counter(operand for node in ordered for operand in node.operands)
        sizes: dict[Expr, int] = {}
        depths: dict[Expr, int] = {}
        lines, self._named = [], {}
        for node in ordered:
            sizes[node] = 1 + sum(sizes[x] for x in node.operands)
            depths[node] = 1 + max((depths[x] for x in node.operands), default=0)
            is_repeated = uses[node] > 1 and sizes[node] >= _WORTH_A_NAME
            if (is_repeated or depths[node] > _DEEPEST) and node not in set(roots):
                text = run(self.operand(node, _SELECT))
                self._named[node] = self._names(node, "t")
                lines.append(f"{self._named[node]} = {text}")
                sizes[node] = depths[node] = 1
        return [*lines, template.format(*(run(self.operand(x, _SELECT)) for x in roots))]

    def operand(self, node: Expr, context: int) -> Recursion[str]:
        """The text of `node`, in parentheses if it binds less tightly than `context`."""
        if node in self._named:
            return self._named[node]
        text, precedence = yield self.bare(node)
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
            case Apply(Op.NEG | Op.NOT as op, (a,)) if op is Op.NOT or not isinstance(a, Const):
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
            for axis, begin, extent in node.ranges:
                ends = yield self.listed([begin, begin + extent])
                text += f" for {self.name(axis)} in range({ends})"
            return f"{node.combiner.name}({text}){f'[{node.index}]' * (len(node.values) > 1)}"
        operands = yield self.listed(node.operands)
        match node:
            case Apply(op):
                return f"{op.value}({operands})"
            case Cast(dtype, Const() as value):
                return f"{dtype.name}({_literal(value, is_spelled=True)})"
            case Bitcast(dtype):
                return f"bitcast({dtype.name}, {operands})"
            case Call(dtype, function, library):
                parts = (dtype.name, repr(function), operands, library and f"library={library!r}")
                return f"extern({', '.join(filter(None, parts))})"
            case Cast(dtype):
                return f"{dtype.name}({operands})"
            case Ramp(_, stride, lanes):
                return f"ramp({operands}, {stride}, {lanes})"
            case Shuffle(_, _, picks):
                return f"shuffle({operands}, {', '.join(map(str, picks))})"
            case Broadcast(_, lanes):
                return f"broadcast({operands}, {lanes})"
        raise TypeError(type(node))


def _literal(const: Const, is_spelled: bool = False) -> str:
    """Bare numbers are indices and float32, as in `te`. Other types are spelled out."""
    text = str(const.type.numpy.type(const.value) if const.type.is_float else const.value)
    is_bare = const.type in (BOOL, INDEX, FLOAT32) and not is_spelled
    return text if is_bare else f"{const.type}({text})"

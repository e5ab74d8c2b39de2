"""Writes expressions as CUDA C. Long or repeated parts become temporaries before the statement.

An index is an `int` wherever its range is known to fit, as 64-bit arithmetic is slow on a GPU.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwright import ir
from loopwright.codegen.cuda.spelling import Identifiers, literal, type_of
from loopwright.dtypes import BFLOAT16, BOOL, FLOAT32, INDEX, INT32, DType
from loopwright.ir.dag import Recursion, run
from loopwright.ir.expr import COMPARISONS, Expr, Op, as_int
from loopwright.ir.functions import FUNCTIONS
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.visit import nodes, unconditional

FAILED = "lw_failed"  # the kernel's parameter through which it reports a failed check

# C's precedences, loosest first. The bitwise operators always get parentheses.
_SELECT, _BITS, _OR, _AND, _COMPARE, _SUM, _TERM, _SIGN, _ATOM = range(9)
_INFIX = {
    **dict.fromkeys((Op.ADD, Op.SUB), _SUM),
    **dict.fromkeys((Op.MUL, Op.DIV), _TERM),
    **dict.fromkeys(COMPARISONS, _COMPARE),
}
_WORTH_A_NAME, _LONGEST = 24, 400  # a repeated part, or any part, that is longer gets a name


class Text(NamedTuple):
    code: str
    precedence: int = _ATOM
    is_narrow: bool = False  # an index whose type is int

    def within(self, context: int) -> str:
        return f"({self.code})" if self.precedence < context else self.code


def fits_int(index: Expr, scope: Scope) -> bool:
    return max(map(abs, scope.rough_bounds(Linear.of(index)))) < 2**31 - 1


class Expressions:
    """Writes the `roots` of one statement. `lines` gets the temporaries that must precede it."""

    def __init__(
        self,
        roots: Sequence[Expr],
        variables: Mapping[ir.Var, Text],
        names: Identifiers,
        scope: Scope,
    ) -> None:
        self.lines: list[str] = []
        self._variables, self._names, self._scope = variables, names, scope
        self._uses = Counter([*roots, *(x for node in nodes(*roots) for x in node.operands)])
        self._known: ChainMap[Expr, Text] = ChainMap()

    def __call__(self, root: Expr) -> str:
        return run(self._text(root)).code

    def _text(self, node: Expr) -> Recursion[Text]:
        if node not in self._known:
            text: Text = yield self._bare(node)
            is_repeated = self._uses[node] > 1 and node.operands
            if len(text.code) > (_WORTH_A_NAME if is_repeated else _LONGEST):
                name = self._names(object(), "t")
                self.lines.append(f"const {_type(node, text.is_narrow)} {name} = {text.code};")
                text = Text(name, _ATOM, text.is_narrow)
            self._known[node] = text
        return self._known[node]

    def _bare(self, node: Expr) -> Recursion[Text]:
        match node:
            case ir.Select(ir.Apply(Op.LT, (x, ir.Const(_, -126))), ir.Const(_, 0), power) if (
                x.type is FLOAT32 and power is ir.Apply(Op.EXP2, (x,))
            ):
                return _call("lw_exp2_flushed", [(yield self._text(x))])
            case ir.Select():
                return (yield from self._select(node))
            case ir.Apply(Op.ROUNDED, (ir.Apply(Op.MUL, operands),)):
                pass
            case _:
                operands = node.operands
        parts: list[Text] = []
        for operand in operands:
            parts.append((yield self._text(operand)))
        match node:
            case ir.Var():
                return self._variables[node]
            case ir.Const(dtype, value):
                is_narrow = dtype is INDEX and abs(value) < 2**31
                code = literal(value, INT32 if is_narrow else dtype)
                return Text(code, _SIGN if code[0] in "-(" else _ATOM, is_narrow)
            case ir.Load(source):
                return Text(f"{self._names(source, source.name)}[{parts[0].code}]")
            case ir.Cast(dtype, operand):
                return _cast(parts[0], operand.type, dtype)
            case ir.Bitcast(dtype):
                return _call(f"lw_bitcast<{type_of(dtype)}>", parts)
            case ir.Call(_, function):
                return _call(function, parts)
            case ir.Apply(op) if node.type is INDEX:
                return self._on_indices(node, *parts)
            case ir.Apply(op):
                return _on_data(op, operands, parts)
        raise TypeError(type(node))

    def _on_indices(self, node: ir.Apply, a: Text, b: Text) -> Text:
        op, is_narrow = node.op, a.is_narrow and b.is_narrow and fits_int(node, self._scope)
        if op is Op.CHECKED:
            return _call("lw_checked", [a, b, Text(FAILED)])
        x, y = node.operands
        is_natural = (as_int(y) or 0) > 0 and self._scope.rough_bounds(Linear.of(x))[0] >= 0
        if not is_narrow and a.is_narrow and b.is_narrow:
            a = Text(f"(long long){a.within(_SIGN)}", _SIGN)
        if op in (Op.FLOORDIV, Op.MOD) and is_natural:
            text = _infix(op.value[0], _TERM, a, b)
        elif op in (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR):
            text = _infix(op.value, _INFIX.get(op, _BITS), a, b)
        else:
            text = _call(f"lw_{op.name.lower()}{'<long long>' * (not is_narrow)}", [a, b])
        return text._replace(is_narrow=is_narrow)

    def _select(self, node: ir.Select) -> Recursion[Text]:
        condition: Text = yield self._text(node.condition)
        # What both branches need is written first, or nested selects would grow exponentially.
        needed = set(unconditional(node.then))
        for shared in [x for x in unconditional(node.otherwise) if x in needed]:
            yield self._text(shared)
        outside, arms = (self.lines, self._known), []
        for arm in (node.then, node.otherwise):
            self.lines, self._known = [], outside[1].new_child()
            arms.append(((yield self._text(arm)), self.lines))
        self.lines, self._known = outside
        (then, first), (otherwise, second) = arms
        is_narrow = then.is_narrow and otherwise.is_narrow
        if not (first or second):
            code = f"{condition.within(_OR)} ? {then.within(_OR)} : {otherwise.code}"
            return Text(code, _SELECT, is_narrow)
        name = self._names(object(), "t")
        self.lines += [f"{_type(node, is_narrow)} {name};", f"if ({condition.code}) {{"]
        self.lines += [*indented([*first, f"{name} = {then.code};"]), "} else {"]
        self.lines += [*indented([*second, f"{name} = {otherwise.code};"]), "}"]
        return Text(name, _ATOM, is_narrow)


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _type(node: Expr, is_narrow: bool) -> str:
    return "int" if is_narrow else type_of(node.type)


def _call(function: str, parts: Sequence[Text]) -> Text:
    return Text(f"{function}({', '.join(part.code for part in parts)})")


def _infix(symbol: str, level: int, a: Text, b: Text) -> Text:
    left = {_BITS: _SIGN, _COMPARE: _SUM, _OR: _OR}.get(level, level)
    return Text(f"{a.within(left)} {symbol} {b.within(max(left, level + 1))}", level)


def _converted(text: Text, dtype: DType) -> Text:
    return Text(f"({type_of(dtype)}){text.within(_SIGN)}", _SIGN)


def _on_data(op: Op, operands: Sequence[Expr], parts: Sequence[Text]) -> Text:
    dtype, a, b = operands[0].type, parts[0], parts[-1]
    wraps = dtype.kind == "uint" and dtype.bits >= 32
    if op in COMPARISONS or (op in _INFIX and (dtype.is_float or wraps)):
        return _infix(op.value, _INFIX[op], a, b)
    if dtype is BOOL and op is Op.NOT:
        return Text(f"!{a.within(_SIGN)}", _SIGN)
    if dtype is BOOL and op is Op.XOR:
        return _infix("!=", _COMPARE, a, b)
    if dtype is BOOL and not operands[1].reads:  # short-circuiting could skip an index check
        return _infix(op.value * 2, _AND if op is Op.AND else _OR, a, b)
    if op in (Op.AND, Op.OR, Op.XOR, Op.NOT):
        text = Text(f"~{a.within(_SIGN)}", _SIGN) if op is Op.NOT else _infix(op.value, _BITS, a, b)
        return text if dtype.bits >= 32 else _converted(text, dtype)
    if not dtype.is_float or op in (Op.MIN, Op.MAX):
        return _call(f"lw_{op.name.lower()}", parts)
    if op is Op.NEG:
        return Text(f"-{a.within(_ATOM)}", _SIGN)
    if op is Op.ROUNDED:
        return _call("__fmul_rn" if dtype is FLOAT32 else "__dmul_rn", parts) if parts[1:] else a
    return _call(FUNCTIONS[op].c + "f" * (dtype is FLOAT32), parts)


def _cast(value: Text, source: DType, target: DType) -> Text:
    """Writes a cast. After `legalize_fp16`, a 16-bit float converts only to or from float32."""
    if source.is_half:
        return _call("__bfloat162float" if source is BFLOAT16 else "__half2float", [value])
    if target.is_half:
        return _call("__float2bfloat16_rn" if target is BFLOAT16 else "__float2half_rn", [value])
    if source.is_float and not target.is_float and target is not BOOL:
        return _call("lw_saturate", [value, *(Text(literal(x, target)) for x in target.limits)])
    if target is INDEX and (source is INT32 or source.bits < 32):
        return (value if source is INT32 else _converted(value, INT32))._replace(is_narrow=True)
    if value.is_narrow and target is INT32:
        return value._replace(is_narrow=False)
    return _converted(value, target)

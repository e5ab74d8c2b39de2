"""Parses the text that the printer writes back into loop IR. The text is never executed."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NoReturn

from loopwright import dtypes
from loopwright.dtypes import BOOL, FLOAT32, INDEX, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import (
    ZERO,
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
    Select,
    Shuffle,
    Var,
)
from loopwright.ir.stmt import (
    Allocation,
    Barrier,
    Buffer,
    CFunction,
    For,
    Function,
    If,
    Instruction,
    Invoke,
    LoopKind,
    Memory,
    OnBuffers,
    Prefetch,
    Routine,
    Slot,
    Stmt,
    Store,
    block,
    section,
)
from loopwright.ir.verify import is_c_name, is_well_typed, verify

# Python allows no dot in a name such as `i.outer`, so a middle dot replaces it while parsing.
_DOT = "\N{MIDDLE DOT}"
_STRING_OR_NAME = re.compile(r"""(['"])(?:\\.|(?!\1)[^\\\n])*\1|(?<![\w.])[^\W\d][\w.]*""")

_OPERATORS: dict[type, Op] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUB,
    ast.Mult: Op.MUL,
    ast.Div: Op.DIV,
    ast.FloorDiv: Op.FLOORDIV,
    ast.Mod: Op.MOD,
    ast.LShift: Op.SHL,
    ast.RShift: Op.SHR,
    **dict.fromkeys((ast.BitAnd, ast.And), Op.AND),
    **dict.fromkeys((ast.BitOr, ast.Or), Op.OR),
    ast.BitXor: Op.XOR,
    **dict.fromkeys((ast.Invert, ast.Not), Op.NOT),
    ast.USub: Op.NEG,
    **dict.fromkeys((ast.Lt, ast.Gt), Op.LT),
    **dict.fromkeys((ast.LtE, ast.GtE), Op.LE),
    ast.Eq: Op.EQ,
    ast.NotEq: Op.NE,
}
_FUNCTIONS = {op.value: op for op in Op}
_LOOPS = {kind.value: kind for kind in LoopKind}
_MEMORIES = {"registers": Memory.PRIVATE} | {memory.value: memory for memory in Memory}
_BARE_TYPES = {bool: BOOL, int: INDEX, float: FLOAT32}


def parse(text: str, intrinsics: Sequence[Routine] | Mapping[str, Routine] = ()) -> Function:
    """Parses the printed form of a function.

    Text only names the `intrinsics` that it calls, so give those, as a list or as a dict by name.
    """
    routines = _by_name(intrinsics)
    if not isinstance(text, str):
        raise LoopwrightError(f"expected the text of a function, got {text!r}.")
    source = textwrap.dedent(re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")))
    source = _STRING_OR_NAME.sub(lambda m: m[0] if m[1] else m[0].replace(".", _DOT), source)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        if len(tree.body) != 1 or not isinstance(tree.body[0], ast.FunctionDef):
            raise LoopwrightError("it must be one function")
        function = _Parser(routines).function(tree.body[0])
        verify(function)
    except SyntaxError as error:
        raise LoopwrightError(f"cannot read the IR: line {error.lineno}: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise LoopwrightError("cannot read the IR: it nests too deeply.") from None
    except (LoopwrightError, ValueError) as error:
        raise LoopwrightError(f"cannot read the IR: {str(error).rstrip('.')}.") from None
    return function


def _by_name(given: Sequence[Routine] | Mapping[str, Routine]) -> Mapping[str, Routine]:
    listed = list(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(listed, list | tuple) or not all(
        getattr(x, "implementation", None) for x in listed
    ):
        raise LoopwrightError(f"intrinsics must be a list or a dict of CPU intrinsics: {given!r}.")
    named = given if isinstance(given, Mapping) else {x.name: x for x in listed}
    if len(named) < len(set(listed)):
        raise LoopwrightError("two intrinsics have one name. Give a dict, by their printed names.")
    return named


class _Parser:
    def __init__(self, routines: Mapping[str, Routine]) -> None:
        self._routines = routines
        self._scope: ChainMap[str, Expr | Buffer] = ChainMap()
        self._counters: dict[str, Var] = {}  # loops with one name share a variable, as in lowering
        self._buffers: dict[tuple[object, ...], Buffer] = {}
        self._slots: dict[str, Slot] = {}
        self._requires: list[Expr] = []

    def function(self, node: ast.FunctionDef) -> Function:
        given = node.args
        if given.posonlyargs or given.vararg or given.kwarg or given.defaults or node.returns:
            _refuse(node, "each parameter must be `name: type`")
        everything = [*given.args, *given.kwonlyargs]
        if len({arg.arg for arg in everything}) < len(everything):
            _refuse(node, "two parameters have one name")
        for arg in everything:
            if isinstance(arg.annotation, ast.Name):
                self._scope[arg.arg] = Var(_type(arg.annotation), _name(arg.arg))
        roles: dict[Buffer | Var, str] = {}
        for arg in given.args:
            match arg.annotation, self._scope.get(arg.arg):
                case _, Var() as scalar:
                    roles[scalar] = "in"
                case ast.Call(ast.Name("out" | "const" as role), [shape], []), _:
                    roles[self._buffer(arg.arg, shape)] = role
                case shape, _:
                    roles[self._buffer(arg.arg, shape or arg)] = "in"
        body = self._suite(node.body)
        buffers = [param for param in roles if isinstance(param, Buffer)]
        return Function(
            _name(node.name),
            tuple(param for param, role in roles.items() if role != "const"),
            tuple(buffer for buffer in buffers if roles[buffer] == "out"),
            body,
            tuple(buffer for buffer in buffers if roles[buffer] == "const"),
            tuple(self._requires),
            tuple(self._slots.values()),
        )

    def _buffer(self, name: str, shape: ast.AST, verb: str = "allocate", *layout: Any) -> Buffer:
        if not isinstance(shape, ast.Subscript):
            _refuse(shape, "expected a type and a shape, such as float32[4, n]")
        dtype, extents = _type(shape.value), self._indices(shape)
        fields: Any = (_name(name), dtype, extents, verb == "registers", _MEMORIES[verb], *layout)
        self._scope[name] = buffer = self._buffers.setdefault(fields, Buffer(*fields))
        return buffer

    def _suite(self, lines: Sequence[ast.stmt], **bound: Var) -> Stmt:
        """Parses an indented suite. An allocation that follows a statement opens a nested block."""
        self._scope = self._scope.new_child(dict(bound))
        blocks: list[tuple[list[Stmt], list[Allocation]]] = [([], [])]
        for line in lines:
            item = self._line(line)
            if isinstance(item, Allocation):
                blocks += [([], [])] if blocks[-1][0] else []
                blocks[-1][1].append(item)
            elif item is not None:
                blocks[-1][0].append(item)
        self._scope = self._scope.parents
        inner = block(())
        for body, allocations in reversed(blocks):
            inner = block([*body, inner], allocations)
        return inner

    def _line(self, line: ast.stmt) -> Stmt | Allocation | None:
        match line:
            case ast.Assign([ast.Name(name)], value):
                return self._definition(name, value)
            case ast.Assign([ast.Subscript() as place], value):
                element = self._element(place)
                return Store(element.source, element.indices, self._expr(value))
            case ast.Expr(ast.Call(ast.Name("prefetch"), [ast.Subscript() as place], [])):
                element = self._element(place)
                return Prefetch(element.source, element.indices)
            case ast.For(ast.Name(name), ast.Call(ast.Name(kind), [count], []), body, []):
                if (kind := _name(kind)) not in _LOOPS:
                    _refuse(line, f"a loop is one of {', '.join(_LOOPS)}")
                var = self._counters.setdefault(name, Var(INDEX, _name(name)))
                return For(var, self._expr(count), _LOOPS[kind], self._suite(body, **{name: var}))
            case ast.If(test, then, otherwise):
                return If(self._expr(test), self._suite(then), self._suite(otherwise))
            case ast.With([ast.withitem(ast.Call(ast.Name(role), [], []), None)], body):
                return self._suite(body) if role == "block" else section(role, self._suite(body))
            case ast.Expr(ast.Call(ast.Name("barrier"), [], [])):
                return Barrier()
            case ast.Expr(ast.Call(ast.Name("instruction"), [ast.Constant(str(name)), *args], [])):
                return self._instruction(line, name, args)
            case ast.Expr(ast.Call(ast.Name("extern"), [ast.Constant(str(name)), *args], options)):
                return self._extern(line, CFunction(name, _library(options)), args)
            case ast.Expr(ast.Call(ast.Name(name), [ast.Subscript(), *_] as args, [])):
                return self._intrinsic(line, name, args)
            case ast.Assert(test, None) if len(self._scope.maps) == 2:
                self._requires.append(self._expr(test))
            case ast.Pass():
                pass
            case _:
                _refuse(line, "this is not a statement of the IR")
        return None

    def _intrinsic(self, line: ast.stmt, name: str, args: Sequence[ast.expr]) -> Invoke:
        if (routine := self._routines.get(name)) is None:
            _refuse(line, f"if {_name(name)} is an intrinsic, pass it in intrinsics=[...]")
        if len(args) != len(routine.tiles):
            _refuse(line, f"{name} takes the first element of each of {len(routine.tiles)} tiles")
        return Invoke(routine, tuple(map(self._expr, args)))

    def _instruction(self, line: ast.stmt, name: str, args: Sequence[ast.expr]) -> Instruction:
        match args:
            case [ast.List(options), ast.List(places), ast.List(values)] if is_c_name(name):
                numbers = tuple(x for x in map(_number, options) if type(x) is int)
                elements = tuple(self._element(x) for x in places if isinstance(x, ast.Subscript))
                if (len(numbers), len(elements)) == (len(options), len(places)):
                    return Instruction(name, numbers, elements, tuple(map(self._expr, values)))
        _refuse(line, "an instruction takes a name, and lists of numbers, elements and values")

    def _extern(self, line: ast.stmt, code: CFunction, args: Sequence[ast.expr]) -> Invoke:
        values = tuple(map(self._expr, args))
        firsts = [x for x in values if isinstance(x, Load)]
        are_whole = all(i is ZERO for x in firsts for i in x.indices)
        scalars = values[len(firsts) :]
        are_plain = not any(x.reads or x.type.is_half or x.type.lanes > 1 for x in scalars)
        if not (firsts and are_whole and are_plain and is_c_name(code.name)):
            _refuse(line, "extern takes a C name, the first element of each buffer, then scalars")
        return Invoke(OnBuffers(code, tuple(x.source for x in firsts)), values)

    def _definition(self, name: str, value: ast.expr) -> Allocation | None:
        match value:
            case ast.Call(ast.Name(verb), [shape, *slot], options) if verb in _MEMORIES:
                buffer = self._buffer(name, shape, verb, *_layout(options))
                match slot:
                    case []:
                        return Allocation(buffer)
                    case [ast.Name(known)] if known in self._slots:
                        return Allocation(buffer, list(self._slots).index(known))
                _refuse(value, "expected a slot of the workspace")
            case ast.Call(ast.Name("workspace"), [size], options):
                if list(map(ast.unparse, options)) not in ([], ["per_thread=True"]):
                    _refuse(value, "the only option of a workspace is per_thread=True")
                self._slots[name] = Slot(self._expr(size), bool(options))
            case _:
                self._scope[name] = self._expr(value)
        return None

    def _indices(self, node: ast.Subscript) -> tuple[Expr, ...]:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return tuple(map(self._expr, parts))

    def _element(self, node: ast.Subscript) -> Load:
        buffer = self._scope.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if not isinstance(buffer, Buffer):
            _refuse(node.value, "there is no such buffer here")
        return Load(buffer, self._indices(node))

    def _expr(self, node: ast.expr) -> Expr:
        number = _number(node)
        expr = self._node(node) if number is None else _const(node, _BARE_TYPES[type(number)])
        if not is_well_typed(expr):
            types = ", ".join(str(operand.type) for operand in expr.operands)
            _refuse(node, f"it cannot take operands of type {types}")
        return expr

    def _node(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(name) if isinstance(known := self._scope.get(name), Expr):
                return known
            case ast.Name():
                _refuse(node, "there is no such variable here")
            case ast.Subscript():
                return self._element(node)
            case ast.IfExp(test, then, otherwise):
                return Select(*map(self._expr, (test, then, otherwise)))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return Apply(_OPERATORS[type(op)], (self._expr(operand),))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                a, b = (b, a) if isinstance(op, ast.Gt | ast.GtE) else (a, b)
                return Apply(_OPERATORS[type(op)], (self._expr(a), self._expr(b)))
            case ast.BoolOp(logic, values):
                return reduce(lambda *x: Apply(_OPERATORS[type(logic)], x), map(self._expr, values))
            case ast.Call(ast.Name("extern"), [dtype, ast.Constant(str(name)), *args], options):
                operands = tuple(map(self._expr, args))
                return Call(_type(dtype), name, _library(options), ()).with_operands(operands)
            case ast.Call(ast.Name(), [_, *_], []):
                return self._call(node)
        _refuse(node, "this is not an expression of the IR")

    def _call(self, node: ast.Call) -> Expr:
        match ast.unparse(node.func), node.args, list(map(_number, node.args[1:])):
            case "ramp", [base, *_], [int(stride), int(lanes)]:
                return Ramp(self._expr(base), stride, lanes)
            case "broadcast", [value, _], [int(lanes)]:
                return Broadcast(self._expr(value), lanes)
            case "shuffle", [a, b, *_], [_, *picks] if picks and {*map(type, picks)} == {int}:
                return Shuffle(self._expr(a), self._expr(b), tuple(int(x or 0) for x in picks))
            case "bitcast", [dtype, value], _:
                operand = self._expr(value)
                return Bitcast(_type(dtype).vector(operand.type.lanes), operand)
            case name, args, _ if name in _FUNCTIONS:
                return Apply(_FUNCTIONS[name], tuple(map(self._expr, args)))
            case _, [value], _ if _number(value) is not None:
                return _const(value, _type(node.func))
            case _, [value], _:
                operand = self._expr(value)
                return Cast(_type(node.func).vector(operand.type.lanes), operand)
        _refuse(node, "there is no such function")


def _number(node: ast.expr) -> bool | int | float | None:
    match node:
        case ast.Constant(bool() | int() | float() as value):
            return value
        case ast.Name("inf" | "nan" as name):
            return float(name)
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name() as operand):
            size = _number(operand)
            return None if size is None else -size
    return None


def _const(node: ast.expr, dtype: DType) -> Const:
    number = _number(node)
    assert number is not None
    if isinstance(number, float) and not dtype.is_float:
        _refuse(node, f"it is not a value of {dtype}")
    return arith.const(number, dtype)


def _type(node: ast.expr) -> DType:
    try:
        return INDEX if (name := ast.unparse(node)) == INDEX.name else dtypes.parse(name)
    except LoopwrightError:
        _refuse(node, "there is no such type or function")


def _library(options: Sequence[ast.keyword]) -> str:
    match options:
        case []:
            return ""
        case [ast.keyword("library", ast.Constant(str(path)))]:
            return path
    _refuse(options[0], "the only option of extern is library=")


def _layout(options: Sequence[ast.keyword]) -> tuple[int, bool]:
    """Returns a buffer's number of stages, and whether it is swizzled."""
    stages, is_swizzled = 1, False
    for option in options:
        match option:
            case ast.keyword("stages", ast.Constant(int(count))) if count > 1:
                stages = count
            case ast.keyword("swizzled", ast.Constant(True)):
                is_swizzled = True
            case _:
                _refuse(option, "the options of a buffer are stages=2 or more, and swizzled=True")
    return stages, is_swizzled


def _name(identifier: str) -> str:
    return identifier.replace(_DOT, ".")


def _refuse(node: ast.AST, reason: str) -> NoReturn:
    text = _name(ast.unparse(node)).splitlines()[0]
    raise LoopwrightError(f"line {getattr(node, 'lineno', 1)}: `{text[:80]}`: {reason}")

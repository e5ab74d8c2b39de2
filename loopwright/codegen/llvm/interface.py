"""Emits the ways into a library's kernels: the table that Python reads, and the C functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from loopwright import dtypes
from loopwright.codegen.llvm.builder import Builder, Value, i64, string, type_of
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.codegen.llvm.kernel import parameter_type
from loopwright.dtypes import FLOAT64, INT64, DType
from loopwright.ir.expr import Var
from loopwright.ir.stmt import Buffer, Function
from loopwright.passes import halves
from loopwright.runtime.signature import Signature, manifest

_SERVICES = ("loopwright_python", "loopwright_repeat")
RUNTIME_SYMBOLS = ("loopwright_init_context", *_SERVICES)

UNLOAD_SYMBOL = "loopwright_unload"
_SLOTS, _OPTION = Value("ptr", "%slots"), Value("i64", "%option")
_STREAM = 4  # its word in the context


@dataclass(frozen=True)
class Entry:
    """A compiled kernel, with the symbols that it and its constants are linked by."""

    function: Function
    signature: Signature
    symbol: str
    constants: tuple[str, ...]

    @property
    def arguments(self) -> tuple[Buffer | Var, ...]:
        return (*self.function.params, *self.function.sizes)


def emit_interface(entries: Sequence[Entry], table_symbol: str, with_c_functions: bool) -> str:
    """The module that defines the library's table, whose layout `runtime.library` describes."""
    parts = [f"declare void @{symbol}(...)" for symbol in _SERVICES]
    parts += ["declare void @loopwright_init_context(ptr, i64)"]
    parts += [string("manifest.text", manifest([entry.signature for entry in entries]))]
    table = ["manifest.text", *_SERVICES]
    for entry in entries:
        types = [*map(parameter_type, entry.arguments), *["ptr"] * (len(entry.constants) + 1)]
        parts += [f"declare hidden i32 @{entry.symbol}({', '.join(types)})"]
        parts += [f"@{symbol} = external constant i8" for symbol in entry.constants]
        parts += [_slot_call(entry), _extents(entry)]
        parts += [_c_function(entry)] if with_c_functions else []
        table += [f"{entry.symbol}.call", f"{entry.symbol}.extents"]
    pointers = ", ".join(f"ptr @{symbol}" for symbol in table)
    parts += [f"@{table_symbol} = constant [{len(table)} x ptr] [{pointers}]"]
    return "\n".join([*parts, _unload(entries, with_c_functions)])


def _unload(entries: Sequence[Entry], is_exported: bool) -> str:
    """Frees what the functions hold on a GPU. An exported library does so as it is unloaded."""
    if not (symbols := [f"@{x.symbol}.unload" for x in entries if x.signature.is_for_gpu]):
        return ""
    b = Builder(f"{'internal ' * is_exported}void @{UNLOAD_SYMBOL}", [])
    for symbol in symbols:
        b.call("void", symbol)
    b.do("ret void")
    lines = [*(f"declare hidden void {symbol}()" for symbol in symbols), b.text()]
    item = f"{{i32, ptr, ptr}} {{i32 65535, ptr @{UNLOAD_SYMBOL}, ptr null}}"
    destructors = f"@llvm.global_dtors = appending global [1 x {{i32, ptr, ptr}}] [{item}]"
    return "\n".join([*lines, destructors * is_exported])


def _slot_call(entry: Entry) -> str:
    b = Builder(f"internal i32 @{entry.symbol}.call", [_SLOTS, _OPTION])
    return _run(b, entry, [_from_slot(b, x, n) for n, x in enumerate(entry.arguments)], _OPTION)


def _c_function(entry: Entry) -> str:
    """C passes each scalar as its signature says, which for an index may be an int32."""
    names = [*(x.dtype for x in entry.signature.params), *["int64"] * len(entry.signature.sizes)]
    passed = [
        Var(dtypes.parse(name), x.name) if isinstance(x, Var) else x
        for x, name in zip(entry.arguments, names, strict=True)
    ]
    values = [Value(parameter_type(x), f"%arg{n}") for n, x in enumerate(passed)]
    stream = [Value("ptr", "%stream")] if entry.signature.is_for_gpu else []
    b = Builder(f"i32 @{entry.signature.name}", [*values, *stream])
    for n, (given, wanted) in enumerate(zip(passed, entry.arguments, strict=True)):
        values[n] = _converted(b, values[n], given.type, wanted.type)
    return _run(b, entry, values, stream[0] if stream else i64(0))


def _run(b: Builder, entry: Entry, arguments: Sequence[Value], option: Value) -> str:
    """`option` is the stream on a GPU, and else the number of threads."""
    context = b.alloca("[5 x i64]")
    if entry.signature.is_for_gpu:
        b.store_word(option, context, _STREAM)
    else:
        b.call("void", "@loopwright_init_context", context, option)
    constants = (Value("ptr", f"@{symbol}") for symbol in entry.constants)
    b.do(f"ret {b.call('i32', f'@{entry.symbol}', *arguments, *constants, context)}")
    return b.text()


def _extents(entry: Entry) -> str:
    out = Value("ptr", "%out")
    b = Builder(f"internal void @{entry.symbol}.extents", [_SLOTS, out])
    exprs = Expressions(b, frozenset())
    for position, argument in enumerate(entry.arguments):
        if isinstance(argument, Var):
            exprs.values[argument] = _from_slot(b, argument, position)
    extents = (extent for buffer in entry.function.buffers for extent in buffer.extents)
    for position, extent in enumerate(extents):
        b.store_word(exprs.emit(extent), out, position)
    b.do("ret void")
    return b.text()


def _from_slot(b: Builder, argument: Buffer | Var, position: int) -> Value:
    """A slot holds a pointer, an int64 or a float64."""
    if isinstance(argument, Buffer):
        return b.load_word("ptr", _SLOTS, position)
    held = FLOAT64 if argument.type.is_float else INT64
    return _converted(b, b.load_word(type_of(held), _SLOTS, position), held, argument.type)


def _converted(b: Builder, value: Value, source: DType, target: DType) -> Value:
    exprs, given = Expressions(b, frozenset()), Var(source, "given")
    exprs.values[given] = value
    return exprs.emit(halves.convert(given, target, native=()))

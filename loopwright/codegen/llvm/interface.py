"""Emits a library's entry points: the table that Python reads, and the exported C functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright import dtypes
from loopwright.codegen.export import cpu_dispatch
from loopwright.codegen.export.header import helper_names
from loopwright.codegen.export.resolver import FAILURE_SYMBOL
from loopwright.codegen.llvm.builder import Builder, Value, i32, i64, string, type_of
from loopwright.codegen.llvm.context import NULL, Context
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.dtypes import FLOAT64, INT64, DType
from loopwright.ir.expr import Var
from loopwright.ir.stmt import Function
from loopwright.passes.legalize_fp16 import convert
from loopwright.runtime.library import LIBRARY_SYMBOL, TABLES_SECTION
from loopwright.runtime.signature import Signature, Status, manifest

_SERVICES = ("loopwright_python", "loopwright_repeat")
RUNTIME_SYMBOLS = ("loopwright_init_context", *_SERVICES)
UNLOAD_SYMBOL = "loopwright_unload"
_SLOTS, _OPTION, _STREAM = Value("ptr", "%slots"), Value("i64", "%option"), Value("ptr", "%stream")


class Entry(NamedTuple):
    """What the entry points must know of a compiled kernel. It is plain data, with no loop IR."""

    signature: Signature
    symbol: str
    constants: tuple[str, ...]
    scalars: tuple[DType | None, ...]  # the type of each param and size, or None for an array
    extents: str  # LLVM IR for the function that gives every array's extents
    is_model: bool = False  # whether it is a sequence, with the functions of `shapes.py`

    @staticmethod
    def of(function: Function, signature: Signature, symbol: str) -> Entry:
        arguments = (*function.params, *function.sizes)
        scalars = tuple(x.type if isinstance(x, Var) else None for x in arguments)
        constants = tuple(f"{symbol}_data{n}" for n in range(len(function.constants)))
        return Entry(signature, symbol, constants, scalars, _extents(function, symbol))

    @property
    def has_helpers(self) -> bool:
        """Whether it is a model with symbolic sizes, whose export has `helper_names` too."""
        return self.is_model and (any(self.scalars) or bool(self.signature.allocated))


EntryVariants = Sequence[Entry]
"""The versions of one function: one for each CPU that the library can pick."""


def emit_interface(
    functions: Sequence[EntryVariants], is_exported: bool, resolves: bool, threads: int
) -> str:
    """Returns the LLVM module with the library's table, which `runtime/library.py` describes.

    `resolves` says that the export looks up external functions when it is loaded. Its C functions
    then fail unless all of those were found. `threads` is for a call that names no number, or is 0
    to leave that to the runtime.
    """
    parts = [f"declare void @{symbol}(...)" for symbol in _SERVICES]
    parts += ["declare void @loopwright_init_context(ptr, i64)"]
    parts += [string("manifest.text", manifest([first.signature for first, *_ in functions]))]
    table = ["manifest.text", *_SERVICES]
    for variants in functions:
        for entry in variants:
            types = [*map(_type, entry.scalars), *["ptr"] * (len(entry.constants) + 1)]
            parts += [f"declare hidden i32 @{entry.symbol}({', '.join(types)})"]
            parts += [f"@{symbol} = external constant i8" for symbol in entry.constants]
        parts += [_slot_call(variants, is_exported, threads), variants[0].extents]
        parts += [_c_function(variants, resolves, threads)] if is_exported else []
        if is_exported and variants[0].has_helpers:
            parts += [_shapes_function(variants), _call_function(variants, resolves, threads)]
        table += [f"{variants[0].symbol}.call", f"{variants[0].symbol}.extents"]
    pointers, linkage = ", ".join(f"ptr @{symbol}" for symbol in table), "private " * is_exported
    parts += [f"@{LIBRARY_SYMBOL} = {linkage}constant [{len(table)} x ptr] [{pointers}]"]
    if is_exported:
        parts += [
            f"declare hidden i32 @{cpu_dispatch.SYMBOL}()",
            f"@{FAILURE_SYMBOL} = external hidden global i8" * resolves,
            f'@listed = internal global ptr @{LIBRARY_SYMBOL}, section "{TABLES_SECTION}"',
            '@llvm.used = appending global [1 x ptr] [ptr @listed], section "llvm.metadata"',
        ]
    return "\n".join([*parts, _unload([first for first, *_ in functions], is_exported)])


def _unload(entries: Sequence[Entry], is_exported: bool) -> str:
    """Emits the function that frees the GPU's resources. In an export, it is a destructor."""
    if not (symbols := [f"@{x.symbol}.unload" for x in entries if x.signature.is_for_gpu]):
        return ""
    b = Builder(f"{'internal ' * is_exported}void @{UNLOAD_SYMBOL}", [])
    for symbol in symbols:
        b.call("void", symbol)
    lines = [*(f"declare hidden void {symbol}()" for symbol in symbols), b.finish()]
    item = f"{{i32, ptr, ptr}} {{i32 65535, ptr @{UNLOAD_SYMBOL}, ptr null}}"
    destructors = f"@llvm.global_dtors = appending global [1 x {{i32, ptr, ptr}}] [{item}]"
    return "\n".join([*lines, destructors * is_exported])


def _slot_call(variants: EntryVariants, is_exported: bool, threads: int) -> str:
    b = Builder(f"internal i32 @{variants[0].symbol}.call", [_SLOTS, _OPTION])
    values = [_from_slot(b, dtype, n) for n, dtype in enumerate(variants[0].scalars)]
    option = _OPTION
    if threads:
        option = b.select(b.compare("icmp eq", option, i64(0)), i64(threads), option)
    return _run(b, variants, values, option, is_exported)


def _c_function(variants: EntryVariants, resolves: bool, threads: int) -> str:
    """Emits the exported C function. It converts scalars, as C may pass an index as an int32."""
    signature, scalars = variants[0].signature, variants[0].scalars
    names = [*(x.dtype for x in signature.params), *["int64"] * len(signature.sizes)]
    passed = [dtype and dtypes.parse(name) for dtype, name in zip(scalars, names, strict=True)]
    values = [Value(_type(dtype), f"%arg{n}") for n, dtype in enumerate(passed)]
    b = Builder(f"i32 @{signature.name}", [*values, *[_STREAM] * signature.is_for_gpu])
    for n, (given, wanted) in enumerate(zip(passed, scalars, strict=True)):
        values[n] = _converted(b, values[n], given, wanted) if given and wanted else values[n]
    return _run_from_c(b, variants, values, resolves, threads)


def _call_function(variants: EntryVariants, resolves: bool, threads: int) -> str:
    """Emits the C function that takes a model's arrays in one list, and its sizes in another."""
    signature, arrays, sizes = variants[0].signature, Value("ptr", "%arrays"), Value("ptr", "%all")
    name = helper_names(signature.name).call
    b = Builder(f"i32 @{name}", [arrays, sizes, *[_STREAM] * signature.is_for_gpu])
    count = variants[0].scalars.count(None)  # a model's arrays come first
    values = [b.load_word("ptr", arrays, n) for n in range(count)]
    values += (b.load_word("i64", sizes, n) for n in range(len(variants[0].scalars) - count))
    return _run_from_c(b, variants, values, resolves, threads)


def _shapes_function(variants: EntryVariants) -> str:
    """Emits the C function that gives the shapes of a model's outputs."""
    signature, scalars = variants[0].signature, variants[0].scalars
    values = [Value("i64", f"%size{n}") for n, scalar in enumerate(scalars) if scalar]
    values += (Value("ptr", f"%shape{n}") for n in signature.results)
    types = ", ".join(x.type for x in values)
    declared = [f"declare hidden i32 @{x.symbol}.shapes({types})" for x in variants]
    b = Builder(f"i32 @{helper_names(signature.name).shapes}", values)
    defined = _dispatch(b, variants, lambda x: b.call("i32", f"@{x.symbol}.shapes", *values), True)
    return "\n".join([*declared, defined])


def _run_from_c(
    b: Builder, variants: EntryVariants, arguments: Sequence[Value], resolves: bool, threads: int
) -> str:
    signature = variants[0].signature
    for position, _ in signature.allocated:  # so that the caller may free it after an error too
        b.store_word(NULL, arguments[position], 0)
    if resolves:
        failure = b.value("i8", f"load i8, ptr @{FAILURE_SYMBOL}")
        has_failed = b.compare("icmp ne", failure, Value("i8", "0"))
        b.return_if(has_failed, i32(Status.MISSING_FUNCTION))
    option = _STREAM if signature.is_for_gpu else i64(threads)
    return _run(b, variants, arguments, option, is_exported=True)


def _run(
    b: Builder,
    variants: EntryVariants,
    arguments: Sequence[Value],
    option: Value,
    is_exported: bool,
) -> str:
    """Ends `b` by calling the best variant. `option` is the stream, or the number of threads."""
    context = b.alloca(f"[{len(Context)} x i64]")
    if variants[0].signature.is_for_gpu:
        b.store_word(option, context, Context.STREAM)
    else:
        b.call("void", "@loopwright_init_context", context, option)

    def call(entry: Entry) -> Value:
        constants = (Value("ptr", f"@{symbol}") for symbol in entry.constants)
        return b.call("i32", f"@{entry.symbol}", *arguments, *constants, context)

    return _dispatch(b, variants, call, is_exported)


def _dispatch(
    b: Builder, variants: EntryVariants, call: Callable[[Entry], Value], is_exported: bool
) -> str:
    """Ends `b` by returning the status of `call`, for the best variant that the CPU can run."""
    chosen = b.call("i32", f"@{cpu_dispatch.SYMBOL}") if is_exported else i32(0)
    for n, entry in enumerate(variants):
        run, other = b.labels("run", "other")
        b.branch(b.compare("icmp eq", chosen, i32(n)), run, other)
        b.begin(run)
        b.do(f"ret {call(entry)}")
        b.begin(other)
    return b.finish(i32(Status.UNSUPPORTED_CPU))


def _extents(function: Function, symbol: str) -> str:
    out = Value("ptr", "%out")
    b = Builder(f"internal void @{symbol}.extents", [_SLOTS, out])
    arguments = enumerate((*function.params, *function.sizes))
    exprs = Expressions(
        b, {x: _from_slot(b, x.type, n) for n, x in arguments if isinstance(x, Var)}
    )
    extents = (extent for buffer in function.buffers for extent in buffer.extents)
    for position, extent in enumerate(extents):
        b.store_word(exprs.emit(extent), out, position)
    return b.finish()


def _type(scalar: DType | None) -> str:
    return type_of(scalar) if scalar else "ptr"


def _from_slot(b: Builder, scalar: DType | None, position: int) -> Value:
    """Loads an argument from its slot, which holds a pointer, an int64 or a float64."""
    if scalar is None:
        return b.load_word("ptr", _SLOTS, position)
    held = FLOAT64 if scalar.is_float else INT64
    return _converted(b, b.load_word(type_of(held), _SLOTS, position), held, scalar)


def _converted(b: Builder, value: Value, source: DType, target: DType) -> Value:
    given = Var(source, "given")
    return Expressions(b, {given: value}).emit(convert(given, target, native=()))

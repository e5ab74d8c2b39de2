"""Emits the host side of a GPU function, as an LLVM kernel with the usual signature.

It defines four functions. `SYMBOL.launches` has the function's own loops and workspace, with a
launch in place of each kernel. `SYMBOL.queue` loads the device code and calls that, in a context
that a sequence shares with its callees. `SYMBOL` begins and ends such a context around it.
`SYMBOL.unload` frees what the function holds on the device.
"""

from __future__ import annotations

from itertools import accumulate
from operator import mul

from loopwright.codegen.cuda.driver import MAP_WORDS, WAIT, runtime_declarations
from loopwright.codegen.cuda.records import CONTEXT_TYPE, Context, State
from loopwright.codegen.cuda.source import DeviceSource
from loopwright.codegen.llvm.builder import Builder, Value, i32, i64, string
from loopwright.codegen.llvm.context import CONTEXT, OK
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.kernel import emit_kernel, parameters
from loopwright.codegen.llvm.sequence import SequencePlan, emit_sequence
from loopwright.codegen.llvm.shapes import call_check
from loopwright.ir.expr import Var, as_int
from loopwright.ir.stmt import Function, Section
from loopwright.passes.gpu.tile_copies import TensorMap

# From cuda.h, by the bytes of an element and of a row of a box.
_MAP_TYPES, _MAP_SWIZZLES = {1: 0, 2: 1, 4: 2, 8: 4}, {32: 1, 64: 2, 128: 3}


def emit_host(
    function: Function, entry: Entry, source: DeviceSource, plan: SequencePlan | None
) -> str:
    """Returns the host's LLVM module. With a `plan`, it calls other functions and has no kernels.

    It must be linked with the data `SYMBOL_cubin` and `SYMBOL_ptx`, and with the constants.
    """
    symbol, positions = entry.symbol, {section: n for n, section in enumerate(source.kernels)}

    def launch(exprs: Expressions, section: Section) -> Value:
        b, kernel = exprs.b, source.kernels[section]
        values = [exprs.emit(x) if isinstance(x, Var) else exprs.buffers[x] for x in kernel.params]
        values += [b.load_word("ptr", CONTEXT, Context.FLAG)] if kernel.checks else []
        count = len(values) + MAP_WORDS * len(kernel.maps)
        slots = b.alloca(words := f"[{count} x i64]")
        b.do(f"store {words} zeroinitializer, {slots}")  # launches are compared by whole words
        for n, value in enumerate(values):
            b.store_word(b.convert("zext", value, "i8") if value.type == "i1" else value, slots, n)
        for n, described in enumerate(kernel.maps):
            place = b.word(slots, len(values) + MAP_WORDS * n)
            _encode(b, described, exprs.buffers[described.source], place)
        grid = map(exprs.emit, kernel.launch.grid)
        sizes = map(i32, (*kernel.launch.block, kernel.dynamic_bytes))
        which, rest = i64(positions[section]), (slots, i64(count), _i1(kernel.checks))
        return b.call("i32", "@loopwright_cuda_launch", CONTEXT, which, *grid, *sizes, *rest)

    name = f"{symbol}.launches"
    if plan:
        queueing = [x._replace(symbol=f"{x.symbol}.queue") for x in plan.callees]
        launches = emit_sequence(function, name, plan._replace(callees=queueing), WAIT)
    else:
        launches = emit_kernel(function, name, launch)
    callees = dict.fromkeys(call.symbol for call in plan.callees) if plan else {}
    unload = Builder(f"hidden void @{symbol}.unload", [])
    unload.call("void", "@loopwright_cuda_unload", Value("ptr", "@program"))
    for callee in callees:
        unload.call("void", f"@{callee}.unload")
    declared = [runtime_declarations(), *(f"declare hidden void @{x}.unload()" for x in callees)]
    outer = _entry(function, symbol, is_sequence=plan is not None)
    defined = [_program(function, entry, source), outer, _queue(function, symbol, source), launches]
    return "\n".join([*declared, *defined, unload.finish()])


def _encode(b: Builder, described: TensorMap, array: Value, place: Value) -> None:
    def listed(type: str, numbers: list[int]) -> Value:
        items, whole = ", ".join(f"{type} {n}" for n in numbers), f"[{len(numbers)} x {type}]"
        b.do(f"store {whole} [{items}], {(pointer := b.alloca(whole))}")
        return pointer

    size, extents, box = described.source.type.bytes, described.extents, list(described.box)
    strides = [n * size for n in accumulate(extents[:-1], mul)]
    lists = map(listed, ("i64", "i64", "i32", "i32"), (extents, strides, box, [1] * len(box)))
    layout = i32(_MAP_TYPES[size]), i32(len(box)), array, *lists, i32(_MAP_SWIZZLES[box[0] * size])
    b.call("void", "@loopwright_cuda_describe", CONTEXT, place, *layout)


def _program(function: Function, entry: Entry, source: DeviceSource) -> str:
    """Returns the globals that describe the device code, laid out as `driver.Program` says."""
    symbol, constants, kernels = entry.symbol, entry.constants, source.kernels.values()
    sizes = (as_int(buffer.size * buffer.type.bytes) for buffer in function.constants)
    images = f"{symbol}_cubin", f"{symbol}_ptx"
    lines = [f"@{x} = external constant i8" for x in (*images, *constants)]
    lines += (string(f"name{n}", kernel.name) for n, kernel in enumerate(kernels))
    fields = ["ptr null", *(f"ptr @{image}" for image in images)]
    for name, pairs in (
        ("kernels", [(f"name{n}", kernel.dynamic_bytes) for n, kernel in enumerate(kernels)]),
        ("constants", list(zip(constants, sizes, strict=True))),
    ):
        items = ", ".join(f"{{ptr, i64}} {{ptr @{data}, i64 {size}}}" for data, size in pairs)
        lines.append(f"@{name} = private constant [{len(pairs)} x {{ptr, i64}}] [{items}]")
        fields += [f"i64 {len(pairs)}", f"ptr @{name}"]
    types = ", ".join(field.split()[0] for field in fields)
    return "\n".join([*lines, f"@program = internal global {{{types}}} {{{', '.join(fields)}}}"])


def _entry(function: Function, symbol: str, is_sequence: bool) -> str:
    given, outer = parameters(function), Value("ptr", "%outer")
    b = Builder(f"hidden i32 @{symbol}", [*given.values(), outer])
    if is_sequence:  # before anything is done on the device
        call_check(Expressions(b, given), function, symbol)
    context, stream = b.alloca(CONTEXT_TYPE), b.load_word("ptr", outer, Context.STREAM)
    b.call("void", "@loopwright_cuda_begin", context, stream)
    status = b.call("i32", f"@{symbol}.queue", *given.values(), context)
    return b.finish(b.call("i32", "@loopwright_cuda_end", context, status))


def _queue(function: Function, symbol: str, source: DeviceSource) -> str:
    given = parameters(function)
    b = Builder(f"hidden i32 @{symbol}.queue", [*given.values(), CONTEXT])
    exprs = Expressions(b, given)

    def runtime(type: str, name: str, *args: Value) -> Value:
        return b.call(type, f"@loopwright_cuda_{name}", CONTEXT, *args)

    runtime("void", "enter", Value("ptr", "@program"))
    status = b.load_word("i32", CONTEXT, Context.STATUS)
    b.return_if(b.compare("icmp ne", status, OK), status)
    passed, state = dict(given), b.load_word("ptr", CONTEXT, Context.STATE)
    for n, buffer in enumerate(function.constants, State.HANDLES + len(source.kernels)):
        passed[buffer] = b.load_word("ptr", state, n)
    to_restore = []
    for buffer in function.buffers:
        needs = (kernel.alignments.get(buffer, 0) for kernel in source.kernels.values())
        if alignment := max(needs, default=0):
            size = exprs.emit(buffer.size * buffer.type.bytes)
            passed[buffer] = runtime("ptr", "align", given[buffer], size, i64(alignment))
            to_restore.append(
                (given[buffer], passed[buffer], size, _i1(buffer in function.outputs))
            )
    if any(kernel.checks for kernel in source.kernels.values()):
        runtime("void", "need_flag")
    result = b.call("i32", f"@{symbol}.launches", *passed.values(), CONTEXT)
    for arguments in to_restore:
        runtime("void", "restore", *arguments)
    return b.finish(result)


def _i1(value: bool) -> Value:
    return Value("i1", str(int(value)))

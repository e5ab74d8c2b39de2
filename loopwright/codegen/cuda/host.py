"""Emits the CPU's side of a GPU function, with the signature and the context that any kernel has.

`symbol` sets up the device, and calls `symbol.launches`: the function's own loops and workspace,
from the LLVM back end, in which each kernel is a launch. `symbol.unload` frees the device again.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.codegen.cuda.driver import DECLARATIONS, Context, State, i32
from loopwright.codegen.cuda.source import DeviceSource
from loopwright.codegen.llvm.builder import Builder, Value, i64, string
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.codegen.llvm.kernel import emit_kernel, parameter_type
from loopwright.ir.expr import Var, as_int
from loopwright.ir.stmt import Buffer, Function, Section


def emit_host(
    function: Function, symbol: str, source: DeviceSource, constants: Sequence[str]
) -> str:
    """It refers to the data `symbol_cubin`, `symbol_ptx`, and the `constants`."""
    positions = {section: n for n, section in enumerate(source.kernels)}

    def launch(exprs: Expressions, section: Section, context: Value) -> Value:
        b, kernel = exprs.b, source.kernels[section]
        values = [exprs.emit(x) if isinstance(x, Var) else exprs.buffers[x] for x in kernel.params]
        values += [b.load_word("ptr", context, Context.FLAG)] if kernel.checks else []
        slots, pointers = (b.alloca(f"[{len(values)} x i64]") for _ in range(2))
        for n, value in enumerate(values):
            b.store_word(b.convert("zext", value, "i8") if value.type == "i1" else value, slots, n)
            b.store_word(b.offset(slots, "i64", i64(n)), pointers, n)
        grid, sizes = (
            map(exprs.emit, kernel.launch.grid),
            (*kernel.launch.block, kernel.dynamic_bytes),
        )
        which = i64(positions[section])
        return b.call(
            "i32", "@loopwright_cuda_launch", context, which, *grid, *map(i32, sizes), pointers
        )

    launches = emit_kernel(function, f"{symbol}.launches", launch)
    return around_launches(function, symbol, source, constants, launches)


def around_launches(
    function: Function,
    symbol: str,
    source: DeviceSource,
    constants: Sequence[str],
    launches: str,
    callees: Sequence[str] = (),
) -> str:
    """The module, given the text of `symbol.launches`. Its `callees` are unloaded with it."""
    unload = Builder(f"hidden void @{symbol}.unload", [])
    unload.call("void", "@loopwright_cuda_unload", Value("ptr", "@program"))
    for callee in callees:
        unload.call("void", f"@{callee}.unload")
    unload.do("ret void")
    declarations = [DECLARATIONS, *(f"declare hidden void @{x}.unload()" for x in callees)]
    program, entry = _program(function, symbol, source, constants), _entry(function, symbol, source)
    return "\n".join([*declarations, program, entry, launches, unload.text()])


def _program(
    function: Function, symbol: str, source: DeviceSource, constants: Sequence[str]
) -> str:
    """The description of the device code, as `driver.Program` lays it out."""
    kernels = source.kernels.values()
    sizes = (as_int(buffer.size * buffer.type.bytes) for buffer in function.constants)
    lines = [
        f"@{x} = external constant i8" for x in (f"{symbol}_cubin", f"{symbol}_ptx", *constants)
    ]
    lines += (string(f"name{n}", kernel.name) for n, kernel in enumerate(kernels))
    fields = ["ptr null", f"ptr @{symbol}_cubin", f"ptr @{symbol}_ptx"]
    for name, pairs in (
        ("kernels", [(f"name{n}", kernel.dynamic_bytes) for n, kernel in enumerate(kernels)]),
        ("constants", list(zip(constants, sizes, strict=True))),
    ):
        items = ", ".join(f"{{ptr, i64}} {{ptr @{data}, i64 {size}}}" for data, size in pairs)
        lines.append(f"@{name} = private constant [{len(pairs)} x {{ptr, i64}}] [{items}]")
        fields += [f"i64 {len(pairs)}", f"ptr @{name}"]
    types = ", ".join(field.split()[0] for field in fields)
    return "\n".join([*lines, f"@program = internal global {{{types}}} {{{', '.join(fields)}}}"])


def _entry(function: Function, symbol: str, source: DeviceSource) -> str:
    everything: list[Buffer | Var] = [*function.params, *function.sizes, *function.constants]
    given = {x: Value(parameter_type(x), f"%arg{n}") for n, x in enumerate(everything)}
    outer = Value("ptr", "%outer")
    b = Builder(f"hidden i32 @{symbol}", [*given.values(), outer])
    exprs, context = Expressions(b, frozenset()), b.alloca(f"[{max(Context) + 1} x i64]")
    exprs.values.update({x: value for x, value in given.items() if isinstance(x, Var)})

    def runtime(type: str, name: str, *args: Value) -> Value:
        return b.call(type, f"@loopwright_cuda_{name}", context, *args)

    def status() -> Value:
        return b.load_word("i32", context, Context.STATUS)

    runtime("void", "begin", Value("ptr", "@program"), b.load_word("ptr", outer, Context.STREAM))
    b.return_if(b.compare("icmp ne", status(), i32(0)), status())
    passed, state = dict(given), b.load_word("ptr", context, Context.STATE)
    for n, buffer in enumerate(function.constants, State.HANDLES + len(source.kernels)):
        passed[buffer] = b.load_word("ptr", state, n)
    to_restore = []
    for buffer in function.buffers:
        if alignment := max(
            (x.alignments.get(buffer, 0) for x in source.kernels.values()), default=0
        ):
            size = exprs.emit(buffer.size * buffer.type.bytes)
            is_output = Value("i1", str(int(buffer in function.outputs)))
            passed[buffer] = runtime("ptr", "align", given[buffer], size, i64(alignment), is_output)
            to_restore.append((given[buffer], passed[buffer], size, is_output))
    if any(kernel.checks for kernel in source.kernels.values()):
        runtime("void", "clear_flag")
    result = b.call("i32", f"@{symbol}.launches", *passed.values(), context)
    for arguments in to_restore:
        runtime("void", "restore", *arguments)
    b.do(f"ret {runtime('i32', 'end', result)}")
    return b.text()

"""Writes one kernel as a `__global__` function in CUDA C."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from loopwright.codegen.cuda.expressions import FAILED, Expressions, Text, fits_int, indented
from loopwright.codegen.cuda.spelling import Identifiers, type_of
from loopwright.ir import arith
from loopwright.ir.expr import Call, Expr, Load, Ramp, Source, Var, as_int, index
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import (
    NOTHING,
    Barrier,
    Block,
    Buffer,
    For,
    If,
    LoopKind,
    Memory,
    Section,
    Stmt,
    Store,
)
from loopwright.ir.visit import (
    accesses,
    all_nodes,
    allocated,
    is_check,
    sources_written,
    statements,
)
from loopwright.passes.gpu import wmma
from loopwright.passes.gpu.launches import Launch, label
from loopwright.passes.gpu.verify_lowered import shared_bytes
from loopwright.schedule.primitives import intrinsics
from loopwright.target.gpus import STATIC_SHARED_BYTES, WARP


@dataclass(frozen=True, eq=False)
class DeviceKernel:
    """The CUDA C of one kernel, and what the host must know to launch it."""

    name: str
    source: str
    launch: Launch
    params: Sequence[Source | Var]
    checks: bool  # whether it checks indices, and so takes a pointer to a failure flag last
    dynamic_bytes: int  # of shared memory, which each launch must ask for
    alignments: Mapping[Source, int]  # in bytes, for the buffers that need more than an element's


def emit_kernel(kernel: Section, name: str, scope: Scope) -> DeviceKernel:
    return _Writer(Launch.of(kernel.body), scope).kernel(name)


class _Writer:
    def __init__(self, launch: Launch, scope: Scope) -> None:
        self._launch, self._scope = launch, scope
        self._nodes, self._own = list(all_nodes(launch.body)), allocated(launch.body)
        self._names = Identifiers(x.function for x in self._nodes if isinstance(x, Call))
        self._variables: dict[Var, Text] = {}
        self._alignments: dict[Source, int] = {}
        self._fragments: dict[Source, Sequence[int]] = {}  # the shape of each one's intrinsic
        for stmt in statements(launch.body):
            self._note_needs(stmt)

    def _note_needs(self, stmt: Stmt) -> None:
        needs = [
            (x.source, x.type.lanes * x.type.bytes) for x in accesses(stmt) if x.type.lanes > 1
        ]
        if isinstance(stmt, Section):
            step, axes = wmma.match_wmma(stmt), intrinsics.named(stmt.role).axes
            self._fragments[step.accumulator.source] = [as_int(x.extent) or 1 for x in axes]
            needs += ((tile.source, wmma.ALIGNMENT) for tile in step.tiles)
        for source, size in needs:
            self._alignments[source] = max(self._alignments.get(source, 0), size)

    def kernel(self, name: str) -> DeviceKernel:
        launch, params = self._launch, self._params()
        checks, written = any(map(is_check, self._nodes)), sources_written(launch.body)
        listed = [self._param(x, x in written) for x in params] + [f"int *{FAILED}"] * checks
        scope, lines = self._scope, []
        for kind, var in launch.variables.items():
            scope = scope.loop(var, launch.extents[kind]).assume(var < 2**31 - 2)
            short = kind.value[0] + kind.value[-1]
            self._variables[var] = Text(self._names(var, short), is_narrow=True)
            lines.append(f"const int {self._variables[var].code} = {kind.value};")
        total = sum(shared_bytes(buffer, launch) for buffer in self._own)
        dynamic_bytes = total if total > STATIC_SHARED_BYTES else 0
        lines += self._shared(scope, bool(dynamic_bytes))
        lines += self._suite(launch.body, scope)

        def shown(extents: Sequence[object]) -> str:
            return " x ".join(x for x in map(_comment, extents) if x != "1") or "1"

        sizes = f"{shown(launch.grid)} blocks of {shown(launch.block)} threads"
        sizes += f", with {dynamic_bytes} bytes of dynamic shared memory" if dynamic_bytes else ""
        head = [
            f"// {_comment(label(launch.body))}: {sizes}.",
            f'extern "C" __global__ void __launch_bounds__({launch.threads}) {name}(',
            ",\n".join(f"    {param}" for param in listed) + ") {",
        ]
        source = "\n".join([*head, *indented(lines), "}\n"])
        return DeviceKernel(name, source, launch, params, checks, dynamic_bytes, self._alignments)

    def _params(self) -> list[Source | Var]:
        inside = list(statements(self._launch.body))
        used = dict.fromkeys(x.source for stmt in inside for x in accesses(stmt))
        bound = {*self._launch.variables.values(), *(x.var for x in inside if isinstance(x, For))}
        free = [x for x in self._nodes if isinstance(x, Var) and x not in bound]
        own = set(self._own)
        return [*(x for x in used if x not in own), *sorted(free, key=lambda var: var.serial)]

    def _param(self, param: Source | Var, is_written: bool) -> str:
        name = self._names(param, param.name)
        if isinstance(param, Var):
            self._variables[param] = Text(name)
            return f"{type_of(param.type)} {name}"
        return f"{'const ' * (not is_written)}{type_of(param.type)} *__restrict__ {name}"

    def _shared(self, scope: Scope, is_dynamic: bool) -> Iterator[str]:
        aligned, offset = f"__align__({wmma.ALIGNMENT})", 0
        if is_dynamic:
            yield f"extern __shared__ {aligned} unsigned char lw_shared[];"
        for buffer in (x for x in self._own if x.memory is not Memory.PRIVATE):
            element, size = type_of(buffer.type), shared_bytes(buffer, self._launch)
            is_divided = buffer.memory is Memory.WARP
            name = self._names(buffer, buffer.name)
            whole = self._names((buffer,), f"{name}.all") if is_divided else name
            count = size // buffer.type.bytes if is_divided else max(as_int(buffer.size) or 0, 1)
            if is_dynamic:
                yield f"{element} *const {whole} = ({element} *)&lw_shared[{offset}];"
            else:
                yield f"__shared__ {aligned} {element} {whole}[{count}];"
            if is_divided:
                start = simplify(self._launch.thread // WARP * buffer.size, scope)
                yield from self._line(f"{element} *const {name} = &{whole}[{{}}];", scope, start)
            offset += size

    def _suite(self, stmt: Stmt, scope: Scope) -> list[str]:
        if not isinstance(stmt, Block):
            return list(self._stmt(stmt, scope))
        private = (x.buffer for x in stmt.allocations if x.buffer.memory is Memory.PRIVATE)
        lines = list(map(self._declaration, private))
        return lines + [line for child in stmt.body for line in self._stmt(child, scope)]

    def _declaration(self, buffer: Buffer) -> str:
        name, count = self._names(buffer, buffer.name), max(as_int(buffer.size) or 0, 1)
        if shape := self._fragments.get(buffer):
            return f"lw_fragment<{', '.join(map(str, shape))}> {name}[{count // prod(shape[:2])}];"
        aligned = f"__align__({self._alignments[buffer]}) " if buffer in self._alignments else ""
        # An accumulator is zeroed, as even a thread that a guard excludes joins its shuffles.
        return f"{aligned}{type_of(buffer.type)} {name}[{count}]{' = {}' * buffer.is_accumulator};"

    def _stmt(self, stmt: Stmt, scope: Scope) -> Iterator[str]:
        match stmt:
            case Store(target, (Ramp(to, _, lanes),), Load(source, (Ramp(start),))):
                template = f"lw_copy<{lanes}>(&{self._at(target)}, &{self._at(source)});"
                yield from self._line(template, scope, to, start)
            case Store(target, (offset,), value):
                # Or else NVRTC could fuse a multiply in this stage with an add in the next.
                value = arith.rounded(value) if target in self._own else value
                yield from self._line(f"{self._at(target)} = {{}};", scope, offset, value)
            case Barrier():
                yield "__syncthreads();"
            case Section():
                yield from self._intrinsic(stmt, scope)
            case For():
                yield from self._loop(stmt, scope)
            case If(condition, then, otherwise):
                known = [
                    scope if condition.reads else scope.assume(x) for x in (condition, ~condition)
                ]
                yield from self._line("if ({}) {{", scope, condition)
                yield from indented(self._suite(then, known[0]))
                if otherwise is not NOTHING:
                    yield from ["} else {", *indented(self._suite(otherwise, known[1]))]
                yield "}"
            case Block():
                yield from ["{", *indented(self._suite(stmt, scope)), "}"]

    def _loop(self, loop: For, scope: Scope) -> Iterator[str]:
        name, is_narrow = self._names(loop.var, loop.var.name), fits_int(loop.extent, scope)
        counter = "int" if is_narrow else "long long"
        template = f"for ({counter} {name} = 0; {name} < {{}}; ++{name}) {{{{"
        *before, head = self._line(template, scope, loop.extent)
        is_unrolled = loop.kind is LoopKind.UNROLLED and as_int(loop.extent) is not None
        self._variables[loop.var] = Text(name, is_narrow=is_narrow)
        yield from [*before, *["#pragma unroll"] * is_unrolled, head]
        yield from [*indented(self._suite(loop.body, scope.loop(loop.var, loop.extent))), "}"]

    def _intrinsic(self, section: Section, scope: Scope) -> list[str]:
        acc, operands = wmma.match_wmma(section)
        which = simplify(acc.start // index(prod(self._fragments[acc.source][:2])), scope)
        listed = [self._at(acc.source), *(f"&{self._at(x.source)}, {x.pitch}" for x in operands)]
        layouts = ", ".join(f"wmma::{'row' if x.is_row_major else 'col'}_major" for x in operands)
        functions = ("wmma::fill_fragment", "lw_unpack", f"lw_multiply_add<{layouts}>")
        template = f"{functions[len(operands)]}({', '.join(listed + ['0.0f'] * (not operands))});"
        return self._line(template, scope, which, *(x.start for x in operands))

    def _at(self, source: Source) -> str:
        return f"{self._names(source, source.name)}[{{}}]"

    def _line(self, template: str, scope: Scope, *roots: Expr) -> list[str]:
        write = Expressions(roots, self._variables, self._names, scope)
        line = template.format(*map(write, roots))
        return [*write.lines, line]


def _comment(thing: object) -> str:
    """Makes a user's name safe in a `//` comment: nothing in it may end or continue the line."""
    return "".join(c if " " <= c <= "~" and c not in "\\?" else "_" for c in str(thing))

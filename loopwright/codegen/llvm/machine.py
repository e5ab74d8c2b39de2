"""Drives LLVM: optimises modules, and turns them into objects or assembly."""

from __future__ import annotations

import threading
from functools import cache
from importlib import resources
from typing import Any

import llvmlite.binding as llvm

from loopwright.errors import InternalError
from loopwright.target import Target

LOCK = threading.RLock()  # a target machine serves one compilation at a time

_RUNTIME_PARTS = ("context", "workspace", "threads", "pool", "python")
_SPIN_HINTS = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.hint(i32 1)"}


@cache
def target_machine(triple: str, cpu: str = "", features: str = "", opt: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=opt, reloc="pic", codemodel="default"
    )


def compile_kernel(source: str, target: Target, form: str = "object") -> Any:
    """Optimises `source`, and returns it as an "object", as "assembly" or as "ir"."""
    with LOCK:
        cpu = target.cpu
        features = () if target.gpu else (cpu.name, cpu.features)  # a launch needs none
        machine = target_machine(cpu.triple, *features)
        module = _parse(source, machine)
        # Loopwright has vectorized and unrolled already, as the schedule says.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        if form == "ir":
            return str(module)
        return machine.emit_object(module) if form == "object" else machine.emit_assembly(module)


def compile_glue(source: str, triple: str) -> bytes:
    """Compiles code that is not worth optimising, for any CPU of the architecture."""
    with LOCK:
        machine = target_machine(triple, opt=1)
        return bytes(machine.emit_object(_parse(source, machine)))


@cache
def runtime_object(triple: str, arch: str, exported: bool) -> bytes:
    """The thread pool, the workspaces and the entry from Python."""
    folder = resources.files(__package__) / "native"
    parts = (*_RUNTIME_PARTS, "lifetime") if exported else _RUNTIME_PARTS
    relax = f"define internal void @relax() {{\n  call void {_SPIN_HINTS[arch]}\n  ret void\n}}"
    sources = [(folder / f"{part}.ll").read_text() for part in parts]
    return compile_glue("\n".join([*sources, relax]), triple)


def _parse(source: str, machine: Any) -> Any:
    head = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    try:
        # A context of its own is freed with the module, so a long tuning run does not grow.
        module = llvm.parse_assembly(head + source, llvm.create_context())
        module.verify()  # LLVM aborts the process on a bad module that gets any further
    except RuntimeError as error:
        raise InternalError(f"generated invalid LLVM IR: {error}") from None
    return module

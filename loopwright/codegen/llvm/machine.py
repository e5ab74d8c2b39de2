"""Drives LLVM: optimises modules, and turns them into objects or assembly."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from loopwright.cache import disk_cached
from loopwright.codegen.llvm import trials
from loopwright.errors import InternalError, LoopwrightError
from loopwright.target import Target, cpus

LOCK = threading.RLock()  # a target machine serves one compilation at a time
NEXT_MODULE = "\n; next module\n"  # in a kernel's source, it comes before each module to link in
DECLARED = "; declared by a user:"  # opens such a module, before its intrinsic's name and features
ONLY_CALLS = "; a sequence of calls"  # opens a module that gains nothing from optimising

_RUNTIME_PARTS = ("context", "workspace", "affinity", "threads", "pool", "python", "device")

# A kernel arrives vectorized, unrolled and hoisted, so it needs few of LLVM's passes.
_PASSES = (
    "always_inliner",  # for intrinsics
    "global_dead_code_eliminate",
    "simplify_cfg",  # first, or instruction_combine sinks a loop's arithmetic away from its loads
    "sroa",
    "new_gvn",  # its memory grows with the square of a long chain of calls
    "instruction_combine",
    "simplify_cfg",
)


@cache
def target_machine(triple: str, cpu: str = "", features: str = "", opt: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for inline assembly in an intrinsic
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=opt, reloc="pic", codemodel="default"
    )


class _Machine(NamedTuple):
    """The settings of an LLVM target machine."""

    triple: str
    cpu: str = ""
    features: str = ""
    tuning: str = ""

    @staticmethod
    def of(target: Target, is_exported: bool) -> _Machine:
        """Picks the settings. Only JIT code for this CPU may use every feature that it has.

        Other code is tuned for its CPU, but keeps to the features that a library can test for.
        """
        cpu = target.cpu
        if target.gpu:  # a launch needs nothing special
            return _Machine(cpu.triple)
        if cpu == cpus.host() and not is_exported:
            return _Machine(cpu.triple, cpu.name, cpu.features, cpu.name)
        features = ",".join(f"+{name}" for name in cpu.portable_features)
        return _Machine(cpu.triple, cpus.BASELINES[cpu.arch], features, cpu.name)


class _Declared(NamedTuple):
    """The module of a user's intrinsic."""

    name: str
    features: list[str]
    text: str


def _declared(source: str) -> Iterator[_Declared]:
    for text in source.split(NEXT_MODULE)[1:]:
        if head := re.match(f"{DECLARED} (.*)", text):
            name, *features = head[1].split()
            yield _Declared(name, features, text)


def declared_features(source: str) -> list[str]:
    """Returns the CPU features that a kernel's intrinsics from users ask for."""
    return sorted({name for own in _declared(source) for name in own.features})


def settings_for(source: str, target: Target, is_exported: bool = False) -> _Machine:
    """Picks LLVM's settings for a kernel. It refuses a user's code on which LLVM would abort."""
    chosen = _Machine.of(target, is_exported)
    if more := [x for x in declared_features(source) if x not in target.cpu.portable_features]:
        added = ",".join([chosen.features, *(f"+{name}" for name in more)])
        chosen = chosen._replace(features=added.lstrip(","))
    for own in _declared(source):
        if reason := trials.failure(own.text, chosen.triple, chosen.cpu, chosen.features):
            place = f'a library for "{target}"' if is_exported else f'"{target}"'
            raise LoopwrightError(
                f"LLVM cannot compile {own.name} for {place}: {reason}\n"
                "  Build for a CPU that has its instructions, and name them in features=."
            )
    return chosen


class Listing(NamedTuple):
    """A kernel as text, after LLVM has optimised it."""

    ir: str
    assembly: str


def compile_kernel(
    source: str, target: Target, is_exported: bool = False, runs_once: bool = False
) -> bytes:
    """Optimises and compiles `source` to an object file, or finds that in the cache."""
    chosen = settings_for(source, target, is_exported)

    def compiled() -> bytes:
        with _optimised(source, chosen, runs_once) as (machine, module):
            return bytes(machine.emit_object(module))

    return disk_cached((source, chosen, runs_once), compiled)


def listing(source: str, target: Target, with_assembly: bool = True) -> Listing:
    """Returns what `compile_kernel` makes of `source`, as text. It bypasses the cache."""
    with _optimised(source, settings_for(source, target)) as (machine, module):
        return Listing(str(module), machine.emit_assembly(module) if with_assembly else "")


@contextmanager
def _optimised(source: str, chosen: _Machine, runs_once: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yields LLVM's target machine and the optimised module, with the lock held."""
    with LOCK:
        machine = target_machine(chosen.triple, chosen.cpu, chosen.features)
        module = _parse(source, machine, f'"tune-cpu"="{chosen.tuning}"' * bool(chosen.tuning))
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        if any(_declared(source)):  # a user's code may need all of LLVM's passes
            manager = builder.getModulePassManager()
        else:
            manager = llvm.create_new_module_pass_manager()
            for name in _PASSES[: 4 if runs_once or ONLY_CALLS in source else None]:
                getattr(manager, f"add_{name}_pass")()
        manager.run(module, builder)
        _free(manager)
        yield machine, module


def _free(manager: Any) -> None:
    """Frees a pass manager. llvmlite leaks it, as its first base class hides `_dispose`."""
    bases = (vars(base) for base in type(manager).__mro__ if base is not llvm.ffi.ObjectRef)
    if dispose := next((x["_dispose"] for x in bases if "_dispose" in x), None):
        dispose(manager)
        manager.detach()


def compile_glue(source: str, triple: str) -> bytes:
    """Compiles code that is not worth optimising, for any CPU of the architecture."""

    def compiled() -> bytes:
        # A target machine remembers the globals in `llvm.used` by their addresses in memory. If it
        # were shared, it would give a later module's globals their own sections, at random.
        make = target_machine.__wrapped__ if "@llvm.used" in source else target_machine
        with LOCK:
            machine = make(triple, opt=1)
            return bytes(machine.emit_object(_parse(source, machine)))

    return disk_cached((source, triple), compiled)


@cache
def runtime_object(triple: str, arch: str, exported: bool) -> bytes:
    """Compiles `native/`: the thread pool, the workspaces and the entry from Python."""
    folder = resources.files(__package__) / "native"
    parts = (*_RUNTIME_PARTS, arch, *["lifetime"] * exported)
    return compile_glue("\n".join((folder / f"{part}.ll").read_text() for part in parts), triple)


def _parse(source: str, machine: Any, attributes: str = "") -> Any:
    head = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    head += f"attributes #0 = {{ nounwind {attributes} }}\n"
    try:
        # A fresh LLVM context is freed with the module, so a long tuning run does not leak.
        (first, *others), context = source.split(NEXT_MODULE), llvm.create_context()
        module = llvm.parse_assembly(head + first, context)
        for text in others:
            other = llvm.parse_assembly(text, context)
            other.triple, other.data_layout = module.triple, module.data_layout
            module.link_in(other)
        module.verify()  # LLVM aborts the process on a bad module that gets any further
    except RuntimeError as error:
        raise InternalError(f"generated invalid LLVM IR: {error}") from None
    return module

"""Tries a user's LLVM IR in another process, before this one touches it.

LLVM aborts the process on an instruction that it cannot select, and even while it parses a call of
some intrinsics with the wrong types. Each verdict is cached on disk.
"""

from __future__ import annotations

import re
import subprocess
import sys
from functools import lru_cache

from loopwright.cache import disk_cached
from loopwright.errors import LoopwrightError

_SECONDS = 120
# With no arguments it only parses. It keeps every function that a kernel could link to.
_TRIAL = r"""
import re, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import llvmlite.binding as llvm
try:
    module = llvm.parse_assembly(sys.stdin.buffer.read().decode(errors="replace"))
    module.verify()
except RuntimeError as error:
    sys.exit(str(error))
if len(sys.argv) > 1:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple, cpu, features = sys.argv[1:]
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, reloc="pic", codemodel="default"
    )
    module.triple, module.data_layout = triple, str(machine.target_data)
    for function in module.functions:
        if function.linkage == llvm.Linkage.linkonce_odr:
            function.linkage = "external"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    for function in module.functions:
        if function.linkage == llvm.Linkage.external and not function.is_declaration:
            if not any(x.opcode == "ret" for block in function.blocks for x in block.instructions):
                sys.exit("it never returns, or its behaviour is always undefined")
    helper = rb"(__(?:[a-z]+[fi][234]|fix[a-z]+|float[a-z]+))\0"
    if found := re.search(helper, machine.emit_object(module)):
        sys.exit(f"the CPU has no instruction for {found[1].decode()}, and kernels link no libgcc")
"""


@lru_cache(256)
def failure(text: str, *machine: str) -> str | None:
    """Returns why LLVM rejects the module `text`, or None.

    Given a `machine`, which is a triple, a CPU and its features, the module is also compiled.
    """
    return disk_cached(("trial", text, machine), lambda: _tried(text, machine))


def _tried(text: str, machine: tuple[str, ...]) -> str | None:
    command = [sys.executable, "-P", "-c", _TRIAL, *machine]
    given = text.encode(errors="replace")
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LoopwrightError(f"cannot try LLVM IR in another process: {error!r:.100}") from error
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode and not said:  # it was killed, so there is no verdict to keep
        raise LoopwrightError(f"LLVM ended with status {done.returncode} on an intrinsic's code.")
    if "Assertion `" in said:
        return "a call or an instruction has types that LLVM does not take"
    said = re.sub(r"^LLVM IR parsing error\n|(?s:.*)LLVM ERROR: |<string>:", "", said)
    return "\n  ".join(line[:200] for line in said.splitlines()[:3]) if done.returncode else None
